"""An OpenAI-compatible LLM server for any Vulkan GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pumice.dispatcher.arrays import Device
    from pumice.heuristics.report import plan_for as select
    from pumice.llm import LLM

__all__ = ["LLM", "Device", "select"]
_HOMES = {"LLM": ("llm", "LLM"), "Device": ("dispatcher.arrays", "Device"), "select": ("heuristics.report", "plan_for")}


def __getattr__(name: str) -> object:
    """Every process imports this package, and only users' programs need these names and their libraries."""
    if name not in _HOMES:
        raise AttributeError(f"module 'pumice' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(import_module(f"pumice.{module}"), attribute)
