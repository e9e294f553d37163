"""explain, devices, check and bench ops, as typed."""

import json
import logging
import os
import subprocess
import sys

import pytest

from pumice.cli.bench_ops import cliffs
from pumice.cli.main import main
from pumice.dispatcher.checks import CHECKS
from pumice.errors import PumiceError
from pumice.heuristics import Overrides, load_profile
from pumice.heuristics.report import select_report


@pytest.fixture
def pumice(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(each) for each in arguments])
        assert stopped.value.code == status, caplog.text
        return capsys.readouterr().out + (caplog.text if status else "")

    return run


def test_one_op_is_explained_with_no_driver():
    command = "explain --profile strix-halo --op mul_mat --type Q8_0 --shape 10240,7,2560 --json"
    environment = {**os.environ, "VK_DRIVER_FILES": "absent.json", "GGML_VK_NO_SPLIT": "1"}
    run = subprocess.run(
        [sys.executable, "-m", "pumice", *command.split()], env=environment, capture_output=True, check=True
    )
    answer = json.loads(run.stdout)
    assert {"rdna3.5-chunks-4-2-1", "rdna3.5-q8_0-pair-off-int-dot"} <= set(answer["rules"])
    assert [each["columns"] for each in answer["dispatches"]] == [4, 2, 1]
    assert {(each["kernel"], each["family"], each["reduction"]) for each in answer["dispatches"]} == {
        ("matvec_float", "fp32", "subgroup")
    }
    assert all(each["workgroup"] > 0 for each in answer["dispatches"])
    assert b"nearest known name is GGML_VK_MMV_NO_SPLIT" in run.stderr


def test_a_model_is_explained(pumice, make_model):
    text = pumice("explain", "--profile", "strix-halo", "-m", make_model("tiny", "Q4_K_M"), "-n", 5, "-n", 512)
    for expected in (
        "ffn_gate_up: mul_mat q4_k m=1024 k=256",
        "in chunks 2+2+1",
        "rules/amd.yaml:",
        "lacks coopmat2",
        "flash_attn",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ([], "expected an object"),
        ({"type": "q8_0", "shape": [1, 2]}, "must be M,N,K"),
        ({"type": "q8_0", "shape": [1, 0, 2]}, "from 1 to"),
        ({"type": "q8_0", "shape": [1, 2.5, True]}, "whole numbers"),
        ({"type": ["q8"], "shape": "1,2,3"}, "unknown type"),
        ({"shape": "1,2,3"}, "type is missing"),
        ({"shapes": "1,2,3"}, "did you mean 'shape'"),
        ({"type": "q8_0", "shape": "1,2,3", "profile": __file__}, "unknown profile"),
    ],
)
def test_a_bad_question_to_the_server(request_, message):
    with pytest.raises(PumiceError, match=message):
        select_report(load_profile("rx-470"), Overrides(), request_)


def test_a_saved_profile_explains_as_the_device_does(pumice, tmp_path):
    saved, op = tmp_path / "mine.yaml", ("--type", "q4_0", "--shape", "4096,9,4096", "--json")
    assert "ggml_vulkan: 0 = " in pumice("devices", "--save", saved)
    assert pumice("explain", "--profile", saved, *op) == pumice("explain", *op)
    assert "File exists" in pumice("devices", "--save", saved, status=1)


def test_check_passes_right_kernels_and_names_wrong_ones(pumice, monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    assert "2 of 2 pipelines pass" in pumice("check", "--kernel", "copy_tiled")
    monkeypatch.setitem(CHECKS, "copy", lambda *_: 50.0)
    assert "FAILED copy f16" in pumice("check", "--kernel", "copy_tiled", status=1)


def test_tune_keeps_off_a_users_file(pumice, tiny_model, tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("rules: []")
    assert "will not be overwritten" in pumice("tune", "-m", tiny_model, "-o", mine, status=1)
    assert mine.read_text() == "rules: []"


def test_bench_ops_has_a_row_for_each_op(pumice, tiny_model):
    rows = json.loads(pumice("bench", "ops", "-m", tiny_model, "-n", "2", "--json"))
    assert [row["op"] for row in rows] == ["attn_qkv", "attention", "attn_output", "ffn_gate_up", "ffn_down", "head"]
    assert all(row["n"] == 2 and row["us"] > 0 for row in rows)


def test_cliffs():
    assert cliffs({1: 10, 2: 11, 3: 12, 4: 20}) == {4: "cliff: a token costs more than at n=3"}
    assert cliffs({1: 122, 2: 127, 3: 734, 4: 129}) == {3: "cliff: slower than n=4"}
    assert cliffs({1: 10, 2: 20, 3: 30}) == {}
