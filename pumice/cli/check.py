"""`pumice check`"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import cycle, product
from typing import Annotated

from typer import Option

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.cli.kernel_options import Profile, progress_bar, step_launches, unloaded_model
from pumice.cli.model_options import Device, Model, Repo, Rules
from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matmul import is_matvec
from pumice.dispatcher.workloads import Bench, CopyWork, ProductWork, Workload
from pumice.errors import PumiceError
from pumice.heuristics.candidates import Candidate
from pumice.heuristics.documents import suggestion
from pumice.heuristics.report import op_label
from pumice.heuristics.rules import Guard
from pumice.heuristics.vocabulary import op_record
from pumice.kernels.attentions import CACHE_BITS
from pumice.kernels.catalogue import KERNELS
from pumice.kernels.copies import ELEMENT_BYTES, permuted_copy
from pumice.kernels.formats import FORMATS
from pumice.kernels.ops import MatMul, RowOp
from pumice.models.forward import plan_model
from pumice.models.tracing import recorded_widths

# Between them these have every epilogue, biases, norms on the heads and two head sizes. Each takes one type of cache.
SAMPLE_MODELS = ("tiny-qwen2", "tiny-qwen3", "tiny-qwen3moe", "tiny", "tiny-qwen35", "tiny-deepseek2")
SAMPLE_WIDTHS = (1, 5, 96)
SAMPLE_ROW = 512


def check(
    model: Model = None,
    repo: Repo = None,
    only: Annotated[str, Option("--kernel", help="Only kernels whose name holds this text.")] = "",
    profile: Profile = None,
    rules: Rules = None,
    device: Device = None,
) -> None:
    """Compare every kernel that this device can run with NumPy, or with -m, the pipelines that serve that model."""
    names = [name for name in KERNELS if only.lower() in name]
    if not names:
        raise PumiceError(f"no kernel's name holds {only!r}; {suggestion(only, KERNELS)}")
    with closing(Dispatcher(device, rule_files=rules or (), profile=profile)) as dispatcher:
        if model or repo:
            shapes = unloaded_model(model, repo)
            launches = [
                each for width in recorded_widths(512) for each in step_launches(shapes, dispatcher.planner, width)
            ]
        else:
            launches = list(_every_kernel(dispatcher, names))
        unique = {launch.variant.key: launch for launch in launches if launch.variant.kernel.name in names}
        verdicts: dict[str, list[tuple[Launch, str]]] = defaultdict(list)
        with progress_bar("Checking kernels") as progress:
            dispatcher.build((launch.variant for launch in unique.values()), lambda done: progress(done / 2))
            for done, launch in enumerate(unique.values()):
                verdicts[launch.variant.kernel.name].append((launch, dispatcher.verify(launch, again=True)))
                progress(0.5 + (done + 1) / len(unique) / 2)
        print(dispatcher.facts.name)
    failed = 0
    for name in names:
        faults = [(launch, verdict) for launch, verdict in verdicts[name] if verdict]
        total, failed = len(verdicts[name]), failed + len(faults)
        if total:
            print(f"  {name:<28}{total - len(faults)} of {total} pipelines pass")
        for launch, verdict in faults:
            print(f"    FAILED {op_label(launch.variant.op)} {dict(launch.variant.chosen)}: {verdict}")
    if idle := [name for name in names if not verdicts[name] and KERNELS[name].op in CHECKS]:
        print(f"Not run, for want of a device feature or of an op that uses them: {', '.join(idle)}")
    if failed:
        raise PumiceError(
            f"{failed} of {len(unique)} pipelines are wrong on this device, and will not be used to serve"
        )


def _every_kernel(dispatcher: Dispatcher, names: list[str]) -> Iterator[Launch]:
    """Each kernel in turn is proposed for every op of a few small models, and for every type of weights."""
    models = [plan_model(synthetic_checkpoint(SHAPES[shape], "Q4_K_M", shape, 0)) for shape in SAMPLE_MODELS]
    orders = ((0, 1, 2, 3), (2, 1, 0, 3), (0, 2, 1, 3))
    copies = [CopyWork(permuted_copy(type, (8, 8, 8, 1), order)) for type in ELEMENT_BYTES for order in orders]
    with Bench(dispatcher, rotate=False) as bench:
        for kernel in map(KERNELS.__getitem__, names):
            on_rows = op_record(kernel.op) is RowOp
            rule = Candidate(kernel.name).rule()
            if on_rows:  # some have work only where a matmul does not absorb it
                rule = replace(rule, guard=Guard(), options={"fuse": False})
            planner = Planner(dispatcher.facts, dispatcher.overrides.adding(rule))
            width = SAMPLE_WIDTHS[1 if is_matvec(kernel) else 2]
            works: list[Workload] = [*copies, *(ProductWork((MatMul(type, 256, width, 768),)) for type in FORMATS)]
            launches = [launch for work in works for launch in work.trace(bench, planner)]
            for (model, cache_type), width in product(zip(models, cycle(CACHE_BITS)), SAMPLE_WIDTHS):
                launches += step_launches(model, planner, width, cache_type)
            own = [launch for launch in launches if launch.variant.kernel is kernel]
            if on_rows and not own and kernel.op in CHECKS:  # such as sampling, which is no part of a model's step
                own = [Launch(planner.row_variant(kernel.op, 1, SAMPLE_ROW), (), {})]
            yield from own
