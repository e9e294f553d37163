"""File access that GGUF and safetensors loading share."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pumice.errors import PumiceError

_LFS_POINTER = b"version https://git-lfs"


def check_model_file(path: Path) -> int:
    """Returns the file's size, after ruling out what a failed download leaves behind."""
    if not path.is_file():
        raise PumiceError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if not start:
        raise PumiceError(f"{path} is empty; download it again")
    if start == _LFS_POINTER:
        raise PumiceError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
    return path.stat().st_size


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    check_model_file(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PumiceError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise PumiceError(f"{path} does not hold a JSON object")
    return value


def read_file_into(path: Path, start: int, view: memoryview, offset: int) -> None:
    """Fills the view from start + offset. A handle per call keeps threads apart on every platform."""
    view = view.cast("B")
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(start + offset)
            while view:
                if not (count := file.readinto(view)):
                    raise PumiceError(f"{path} was cut short while it was being read")
                view = view[count:]
    except OSError as error:
        raise PumiceError(f"cannot read {path}: {error.strerror}") from None


def split_into_runs(view: memoryview, offset: int, run_bytes: int) -> Iterator[tuple[int, int, memoryview]]:
    """Cuts a read where runs of equal size meet: each run's number, the offset in it, and its part of the view."""
    view = view.cast("B")
    while view:
        run, within = divmod(offset, run_bytes)
        part = view[: run_bytes - within]
        yield run, within, part
        view, offset = view[len(part) :], offset + len(part)
