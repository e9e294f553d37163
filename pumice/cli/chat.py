"""`pumice chat`: a conversation in the terminal."""

import re
import sys
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console

from pumice.errors import PumiceError
from pumice.llm import LLM
from pumice.server.errors import JSON
from pumice.server.settings import Settings

HELP = "/system TEXT sets the system prompt, /clear starts over, /exit leaves. Ctrl-C stops an answer."
TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


def run_chat(settings: Settings) -> None:
    """With piped input, answers it as one message and exits."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    model = Path(settings.model) if settings.model else None  # as text, a mistyped folder would pass for a repository
    others = asdict(replace(settings, slots=settings.slots or 1))
    del others["model"]
    with LLM(model, **others) as llm:
        if sys.stdin.isatty():
            converse(llm, console)
        else:
            answer(llm, [{"role": "user", "content": sys.stdin.read().strip()}], console)


def converse(llm: LLM, console: Console) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  gives input() editing and history
    console.print(HELP, style="dim")
    system: list[JSON] = []
    turns: list[JSON] = []
    while True:
        try:
            line = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            return console.print()
        command, _, rest = line.partition(" ")
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            turns = []
        elif command == "/system":
            system = [{"role": "system", "content": rest}] if rest else []
        elif line:
            question = {"role": "user", "content": line}
            try:
                turns += [question, answer(llm, [*system, *turns, question], console)]
            except PumiceError as error:
                console.print(f"{error} (/clear starts over)", style="red")


def answer(llm: LLM, messages: list[JSON], console: Console) -> JSON:
    """Prints the answer as it comes, and gives it as a message: as much as there was, if it was interrupted."""
    text, thinking = "", False
    try:
        with closing(llm.stream_chat(messages)) as parts:
            for part in parts:
                if part.reasoning and console.is_terminal:
                    console.print(TERMINAL_CONTROLS.sub("", part.reasoning), end="", style="dim italic")
                    thinking = True
                if part.text:
                    # Not through the console, which would turn tabs into spaces.
                    console.file.write("\n\n" * thinking + TERMINAL_CONTROLS.sub("", part.text))
                    console.file.flush()
                    text, thinking = text + part.text, False
    except KeyboardInterrupt:
        console.print()
        return {"role": "assistant", "content": text}
    console.print()
    if part.usage and part.usage.generate_seconds and console.is_terminal:
        tokens = part.usage.generated_tokens
        cut_off = "; stopped at the token limit" if part.finish_reason == "length" else ""
        console.print(f"{tokens} tokens, {tokens / part.usage.generate_seconds:.1f} per second{cut_off}", style="dim")
    assert part.message
    return part.message
