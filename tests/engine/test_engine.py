"""The whole engine on a tiny model. Whatever it does to save work must leave the answers alone, to the bit."""

import queue
import random
import re
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGUFReader

from pumice.dispatcher.attention_work import WorkPlan
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.verdicts import DeviceRecord
from pumice.engine import process
from pumice.engine.engine import Engine
from pumice.engine.pacing import Pace
from pumice.engine.protocol import GREEDY, EngineSettings, Request, Sampling
from pumice.errors import OutOfDeviceMemoryError, PumiceError
from pumice.models import prefixes
from pumice.models.sources import open_checkpoint
from pumice.text import matcher
from pumice.text.grammar import gbnf_grammar
from pumice.text.tokenizer import Tokenizer

SEEDED = Sampling(seed=5)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    @property
    def last(self):
        return self.outputs[-1]


def run(engine, *requests, between=lambda: None):
    answers = [Answer() for _ in requests]
    for index, request in enumerate(requests):
        engine.add(replace(request, id=index))
    while engine.busy:
        for output in engine.step():
            answers[output.id].tokens += output.tokens
            answers[output.id].logprobs += output.logprobs or []
            answers[output.id].outputs.append(output)
        between()
    assert engine.stats().pages_in_use == 0
    return answers


def ask(length, seed=0, sampling=SEEDED, max_tokens=12, **options):
    prompt = random.Random(seed).choices(range(256), k=length)
    return Request(0, prompt, sampling, max_tokens, **{"cache_prompt": False, "logprobs": 0} | options)


def assert_same(found, expected, tolerance=0):
    assert found.tokens == expected.tokens and found.last.finish == expected.last.finish
    values = [[each.logprob for each in answer.logprobs] for answer in (found, expected)]
    np.testing.assert_allclose(*values, rtol=0, atol=tolerance)


def open_engine(model, **settings):
    usual = {"context": 512, "slots": 8, "batch": 64, "ngram": False, "deterministic": True}
    return closing(Engine(EngineSettings(str(model), **usual | settings)))


@pytest.fixture(scope="module")
def engine(tiny_model):
    with open_engine(tiny_model) as engine:
        yield engine


@pytest.fixture(scope="module")
def drafting(tiny_model):
    """Its draft model is the model itself, which guesses right unless the request steers."""
    with open_engine(tiny_model, ngram=True, draft_model=str(tiny_model)) as engine:
        engine.speculator.use_model(engine.speculator.model, cost=0.0)
        yield engine


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(open_checkpoint(tiny_model).metadata)


@pytest.fixture
def poisoned_model(tiny_model, tmp_path):
    """The embedding of token 400 is NaN."""
    path = shutil.copy(tiny_model, tmp_path)
    embeddings = next(each for each in GGUFReader(path, "r+").tensors if each.name == "token_embd.weight")
    embeddings.data[400] = np.nan
    return path


def test_eight_at_once_match_their_solo_runs(engine):
    requests = [ask(3 + 6 * index, index, [GREEDY, SEEDED][index % 2], 6 + index) for index in range(8)]
    for request, together in zip(requests, run(engine, *requests), strict=True):
        assert len(together.tokens) == request.max_tokens
        assert_same(together, *run(engine, request))


def test_kernels_built_on_first_use_give_the_same_answers(engine, tiny_model):
    requests = [ask(3, 1), ask(70, 2)]
    with open_engine(tiny_model, build_ahead=False) as late:
        for request in requests:
            assert_same(*run(late, request), *run(engine, request))


