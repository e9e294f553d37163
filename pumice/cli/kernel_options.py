"""What `explain`, `check`, `tune` and `bench ops` share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Option

from pumice.cli.model_options import engine_settings
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matrices import nowhere
from pumice.models.forward import plan_model
from pumice.models.model import Model
from pumice.models.sources import open_checkpoint
from pumice.models.tracing import Limits, Tracer

Profile = Annotated[str | None, Option(help="Choose kernels as for this GPU: a profile's name, or a saved file.")]
MOST_SEQUENCES = 64


def unloaded_model(path: str | None, repo: str | None) -> Model:
    """The model's shapes. None of its weights is read."""
    settings = engine_settings(path, repo, None, None, "f16", "f16")
    return plan_model(open_checkpoint(settings.model, settings.quantise))


def step_launches(model: Model, planner: Planner, width: int, cache_type: str = "f16") -> list[Launch]:
    """A step that decodes `width` sequences or, past what a server decodes at once, reads so many prompt tokens."""
    limits = Limits(1, min(width, MOST_SEQUENCES), width, min(width, MOST_SEQUENCES), cache_type, cache_type)
    return Tracer(model, limits, nowhere).step(planner, "decode" if width <= MOST_SEQUENCES else "body", width).launches


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=1)
        yield lambda done: bar.update(task, completed=done)
