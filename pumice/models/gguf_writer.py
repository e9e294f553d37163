"""Saves a checkpoint as one GGUF file."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType, GGUFWriter

from pumice.models.checkpoint import Checkpoint, StoredTensor

_CHUNK_BYTES = 4 << 20


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    """The file appears only once it is complete."""
    unfinished = path.with_name(f"{path.name}.part")
    try:
        _write_header(checkpoint, unfinished)
        tensors, starts = list(checkpoint.tensors.values()), [_aligned(unfinished.stat().st_size)]
        for tensor in tensors:
            starts.append(_aligned(starts[-1] + tensor.size))
        with unfinished.open("r+b") as file:
            file.truncate(starts[-1])
        with ThreadPoolExecutor() as pool:
            list(pool.map(_write_tensor, [unfinished] * len(tensors), starts, tensors))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _aligned(offset: int) -> int:
    return GGUFWriter.ggml_pad(offset, GGUF_DEFAULT_ALIGNMENT)


def _write_header(checkpoint: Checkpoint, path: Path) -> None:
    writer = GGUFWriter(path, checkpoint.metadata["general.architecture"])
    for key, value in checkpoint.metadata.items():
        if key in ("general.architecture", "general.alignment") or key.startswith("split.") or value == []:
            continue
        # llama.cpp insists on unsigned counts and ids.
        is_count = type(value) is int and value >= 0 and not key.startswith("general.sampling.")
        writer.add_key_value(key, value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value))
    for tensor in checkpoint.tensors.values():
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _write_tensor(path: Path, start: int, tensor: StoredTensor) -> None:
    chunk = memoryview(bytearray(min(tensor.size, _CHUNK_BYTES)))
    with path.open("r+b") as file:
        file.seek(start)
        for offset in range(0, tensor.size, len(chunk)):
            part = chunk[: tensor.size - offset]
            tensor.read_into(part, offset)
            file.write(part)