def test_a_later_start_loads_its_pipelines_as_it_needs_them(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    rules = tmp_path / "rules.yaml"
    rules.write_text("version: 1\nrules: [{id: own, when: {op: norm}, set: {workgroup: 64}, evidence: {reasoned: a}}]")

    def start(**options):
        """Its pipelines when it is ready and once it has recorded every step, its memory, and an answer."""
        with open_engine(tiny_model, slots=2, batch=8, **options) as engine:
            built, memory = len(engine.dispatcher._pipelines), engine.dispatcher.gpu.memory.device_bytes
            ops = engine.ops
            while engine.record_another():
                pass
            assert set(engine.dispatcher.ops) == set(ops)
            assert engine.dispatcher.gpu.memory.device_bytes == memory
            return built, len(engine.dispatcher._pipelines), run(engine, ask(20, 1))[0]

    ready, needed, first = start()
    assert ready == needed
    with monkeypatch.context() as patch:
        patch.setattr(DeviceRecord, "save_verdict", lambda *_: pytest.fail("a request could wait for this check"))
        ready, later_needed, later = start()
    assert ready < later_needed <= needed
    assert_same(first, later)
    assert start(rule_files=(str(rules),))[0] == needed
    next(tmp_path.rglob("pipelines.bin")).write_bytes(b"damaged")
    assert start()[0] == needed


def test_a_start_builds_the_pipelines_that_the_saved_cache_has_lost(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))

    def builds():
        stages = set()
        settings = EngineSettings(str(tiny_model), context=512, slots=1, batch=8)
        Engine(settings, lambda what, _: stages.add(what)).close()
        return "Building kernels" in stages

    with closing(Dispatcher()) as other_server:
        assert builds() and not builds()
        other_server.save_pipelines()
    assert builds() and not builds()
    next(tmp_path.rglob("pipelines.bin")).write_bytes(b"damaged")
    assert builds() and not builds()


def test_streams_that_read_shared_pages_together_answer_as_they_do_alone(tiny_model, monkeypatch):
    """Two families that arrive in turns, and a stranger. The tokens are forced, lest rounding part the runs."""
    starts = [ask(140, 1).prompt, ask(200, 2).prompt] * 4 + [[]]
    requests = [ask(3 + 9 * n, 10 + n, replace(GREEDY, logit_bias=((n, 100.0),)), 14) for n in range(len(starts))]
    requests = [replace(each, prompt=start + each.prompt) for each, start in zip(requests, starts, strict=True)]
    found, prefix_items = [], WorkPlan.prefix_items
    monkeypatch.setattr(prefixes, "LEAST_SAVED_KEYS", 100)
    monkeypatch.setattr(WorkPlan, "prefix_items", lambda *given: found.append(given[2]) or prefix_items(*given))
    with open_engine(tiny_model, deterministic=False, context=2048, slots=9, batch=256) as engine:
        together = run(engine, *(replace(request, cache_prompt=True) for request in requests))
        assert [(4, 128), (4, 192)] in [sorted((len(streams), keys) for streams, keys in step) for step in found]
        for request, answer in zip(requests, together, strict=True):
            assert_same(answer, *run(engine, request), tolerance=0.005)


def test_kernel_times_count_a_shared_prefix_once(tiny_model, monkeypatch):
    monkeypatch.setattr(prefixes, "LEAST_SAVED_KEYS", 100)
    starts, reads = [ask(128, 1).prompt, ask(192, 2).prompt] * 4, []
    requests = [replace(ask(0, cache_prompt=True), prompt=[*start, 300 + n]) for n, start in enumerate(starts)]

    def look():
        if (times := engine.kernel_times())["width"] == 8:
            reads.append({each["label"]: each["bytes"] for each in times["kernels"]})

    with open_engine(tiny_model, deterministic=False, context=2048, batch=256) as engine:
        run(engine, *requests, between=look)
    key_bytes = 2 * 2 * 2 * 64 * 2  # layers, keys and values, heads, their size, halves
    assert reads[0]["prefix attention"] == (128 + 192) * key_bytes
    assert 8 * key_bytes <= reads[0]["attention"] <= 8 * 12 * key_bytes


def test_eight_at_once_are_close_to_their_solo_runs_by_default(tiny_model):
    """Kernels differ by width here, so the tokens are forced, lest rounding part the runs."""
    requests = [ask(3 + 6 * n, n, replace(GREEDY, logit_bias=((n, 100.0),)), 6 + n) for n in range(8)]
    with open_engine(tiny_model, deterministic=False) as engine:
        for request, together in zip(requests, run(engine, *requests), strict=True):
            assert_same(together, *run(engine, request), tolerance=0.05)


