"""`pumice explain`"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import Annotated

from typer import Option

from pumice.cli.kernel_options import Profile, step_launches, unloaded_model
from pumice.cli.model_options import AsJson, Device, Model, Repo, Rules
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.launch import Planner
from pumice.errors import PumiceError
from pumice.heuristics import Plan, device_class, load_overrides, load_profile, switch_warnings
from pumice.heuristics.report import kernels_report, make_op, op_label, plan_report
from pumice.kernels.ops import MatMul, Op

log = logging.getLogger(__name__)
WIDTHS = (1, 2, 4, 8, 16, 32, 512)


def explain(
    model: Model = None,
    repo: Repo = None,
    widths: Annotated[
        list[int] | None, Option("-n", "--width", min=1, max=65536, help="Tokens in a step; repeat it.")
    ] = None,
    op: Annotated[str | None, Option(help="One op in place of a model: mul_mat, flash_attn, copy, ...")] = None,
    type: Annotated[str | None, Option(help="Of the op's weights, cache or elements, such as q8_0.")] = None,
    shape: Annotated[str | None, Option(help="mul_mat: M,N,K. flash_attn: HEAD_SIZE,GROUP,N. copy: 4 extents.")] = None,
    epilogue: Annotated[str | None, Option(help="mul_mat: store, residual, gated or rope.")] = None,
    permute: Annotated[str | None, Option(help="copy: where each axis goes, such as 2,1,0,3.")] = None,
    profile: Profile = None,
    rules: Rules = None,
    deterministic: Annotated[bool, Option("--deterministic", help="As `serve --deterministic` would.")] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Show which kernel runs each op, with which constants, by which rules, and why the others lost."""
    if bool(model or repo) == bool(op or shape):
        raise PumiceError("name either a model, with -m FILE, or one op: --op mul_mat --type q8_0 --shape M,N,K")
    if profile:
        facts = load_profile(profile)
        planner = Planner(
            facts, load_overrides(facts, rule_files=rules or (), profile=facts, deterministic=deterministic)
        )
        for warning in switch_warnings():
            log.warning("%s", warning)
    else:
        with closing(Dispatcher(device, rule_files=rules or (), deterministic=deterministic)) as dispatcher:
            planner = dispatcher.planner
    labels: dict[Op, str] = {}
    if model or repo:
        shapes = unloaded_model(model, repo)
        for width in sorted(widths or WIDTHS):
            labels |= {launch.variant.op: launch.label for launch in step_launches(shapes, planner, width)}
        report = kernels_report(planner.facts, planner.overrides, labels)
    else:
        single = make_op(op or "mul_mat", type, shape, epilogue, permute)
        labels, report = {single: ""}, plan_report(planner.plan(single))
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print(f"{planner.facts.name}, class {device_class(planner.facts)}")
    by_shape: dict[str, list[Plan]] = defaultdict(list)
    for each, label in labels.items():
        named = f"{label}: " if label and isinstance(each, MatMul) else ""
        by_shape[named + op_label(each, without="n")].append(planner.plan(each))
    for title, plans in by_shape.items():
        print("", title, *_plan_lines(plans), sep="\n")
    used = {rule.id: rule for plans in by_shape.values() for plan in plans for rule in plan.applied}
    print("\nEvidence")
    for rule in used.values():
        print(f"  {rule.id}: {rule.evidence or 'none given'}{' (kept only if it times faster)' * rule.confirm}")


def _plan_lines(plans: Sequence[Plan]) -> Iterator[str]:
    """Widths that got their kernel for the same reasons share one account of them."""
    for reasons, alike in groupby(plans, _reason_lines):
        for launched, same in groupby(alike, _launched):
            widths = ",".join(str(getattr(plan.op, "n", 1)) for plan in same)
            yield f"  n={widths:<6} {launched}"
        yield from (f"           {line}" for line in reasons)


def _launched(plan: Plan) -> str:
    chunks = " in chunks " + "+".join(str(each.columns) for each in plan.dispatches) if plan.dispatches[1:] else ""
    constants = " ".join(f"{name}={value}" for name, value in plan.dispatches[0].constants.items())
    return f"{plan.kernel.name}{chunks}: {constants}"


def _reason_lines(plan: Plan) -> list[str]:
    losers = defaultdict(list)
    for kernel, reason in plan.lost.items():
        losers[reason].append(kernel)
    return [
        *(f"rule     {rule.id} ({rule.location})" for rule in plan.applied),
        *(f"dropped  {rule}: {reason}" for rule, reason in plan.dropped.items()),
        *(f"lost     {', '.join(kernels)}: {reason}" for reason, kernels in losers.items()),
    ]
