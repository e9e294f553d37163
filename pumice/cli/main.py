"""The `pumice` command. Only the module of the command that was asked for is imported."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from pumice.errors import PumiceError

# Each is the function or Typer app of its name in the module of its name.
COMMANDS = {
    "serve": "Serve a model over HTTP, with llama-server's flags.",
    "chat": "Chat with a model in the terminal.",
    "cluster": "Serve a model from every GPU of a Ray cluster.",
    "devices": "List the Vulkan devices.",
    "explain": "Show which kernels a device runs, and the rules that chose them.",
    "check": "Compare this device's kernels with their references.",
    "tune": "Measure this device and write rules for it.",
    "bench": "Measure speed, as llama-bench does.",
    "perplexity": "Measure a model's perplexity on a text.",
}
# These take llama-server's flags, which no argument library can read, and are `run_NAME(settings)` instead.
SERVER_COMMANDS = ("serve", "chat", "cluster")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        start_log("INFO")
        if name == "--version":
            name, rest = "serve", [name]
        sys.exit(run_with_flags(name, rest) if name in SERVER_COMMANDS else run_with_typer(name, rest))
    except PumiceError as error:
        logging.getLogger("pumice").error("%s", " ".join(str(error).splitlines()))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def serve_main() -> NoReturn:
    main(["serve", *sys.argv[1:]])


def run_with_flags(name: str, arguments: list[str]) -> int:
    from pumice.cli import flags

    settings, notes, action = flags.parse(arguments, os.environ)
    if action == "list_devices":
        return run_with_typer("devices", [])
    if action == "help":
        print(flags.help_text(f"pumice {name}"))
    elif action == "version":
        print("pumice", import_module("importlib.metadata").version("pumice"))
    else:
        start_log(settings.log_level, settings.log_file)
        for note in notes:
            logging.getLogger("pumice").info("%s", note)
        getattr(import_module(f"pumice.cli.{name}"), f"run_{name}")(settings)
    return 0


def run_with_typer(name: str, arguments: list[str]) -> int:
    import typer

    app = typer.Typer(
        help="An LLM server for any Vulkan GPU.",
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for listed, summary in COMMANDS.items():
        command: Callable[..., Any] = lambda: None  # noqa: E731 (only its name and summary are shown)
        if listed == name:
            command = getattr(import_module(f"pumice.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=listed)
        else:
            app.command(listed, short_help=summary)(command)
    try:
        status = app([name, *arguments], prog_name="pumice", standalone_mode=False)
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        raise PumiceError(error.format_message()) from None
    return status if isinstance(status, int) else 0


class LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{super().format(record)}"


def start_log(level: str, file: str | None = None) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if file:
        try:
            handlers.append(logging.FileHandler(file, encoding="utf-8"))
        except OSError as error:
            raise PumiceError(f"cannot write the log to {file}: {error.strerror}") from None
    for handler in handlers:
        handler.setFormatter(LogFormat())
    logging.basicConfig(handlers=handlers, level="WARNING", force=True)  # libraries' chatter may hold requests
    logging.getLogger("pumice").setLevel(level)
