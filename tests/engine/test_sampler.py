"""The sampling kernels against NumPy."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pumice.dispatcher.checks.sampling import kept, reference_draw
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.engine.protocol import GREEDY, Sampling
from pumice.engine.sampler import Logits, Rows, Sampler, pack_settings
from pumice.gpu.transfer import Transfer
from pumice.kernels.kernel import round_up
from pumice.kernels.sampling import ALL_BANNED, CHUNKS, NOT_FINITE
from pumice.models.span import LAST_SAMPLED

ROWS = 64
OPEN = Sampling(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=7)
SETTINGS = {
    "usual": Sampling(seed=7),
    "temperature": replace(OPEN, temperature=1.5),
    "top_k": replace(OPEN, top_k=5, temperature=3.0),
    "large_top_k": replace(OPEN, top_k=700, top_p=0.9, temperature=5.0),
    "huge_top_k": replace(OPEN, top_k=2900, temperature=50.0),
    "top_p": replace(OPEN, top_p=0.3, temperature=4.0),
    "wide_top_p": replace(OPEN, top_p=0.97, temperature=9.0),
    "min_p": replace(OPEN, min_p=0.1, temperature=4.0),
    "wide_min_p": replace(OPEN, min_p=1e-4, temperature=9.0),
    "top_k_with_min_p": replace(OPEN, top_k=200, top_p=0.6, min_p=0.02, temperature=4.0),
}


class Bench:
    def __init__(self, dispatcher, vocabulary):
        gpu = dispatcher.gpu
        self.vocabulary, self.stride = vocabulary, round_up(vocabulary, 16)
        self.transfer = Transfer(gpu, 1 << 20)
        buffers = gpu.memory.allocate(ROWS * self.stride * 4), gpu.memory.allocate(ROWS * 4)
        self.logits = Logits(buffers[0], ROWS, self.stride, vocabulary, buffers[1])
        self.sampler = Sampler(dispatcher, self.logits)

    def run(self, logits, rows):
        padded = np.full((len(rows.packed), self.stride), np.nan, np.float32)
        padded[:, : self.vocabulary] = logits
        self.transfer.write(self.logits.buffer, padded)
        self.transfer.run(self.sampler.prepare(rows))
        return self.sampler.tokens()

    def sample(self, logits, sampling, positions, top=None):
        rows = Rows(reported=top is not None)
        for position in positions:
            rows.add(pack_settings(sampling, self.vocabulary, top), position)
        return self.run(logits, rows)


@pytest.fixture(scope="module")
def benches():
    with closing(Dispatcher()) as dispatcher:
        yield {vocabulary: Bench(dispatcher, vocabulary) for vocabulary in (50, 3001, 151_937)}


def random_logits(vocabulary, rows=1, spread=2.5):
    return np.random.default_rng(vocabulary).normal(0, spread, (rows, vocabulary)).astype(np.float32)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64))


@pytest.mark.parametrize("vocabulary", [50, 3001, 151_937])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_draw_is_the_one_that_sorting_gives(benches, vocabulary, name):
    sampling, logits = SETTINGS[name], random_logits(vocabulary, 3 if vocabulary > 10_000 else 32)
    settings = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    expected = [reference_draw(row, settings, sampling.seed, position) for position, row in enumerate(logits)]
    assert benches[vocabulary].sample(logits, sampling, range(len(logits))) == expected


@pytest.mark.parametrize(("name", "varied"), [("usual", "seed"), ("usual", "position"), ("temperature", "position")])
def test_draws_follow_the_distribution(benches, name, varied):
    bench, sampling, logits = benches[50], SETTINGS[name], random_logits(50, spread=1.0)
    draws = []
    for start in range(0, 40 * ROWS, ROWS):
        rows = Rows()
        for index in range(start, start + ROWS):
            seed, position = (index, 3) if varied == "seed" else (3, index)
            rows.add(pack_settings(replace(sampling, seed=seed), 50), position)
        draws += bench.run(logits, rows)
    tokens = kept(logits[0], sampling.top_k, sampling.top_p, sampling.min_p)
    expected = np.exp(log_softmax(logits[0, tokens] / sampling.temperature)) * len(draws)
    assert set(draws) <= set(tokens)
    chi_square = ((np.bincount(draws, minlength=50)[tokens] - expected) ** 2 / expected).sum()
    assert chi_square < len(tokens) + 4 * math.sqrt(2 * len(tokens))


def test_tokens_of_one_chunk_are_drawn_independently():
    """Their noise shares a term, which must not show in the odds."""
    tokens, logits = [0, 1, 2, 4 * CHUNKS, 8 * CHUNKS + 3, 77], np.full(12 * CHUNKS, -50.0, np.float32)
    logits[tokens] = np.log(odds := np.array([0.3, 0.05, 0.1, 0.2, 0.15, 0.2]))
    pick = partial(reference_draw, logits, (1.0, 6, 1.0, 0.0), 3)
    counts = np.bincount([tokens.index(pick(position)) for position in range(2000)])
    assert ((counts - 2000 * odds) ** 2 / (2000 * odds)).sum() < 20  # one in a thousand, with five degrees of freedom


@pytest.mark.parametrize("vocabulary", [50, 3001, 151_937])
def test_greedy_takes_the_first_highest(benches, vocabulary):
    logits = random_logits(vocabulary, 4)
    logits[1, -1], logits[2, [31, 7]], logits[3] = 99, 99, -3
    assert benches[vocabulary].sample(logits, GREEDY, range(4)) == logits.argmax(1).tolist()


def test_equal_logits_are_all_possible(benches):
    assert len(set(benches[3001].sample(0.0, Sampling(seed=1), range(32)))) > 28


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(), OPEN])
def test_only_rows_that_are_not_finite_fail(benches, sampling):
    logits = random_logits(3001, 4)
    logits[0, 3000], logits[1, 5], logits[2, 77] = np.nan, np.inf, -np.inf
    *failed, sound = benches[3001].sample(logits, sampling, range(4), top=2)
    assert failed == [NOT_FINITE] * 3 and sound >= 0


@pytest.mark.parametrize(("vocabulary", "top"), [(50, 20), (3001, 0), (3001, 1), (151_937, 20)])
def test_logprobs(benches, vocabulary, top):
    bench, logits = benches[vocabulary], random_logits(vocabulary, 3)
    logits[2] = 1.0
    logits[2, 17] = 2.0
    for row, token in enumerate(bench.sample(logits, Sampling(), range(3), top)):
        found, expected = bench.sampler.logprobs(row, top), log_softmax(logits[row])
        assert found.logprob == pytest.approx(expected[token], abs=1e-4)
        assert [value for _, value in found.top] == pytest.approx(-np.sort(-expected)[:top], abs=1e-4)
        assert [value for _, value in found.top] == pytest.approx([expected[each] for each, _ in found.top], abs=1e-4)
        assert len(dict(found.top)) == top


@pytest.mark.parametrize("unread", [1, 40])
def test_edits_change_the_logits_and_not_the_logprobs(benches, unread):
    bench, logits = benches[3001], random_logits(3001)
    sampling = replace(GREEDY, repeat_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25)
    biases, dry = {40: 50.0, 2: -2e30, 3: -1.0}, {40: -3.0, 9: -2.0}
    counts = {1: 2, 3: 1} | dict.fromkeys(range(100, 3000), 3)
    rows = Rows(reported=True)
    rows.add_steered(pack_settings(sampling, 3001, 0), 0, 5, (biases, counts | {LAST_SAMPLED: 0}, dry))
    bench.transfer.write(bench.logits.last_sampled, np.full(ROWS, unread, np.int32))
    assert bench.run(logits, rows) == [40]

    expected = logits[0].copy()
    expected[list(biases)] += list(biases.values())
    for token, count in (counts | {unread: counts.get(unread, 0) + 1}).items():
        expected[token] = expected[token] * (1.3 if expected[token] <= 0 else 1 / 1.3) - 0.5 - 0.25 * count
    expected[list(dry)] += list(dry.values())
    edited = bench.transfer.read(bench.logits.buffer.part(0, 3001 * 4), np.float32)
    np.testing.assert_allclose(np.delete(edited, 2), np.delete(expected, 2), atol=1e-5)
    assert edited[2] < -1e30
    assert bench.sampler.logprobs(0, 0).logprob == pytest.approx(log_softmax(logits[0])[40], abs=1e-4)
    assert bench.transfer.read(bench.logits.last_sampled, np.int32)[4:7].tolist() == [unread, 40, unread]


def test_every_token_of_every_row_may_be_edited(benches):
    rows = Rows()
    for row in range(32):
        biases = dict.fromkeys(range(3001), -1.0) | {row: 0.0}
        rows.add_steered(pack_settings(GREEDY, 3001), 0, -1, (biases, {}, {}))
    assert benches[3001].run(0.0, rows) == list(range(32))


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(temperature=50, min_p=0), OPEN])
def test_masks(benches, sampling):
    logits, rows = random_logits(3001, 4), Rows()
    allowed = [[3000], [5, 37, 2050], [], None]
    for tokens in allowed:
        bits = np.isin(np.arange(round_up(3001, 32)), tokens or [])
        mask = None if tokens is None else np.packbits(bits, bitorder="little").view(np.uint32)
        rows.add_steered(pack_settings(sampling, 3001), 0, -1, ({}, {}, {}), mask)
    logits[3, 11] = 10_000
    only, few, none, free = benches[3001].run(logits, rows)
    assert (only, none, free) == (3000, ALL_BANNED, 11) and few in allowed[1]
