"""The engine's arithmetic: step budgets, pool sizes, penalty windows and draft lengths."""

import random
from array import array
from collections import Counter

import pytest

from pumice.engine.pacing import Pace
from pumice.engine.protocol import Request, Sampling
from pumice.engine.sampler import MOST_PENALISED
from pumice.engine.scheduler import Scheduler
from pumice.engine.sizing import MIB, pool_pages, usable_memory
from pumice.engine.speculation import WIDEST_STEP, Speculator
from pumice.engine.steering import Window, dry_penalties
from pumice.engine.stream import Stream
from pumice.errors import OutOfDeviceMemoryError

GIB = 1024 * MIB


def device(fixed, per_token, doubling_depth):
    return lambda position, count: fixed + count * per_token * (1 + (position + count / 2) / doubling_depth)


FAST, SLOW = device(0.0022, 1 / 24_000, 25_000), device(0.05, 1 / 200, 6000)


@pytest.mark.parametrize("depth", [0, 7000, 100_000])
def test_slices_keep_streams_flowing_and_stay_clear_of_the_watchdog(depth):
    for run, decoding, most in [(FAST, 4, 0.05), (FAST, 0, 0.5), (SLOW, 0, 0.5), (SLOW, 4, 0.5)]:
        count = Pace.measure(run, 2048, 131_072).budget(decoding).slice(depth, 8000, decoding, decoding)
        seconds = run(depth, max(count, 1))
        assert seconds <= most and (count == 2048 or seconds > most / 4)


@pytest.mark.parametrize(("length", "steps"), [(129, [129]), (1025, [1024, 1]), (1100, [1100]), (2049, [2048, 1])])
def test_a_few_tokens_past_a_round_width_take_a_step_of_their_own(length, steps):
    scheduler, budget = Scheduler(100, 1, 8), Pace.measure(FAST, 2048, 8192).budget(0)
    scheduler.add(Stream(Request(0, list(range(length)), Sampling(), 1), 8192))
    assert [scheduler.next_batch(budget, {}).tokens for _ in steps] == steps


def reading_weights(seconds, share_per_token, tokens_per_second):
    """A device that takes so long to read all its weights, of which each token needs a random share."""

    def run(position, count):
        arithmetic = count / tokens_per_second * (1 + (position + count / 2) / 10_000)
        return seconds * (1 - (1 - share_per_token) ** count) + arithmetic

    return run


@pytest.mark.parametrize(
    "run",
    [
        reading_weights(0.21, 8 / 128, 20_000),  # half of the experts in host memory, on a fast bus
        reading_weights(0.7, 8 / 128, 2500),  # and on a slow one
        reading_weights(0.3, 10 / 512, 800),  # many experts on an integrated GPU
        reading_weights(0.5, 1, 1500),  # dense layers in host memory
    ],
)
def test_a_device_that_is_slow_to_read_its_weights_takes_wide_steps(run):
    scheduler, budget = Scheduler(100, 1, 8), Pace.measure(run, 2048, 8192).budget(0)
    scheduler.add(Stream(Request(0, list(range(2000)), Sampling(), 1), 8192))
    steps = []
    while spans := list(scheduler.next_batch(budget, {}).spans.values()):
        steps.append(run(spans[0].position, len(spans[0].tokens)))
    weights = 2 * run(0, 1000) - run(0, 2000)
    assert sum(steps) < 2.5 * run(0, 2000) and max(steps) < max(0.5, 2.5 * weights)


def first_slice(pace, position=0, decoding=0):
    budget = pace.budget(decoding)
    return budget.slice(position, 8000, decoding, budget.width_cost(decoding))


def test_slow_first_runs_of_each_width_do_not_lengthen_the_steps():
    run, runs = device(0.2, 1 / 80, 10_000), Counter()

    def cold(position, count):
        runs[count] += 1
        return run(position, count) * (1.5 if runs[count] == 1 else 1)

    assert Pace.measure(cold, 2048, 32768).budget(0) == Pace.measure(run, 2048, 32768).budget(0)


