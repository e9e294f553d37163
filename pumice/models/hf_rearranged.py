"""The tensors that llama.cpp's converter rearranges, for the Hugging Face families that have some."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pumice.errors import PumiceError
from pumice.models.checkpoint import StoredTensor

Keys = Mapping[str, Any]
Change = Callable[[NDArray[Any]], NDArray[Any]]

_ELEMENTS = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: np.uint16}
_lock = threading.Lock()


def qwen35(tensors: Iterable[StoredTensor], keys: Keys) -> Iterator[StoredTensor]:
    """GGUF lists each key head's first value head, then each one's second, and so on."""
    size, key_heads, heads = (keys[f"ssm.{key}"] for key in ("state_size", "group_count", "time_step_rank"))
    by_head = np.arange(heads).reshape(key_heads, -1).T.ravel()
    inner = (by_head[:, None] * size + np.arange(size)).ravel()
    channels = np.concatenate([np.arange(2 * key_heads * size), 2 * key_heads * size + inner])
    orders = {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": inner, "ssm_out": inner}
    orders |= dict.fromkeys(("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"), by_head)

    def reordered(tensor: StoredTensor, kind: str) -> StoredTensor:
        order, axis = orders[kind], int(kind == "ssm_out")
        if tensor.shape[axis] != len(order):
            raise PumiceError(f"{tensor.name} has the shape {tensor.shape}, which config.json does not call for")
        if kind == "ssm_a":
            return _changed(tensor, tensor.shape, lambda values: -np.exp(values[order]), as_floats=True)
        if kind == "ssm_conv1d":
            return _changed(tensor, (len(order), tensor.shape[-1]), lambda values: values[order], as_floats=True)
        return _changed(tensor, tensor.shape, lambda values: values.take(order, axis))

    for tensor in tensors:
        kind = re.sub(r"^blk\.\d+\.|\.weight$|\.bias$", "", tensor.name)
        yield reordered(tensor, kind) if kind in orders else tensor


def deepseek2(tensors: Iterable[StoredTensor], keys: Keys) -> Iterator[StoredTensor]:
    """What expands the latent is cut into each head's key rows, transposed, and its value rows."""
    heads, rank, value = (keys[f"attention.{key}"] for key in ("head_count", "kv_lora_rank", "value_length_mla"))
    key = keys["attention.key_length_mla"] - keys["rope.dimension_count"]
    for tensor in tensors:
        if ".attn_kv_b." not in tensor.name:
            yield tensor
            continue
        if tensor.shape != (heads * (key + value), rank):
            raise PumiceError(f"{tensor.name} has the shape {tensor.shape}, which config.json does not call for")
        both = replace(tensor, shape=(heads, key + value, rank))
        by_part = {
            "k_b": _changed(both, (heads, rank, key), lambda values: values[:, :key].swapaxes(1, 2)),
            "v_b": _changed(both, (heads, value, rank), lambda values: values[:, key:]),
        }
        yield from (replace(part, name=tensor.name.replace("kv_b", name)) for name, part in by_part.items())


def _changed(source: StoredTensor, shape: tuple[int, ...], change: Change, as_floats: bool = False) -> StoredTensor:
    """Unless `as_floats`, `change` may only move values."""

    def read_into(view: memoryview, offset: int) -> None:
        with _lock:
            data = _changed_bytes(source, change, as_floats)
        view.cast("B")[:] = data[offset : offset + view.nbytes]

    return StoredTensor(source.name, shape, Type.F32 if as_floats else source.type, read_into)


@lru_cache(maxsize=2)  # several threads read a tensor, each a slice
def _changed_bytes(source: StoredTensor, change: Change, as_floats: bool) -> memoryview:
    raw = np.empty(source.size, np.uint8)
    source.read_into(raw.data, 0)
    values = gguf.quants.dequantize(raw, source.type) if as_floats else raw.view(_ELEMENTS[source.type])
    return np.ascontiguousarray(change(values.reshape(source.shape))).reshape(-1).view(np.uint8).data