def test_cached_runs_match_cold_ones(engine):
    first = ask(100, 1, cache_prompt=True)
    (answer,) = run(engine, first)
    prompts = [first.prompt + answer.tokens + [1, 2, 3], [*first.prompt[:70], 300, 301], first.prompt[:20]]
    for prompt, cached in zip(prompts, [111, 70, 19], strict=True):
        warm, cold = (run(engine, replace(first, prompt=prompt, cache_prompt=reuse))[0] for reuse in (True, False))
        assert (warm.outputs[0].usage.cached_tokens, cold.last.usage.cached_tokens) == (cached, 0)
        assert_same(warm, cold)


def test_a_full_pool_pauses_and_resumes(engine):
    requests = [ask(120, seed, replace(SEEDED, repeat_penalty=1.2), 30) for seed in range(4)]
    pauses = engine.stats().pauses
    answers = run(engine, *requests)
    assert engine.stats().pauses > pauses
    for request, answer in zip(requests, answers, strict=True):
        assert_same(answer, *run(engine, request))


def test_limits_and_stop_tokens(engine):
    (free,) = run(engine, ask(9))
    stop = (free.tokens[4],)
    stopped, ignoring, empty = run(
        engine,
        ask(9, stop_tokens=stop),
        ask(9, sampling=replace(SEEDED, ignore_eos=True), stop_tokens=stop),
        ask(9, max_tokens=0),
    )
    assert (stopped.tokens, stopped.last.finish) == (free.tokens[: free.tokens.index(*stop) + 1], "stop")
    assert len(ignoring.tokens) == 12 and stop[0] not in ignoring.tokens
    assert (empty.tokens, empty.last.finish) == ([], "length")
    (cut,) = run(engine, ask(engine.info.context - 3, max_tokens=None))
    assert (len(cut.tokens), cut.last.finish) == (3, "length")


def test_penalties_follow_from_the_reported_logprobs(engine):
    request = ask(30, sampling=replace(GREEDY, presence_penalty=0.3, frequency_penalty=0.2, repeat_last_n=40))
    (answer,) = run(engine, replace(request, max_tokens=40, logprobs=20))
    history = list(request.prompt)
    for token, logprobs in zip(answer.tokens, answer.logprobs, strict=True):
        counts = Counter(history[-40:])
        scores = {each: value - 0.3 * (each in counts) - 0.2 * counts[each] for each, value in logprobs.top}
        assert token == max(scores, key=scores.get)
        assert logprobs.logprob == pytest.approx(dict(logprobs.top)[token], abs=1e-4)
        history.append(token)


def test_prompt_logprobs_match_those_of_generating(engine):
    request = ask(10, max_tokens=90, cache_prompt=True)
    (generated,) = run(engine, request)
    (echoed,) = run(engine, replace(request, prompt=request.prompt + generated.tokens, prompt_logprobs=True))
    scored = [each.logprob for each in echoed.outputs[0].prompt_logprobs]
    assert scored[9:] == [each.logprob for each in generated.logprobs]


def test_a_grammar_binds_its_request_alone(engine, tokenizer):
    grammar, ends = gbnf_grammar('root ::= ("red " | "green "){2,5}', tokenizer), tuple(tokenizer.end_of_generation)
    bound, free, bad = run(
        engine, ask(5, max_tokens=200, grammar=grammar, stop_tokens=ends), ask(7, max_tokens=40), ask(5, grammar="{")
    )
    assert bound.last.finish == "stop" and re.fullmatch("(red |green ){2,5}", tokenizer.decode(bound.tokens[:-1]))
    assert_same(free, *run(engine, ask(7, max_tokens=40)))
    assert bad.last.bad_request and "grammar" in bad.last.error


def test_requests_allocate_nothing_on_the_device(drafting, tokenizer, monkeypatch):
    monkeypatch.setattr(type(drafting.dispatcher.gpu.memory), "allocate", None)
    steered = replace(SEEDED, repeat_penalty=1.1, repeat_last_n=-1, dry_multiplier=1.0, logit_bias=((3, 1.0),))
    requests = [ask(150, 1, steered), ask(70, 2, prompt_logprobs=True, logprobs=20), ask(90, 3, cache_prompt=True)]
    requests += [ask(90, 3, cache_prompt=True), ask(5, grammar=gbnf_grammar("root ::= [a-c]{40}", tokenizer))]
    assert [answer.last.finish for answer in run(drafting, *requests)] == ["length"] * 5