def test_wide_steps_are_little_longer_than_the_weights_take():
    run = reading_weights(3, 1, 400)
    pace = Pace.measure(run, 2048, 32768)
    assert all(3.2 < run(position, first_slice(pace, position)) < 4 for position in (0, 30_000))


def test_many_streams_do_not_wait_longer_for_a_prompt_than_for_the_weights():
    run = reading_weights(0.5, 1, 1500)
    assert run(0, 256 + first_slice(Pace.measure(run, 2048, 8192), decoding=256)) < 2 * run(0, 1)


def test_a_prompt_beside_a_stream_does_not_crawl_through_experts_in_host_memory():
    run = reading_weights(0.21, 8 / 128, 20_000)
    count = first_slice(Pace.measure(run, 2048, 8192), decoding=1)
    assert count >= 200 and run(0, count + 1) < 2 * run(0, 17)


def test_wide_steps_shrink_when_the_device_slows_down():
    run = reading_weights(0.7, 8 / 128, 2500)
    pace = Pace.measure(run, 2048, 8192)
    before = first_slice(pace)
    for _ in range(10):
        count = first_slice(pace)
        pace.observe(pace.budget(0).cost(0, count), 5 * run(0, count))
    assert first_slice(pace) <= before / 2


def test_a_short_prompt_passes_a_long_one_on_a_slow_device():
    scheduler, budget = Scheduler(100, 2, 8), Pace.measure(SLOW, 2048, 8192).budget(0)
    long, short = (Stream(Request(0, [length] * length, Sampling(), 1), 8192) for length in (4000, 10))
    scheduler.add(long)
    scheduler.add(short)
    scheduler.next_batch(budget, {})
    assert budget.work < 512 and short.computed == 10 and long.computed > budget.work / 4


def test_a_lone_prompt_is_sliced_alike_whatever_the_clock_said():
    pace = Pace.measure(SLOW, 2048, 8192)
    alone, shared = pace.budget(0), Pace.measure(FAST, 2048, 8192)
    before = shared.budget(1).work
    for _ in range(5):
        pace.observe(alone.work, 0.7)
        shared.observe(before, 0.07)
    assert pace.budget(0) == alone and shared.budget(1).work < 0.7 * before


def test_a_lone_prompt_is_sliced_alike_after_a_restart(tmp_path):
    def start(slowdown):
        pace = Pace.measure(lambda position, count: slowdown * SLOW(position, count), 2048, 8192)
        return pace.as_before(tmp_path / "pace.json").budget(0)

    first = start(1.0)
    assert start(1.3) == start(0.8) == first
    assert start(3.0).work < first.work / 3  # a device that is really slower must still be clear of its watchdog
    for damage in ("", "[1, 2]", "[0, 0, 0]", "[NaN, 1, 1]", "[[], 1, 1]"):
        (tmp_path / "pace.json").write_text(damage)
        assert start(1.0) == first


def test_a_device_that_was_slow_at_start_up_is_not_left_idle():
    pace = Pace.measure(lambda position, count: 5 * FAST(position, count), 2048, 8192)
    for _ in range(3):
        pace.observe(1, FAST(0, 1))
    assert pace.seconds(1) < 1.1 * FAST(0, 1)


def test_slices_shrink_when_steps_come_near_the_watchdog():
    pace = Pace.measure(FAST, 2048, 8192)
    for _ in range(20):
        count = pace.budget(0).slice(0, 8000, 0, 0)
        pace.observe(count, count / 1000)
    assert count / 1000 < 1


