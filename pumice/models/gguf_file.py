"""Reads GGUF files, whole or split. The `gguf` package's reader takes seconds on a large vocabulary."""

import mmap
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from pumice.errors import PumiceError
from pumice.kernels.kernel import round_up
from pumice.models.checkpoint import Checkpoint, StoredTensor
from pumice.models.files import check_model_file, read_file_into

# Far above any real model's figures; they bound the time and memory that a damaged file can take.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors
MAX_ARRAY_LENGTH = 1 << 22
MAX_DIMENSIONS = 4

SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")

_NUMBER_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT64: "d",
}
_string_length = struct.Struct("<Q").unpack_from


def open_gguf(path: Path) -> Checkpoint:
    """Opens a GGUF file, or a split one by any of its shards."""
    if shard := SHARD_NAME.fullmatch(path.name):
        paths = [path.with_name(name) for name in shard_names(path.name)] or [path]
        name = f"{shard['stem']}.gguf"
    else:
        paths, name = [path], path.name
    metadata, tensors = _read_file(paths[0])
    count = metadata.get("split.count") or 1
    if count == 1:  # also a merged file that kept a shard's name
        return Checkpoint(name, metadata, tensors)
    if count != len(paths) or metadata.get("split.no") != 0:
        raise PumiceError(f"{path} is one shard of {count!r:.20}; shards must be named NAME-00001-of-0000N.gguf")
    for number, other in enumerate(paths[1:], start=1):
        other_metadata, other_tensors = _read_file(other)
        if other_metadata.get("split.no") != number or tensors.keys() & other_tensors.keys():
            raise PumiceError(f"{other} is not shard {number + 1} of this model")
        tensors |= other_tensors
    if metadata.get("split.tensors.count") != len(tensors):
        raise PumiceError(f"{path}: the shards hold {len(tensors)} tensors, which is not what the first one lists")
    return Checkpoint(name, metadata, tensors)


def shard_names(name: str) -> list[str]:
    """The names of all the files that make up the model which this one is part of."""
    if not (shard := SHARD_NAME.fullmatch(name)):
        return [name]
    return [f"{shard['stem']}-{i + 1:05d}-of-{shard['count']}.gguf" for i in range(int(shard["count"]))]


class _Metadata(Mapping[str, Any]):
    """Arrays become lists on first use: the engine process never looks at the vocabulary."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if callable(value):
            value = self._values[key] = value()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class _DamageError(Exception):
    """What is wrong with a file, without the file's name."""


class _Header:
    """A cursor over the start of a file. Reading past the end raises struct.error."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise struct.error
        return self.data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.number(code)
        if count > limit:
            raise _DamageError(f"it claims {count} {what} (the limit is {limit})")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.ARRAY:
            return self.array()
        return self.number(_number_code(kind))

    def array(self) -> Callable[[], list[Any]]:
        kind = self.number("I")
        count = self.count("Q", MAX_ARRAY_LENGTH, "items in one array")
        if kind != GGUFValueType.STRING:
            layout = struct.Struct(f"<{count}{_number_code(kind)}")
            packed = self.take(layout.size)
            return lambda: list(layout.unpack(packed))
        data, end = self.data, self.position
        for _ in range(count):
            end += 8 + _string_length(data, end)[0]
        return partial(_strings, self.take(end - self.position), count)


def _number_code(kind: int) -> str:
    if kind not in _NUMBER_CODES:
        raise _DamageError(f"it has a metadata value of unknown type {kind}")
    return _NUMBER_CODES[kind]


def _strings(packed: bytes, count: int) -> list[str]:
    strings, end = [], 0
    for _ in range(count):
        start = end + 8
        end = start + _string_length(packed, end)[0]
        strings.append(packed[start:end].decode("utf-8", "replace"))
    return strings


def _read_file(path: Path) -> tuple[_Metadata, dict[str, StoredTensor]]:
    size = check_model_file(path)
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data,
    ):
        try:
            header = _Header(data)
            _check_format(header, path)
            tensor_count = header.count("Q", MAX_ENTRIES, "tensors")
            metadata = _read_metadata(header)
            return metadata, _read_tensors(header, tensor_count, metadata.get("general.alignment", 32), path, size)
        except (struct.error, OverflowError):
            raise PumiceError(f"{path} is truncated or damaged: its header has no end") from None
        except _DamageError as damage:
            raise PumiceError(f"{path} is damaged: {damage}") from None


def _check_format(header: _Header, path: Path) -> None:
    if (magic := header.take(4)) != b"GGUF":
        raise PumiceError(f"{path} is not a GGUF file: it starts with {magic!r}")
    if (version := header.number("I")) not in (2, 3):
        found = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise PumiceError(f"{path} is {found}; pumice reads little-endian versions 2 and 3")


def _read_metadata(header: _Header) -> _Metadata:
    values: dict[str, Any] = {}
    for _ in range(header.count("Q", MAX_ENTRIES, "metadata keys")):
        if (key := header.string()) in values:
            raise _DamageError(f"it has the key {key!r:.80} twice")
        values[key] = header.value()
    return _Metadata(values)


def _read_tensors(header: _Header, count: int, alignment: Any, path: Path, size: int) -> dict[str, StoredTensor]:
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise _DamageError("general.alignment is not a power of two")
    entries = [_read_tensor_entry(header, path) for _ in range(count)]
    data_start = round_up(header.position, alignment)
    tensors: dict[str, StoredTensor] = {}
    end = 0
    for offset, name, shape, kind in sorted(entries):
        if name in tensors:
            raise _DamageError(f"it has the tensor {name!r:.80} twice")
        # Writers leave only padding between tensors, so a gap or an overlap means a wrong offset, shape or type.
        if offset != round_up(end, alignment):
            raise _DamageError(f"tensor {name!r:.80} does not start where the one before it ends")
        tensors[name] = StoredTensor(name, shape, kind, partial(read_file_into, path, data_start + offset))
        end = offset + tensors[name].size
    if tensors and data_start + end > size:
        raise PumiceError(f"{path} is truncated: it has {size:,} of {data_start + end:,} bytes; download it again")
    return tensors


def _read_tensor_entry(header: _Header, path: Path) -> tuple[int, str, tuple[int, ...], GGMLQuantizationType]:
    name = header.string()
    dimensions = header.count("I", MAX_DIMENSIONS, f"dimensions for tensor {name!r:.80}")
    shape = tuple(reversed([header.number("Q") for _ in range(dimensions)])) or (1,)
    if (kind := header.number("I")) not in GGML_QUANT_SIZES:
        raise PumiceError(f"{path}: tensor {name!r:.80} has the unknown ggml type {kind}")
    kind = GGMLQuantizationType(kind)
    if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise _DamageError(f"tensor {name!r:.80} has the shape {shape}, which {kind.name} cannot hold")
    return header.number("Q"), name, shape, kind
