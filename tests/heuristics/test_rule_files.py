"""Users' rule files, profiles and switches, as people write them."""

import json
import re

import jsonschema
import pytest
import yaml

from pumice.errors import PumiceError
from pumice.heuristics import (
    SwitchSettings,
    banner,
    load_overrides,
    load_profile,
    profile_names,
    select,
    switch_settings,
    switch_warnings,
)
from pumice.heuristics.devices import profile_text
from pumice.heuristics.documents import CONFIGS
from pumice.heuristics.rule_files import shipped_rules
from pumice.heuristics.saved import read_confirmations, save_confirmations, tuning_path
from pumice.heuristics.schema import SCHEMA_PATH, rule_schema
from pumice.kernels.ops import MatMul

STRIX = load_profile("strix-halo")
OP = MatMul("q4_k", 4096, 3, 4096)
RULE = """version: 1
rules:
  - id: mine
    when: {vendor: amd, device_id: 0x1586, op: mul_mat, type: q4_k, n: 2..4}
    use: matvec_float
    set: {workgroup: 256, reduction: shared}
    chunks: []
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def plan_with(tmp_path):
    def plan(text, op=OP, device=STRIX, **environ):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return select(device, op, load_overrides(device, rule_files=[path], environ=environ))

    return plan


@pytest.mark.parametrize(
    "text",
    [
        RULE,
        RULE.upper(),
        RULE.encode("utf-8-sig"),
        RULE.encode("utf-16"),
        RULE.replace("\n", "\r\n"),
        RULE.replace("0x1586", "5510"),
        RULE.replace("0x1586", "'0x1586'").replace("amd", "0x1002"),
        RULE.replace("2..4", "[2, 3, 4]").replace("256", "0256"),
        RULE.removeprefix("version: 1\nrules:\n"),
    ],
)
def test_spelling_makes_no_difference(plan_with, text):
    plan = plan_with(text)
    (dispatch,) = plan.dispatches
    assert (plan.rules[0], dispatch.kernel.name, dispatch.columns) == ("mine", "matvec_float", 3)
    assert (dispatch.constants["workgroup"], dispatch.constants["reduction"]) == (256, "shared")


@pytest.mark.parametrize(
    ("old", "new", "line", "fix"),
    [
        ("use:", "uses:", 5, "did you mean 'use'"),
        ("matvec_float", "matvec_flaot", 5, "did you mean 'matvec_float'"),
        ("q4_k", "q4_k_m", 4, "did you mean 'q4_k'"),
        ("vendor: amd", "vendor: amdd", 4, "did you mean 'amd'"),
        ("vendor:", "vender:", 4, "did you mean 'vendor'"),
        ("mul_mat", "mulmat", 4, "did you mean 'mul_mat'"),
        ("workgroup", "work_group", 6, "did you mean 'workgroup'"),
        ("shared", "sharde", 6, "did you mean 'shared'"),
        ("2..4", "2-4", 4, "such as 4, 2..8"),
        ("2..4", "4..2", 4, "such as 4, 2..8"),
        ("0x1586", "150e", 4, "0x150e"),
        ("256", "-1", 6, "not a whole number"),
        ("256", "2048", 6, "workgroup 2048 is not in 1..1024"),
        ("use: matvec_float\n    set: {workgroup: 256, reduction: shared}", "set: {workgroup: 2048}", 5, "1..1024"),
        ("256", "100", 6, "not a multiple of 32"),
        ("workgroup: 256", "tile_rows: 4096", 6, "shared memory"),
        ("workgroup: 256", "subgroup_size: 16", 6, "cannot pin subgroups to 16"),
        ("chunks: []", "chunks: [0]", 7, "use 1.."),
        ("chunks: []", "use: matmul_fp32", 7, "given twice"),
        ("chunks: []", "withdraw: fp16", 7, "remove the condition"),
        ("use: matvec_float", "use: attention_scalar", 3, "check `when` against `use`"),
        ("id: mine\n    ", "", 3, "has no id"),
        ("version: 1", "version: 2", 1, "reads version 1"),
        ("    use", "\tuse", 5, "indent with spaces"),
        (RULE, RULE + RULE.partition("rules:\n")[2], 8, "already used on line 3"),
        (RULE, "- id: a\n  skip: rdna3.5-chunk-pairs", 1, "did you mean 'rdna3.5-chunks-pairs'"),
    ],
)
def test_a_mistake_names_file_line_and_fix(plan_with, old, new, line, fix):
    with pytest.raises(PumiceError, match=f"mine.yaml:{line}: .*{re.escape(fix)}") as raised:
        plan_with(RULE.replace(old, new))
    assert "\n" not in str(raised.value)


def test_a_missing_file_is_named():
    with pytest.raises(PumiceError, match=r"cannot read absent\.yaml"):
        load_overrides(STRIX, rule_files=["absent.yaml"])


def test_limits_of_another_device_are_no_mistake(plan_with):
    assert "mine" not in plan_with(RULE.replace("256", "2048"), device=load_profile("rx-9070")).rules


def test_a_switch_beats_a_users_rule_which_beats_a_vendors(plan_with):
    text = "- {id: mine, when: {op: mul_mat}, use: matmul_coopmat1}"
    wide, arc = MatMul("q4_0", 4096, 512, 4096), load_profile("arc-a770")
    assert plan_with(text, wide, arc).kernel.name == "matmul_coopmat1"
    assert plan_with(text, wide, arc, GGML_VK_DISABLE_COOPMAT="1").kernel.name == "matmul_int_dot"


def test_a_rule_forces_coopmat1_through_shared_memory(plan_with):
    text = "- {id: as-amd, use: matmul_coopmat1, set: {matrix_m: 16, matrix_n: 16, matrix_k: 16}}"
    (dispatch,) = plan_with(text, MatMul("q4_k", 4096, 512, 4096), load_profile("h100")).dispatches
    assert dispatch.kernel.name == "matmul_coopmat1"
    assert [dispatch.constants[f"matrix_{axis}"] for axis in "mnk"] == [16, 16, 16]


def test_a_user_can_skip_or_replace_a_shipped_rule(plan_with):
    assert len(plan_with("- {id: whole, skip: rdna3.5-chunks-pairs}").dispatches) == 1
    assert len(plan_with("- {id: rdna3.5-chunks-pairs, when: {n: 3}, chunks: 1}").dispatches) == 3


def test_shipped_rules_have_evidence():
    rules = shipped_rules()
    assert len({rule.id for rule in rules}) == len(rules)
    assert [rule.id for rule in rules if not rule.evidence.startswith(("measured", "inherited", "reasoned"))] == []
    assert {name for rule in rules for name in rule.skip} <= {rule.id for rule in rules}


def test_the_schema_is_current_and_describes_the_shipped_rules():
    schema = json.loads(SCHEMA_PATH.read_text())
    assert schema == json.loads(json.dumps(rule_schema())), "run `python -m pumice.heuristics.schema`"
    for text in (RULE, *(path.read_text() for path in CONFIGS.glob("rules/*.yaml"))):
        jsonschema.validate(yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(RULE.replace("use:", "uses:")), schema)


@pytest.mark.parametrize("name", profile_names())
def test_a_saved_profile_reads_back(name, tmp_path):
    (tmp_path / "saved.yaml").write_text(profile_text(load_profile(name.upper())))
    assert load_profile(tmp_path / "saved.yaml") == load_profile(name)


def test_a_misspelt_profile():
    with pytest.raises(PumiceError, match="did you mean 'strix-halo'"):
        load_profile("strix_halo")


def test_the_banner_is_upstreams():
    assert banner(0, STRIX) == (
        "ggml_vulkan: 0 = Radeon 8060S Graphics (RADV GFX1151) (radv) | uma: 1 | fp16: 1 | bf16: 0 | fp4: 0"
        " | warp size: 64 | shared memory: 65536 | int dot: 1 | matrix cores: KHR_coopmat"
    )


def test_a_dropped_rule_stays_out_on_that_driver_but_not_under_a_profile():
    save_confirmations(STRIX, {"rdna3.5-chunks-pairs": False})
    assert len(select(STRIX, OP, load_overrides(STRIX)).dispatches) == 1
    assert len(select(STRIX, OP, load_overrides(STRIX, profile="strix-halo")).dispatches) == 2


def test_damaged_measurements_are_ignored(caplog):
    save_confirmations(STRIX, {"any": False})
    for path in (tuning_path(STRIX), *tuning_path(STRIX).parent.iterdir()):
        path.write_bytes(b"rules: [{\x00")
    assert read_confirmations(STRIX) == {}
    assert load_overrides(STRIX).rules == () and "run `pumice tune` again" in caplog.text


@pytest.mark.parametrize(
    ("value", "on"), [("1", True), ("yes", True), ("", False), ("0", False), ("False", False), ("OFF", False)]
)
def test_values_of_a_switch(value, on):
    assert bool(load_overrides(STRIX, environ={"GGML_VK_MMV_NO_SPLIT": value}).switches) == on
    assert switch_settings({"GGML_VK_PERF_LOGGER": value}).perf_logger == on


def test_settings():
    environ = {
        "VISIBLE_DEVICES": "2, 0",
        "PERF_LOGGER_FREQUENCY": "0",
        "PIPELINE_STATS": "matvec",
        "FORCE_MAX_BUFFER_SIZE": "4096",
    }
    settings = switch_settings({f"GGML_VK_{name}": value for name, value in environ.items()})
    assert settings == SwitchSettings(visible_devices=(2, 0), pipeline_stats="matvec", force_max_buffer_size=4096)
    assert switch_settings({"GGML_VK_VISIBLE_DEVICES": "0"}).visible_devices == (0,)
    with pytest.raises(PumiceError, match="GGML_VK_FORCE_MAX_ALLOCATION_SIZE takes whole numbers"):
        switch_settings({"GGML_VK_FORCE_MAX_ALLOCATION_SIZE": "4G"})


def test_an_unknown_switch_gets_one_line():
    assert switch_warnings({"GGML_VK_DISABLE_COOPMATT": "1", "GGML_VK_DISABLE_F16": "1", "HOME": "/"}) == [
        "GGML_VK_DISABLE_COOPMATT has no effect; the nearest known name is GGML_VK_DISABLE_COOPMAT"
    ]
