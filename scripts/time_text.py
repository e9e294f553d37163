"""Times templating and tokenizing on running servers: time_text.py PROSE_FILE URL [URL ...]

The servers should have the same model, and the file 500,000 characters or more. They are asked in turn, so that a busy
machine slows all alike, and each figure is a median in milliseconds.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

Body = dict[str, Any]

PARAMETERS = {
    "type": "object",
    "properties": {f"field_{index}": {"type": "string", "description": "What it is for."} for index in range(5)},
    "required": ["field_0"],
}
FUNCTIONS = [{"name": f"tool_{index}", "description": "Does a job. " * 8} for index in range(50)]
OPENAI_TOOLS = [{"type": "function", "function": {**function, "parameters": PARAMETERS}} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [{**function, "input_schema": PARAMETERS} for function in FUNCTIONS]


def main(prose: str, urls: list[str]) -> None:
    clients = [httpx.Client(base_url=url, timeout=120, trust_env=False) for url in urls]
    words = prose.split(" ")

    def fresh(count: int) -> str:
        """Text that no cache has seen."""
        return " ".join(random.choices(words, k=count))

    def chat(turns: int, count: int) -> list[Body]:
        return [{"role": ("user", "assistant")[turn % 2], "content": fresh(count)} for turn in range(turns)]

    def row(name: str, route: str, make: Callable[[], Body], runs: int) -> None:
        times: list[list[float]] = [[] for _ in clients]
        for _ in range(runs):
            body = json.dumps({"model": "any", **make()})
            for client, taken in zip(clients, times, strict=True):
                start = time.perf_counter()
                reply = client.post(route, content=body, headers={"content-type": "application/json"})
                taken.append(1000 * (time.perf_counter() - start))
                reply.raise_for_status()
        size = f" ({reply.json()['input_tokens']:,} tokens)" if "count" in route else ""
        print(f"| {name}{size} | `{route}` |", *(f"{statistics.median(taken):.1f} |" for taken in times), flush=True)

    def growing(messages: list[Body], tools: list[Body]) -> Callable[[], Body]:
        return lambda: {"messages": [*messages[:-1], *chat(1, 65)], "tools": tools}

    both = "/v1/messages/count_tokens"  # templates and tokenizes
    row("One line", "/apply-template", lambda: {"messages": chat(1, 8)}, 201)
    row("One line", "/tokenize", lambda: {"content": fresh(8)}, 201)
    row("One line", both, lambda: {"messages": chat(1, 8)}, 201)
    row("Long chat", "/apply-template", lambda: {"messages": chat(201, 320), "tools": OPENAI_TOOLS}, 11)
    row("Long text", "/tokenize", lambda: {"content": fresh(69_000)}, 11)
    row("Long chat", both, lambda: {"messages": chat(201, 320), "tools": ANTHROPIC_TOOLS}, 11)
    row("Long chat, last turn new", both, growing(chat(201, 320), ANTHROPIC_TOOLS), 11)
    row("Medium chat, last turn new", both, growing(chat(41, 275), []), 31)


if __name__ == "__main__":
    main(Path(sys.argv[1]).read_text(encoding="utf-8"), sys.argv[2:])
