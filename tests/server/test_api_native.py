"""llama-server's own endpoints, and how request fields reach the engine."""

import math
from dataclasses import replace

import pytest
from scripted import CACHED, CONTEXT, TEMPLATE, vocabulary

from pumice.engine.protocol import Sampling
from pumice.errors import PumiceError


def test_completion(api):
    api.say("a\nb")
    reply = api.post("/completion", prompt="AB", return_tokens=True, n_probs=1)
    expected = {
        "content": "a\nb",
        "tokens": api.engine.script,
        "prompt": "<|begin|>AB",
        "stop": True,
        "stop_type": "eos",
        "tokens_predicted": 4,
        "tokens_evaluated": 3,
        "tokens_cached": CACHED,
        "has_new_line": True,
    }
    assert {name: reply[name] for name in expected} == expected
    assert [entry["id"] for entry in reply["completion_probabilities"]] == api.engine.script
    assert api.post("/completions", prompt="A", n_predict=1)["stop_type"] == "limit"
    stopped = api.post("/completion", prompt="A", stop=["\n"])
    assert (stopped["stop_type"], stopped["stopping_word"], stopped["tokens"]) == ("word", "\n", [])
    assert [result["index"] for result in api.post("/completion", prompt=["A", "B"])] == [0, 1]
    chosen = api.post("/completion", prompt="A", response_fields=["content", "timings/cache_n", "no/such"])
    assert chosen == {"content": "a\nb", "timings/cache_n": CACHED}


def test_completion_stream(api):
    *pieces, last = api.events("/completion", prompt="A")
    assert [token for piece in pieces for token in piece["tokens"]] == api.engine.script
    assert not any(piece["stop"] for piece in pieces)
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", 6)


def test_infill(api):
    assert api.post("/infill", input_prefix="a(", input_suffix=")", prompt="1")["content"] == "Hello"
    assert api.prompt == "<|begin|><|fim_prefix|>a(1<|fim_suffix|>)<|fim_middle|>"
    metadata = vocabulary()
    metadata["tokenizer.ggml.tokens"][-1] = "<|other|>"
    api.configure(metadata)
    assert api.http.post("/infill", json={"input_prefix": "", "input_suffix": ""}).status_code == 501


def test_infill_as_an_editor_plugin_sends_it(api):
    fields = {"input_prefix": "def f():\n", "input_suffix": "", "input_extra": [], "prompt": "  ", "top_k": 40}
    fields |= {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "t_max_predict_ms": 100_000}
    api.say("a\n  b\n\t\t c\n d\n  e")
    reply = api.post("/infill", **fields, n_indent=2, response_fields=["content", "stop_type"])
    assert reply == {"content": "a\n  b\n\t\t c\n ", "stop_type": "limit"}
    assert api.request.sampling.top_k == 1 and len(api.engine.cancelled) == 1
    assert "".join(event["content"] for event in api.events("/infill", **fields, n_indent=2)) == reply["content"]
    assert api.post("/infill", **fields | {"t_max_predict_ms": 1e-9})["content"] == "a\n"
    assert api.post("/infill", **fields | {"samplers": [], "n_predict": 0})["content"] == ""


def test_eos_is_added_to_raw_prompts_of_a_model_that_wants_it(api):
    api.configure(vocabulary(**{"tokenizer.ggml.add_eos_token": True}))
    api.post("/completion", prompt="A")
    assert api.prompt == "<|begin|>A<|im_end|>"
    api.post("/v1/chat/completions", messages=[{"role": "user", "content": "A"}])
    assert api.prompt.endswith("assistant\n")


def test_tokenize_and_back(api):
    tokens = api.post("/tokenize", content="Aé<|im_end|>")["tokens"]
    assert tokens == [65, 0xC3, 0xA9, 511]
    assert api.post("/detokenize", tokens=tokens) == {"content": "Aé<|im_end|>"}
    pieces = api.post("/tokenize", content="é", with_pieces=True, add_special=True)["tokens"]
    assert [piece["piece"] for piece in pieces] == ["<|begin|>", [0xC3], [0xA9]]


def test_props(api):
    props = api.http.get("/props").json()
    assert (props["chat_template"], props["total_slots"], props["bos_token"]) == (TEMPLATE, 2, "<|begin|>")
    assert props["default_generation_settings"]["n_ctx"] == CONTEXT
    assert props["default_generation_settings"]["params"]["top_k"] == 40
    assert props["chat_template_caps"]["supports_tools"]


def test_defaults_come_from_request_then_flag_then_file_then_table(api):
    advice = {"general.sampling.temp": 0.6000000238, "general.sampling.top_k": 20, "general.sampling.top_p": 0.5}
    api.configure(vocabulary(**advice), request_defaults={"top_k": 10, "top_p": 0.7, "n_predict": 3, "stop": ["e"]})
    assert api.post("/completion", prompt="A", top_p=0.9, top_k=None)["content"] == "H"
    assert api.request.sampling == Sampling(top_p=0.9, top_k=10, temperature=0.6, min_p=0.05)
    assert api.request.max_tokens == 3
    assert api.post("/completion", prompt="A", max_tokens=4, stop="o")["content"] == "Hell"
    api.post("/completion", prompt="A", n_predict=-1)
    assert api.request.max_tokens is None


def test_a_bad_default_stops_the_start(api):
    with pytest.raises(PumiceError, match="top_p"):
        api.configure(request_defaults={"top_p": 3.0})


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({"temperature": -1, "top_k": -1, "seed": 4294967295}, {"temperature": 0, "top_k": 0}),
        ({"top_k": 5.0, "seed": 3, "ignore_eos": True}, {"top_k": 5, "seed": 3, "ignore_eos": True}),
        ({"repetition_penalty": 1.2, "presence_penalty": 1}, {"repeat_penalty": 1.2, "presence_penalty": 1}),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["."]}, {"dry_multiplier": 1, "dry_sequence_breakers": (".",)}),
        ({"logit_bias": {"7": -100, "A": 2}}, {"logit_bias": ((7, -100), (65, 2))}),
        ({"logit_bias": [[7, False], ["7", 0]]}, {"logit_bias": ((7, -math.inf), (55, 0))}),
        ({"samplers": ["top_k", "temperature"]}, {"top_p": 1, "min_p": 0, "repeat_last_n": 0}),
        ({"samplers": ["xtc", "penalties", "top_k", "top_p", "min_p", "temperature", "typ_p"]}, {}),
        ({"mirostat": 0, "typical_p": 1.0, "best_of": 1, "lora": [], "whatever": [1], "top_p": None}, {}),
    ],
)
def test_fields_reach_the_engine(api, fields, changes):
    api.post("/completion", prompt="A", **fields)
    assert api.request.sampling == replace(Sampling(), **changes)


@pytest.mark.parametrize(
    "constraint",
    [
        {"grammar": 'root ::= "needle"'},
        {"json_schema": {"const": "needle"}},
        {"response_format": {"type": "json_object", "schema": {"const": "needle"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "needle"}}}},
    ],
)
def test_constraints_reach_the_engine(api, constraint):
    api.post("/completion", prompt="A", **constraint)
    api.post("/v1/chat/completions", messages=[{"role": "user", "content": "hi"}], **constraint)
    assert ["needle" in request.grammar for request in api.engine.requests] == [True, True]


def test_openapi_has_the_request_schemas(api):
    document = api.http.get("/openapi.json").json()
    reference = document["paths"]["/v1/messages"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert "stop_sequences" in document["components"]["schemas"][reference["$ref"].rpartition("/")[2]]["properties"]
