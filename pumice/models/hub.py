"""`-hf REPO[:QUANT]`: finds a model on the Hugging Face hub and brings it into the standard cache."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pumice.errors import PumiceError
from pumice.models.gguf_file import shard_names
from pumice.models.sources import is_model_gguf

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0", "Q4_0")  # what llama.cpp prefers, before the first file listed
_FOLDER_FILES = re.compile(
    r"model(-.+)?\.safetensors(\.index\.json)?|chat_template\.jinja"
    r"|(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template)\.json"
)


@dataclass(frozen=True)
class Download:
    """The arguments for open_checkpoint."""

    path: Path
    quantise: str | None


def download(spec: str, file: str | None = None, token: str | None = None, offline: bool = False) -> Download:
    """Progress goes to stderr. What is cached is used when the hub cannot be reached."""
    from huggingface_hub import constants, errors, hf_hub_download

    repo, _, quant = spec.removeprefix("https://").removeprefix("huggingface.co/").removeprefix("hf.co/").partition(":")
    offline = offline or constants.HF_HUB_OFFLINE
    try:
        names, offline = (_cached_names(repo), True) if offline else _listed_names(repo, token)
        chosen = choose_files(repo, names, quant, file)
        if not chosen[0].endswith(".gguf"):
            from pumice.models.safetensors_folder import quantise_type

            quantise_type(quant)  # refuses before the download
        paths = [Path(hf_hub_download(repo, name, token=token, local_files_only=offline)) for name in chosen]
    except errors.GatedRepoError:
        raise PumiceError(f"{repo} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise PumiceError(f"the hub has no model {repo}; if it is private, set HF_TOKEN") from None
    except errors.HFValidationError:
        raise PumiceError(f"{spec!r} is not a model on the hub: write USER/MODEL or USER/MODEL:QUANT") from None
    except Exception as error:  # the hub client's HTTP library, and so its errors, vary with its version
        if isinstance(error, PumiceError):
            raise
        raise PumiceError(f"cannot download {repo}: {' '.join(str(error).split()):.200}") from None
    return Download(paths[0], None) if chosen[0].endswith(".gguf") else Download(paths[0].parent, quant or None)


def choose_files(repo: str, names: Sequence[str], quant: str, file: str | None) -> list[str]:
    """The shards of one GGUF model, first to last, or else the files of a safetensors folder."""
    models = sorted(name for name in names if is_model_gguf(name))
    folder = sorted(name for name in names if _FOLDER_FILES.fullmatch(name))
    if file:
        if file not in names or not file.endswith(".gguf"):
            raise PumiceError(f"{repo} has no GGUF file {file}; it has: {', '.join(models) or 'none'}")
        return shard_names(file)
    for tag in [quant] if quant and quant != "latest" else _DEFAULT_QUANTS:
        # Whole tags only: F16 is not BF16, Q4_K is not Q4_K_M. The shortest name wins: Q4_K_M over UD-Q4_K_M.
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[.-]", re.IGNORECASE)
        if matches := [name for name in models if pattern.search(name)]:
            return shard_names(min(matches, key=lambda name: len(shard_names(name)[0])))
    if models and quant in ("", "latest"):
        return shard_names(models[0])
    if any(name.endswith(".safetensors") for name in folder):
        return folder
    if models:
        raise PumiceError(f"{repo} has no {quant} file; it has: {', '.join(models)}")
    raise PumiceError(f"{repo} holds no GGUF or safetensors model")


def _listed_names(repo: str, token: str | None) -> tuple[list[str], bool]:
    """The repository's files, and whether they had to come from the cache."""
    from huggingface_hub import errors, model_info

    try:
        return [file.rfilename for file in model_info(repo, token=token, timeout=10).siblings or []], False
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise
    except Exception as error:
        try:
            return _cached_names(repo), True
        except PumiceError:
            raise error from None


def _cached_names(repo: str) -> list[str]:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    folder = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")
    if not (head := folder / "refs" / "main").exists():
        raise PumiceError(f"{repo} is not in the cache, and downloads are off")
    snapshot = folder / "snapshots" / head.read_text().strip()
    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
