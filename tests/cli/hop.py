"""What `pumice cluster` costs over `pumice serve`, with both on this machine and asked in turn.

python tests/cli/hop.py -m MODEL [other flags of pumice serve]
"""

import statistics
import sys
import time

from serving import Server

ROUNDS, TOKENS = 200, 1000


def milliseconds(server):
    started = time.perf_counter()
    assert server.ask("/detokenize", {"tokens": [1], "prompt": "routed like any other"}).status == 200
    return 1000 * (time.perf_counter() - started)


def cpu_microseconds_per_event(server):
    """Of every process but the engine."""
    processes = {server.process, *server.process.children(recursive=True)} - set(server.engines())
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    with server.start_endless(max_tokens=TOKENS) as stream:
        events = len(list(stream.events()))
    return 1e6 * (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / events


if __name__ == "__main__":
    with Server(*sys.argv[1:]) as alone, Server(*sys.argv[1:], "--replicas", 1, command="cluster") as cluster:
        times = zip(*[(milliseconds(alone), milliseconds(cluster)) for _ in range(ROUNDS)], strict=True)
        for name, server, taken in zip(("serve", "cluster"), (alone, cluster), times, strict=True):
            print(
                f"{name}: a request takes {statistics.median(taken):.1f} ms (least {min(taken):.1f}), "
                f"and a streamed event {cpu_microseconds_per_event(server):.0f} us of CPU"
            )
