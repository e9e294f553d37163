"""What the operator decides about requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ServiceOptions:
    name: str = "model"  # what replies call the model
    aliases: tuple[str, ...] = ()
    model_path: str = ""
    chat_template: str | None = None  # Jinja source or a name; None takes the model's
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning: str = "auto"  # or "on", "off"
    reasoning_format: str = "auto"
    request_defaults: Mapping[str, Any] = field(default_factory=dict)  # by request field; only those that were given
    max_queue: int = 1024  # sequences that may wait for a slot
