"""Real weights on real text, against transformers in fp32. scripts/accuracy.py also measures quantised files."""

import runpy
from pathlib import Path
from types import SimpleNamespace

from pumice.models import tracing
from pumice.models.sources import open_checkpoint
from pumice.text.tokenizer import Tokenizer

accuracy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "accuracy.py")))


def test_smollm2_in_f16_predicts_as_transformers_does(smol_folder, smol_gguf, monkeypatch):
    monkeypatch.setattr(tracing, "PADDING", ((1, 1), (64, 64)))  # fewer widths, so fewer pipelines to build
    path = smol_gguf("F16")
    # Four slices, then a step of decoding.
    tokens = Tokenizer(open_checkpoint(path).metadata).encode(accuracy.TEXT.read_text(encoding="utf-8"))[:257]
    (expected,), (found,) = (
        accuracy.reference_logits(str(smol_folder), [tokens]),
        accuracy.our_logits(path, [tokens], 64),
    )
    assert len(found) == 257
    assert accuracy.mean_kl(expected, found) < 1e-3
    assert accuracy.mean_kl(expected[-1:], found[-1:]) < 1e-3