def test_an_idle_engine_records_every_step_before_a_request_needs_it(tiny_model):
    link = SimpleNamespace(inbox=SimpleNamespace(empty=lambda: True, get=lambda timeout: None))
    with open_engine(tiny_model) as engine:
        process.next_message(engine, link)
        recorded = dict(engine.runner.forward._recordings)
        answers = run(engine, *(ask(1 + 13 * index, index, max_tokens=2 + index) for index in range(8)))
        assert [len(answer.tokens) for answer in answers] == list(range(2, 10))
        assert engine.runner.forward._recordings == recorded


def test_a_quiet_engine_prepares_for_grammars(engine, monkeypatch):
    link = SimpleNamespace(inbox=queue.SimpleQueue(), unsent=b"")
    monkeypatch.setattr(process, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(matcher, "Matchers", lambda *_: link.inbox.put(None))
    monkeypatch.setitem(vars(engine), "_matchers", None)  # so that the real one is put back
    del engine._matchers
    assert not process.obey(engine, link)


def test_drafts_change_no_answer(engine, drafting, tokenizer):
    few = tuple((token, 30.0) for token in (65, 66))  # so that the text repeats itself, and lookup drafts too
    grammar = gbnf_grammar('root ::= ("AAAAAAA" "B"?)+', tokenizer)
    requests = [
        ask(50, 1, GREEDY, 30),
        ask(50, 2, SEEDED, 30),
        ask(9, 3, replace(SEEDED, logit_bias=few, frequency_penalty=0.1, repeat_last_n=8), 60),
        ask(9, 4, replace(SEEDED, logit_bias=few, dry_multiplier=0.02), 60),
        ask(9, 5, replace(SEEDED, logit_bias=few), 60, grammar=grammar),
    ]
    expected = run(engine, *requests)
    for request, plain in zip(requests, expected, strict=True):
        (answer,) = run(drafting, request)
        assert_same(answer, plain)
        assert answer.last.usage.drafted_tokens > 0
    assert drafting.stats().drafted_tokens > drafting.stats().accepted_tokens > 40
    for answer, plain in zip(run(drafting, *requests), expected, strict=True):
        assert_same(answer, plain)


def test_drafts_leave_the_distribution_alone(engine, drafting):
    """Different seeds on the two sides, so only the statistics can agree."""
    sampling = replace(SEEDED, top_k=3, top_p=1.0, temperature=2.0, logit_bias=((65, 30.0), (66, 30.0), (67, 30.0)))
    counts = []
    for side, each in enumerate((engine, drafting)):
        requests = [Request(0, [65, 66] * 12, replace(sampling, seed=2 * seed + side), 5) for seed in range(64)]
        drafted = each.stats().drafted_tokens
        counts.append(Counter(pair for request in requests for pair in enumerate(run(each, request)[0].tokens)))
    assert drafting.stats().drafted_tokens > drafted + 50
    cells = counts[0] + counts[1]
    assert sum((counts[0][cell] - counts[1][cell]) ** 2 / total for cell, total in cells.items()) < 30  # p = 0.001


def test_a_lone_request_is_drafted_alike_however_the_steps_are_timed(tiny_model):
    request = ask(9, 3, replace(SEEDED, logit_bias=((65, 30.0), (66, 30.0)), temperature=0.3), 80)
    with open_engine(tiny_model, ngram=True) as engine:
        (hurried,) = run(engine, request)
        (unhurried,) = run(engine, request, between=engine.runner.wait)
    assert hurried.last.usage.accepted_tokens > 0
    assert [output.tokens for output in hurried.outputs] == [output.tokens for output in unhurried.outputs]


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_cancelling_frees_the_slot_at_once(engine, steps):
    engine.add(ask(200, max_tokens=200))
    for _ in range(steps):
        engine.step()
    assert engine.cancel(0).prompt_tokens == 200 and engine.cancel(0) is None
    stats = engine.stats()
    assert (stats.slots, stats.waiting, stats.pages_in_use) == ([], 0, 0)
    assert_same(*run(engine, ask(9)), *run(engine, ask(9)))


def test_logits_that_are_not_finite_end_one_request(poisoned_model):
    poisoned = replace(ask(70, cache_prompt=True), prompt=[*ask(70).prompt, 400, 1])
    sound = ask(70, sampling=replace(SEEDED, logit_bias=((400, -np.inf),)), max_tokens=30, cache_prompt=True)
    with open_engine(poisoned_model) as engine:
        failed, neighbour = run(engine, poisoned, replace(sound, cache_salt="neighbour"))
        assert (failed.tokens, failed.last.finish, failed.last.bad_request) == ([], "error", False)
        assert "pumice check" in failed.last.error
        (later,) = run(engine, sound)
    assert later.last.usage.cached_tokens == 0
    assert_same(later, neighbour)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (ask(0), "empty"),
        (ask(513), "513 tokens"),
        (Request(0, [1, 512]), "prompt has a token id"),
        (ask(3, sampling=Sampling(logit_bias=((-1, 1.0),))), "logit_bias"),
        (ask(3, sampling=Sampling(temperature=np.nan)), "finite"),
        (ask(3, sampling=Sampling(logit_bias=tuple((token, -np.inf) for token in range(512)))), "no token"),
    ],
)
def test_bad_requests(engine, request_, cause):
    (answer,) = run(engine, request_)
    assert answer.last.finish == "error" and answer.last.bad_request and cause in answer.last.error


