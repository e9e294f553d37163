"""Opens whatever `-m` names."""

from pathlib import Path

from pumice.errors import PumiceError
from pumice.models.checkpoint import Checkpoint
from pumice.models.gguf_file import open_gguf, shard_names


def open_checkpoint(path: str | Path, quantise: str | None = None) -> Checkpoint:
    """Opens a GGUF file or a safetensors folder. `quantise` names a type for a folder's matrices, such as Q8_0."""
    path = Path(path).expanduser()
    try:
        if path.suffix == ".safetensors" and path.is_file():
            path = path.parent
        if path.is_dir() and any(path.glob("*.safetensors")):
            from pumice.models.safetensors_folder import open_folder

            return open_folder(path, quantise)
        if quantise:
            raise PumiceError(f"only safetensors models are quantised on load, and {path} is not one")
        return open_gguf(_only_gguf(path) if path.is_dir() else path)
    except OSError as error:
        raise PumiceError(f"cannot read {error.filename or path}: {error.strerror}") from None


def is_model_gguf(name: str) -> bool:
    """False for the GGUF files that come beside a model: vision projectors, importance matrices, draft heads."""
    name = name.rsplit("/", 1)[-1].lower()
    is_companion = "mmproj" in name or "imatrix" in name or name.startswith(("mtp-", "eagle3-"))
    return name.endswith(".gguf") and not is_companion


def _only_gguf(folder: Path) -> Path:
    names = sorted(
        {first for file in folder.iterdir() if is_model_gguf(file.name) for first in shard_names(file.name)[:1]}
    )
    if not names:
        raise PumiceError(f"{folder} holds no .gguf or .safetensors files")
    if len(names) > 1:
        raise PumiceError(f"{folder} holds several models; name one of them: {', '.join(names)}")
    return folder / names[0]
