"""The options that `bench` and `perplexity` share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pumice.engine.protocol import EngineSettings
from pumice.errors import PumiceError

Model = Annotated[str | None, Option("-m", "--model", help="A GGUF file or a safetensors folder.")]
Repo = Annotated[str | None, Option("-hf", "--hf-repo", help="REPO[:QUANT] on Hugging Face.")]
Device = Annotated[str | None, Option("-dev", "--device", help="Such as Vulkan0.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Rules = Annotated[list[Path] | None, Option("--rules", help="Kernel rules that override the built-in ones.")]
KeyType = Annotated[str, Option("-ctk", "--cache-type-k", help="f16, q8_0 or q4_0.")]
ValueType = Annotated[str, Option("-ctv", "--cache-type-v", help="f16, q8_0 or q4_0.")]
HostExperts = Annotated[int, Option("-ncmoe", "--n-cpu-moe", min=0, help="Layers whose experts stay in host memory.")]
LIST_HELP = "A list such as 1,4,8-16."


def numbers(text: str, least: int = 0) -> list[int]:
    found: list[int] = []
    for part in text.split(","):
        ends = [int(end) if end.strip().isdecimal() and len(end) < 8 else -1 for end in part.split("-")]
        if len(ends) > 2 or not least <= ends[0] <= ends[-1]:
            raise PumiceError(f"{text!r} is not a list of whole numbers from {least} up, such as 1,4,8-16")
        found += range(ends[0], ends[-1] + 1)
    return found


def engine_settings(
    model: str | None,
    repo: str | None,
    device: str | None,
    rules: list[Path] | None,
    key_type: str,
    value_type: str,
    host_expert_layers: int = 0,
) -> EngineSettings:
    quantise = None
    if repo and not model:
        from pumice.models.hub import download

        found = download(repo)
        model, quantise = str(found.path), found.quantise
    elif repo or not model:
        raise PumiceError("name one model, with -m FILE or -hf REPO")
    rule_files = tuple(map(str, rules or ()))
    return EngineSettings(
        model,
        quantise,
        key_type=key_type,
        value_type=value_type,
        device=device,
        rule_files=rule_files,
        host_expert_layers=host_expert_layers,
    )
