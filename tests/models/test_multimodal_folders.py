"""Folders that hold a vision model too, as most Gemma and Mistral 3 models are published."""

import json

import pytest
import transformers
from architecture_cases import CASES, SIZES, build

from pumice.models.forward import plan_model
from pumice.models.sources import open_checkpoint

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def settings_and_shapes(folder):
    checkpoint = open_checkpoint(folder)
    plan_model(checkpoint)
    prefix = checkpoint.metadata["general.architecture"]
    settings = {key: value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}
    return settings, {name: tensor.shape for name, tensor in checkpoint.tensors.items()}


@pytest.mark.parametrize(("name", "wrapper"), [("gemma3", "gemma3"), ("gemma4-e", "gemma4"), ("mistral3", "mistral3")])
def test_the_text_part_reads_as_it_does_alone(tmp_path, name, wrapper):
    case = CASES[name]
    tied = build(case, tmp_path).config.tie_word_embeddings
    alone = settings_and_shapes(tmp_path)
    text = {"model_type": case.model_type, **SIZES, **case.config}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=dict(VISION), tie_word_embeddings=tied
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    assert settings_and_shapes(tmp_path) == alone


def test_gemma_3_as_transformers_4_wrote_it(tmp_path):
    build(CASES["gemma3"], tmp_path)
    expected, path = settings_and_shapes(tmp_path), tmp_path / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"], config["layer_types"], config["tie_word_embeddings"]
    config |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0}
    path.write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    assert settings_and_shapes(tmp_path) == expected
