"""Single ops on made-up data, traced as a model would trace them, for timing and checking without a model's weights."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from pumice.dispatcher.attention import Cache, Heads, WorkList, attention_launch, attention_variant
from pumice.dispatcher.attention_work import Queries, WorkPlan
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.expert_work import ExpertWork
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matmul import FORMS, Epilogue, Inputs, Product, input_bytes
from pumice.dispatcher.matrices import Matrix, Segment
from pumice.dispatcher.ops import Norm, Ops, Stream
from pumice.dispatcher.scratch import Scratch
from pumice.gpu.memory import ALIGNMENT, MIB, Buffer
from pumice.kernels.copies import ELEMENT_BYTES, StridedCopy
from pumice.kernels.formats import STEP_COLUMNS, TILE_ROWS, tile_layout
from pumice.kernels.kernel import ceil_div, round_up
from pumice.kernels.ops import PAGE_TOKENS, Attention, ExpertMatMul, MatMul

POOL_BYTES = 384 * MIB  # several times the largest GPU cache
SOFTWARE_POOL_BYTES = 32 * MIB
SAMPLE_SECONDS = 250e-6
MOST_REPEATS = 16


class Bench:
    """Times workloads. Their weights walk through a large pool, so that no cache holds them between repeats."""

    def __init__(self, dispatcher: Dispatcher, rotate: bool = True) -> None:
        self.dispatcher, self._arena = dispatcher, dispatcher.gpu.arena()
        pool_bytes = SOFTWARE_POOL_BYTES if dispatcher.facts.device_type == "software" else POOL_BYTES
        self._least_pool = min(pool_bytes if rotate else MIB, self._arena.max_allocation)
        self._pool, self._next = Buffer(None, 0, 0, 0), 0
        self._uploaded: dict[bytes, Buffer] = {}
        self.scratch = Scratch(self._zeros)

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        self._arena.free()

    def resident(self, size: int) -> Buffer:
        """Random data that is the same each time, as activations stay in the cache."""
        if size > self._pool.size:
            self._pool = self._arena.allocate(max(round_up(size, ALIGNMENT), self._least_pool))
            # Small and finite whether read as fp16 or fp32. Zeros would draw less power, and run at higher clocks.
            noise = np.random.default_rng(0).integers(0, 1 << 16, MIB // 2, np.uint16) & 0x87FF | 0x2000
            transfer = self.dispatcher.transfer
            transfer.write(self._pool, noise[: self._pool.size // 2])
            for start in range(MIB, self._pool.size, MIB):
                transfer.copy(self._pool.part(0, min(MIB, self._pool.size - start)), self._pool.part(start))
            transfer.run()
        return self._pool.part(0, size)

    def cold(self, size: int) -> Buffer:
        """Random data that has not been read lately."""
        self.resident(size)
        start = self._next if self._next + size <= self._pool.size else 0
        self._next = start + round_up(size, ALIGNMENT)
        return self._pool.part(start, size)

    def weights(self, type: str, rows: int, depth: int) -> Buffer:
        tiles = self.cold(ceil_div(rows, TILE_ROWS) * tile_layout(type, depth)["tile_bytes"])
        self.name_codebook(tiles, type, depth)
        return tiles

    def name_codebook(self, tiles: Buffer, type: str, depth: int) -> None:
        """A dispatch finds its format's codebook through its first tile."""
        if table := self.dispatcher.codebook(type):
            address = tiles.part(tile_layout(type, depth)["address_at"])
            self.dispatcher.transfer.write(address, np.array([table.address], np.uint64))

    def words(self, values: Iterable[int]) -> Buffer:
        array = np.fromiter(values, np.uint32)
        if (key := array.tobytes()) not in self._uploaded:
            self._uploaded[key] = self._arena.allocate(array.nbytes)
            self.dispatcher.transfer.write(self._uploaded[key], array)
        return self._uploaded[key]

    def measure(self, work: "Workload", planner: Planner, give_up: float = np.inf) -> float:
        """Device seconds for one run. Work that is slower than `give_up` is not timed with care."""
        once = float(self.dispatcher.time([work.trace(self, planner)], runs=1)[0])
        if once > give_up:  # some drivers finish compiling during the first run
            once = float(self.dispatcher.time([work.trace(self, planner)], runs=1)[0])
        if once > give_up:
            return once
        repeats = int(np.clip(SAMPLE_SECONDS / max(once, 1e-9), 1, MOST_REPEATS))
        lead_in = work.trace(self, planner) if repeats > 1 else []
        timed = [launch for _ in range(repeats) for launch in work.trace(self, planner)]
        return float(self.dispatcher.time([lead_in, timed], runs=1)[1]) / repeats

    def warm_up(self, work: "Workload", seconds: float = 1.0) -> None:
        """A GPU that sat idle while pipelines were compiled has dropped its clocks."""
        if self.dispatcher.facts.device_type != "software":
            launches = [launch for _ in range(MOST_REPEATS) for launch in work.trace(self, self.dispatcher.planner)]
            self.dispatcher.time([launches], runs=1, warm_up=seconds)

    def _zeros(self, size: int) -> Buffer:
        buffer = self._arena.allocate(round_up(size, 4))
        self.dispatcher.transfer.write(buffer, np.zeros(buffer.size, np.uint8))
        return buffer


