"""One routine holds every architecture against transformers in fp32, and against llama.cpp on the same GGUF file.

The engine's answers are scored afterwards by transformers, in one pass over the prompt and the tokens it chose.
"""

import random
import shutil
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from architecture_cases import CASES, build
from gguf import GGUFReader

from pumice.engine.engine import Engine
from pumice.engine.protocol import EngineSettings, Request, Sampling
from pumice.models import tracing
from pumice.models.gguf_writer import write_gguf
from pumice.models.rope import with_rope
from pumice.models.sources import open_checkpoint

TOLERANCE = 0.03  # of a log probability: caches, and on GPUs activations, are rounded to fp16
SAMPLING = Sampling(temperature=1.0, seed=3)
FP16_MAX = 65504
# Also run on one device opened twice. The first then has no KV cache, or only layers with a window.
SPLIT = {"qwen35-split": (1, 1), "gpt-oss-split": (1, 1)}


@dataclass
class Answer:
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    usage: object = None


@dataclass
class Subject:
    case: object
    path: object
    reference: torch.nn.Module
    engine: Engine
    shares: tuple

    @torch.no_grad()
    def expected(self, tokens):
        return self.reference(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1).numpy()

    def check(self, *requests):
        """Runs the requests together, and compares each token's likeliest alternatives with the reference."""
        answers = [Answer(request.prompt) for request in requests]
        for index, request in enumerate(requests):
            self.engine.add(replace(request, id=index))
        while self.engine.busy:
            for output in self.engine.step():
                assert output.error is None
                answer = answers[output.id]
                answer.tokens += output.tokens
                answer.logprobs += (output.prompt_logprobs or []) + (output.logprobs or [])
                answer.usage = output.usage or answer.usage
        for request, answer in zip(requests, answers, strict=True):
            assert len(answer.tokens) == request.max_tokens <= len(answer.logprobs)
            expected = self.expected(answer.prompt + answer.tokens)[-len(answer.logprobs) - 1 : -1]
            tokens, found = np.array([each.top for each in answer.logprobs]).transpose(2, 0, 1)
            np.testing.assert_allclose(found, np.take_along_axis(expected, tokens.astype(int), 1), atol=TOLERANCE)
        return answers


def ask(prompt, max_tokens, **options):
    return Request(0, prompt, **{"sampling": SAMPLING, "max_tokens": max_tokens, "logprobs": 20} | options)


def text(length, seed):
    return random.Random(seed).choices(range(256), k=length)


@contextmanager
def open_engine(path, context, shares, repeat_device, **more):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "PADDING", ((1, 1), (32, 32)))  # fewer widths, whose pipelines take most of the time
        if shares:
            repeat_device(patch, len(shares))
        settings = EngineSettings(str(path), context=context, slots=3, batch=32, max_draft=3, tensor_split=shares)
        with closing(Engine(replace(settings, **more))) as engine:
            assert len(engine.runner.forwards) == max(len(shares), 1)
            yield engine


@pytest.fixture(scope="module", params=[*CASES, *SPLIT])
def subject(request, tmp_path_factory, repeat_device):
    case, folder = CASES[request.param.removesuffix("-split")], tmp_path_factory.mktemp("case")
    reference, path, shares = build(case, folder), folder / "model.gguf", SPLIT.get(request.param, ())
    with open_engine(path, 256, shares, repeat_device) as engine:
        yield Subject(case, path, reference, engine, shares)


@contextmanager
def loud_places(model):
    """Yields the largest magnitude at each place in the first layer that the cases make loud."""
    layer, largest = model.model.layers[0], {}
    experts = getattr(layer, "experts", getattr(layer.mlp, "experts", None))

    def watch(patch, place, owner, method, pick):
        original, largest[place] = getattr(owner, method), 0.0

        def watched(*inputs, **options):
            output = original(*inputs, **options)
            largest[place] = max(largest[place], pick(inputs, output).abs().max().item())
            return output

        patch.setattr(owner, method, watched)

    with pytest.MonkeyPatch.context() as patch:
        if hasattr(layer.mlp, "down_proj"):
            watch(patch, "gated", layer.mlp.down_proj, "forward", lambda inputs, _: inputs[0])
        if hasattr(experts, "limit"):  # its gates are clamped
            watch(patch, "attention's result", layer.self_attn.o_proj, "forward", lambda _, output: output)
            watch(patch, "experts' result", experts, "forward", lambda _, output: output)
            watch(patch, "stream", layer, "forward", lambda _, output: output)
        elif experts is not None:
            watch(patch, "gated in experts", experts, "_apply_gate", lambda _, output: output)
        yield largest


def test_a_prompt_in_slices_then_decode(subject):
    with loud_places(subject.reference) as largest:
        (answer,) = subject.check(ask(text(120, 0), 12, prompt_logprobs=True))
    assert len(answer.logprobs) == 119 + 12
    assert min(largest.values()) > FP16_MAX, largest


