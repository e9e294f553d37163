"""`pumice perplexity`."""

import json
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from pumice.bench.perplexity import Scores
from pumice.cli.model_options import AsJson, Device, KeyType, Model, Repo, Rules, ValueType, engine_settings
from pumice.engine.engine import Engine
from pumice.engine.protocol import EngineSettings
from pumice.errors import PumiceError
from pumice.models.sources import open_checkpoint
from pumice.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def perplexity(
    file: Annotated[Path, Option("-f", "--file", exists=True, dir_okay=False, help="The text, in UTF-8.")],
    model: Model = None,
    repo: Repo = None,
    reference: Annotated[str | None, Option(help="Also measure the KL divergence from this model.")] = None,
    size: Annotated[int, Option("-c", "--ctx-size", min=4, help="Tokens in a chunk.")] = 512,
    most: Annotated[int | None, Option("--chunks", min=1, help="Stop after this many.")] = None,
    device: Device = None,
    rules: Rules = None,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    as_json: AsJson = False,
) -> None:
    """Measure a model's perplexity on a text, as llama-perplexity does."""
    settings = engine_settings(model, repo, device, rules, key_type, value_type)
    settings = replace(settings, context=size, slots=1, batch=min(size, settings.batch), max_draft=0)
    metadata = open_checkpoint(settings.model, settings.quantise).metadata
    vocabulary = "tokenizer.ggml.tokens"
    if reference and open_checkpoint(reference).metadata.get(vocabulary) != metadata.get(vocabulary):
        raise PumiceError(f"{reference} has another vocabulary, so the two models cannot be compared")
    chunks = read_chunks(file, Tokenizer(metadata), size)[:most]
    scores = Scores()
    with ExitStack() as engines:

        def start(settings: EngineSettings) -> Engine:
            engine = engines.enter_context(closing(Engine(settings)))
            if engine.info.context < size:
                raise PumiceError(f"-c {size} is more than the model's context of {engine.info.context}")
            return engine

        engine = start(settings)
        exact = replace(settings, model=reference or "", quantise=None, key_type="f16", value_type="f16")
        other = start(exact) if reference else None
        for number, chunk in enumerate(chunks, start=1):
            scores.add_chunk(chunk, engine, other)
            log.info("Chunk %d of %d: %.4f", number, len(chunks), scores.summary()["perplexity"])
    summary = scores.summary()
    print(json.dumps(summary) if as_json else "\n".join(f"{name}: {value:.6g}" for name, value in summary.items()))


def read_chunks(file: Path, tokenizer: Tokenizer, size: int) -> list[list[int]]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PumiceError(f"{file} is not UTF-8 text: see byte {error.start}") from None
    tokens = tokenizer.encode(text, add_special=True, parse_special=False)
    if len(tokens) < size:
        raise PumiceError(f"{file} has {len(tokens)} tokens, fewer than one chunk of {size}; lower -c")
    # Where the model wants a BOS token, it takes the place of each chunk's first.
    bos = tokenizer.with_bos([])
    return [bos + tokens[start + len(bos) : start + size] for start in range(0, len(tokens) - size + 1, size)]
