"""A bounded soak on loopback: mixed requests from many clients, with cancellations, against a small KV pool.

python tests/cli/soak.py [--requests 10000] [--clients 200] -m MODEL [other flags of pumice serve]
"""

import argparse
import json
import random
import string
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from serving import Server

FLAGS = ("-c", 1024, "-np", 8, "--deterministic")  # 16 pages for 8 slots, so that requests are paused and evicted
KINDS = {"plain": 5, "stream": 5, "chat": 3, "sampled": 3, "choices": 1, "schema": 1, "leave": 3, "bad": 1}
MEMORY_GROWTH = 1.10  # allowed from the end of the first third to the end


class Soak:
    def __init__(self, server, prompts):
        self.server, self.faults, self.memory = server, [], []
        self._lock, self.done = threading.Lock(), Counter()
        draw = random.Random(0)
        stems = [words(draw, count) for count in (2, 30, 60)]  # the longer ones share whole pages
        self.prompts = [f"{stems[index % 3]} {words(draw, draw.randint(1, 20))}" for index in range(prompts)]
        self.tokens = {
            letter: server.ask("/tokenize", {"content": letter}).json()["tokens"][-1] for letter in string.ascii_letters
        }
        # What each prompt gives when it runs alone.
        self.completions = {prompt: self.plain(prompt) for prompt in self.prompts}
        self.chats = {prompt: self.chat(prompt) for prompt in self.prompts}
        assert len(set(self.completions.values())) > prompts // 2, "answers this alike could not show a mix-up"

    def post(self, path, body):
        reply = self.server.ask(path, {"temperature": 0, "max_tokens": 12, "ignore_eos": True, **body})
        assert reply.status == 200, f"{reply.status} {reply.text}"
        return reply.json()["choices"]

    def plain(self, prompt, **fields):
        return self.post("/v1/completions", {"prompt": prompt, **fields})[0]["text"]

    def chat(self, prompt, **fields):
        body = {"messages": [{"role": "user", "content": prompt}], **fields}
        return self.post("/v1/chat/completions", body)[0]["message"]["content"]

    def stream(self, prompt):
        with self.server.start_endless(prompt, temperature=0, max_tokens=12) as reply:
            assert reply.status == 200, reply.status
            events = list(reply.events())
        assert not any("error" in event for event in events), events[-1]
        return "".join(event["choices"][0]["text"] for event in events)

    def leave(self, prompt, draw):
        """Goes away while queued, in prefill or in mid-stream."""
        streamed = draw.random() < 0.7
        reply = self.server.start_endless(prompt, stream=streamed, max_tokens=100)
        if streamed and draw.random() < 0.5:
            with reply:
                assert "error" not in next(reply.events())
        else:
            time.sleep(draw.random() / 20)
            reply.hang_up()

    def check(self, kind, draw):
        prompt = draw.choice(self.prompts)
        if kind in ("plain", "stream", "chat"):
            got, wanted = getattr(self, kind)(prompt), (self.chats if kind == "chat" else self.completions)[prompt]
            assert got == wanted, f"{got!r} in place of {wanted!r}"
        elif kind == "choices":
            choices = self.post("/v1/completions", {"prompt": prompt, "n": 3})
            assert [choice["text"] for choice in choices] == [self.completions[prompt]] * 3, choices
        elif kind == "sampled":  # a prompt of its own, and an alphabet of its own
            letters, length = draw.sample(string.ascii_letters, 3), draw.randint(1, 70)
            bias = {self.tokens[letter]: 100 for letter in letters}
            text = self.plain(words(draw, draw.randint(1, 40)), temperature=1, max_tokens=length, logit_bias=bias)
            text = text.replace(" ", "")  # some vocabularies put one before each letter
            assert len(text) == length and set(text) <= set(letters), f"{text!r} is not {length} of {letters}"
        elif kind == "schema":
            word = words(draw, 1)
            text = self.chat(prompt, json_schema={"const": word}, ignore_eos=False, max_tokens=100)
            assert json.loads(text) == word, text
        elif kind == "bad":
            body = draw.choice([b"{", {"prompt": [-1]}, {"prompt": "a", "top_p": "x"}, {"prompt": [1] * 200_000}])
            assert (status := self.server.ask("/v1/completions", body).status) == 400, status
        else:
            self.leave(prompt, draw)

    def request(self, number):
        draw = random.Random(number)
        kind = draw.choices(list(KINDS), KINDS.values())[0]
        try:
            self.check(kind, draw)
        except Exception as error:
            self.faults.append(f"request {number} ({kind}): {error!r:.300}")
        with self._lock:
            self.done[kind] += 1

    def run(self, requests, clients):
        started = time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            for number, _ in enumerate(pool.map(self.request, range(requests)), 1):
                if number in (requests // 3, 2 * requests // 3, requests):
                    processes = (self.server.process, *self.server.engines())
                    self.memory.append([process.memory_info().rss >> 20 for process in processes])
        metrics = self.server.wait_for(requests_processing=0, requests_deferred=0)
        self.faults += [
            f"{name} is {metrics[name]}" for name in ("kv_pages_in_use", "engine_restarts_total") if metrics[name]
        ]
        self.faults += ["the log has a traceback"] * ("Traceback" in self.server.log)
        return {
            "seconds": round(time.monotonic() - started, 1),
            "requests": dict(self.done),
            "server and engine MiB, by thirds": self.memory,
            "memory is flat": all(end <= start * MEMORY_GROWTH for start, *_, end in zip(*self.memory, strict=True)),
            **{name: metrics[name] for name in ("tokens_predicted_total", "cached_tokens_total", "pauses_total")},
            "fault count": len(self.faults),
            "faults": self.faults[:20],
        }


def words(draw, count):
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 5))) for _ in range(count))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, add_help=False)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    options, flags = parser.parse_known_args()
    with Server(*FLAGS, *flags) as server:
        report = Soak(server, prompts=48).run(options.requests, options.clients)
    print(json.dumps(report, indent=2))
    return bool(report["faults"]) or not report["memory is flat"]


if __name__ == "__main__":
    sys.exit(main())