def test_timing_kernels_disturbs_no_stream(engine, capsys, monkeypatch):
    times, request = [], ask(60, max_tokens=8)
    (plain,) = run(engine, request)
    monkeypatch.setattr(engine.dispatcher, "switches", replace(engine.dispatcher.switches, perf_logger=True))
    assert_same(*run(engine, request, between=lambda: times.append(engine.kernel_times())), plain)
    logged = capsys.readouterr().err
    assert logged.startswith("----------------\nVulkan Timings:\n") and re.search(r"\nTotal time: \S+ us\.\n$", logged)
    assert re.search(r"\nMUL_MAT f16 m=512 n=64 k=256: 2 x \S+ us = \S+ us \(\S+ GFLOPS/s\)\n", logged)
    assert times[-1]["bandwidth"] > 0
    head = next(each for each in times[-1]["kernels"] if each["label"] == "head")
    assert head["microseconds"] > 0 and head["bytes"] > 0 and head["rules"]


def test_slices_by_measured_speed_change_no_answer(engine, monkeypatch):
    requests = [ask(5, max_tokens=20), ask(150, 1)]
    expected = run(engine, *requests)
    monkeypatch.setattr(engine, "pace", Pace.measure(engine.runner.time_slice, 64, engine.info.context))
    for answer, plain in zip(run(engine, *requests), expected, strict=True):
        assert_same(answer, plain)


def test_buffers_keep_within_the_allocation_limit(engine, make_model, tiny_model, monkeypatch):
    monkeypatch.setenv("GGML_VK_FORCE_MAX_ALLOCATION_SIZE", str(16 << 20))
    with pytest.raises(OutOfDeviceMemoryError, match="lower -c to 65472"):
        open_engine(tiny_model, context=70_000)
    with open_engine(make_model(context=16384), context=0) as limited:
        assert limited.info.pool_tokens == 65472
        assert_same(*run(limited, ask(9)), *run(engine, ask(9)))


def test_a_pool_that_cannot_fit_is_refused(tiny_model):
    with pytest.raises(OutOfDeviceMemoryError, match=r"is needed .* is free; lower -c"):
        open_engine(tiny_model, context=1 << 32)


def test_a_draft_model_may_have_a_shorter_context(engine, tiny_model, make_model):
    with open_engine(tiny_model, draft_model=str(make_model(context=64))) as drafting:
        drafting.speculator.use_model(drafting.speculator.model, cost=0.0)
        requests = [ask(50, max_tokens=20), ask(200, max_tokens=3)]
        for answer, plain in zip(run(drafting, *requests), run(engine, *requests), strict=True):
            assert_same(answer, plain)
        assert drafting.stats().accepted_tokens > 0


def test_a_draft_model_needs_the_same_vocabulary(tiny_model, make_model):
    with pytest.raises(PumiceError, match="vocabulary"):
        open_engine(tiny_model, draft_model=str(make_model(vocabulary=2048)))