def test_sequences_in_a_batch(subject):
    subject.check(ask(text(1, 1), 30), ask(text(33, 2), 8), ask(text(70, 3), 12))


def test_prefix_reuse(subject):
    (first,) = subject.check(ask(text(70, 4), 6, boundaries=(40,)))
    for prompt in (first.prompt + first.tokens + text(5, 5), first.prompt[:50] + text(9, 6)):
        (answer,) = subject.check(ask(prompt, 4))
        assert answer.usage.cached_tokens > 0


def test_speculation(subject):
    """With two tokens to choose from, the text repeats itself, and lookup guesses both rightly and wrongly."""
    lopsided = replace(SAMPLING, temperature=10.0, top_k=2, top_p=1.0, min_p=0.0, logit_bias=((5, 80.0), (6, 62.0)))
    (answer,) = subject.check(ask([5] * 40, 50, sampling=lopsided))
    assert answer.usage.drafted_tokens > answer.usage.accepted_tokens > 0


def test_pausing(subject):
    pauses = subject.engine.stats().pauses
    subject.check(*(ask(text(58, seed), 14) for seed in (7, 8, 9)))
    assert subject.engine.stats().pauses > pauses


@pytest.mark.parametrize("subject", ["qwen2"], indirect=True)
def test_flags_stretch_a_model_whose_file_does_not(subject, tmp_path):
    stretched, path = open_checkpoint(subject.path), tmp_path / "short.gguf"
    keys = {key: value for key, value in stretched.metadata.items() if "rope.scaling" not in key}
    write_gguf(replace(stretched, metadata=keys | {"qwen2.context_length": 128}), path)
    unscaled = with_rope(open_checkpoint(path), {"scaling.original_context_length": 999})
    assert unscaled.metadata["qwen2.context_length"] == 128
    with open_engine(path, 1024, (), None, rope=(("scaling.type", "yarn"), ("scaling.factor", 4.0))) as engine:
        assert engine.info.context == 512
        replace(subject, engine=engine).check(ask(text(140, 0), 4))


@pytest.mark.parametrize("subject", ["gemma4-e", "gpt-oss-split"], indirect=True)
def test_sliding_windows_in_a_pool_of_their_own(subject, repeat_device):
    with open_engine(subject.path, 64 * 64, subject.shares, repeat_device) as engine:
        forward, small = engine.runner.forward, replace(subject, engine=engine)
        assert 0 < forward.limits.twins < forward.limits.pages / 2
        # Together these pass through more pages than that pool has.
        for seed in (0, 3):
            answers = small.check(*(ask(text(300 + 30 * index, seed + index), 8) for index in range(3)))
        (again,) = small.check(ask(answers[2].prompt + answers[2].tokens + text(70, 9), 8))
        assert again.usage.cached_tokens == 367
        test_speculation(small)


@pytest.mark.parametrize("subject", ["deepseek2-glm", "deepseek2-lite", "qwen35moe"], indirect=True)
def test_the_fusions_that_only_mat_vec_kernels_have(subject, tmp_path):
    """GPUs decode with those, but lavapipe's own rules never choose them."""
    rules = tmp_path / "rules.yaml"
    rules.write_text("version: 1\nrules: [{id: test, when: {n: 1}, use: matvec_float, evidence: {reasoned: test}}]")
    with open_engine(subject.path, 256, (), None, rule_files=(str(rules),)) as engine:
        replace(subject, engine=engine).check(ask(text(70, 0), 6))


@pytest.mark.skipif(not shutil.which("llama-results"), reason="llama.cpp is not on the PATH")
def test_llama_cpp_reads_the_file_alike(subject, tmp_path):
    """The engine agrees with transformers, so this shows that it reads GGUF's conventions as llama.cpp does."""
    if subject.case.unlike_llama_cpp:
        pytest.skip(f"llama.cpp differs: {subject.case.unlike_llama_cpp}")
    # Its CPU kernels narrow activations to the weights' type, which the loud ones would overflow.
    wide, results = tmp_path / "f32.gguf", tmp_path / "results.gguf"
    subprocess.run(
        ["llama-quantize", "--allow-requantize", subject.path, wide, "F32", "1"], check=True, capture_output=True
    )
    prompt = "".join(random.Random(0).choices("cdefghijklmnopqrstuvwxyz0123456789", k=100))
    options = ["-c", "256", "-t", "1", "-dev", "none", "-fa", "off", "-fit", "off"]
    subprocess.run(["llama-results", "-m", wide, "-p", prompt, "-o", results, *options], check=True)
    tokens, logits = (np.array(tensor.data) for tensor in GGUFReader(results).tensors)
    found = torch.tensor(logits).reshape(len(tokens), -1).log_softmax(-1).numpy()
    np.testing.assert_allclose(found, subject.expected(tokens.tolist()), atol=TOLERANCE)
