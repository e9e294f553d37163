"""The commands, as typed. Nothing here asserts a speed."""

import json
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pumice.bench.timing import Timer, Workload
from pumice.cli.main import run_with_typer
from pumice.engine.engine import Engine
from pumice.engine.protocol import EngineSettings, Request
from pumice.errors import PumiceError
from pumice.models.sources import open_checkpoint
from pumice.text.tokenizer import Tokenizer

TEXT = "pumice is a rock so full of holes that it floats, and whole rafts of it have drifted across oceans. " * 2


@pytest.fixture
def pumice(capsys):
    def run(command, *arguments):
        assert run_with_typer(command, [str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    return run


def test_bench_prints_llama_benchs_table(pumice, tiny_model):
    lines = pumice("bench", "-m", tiny_model, "-p", 8, "-n", 2, "-d", "0,16", "-r", 2, "-fa", 1).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert header == ["model", "size", "params", "backend", "ngl", "test", "t/s"]
    assert [row[5] for row in rows] == ["pp8", "tg2", "pp8 @ d16", "tg2 @ d16"]
    assert all(row[2] == "1.44 M" and float(row[6].split("±")[0]) > 0 for row in rows)


def test_batched_and_sweep_count_every_slots_tokens(pumice, tiny_model):
    rows = json.loads(pumice("bench", "batched", "-m", tiny_model, "-npp", 8, "-ntg", 4, "-npl", "1-2", "--json"))
    assert [(row["B"], row["N_KV"]) for row in rows] == [(1, 12), (2, 24)]
    assert rows[1]["S_TG t/s"] * rows[1]["T_TG s"] == pytest.approx(8, rel=0.1)
    rows = json.loads(pumice("bench", "sweep", "-m", tiny_model, "-p", 8, "-n", 2, "-d", 16, "--json"))
    assert [row["N_KV"] for row in rows] == [0, 8, 16]


def test_timed_tokens_are_computed_and_the_rest_are_not(tiny_model):
    workload = Workload(prompt=8, generate=5, depth=64, slots=2)
    with closing(Timer(EngineSettings(str(tiny_model), batch=16), [workload])) as timer:
        timer.time(workload)
        before = timer.engine.stats()
        timer.time(workload)
        after = timer.engine.stats()
        # One token to find the history in the cache, then each slot's prompt and the first of its decode steps.
        assert after.prompt_tokens - before.prompt_tokens == 1 + 2 * (8 + 1)
        assert after.generated_tokens - before.generated_tokens == 1 + 2 * (1 + 5)
        prompts = timer.prompts(workload)
        timer.prompts = lambda _: prompts
        timer.time(replace(workload, generate=0))
        with pytest.raises(PumiceError, match="did not do all of the work"):
            timer.time(replace(workload, generate=0))


def test_perplexity_scores_the_second_half_of_each_chunk(pumice, tiny_model, make_model, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig")
    tokens = Tokenizer(open_checkpoint(tiny_model).metadata).encode(TEXT)
    logprobs = []
    with closing(Engine(EngineSettings(str(tiny_model), context=64, slots=1, batch=48))) as engine:
        for start in (0, 48):
            engine.add(Request(start, tokens[start : start + 48], max_tokens=0, logprobs=0, prompt_logprobs=True))
        while engine.busy:
            logprobs += [each.logprob for output in engine.step() for each in (output.prompt_logprobs or [])[24:]]
    flags = ["-f", tmp_path / "text", "-c", 48, "--chunks", 2, "--json"]
    found = json.loads(pumice("perplexity", "-m", make_model(seed=1), "--reference", tiny_model, *flags))
    assert found["tokens"] == len(logprobs) == 46
    assert found["reference perplexity"] == pytest.approx(math.exp(-np.mean(logprobs)), rel=0.01)
    assert found["mean KL"] > 1 and found["same top token"] < 0.2  # the two models have nothing in common


def test_bad_arguments_get_a_message(pumice, tiny_model, make_model, tmp_path):
    (tmp_path / "short").write_text("short")
    (tmp_path / "latin").write_bytes(b"caf\xe9")
    perplexity = ["perplexity", "-m", tiny_model, "-f"]
    for arguments, message in [
        (["bench"], "name one model"),
        (["bench", "-m", tiny_model, "-p", 0, "-n", 0], "nothing to measure"),
        (["bench", "synth", "tiny", "F16", tiny_model], "exists already"),
        (["bench", "synth", "tiny", "Q9", tmp_path / "new"], "unknown quantisation mix"),
        (["bench", "compare", "-m", tiny_model, "--peer", tmp_path], "no llama-server"),
        ([*perplexity, tmp_path / "short"], "fewer than one chunk"),
        ([*perplexity, tmp_path / "latin"], "not UTF-8"),
        ([*perplexity, tmp_path / "short", "--reference", make_model(vocabulary=320)], "another vocabulary"),
    ]:
        with pytest.raises(PumiceError, match=message):
            pumice(*arguments)