@dataclass(frozen=True)
class ProductWork:
    """A fused matmul, one op for each of its segments, with the norms that its kernels cannot absorb."""

    ops: tuple[MatMul, ...]
    label: str = field(default="mul_mat", compare=False)
    segment_rows: tuple[int, ...] = ()  # where there are several

    def at(self, width: int) -> "ProductWork":
        return replace(self, ops=tuple(replace(op, n=width) for op in self.ops))

    def trace(self, bench: Bench, planner: Planner) -> list[Launch]:
        columns, depth, epilogue = self.ops[0].n, self.ops[0].k, self.ops[0].epilogue
        segments, rows = [], 0
        for op, count in zip(self.ops, self.segment_rows or (self.ops[0].m,), strict=True):
            segments.append(Segment(op.type, rows, count, bench.weights(op.type, count, depth)))
            rows += count
        matrix = Matrix(tuple(segments), rows, depth, interleaved=epilogue == "gated")
        ops, product = Ops(planner, bench.scratch, columns), Product(planner, matrix, columns, epilogue, self.label)
        for op, tail, narrowed in product.parts():
            if narrowed:
                bench.name_codebook(tail.buffer, op.type, depth)
        norm = Norm(bench.resident(4 * round_up(max(rows, depth), STEP_COLUMNS)), 1e-5)
        given = {form: bench.resident(input_bytes(form, columns, depth)) for form in product.forms}
        if epilogue == "residual":
            stream = Stream(bench.scratch.get("stream", 4 * columns * rows), rows)
            ops.add(stream, matrix, lambda _: Inputs(given), self.label)
            ops.norm(stream, norm)(product)
            return ops.launches
        inputs = Inputs(given, bench.scratch.get("squares", input_bytes("f32", columns, depth) // TILE_ROWS), 1e-5)
        if not (product.defers_norm and len(given) == 1):
            ops.norm(Stream(bench.scratch.get("stream", input_bytes("f32", columns, depth)), depth), norm)(product)
            inputs = Inputs(given)
        if epilogue == "gated":
            ops.gated(matrix, lambda _: inputs)(product)
        else:  # RoPE is timed as a plain store, under the plan that RoPE gets
            outputs = bench.scratch.get("outputs", 4 * columns * rows)
            ops.multiply(product, inputs, Epilogue.storing(outputs, rows), product.fuses)
        return ops.launches


@dataclass(frozen=True)
class AttentionWork:
    """Decoding is timed on one short, one long and a batch of sequences; a prompt at its start and at depth."""

    ops: tuple[Attention]
    kv_heads: int
    label: str = "attention"

    def at(self, width: int) -> "AttentionWork":
        return replace(self, ops=(replace(self.ops[0], n=width),))

    def trace(self, bench: Bench, planner: Planner) -> list[Launch]:
        steps = [(1, 255), (1, 4095), (16, 511)] if self.ops[0].n == 1 else [(1, 0), (1, 2048)]
        return [self._step(bench, planner, sequences, position) for sequences, position in steps]

    def _step(self, bench: Bench, planner: Planner, sequences: int, position: int) -> Launch:
        op = self.ops[0]
        heads = Heads(op.head_size, op.group * self.kv_heads, self.kv_heads, op.head_size**-0.5)
        each, columns = ceil_div(position + op.n, PAGE_TOKENS), sequences * op.n
        size = sequences * each * heads.page_bytes(op.type)
        cache = Cache(bench.cold(size), bench.cold(size), op.type, op.type)
        variant = attention_variant(planner, heads, cache, op.n, output_form=FORMS.index("f16"), has_sinks=False)
        plan = WorkPlan.of(variant.constants, planner.facts.cores)
        spans = [Queries(i * op.n, op.n, position, range(i * each, (i + 1) * each), i * each) for i in range(sequences)]
        width = heads.queries * heads.size
        arguments = {
            "queries": bench.resident(2 * columns * width),
            "pages": bench.words(range(sequences * each)),
            "outputs": bench.scratch.get("attended", input_bytes("f16", columns, width)),
        }
        work = WorkList(op.n, plan, bench.words(chain(*plan.items(spans))))
        launch = attention_launch(variant, heads, cache, work, bench.scratch, arguments)
        return replace(launch, overlaps=False, bytes=2 * size, flops=4 * columns * width * (position + (op.n + 1) // 2))


@dataclass(frozen=True)
class CopyWork:
    copy: StridedCopy

    def trace(self, bench: Bench, planner: Planner) -> list[Launch]:
        size = self.copy.count * ELEMENT_BYTES[self.copy.type]
        return [copy_launch(planner, self.copy, bench.resident(size), bench.scratch.get("outputs", size))]


ModelWork = ProductWork | ExpertWork | AttentionWork
Workload = ModelWork | CopyWork


def copy_launch(planner: Planner, copy: StridedCopy, source: Buffer, target: Buffer) -> Launch:
    variant = planner.variant(copy.op)
    groups, arguments = copy.launch(variant.kernel, variant.constants)
    moved = 2 * copy.count * ELEMENT_BYTES[copy.type]
    return Launch(variant, groups, {**arguments, "source": source, "target": target}, "copy", bytes=moved)


def workloads_of(launches: Iterable[Launch]) -> Counter[ModelWork]:
    """The matmuls and attentions among traced launches, with how often each occurs."""
    found: Counter[ModelWork] = Counter()
    segments: list[tuple[MatMul, Any]] = []
    for launch in launches:
        op = launch.variant.op
        if isinstance(op, Attention):
            found[AttentionWork((op,), launch.variant.constants["kv_heads"])] += 1
        elif isinstance(op, ExpertMatMul):
            found[ExpertWork((op,), launch.label)] += 1
        elif isinstance(op, MatMul) and not launch.arguments.get("first_column"):
            segments.append((op, launch.arguments["rows"]))
            if sum(count for _, count in segments) == op.m:
                alike = groupby(segments, key=lambda segment: segment[0])
                ops, rows = zip(*((each, sum(count for _, count in run)) for each, run in alike), strict=True)
                found[ProductWork(ops, launch.label, rows if ops[1:] else ())] += 1
                segments = []
    return found