@pytest.mark.parametrize(
    ("device_type", "free", "ram", "context", "tokens"),
    [
        ("discrete", 80, 8, 0, 4 * 32768),  # all that the slots can use
        ("discrete", 8, 64, 0, 16384 - 64),  # leaves 1 GiB
        ("integrated", 30, 8, 0, 8192 - 64),  # leaves a quarter of the RAM
        ("discrete", 6, 64, 0, 4032),  # the margin gives way
        ("discrete", 8, 64, 20_001, 20_032),
    ],
)
def test_pool_size(device_type, free, ram, context, tokens):
    usable = usable_memory(device_type, free * GIB, ram * GIB)
    assert pool_pages(context, 4, 32768, 8 * MIB, 5 * GIB, usable) * 64 == tokens


def test_out_of_memory_says_what_is_needed_what_is_free_and_what_to_lower():
    with pytest.raises(OutOfDeviceMemoryError, match=r"9224 MiB is needed .* 8192 MiB is free; lower -c to 24512"):
        pool_pages(32768, 4, 32768, 8 * MIB, 5 * GIB, (8 * GIB, 7 * GIB))
    with pytest.raises(OutOfDeviceMemoryError, match="smaller model"):
        pool_pages(0, 4, 32768, 8 * MIB, 5 * GIB, (4 * GIB, 3 * GIB))


@pytest.mark.parametrize("size", [1, 3, 64])
def test_the_window_counts_what_is_in_it(size):
    rng, window = random.Random(size), Window(size)
    tokens = rng.choices(range(9), k=20)
    for _ in range(60):
        position = len(tokens) + rng.choice([0, 1])  # the last token may be unread
        window.move(tokens, position)
        assert window.counts == Counter(tokens[max(position - size, 0) :])
        tokens += rng.choices(range(9), k=rng.choice([1, 1, 6]))


def test_a_window_never_outgrows_the_room_made_at_start_up():
    tokens, window = [*range(MOST_PENALISED + 100), 200], Window(10**6)
    window.move(tokens, len(tokens))
    assert window.counts == Counter(tokens[100:])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("abcx abcy bcz abc", {}, {"x": -2 * 3.0, "y": -2 * 3.0**2, "z": -2.0}),
        ("abcx abcy bcz abc", {"dry_penalty_last_n": 8}, {"z": -2.0}),
        ("abcx abcy bcz abc", {"dry_allowed_length": 4}, {"y": -2.0}),
        ("a:bcx a:bc", {}, {"x": -2.0}),
        ("ab: ab", {}, {}),
        ("a--bcx a--bc", {"dry_sequence_breakers": ("--",)}, {"x": -2 * 3.0}),
    ],
)
def test_dry(text, options, expected):
    sampling = Sampling(dry_multiplier=2.0, dry_base=3.0, **options)
    found = dry_penalties(array("i", map(ord, text)), sampling, lambda token: bytes([token]))
    assert {chr(token): value for token, value in found.items()} == pytest.approx(expected)


def drafts_for(texts, token_cost=0.08):
    """Drafts after the last token of each text, the last thirty of which arrive one by one."""
    speculator = Speculator(Scheduler(256, 64, 96), 15, token_cost, lookup=True)
    streams = [Stream(Request(0, list(text[:-30])), 4096) for text in texts]
    for at in range(-30, 0):
        foreseen = speculator.needs_last_tokens(streams)
        for stream, text in zip(streams, texts, strict=True):
            stream.tokens.append(text[at])
    drafts = speculator.draft(streams, None)
    assert foreseen or not drafts
    return [list(drafts.get(stream, [])) for stream in streams]


def test_lookup_drafts_grow_with_success_and_shrink_with_load_and_cost():
    source, novel = list(range(55_290, 55_390)), list(range(200, 240))
    assert drafts_for([source + novel]) == [[]]
    (timid,), (bold,) = drafts_for([source + novel + source[:4]]), drafts_for([source + source[:40]])
    assert timid == source[4:6] and bold == source[40:55]
    assert 0 < len(drafts_for([source + source[:40]], token_cost=0.5)[0]) < 15
    assert sum(map(len, drafts_for([source + source[:40]] * 8))) == WIDEST_STEP - 8
    assert not any(drafts_for([source + source[:40]] * WIDEST_STEP))
