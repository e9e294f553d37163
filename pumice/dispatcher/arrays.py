"""`pumice.Device`: the dispatcher's matmul, attention and copy on NumPy arrays."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pumice.device_facts import DeviceFacts
from pumice.dispatcher.attention import Cache, Heads, WorkList, attention_launch, attention_variant
from pumice.dispatcher.attention_work import Queries, WorkPlan
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matrices import Rows, WeightLayout
from pumice.dispatcher.ops import Ops
from pumice.dispatcher.scratch import Scratch
from pumice.dispatcher.upload import upload
from pumice.dispatcher.workloads import copy_launch
from pumice.errors import PumiceError
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Arena, Buffer
from pumice.heuristics import Plan
from pumice.heuristics.documents import suggestion
from pumice.kernels import reference
from pumice.kernels.attentions import CACHE_BITS
from pumice.kernels.copies import StridedCopy
from pumice.kernels.formats import FORMATS, STEP_COLUMNS
from pumice.kernels.kernel import ceil_div, round_up
from pumice.kernels.ops import PAGE_TOKENS
from pumice.kernels.reference import Array

MOST_COLUMNS = 2048  # in one launch; larger batches take several
TYPE_OF_SIZE = {2: "f16", 4: "f32"}


class Device:
    """Runs one op at a time through the rules and the verified pipelines that serve models. Not for several threads."""

    def __init__(
        self,
        device: str | int | None = None,
        *,
        profile: str | Path | None = None,
        rules: Iterable[str | Path] | str | Path = (),
        deterministic: bool = False,
    ) -> None:
        name = None if device is None else str(device)
        self._dispatcher = Dispatcher(name, profile=profile, rule_files=rules, deterministic=deterministic)
        self.facts: DeviceFacts = self._dispatcher.facts
        self.last_plan: Plan | None = None

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._dispatcher.close()

    def matmul(self, weights: ArrayLike, inputs: ArrayLike, type: str | None = None) -> Array:
        """`inputs @ weights.T`, for inputs [n, k] or [k]. Weights are floats [m, k] or rows of GGUF `type` bytes."""
        values = np.asarray(inputs, np.float32)
        _expect(values.ndim in (1, 2) and values.size > 0, f"inputs must be [n, k] or [k], not {values.shape}")
        depth = values.shape[-1]
        rows = _weight_rows(np.asarray(weights), type, depth)
        # Some kernels read fp16, so each column is brought to the middle of its range, exactly, by a power of two.
        scales = np.frexp(np.abs(values.reshape(-1, depth)).max(1, keepdims=True))[1] - 8
        padded = np.pad(np.ldexp(values.reshape(-1, depth), -scales), ((0, 0), (0, -depth % STEP_COLUMNS)))
        with self._arena() as arena:
            layout = WeightLayout(arena.allocate, arena.max_allocation)
            matrix, scratch = layout.stack([rows]), Scratch(arena.allocate)
            upload(self._dispatcher, layout)

            def multiply(batch: Array) -> Array:
                source, outputs = self._put(arena, batch), arena.allocate(4 * len(batch) * matrix.rows)

                def trace() -> list[Launch]:
                    ops = Ops(self._dispatcher.planner, scratch, len(batch))
                    ops.project(matrix, ops.floats(source, depth), outputs, "mul_mat")
                    return ops.launches

                return self._run(trace, "mul_mat", outputs, np.float32).reshape(len(batch), -1)[:, : rows.count]

            sums = np.concatenate(
                [multiply(padded[at : at + MOST_COLUMNS]) for at in range(0, len(padded), MOST_COLUMNS)]
            )
        return np.asarray(np.ldexp(sums, scales)).reshape(*values.shape[:-1], rows.count)

    def attention(
        self,
        queries: ArrayLike,
        keys: ArrayLike,
        values: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        scale: float | None = None,
        cache_type: str = "f16",
    ) -> Array:
        """Queries [token, head, size] over keys and values [key, KV head, size], all rounded to fp16 or `cache_type`.

        `mask` [token, key] is added to the scores, or is boolean and true where a query may look. Without one,
        attention is causal, and the queries are the last tokens.
        """
        q, k, v = (np.asarray(each, np.float32) for each in (queries, keys, values))
        fits = q.ndim == k.ndim == 3 and k.shape == v.shape and q.size > 0 and k.size > 0
        shapes = f"queries {q.shape}, keys {k.shape} and values {v.shape}"
        _expect(
            fits and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0,
            f"{shapes} are not [token, head, size] with whole groups of heads",
        )
        cache_type = cache_type.lower()
        _expect(cache_type in CACHE_BITS, f"unknown cache_type {cache_type!r}; {suggestion(cache_type, CACHE_BITS)}")
        _expect(
            all(np.abs(each).max() <= 65504 for each in (q, k, v)), "queries, keys and values must be finite in fp16"
        )
        added = None if mask is None else np.asarray(mask)
        if added is None:
            _expect(len(q) <= len(k), f"causal attention needs a key for each of the {len(q)} queries, or pass a mask")
        else:
            _expect(added.shape == (len(q), len(k)), f"the mask must be {(len(q), len(k))}, not {added.shape}")
            added = (np.where(added, 0, -np.inf) if added.dtype == bool else added).astype(np.float32)
        size, pages = q.shape[2], range(ceil_div(len(k), PAGE_TOKENS))
        heads = Heads(round_up(size, 64), q.shape[1], k.shape[1], size**-0.5 if scale is None else scale)
        widening = (0, 0), (0, heads.size - size)
        with self._arena() as arena:
            paged = (np.pad(each, ((0, -len(k) % PAGE_TOKENS), *widening)) for each in (k, v))
            stored = [self._put(arena, reference.encode_cache(each, CACHE_BITS[cache_type])) for each in paged]
            cache, outputs = (
                Cache(stored[0], stored[1], cache_type, cache_type),
                arena.allocate(4 * len(q) * heads.queries * heads.size),
            )
            arguments: dict[str, Argument] = {
                "queries": self._put(arena, np.pad(q, ((0, 0), *widening)).astype(np.float16)),
                "pages": self._put(arena, np.array(pages, np.uint32)),
                "outputs": outputs,
                "mask": None if added is None else self._put(arena, added),
                "mask_width": len(k),
            }
            scratch = Scratch(lambda size: self._put(arena, np.zeros(size, np.uint8)))
            position, seen = (len(k) - len(q), 0) if added is None else (0, len(k))

            def trace() -> Iterable[Launch]:
                features = {"output_form": 0, "has_sinks": False, "masked": added is not None}
                variant = attention_variant(self._dispatcher.planner, heads, cache, len(q), **features)
                plan = WorkPlan.of(variant.constants, self.facts.cores)
                for at in range(0, len(q), MOST_COLUMNS):
                    items = plan.items([Queries(at, min(MOST_COLUMNS, len(q) - at), position + at, pages, 0, seen)])
                    work = WorkList(len(q), plan, self._put(arena, np.array(items, np.uint32)))
                    launch = attention_launch(variant, heads, cache, work, scratch, arguments)
                    launch.overlaps = False
                    yield launch

            attended = self._run(trace, "flash_attn", outputs, np.float32)
        return np.ascontiguousarray(attended.reshape(len(q), heads.queries, -1)[..., :size])

    def copy(self, source: Array, out: Array | None = None) -> Array:
        """Copies a view of up to four axes, such as a transpose, into a new contiguous array or into the view `out`."""
        source = np.asarray(source)
        out = np.empty(source.shape, source.dtype) if out is None else out
        _expect(
            source.itemsize in TYPE_OF_SIZE and source.ndim <= 4,
            f"copy takes up to 4 axes of 2- or 4-byte elements, not {source.dtype}{source.shape}",
        )
        _expect((out.shape, out.dtype) == (source.shape, source.dtype), "out must have the source's shape and dtype")
        if source.size == 0:
            return out
        extents = (*reversed(source.shape), 1, 1, 1, 1)[:4]
        copy = StridedCopy(TYPE_OF_SIZE[source.itemsize], extents, _strides(source), _strides(out))
        with self._arena() as arena:
            buffers = self._put(arena, _span(source)), self._put(arena, _span(out))
            written = self._run(
                lambda: [copy_launch(self._dispatcher.planner, copy, *buffers)], "copy", buffers[1], out.dtype
            )
        out[...] = np.lib.stride_tricks.as_strided(written, out.shape, out.strides)
        return out

    def _arena(self) -> Arena:
        _expect(self._dispatcher.gpu.handle is not None, "this Device has been closed")
        return self._dispatcher.gpu.arena()

    def _put(self, arena: Arena, array: Array) -> Buffer:
        buffer = arena.allocate(array.nbytes)
        self._dispatcher.transfer.write(buffer, array)
        return buffer

    def _run(self, trace: Callable[[], Iterable[Launch]], op: str, outputs: Buffer, dtype: Any) -> Array:
        self._dispatcher.prepare(trace)
        launches = list(trace())
        self._dispatcher.run(launches)
        self.last_plan = next(launch.variant.plan for launch in launches if launch.variant.op.name == op)
        return self._dispatcher.transfer.read(outputs, dtype)


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise PumiceError(problem)


def _weight_rows(weights: Array, type: str | None, depth: int) -> Rows:
    _expect(weights.ndim == 2 and weights.size > 0, f"weights must have two axes, not the shape {weights.shape}")
    _expect(type or weights.dtype != np.uint8, "weights given as bytes need a type, such as type='q8_0'")
    name = type.lower() if type else "f16" if weights.dtype == np.float16 else "f32"
    _expect(name in FORMATS, f"unknown type {type!r}; {suggestion(name, FORMATS)}")
    format = FORMATS[name]
    _expect(
        depth % format.block_columns == 0, f"k must be a multiple of {format.block_columns} for {name}, not {depth}"
    )
    if weights.dtype != np.uint8:
        _expect(weights.shape[1] == depth, f"weights have k = {weights.shape[1]} and inputs k = {depth}")
        weights = _quantise(weights, name)
    size = weights.shape[1] * weights.itemsize
    _expect(
        size == format.row_bytes(depth),
        f"a row of {depth} {name} weights has {format.row_bytes(depth)} bytes, not {size}",
    )
    return Rows.of(weights, name, depth)


def _quantise(weights: Array, type: str) -> Array:
    from gguf import GGMLQuantizationType as Type  # slow to import

    from pumice.kernels.quantising import quantise

    try:
        return quantise(weights.astype(np.float32), Type(FORMATS[type].gguf_type))
    except NotImplementedError:
        raise PumiceError(f"pumice cannot quantise to {type}; pass the weights as rows of GGUF bytes") from None


def _strides(array: Array) -> tuple[int, ...]:
    steps: Sequence[int] = [
        stride if extent > 1 else 0 for stride, extent in zip(array.strides, array.shape, strict=True)
    ]
    _expect(
        all(step >= 0 and step % array.itemsize == 0 for step in steps), "copy takes no reversed or unaligned views"
    )
    return (*(step // array.itemsize for step in reversed(steps)), 0, 0, 0, 0)[:4]


def _span(array: Array) -> Array:
    """The memory from a view's first element to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    return np.lib.stride_tricks.as_strided(array, (last // array.itemsize + 1,), (array.itemsize,))
