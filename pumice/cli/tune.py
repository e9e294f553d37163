"""`pumice tune`"""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from pumice.cli.kernel_options import progress_bar, step_launches, unloaded_model
from pumice.cli.model_options import Device, Model, Repo
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.tuning import Tuner, Verdict, cases_of
from pumice.dispatcher.workloads import Bench, workloads_of
from pumice.errors import PumiceError
from pumice.heuristics import rulebook
from pumice.heuristics.candidates import check_replaceable, save_tuned, tuned_id, tuned_rule
from pumice.heuristics.saved import tuning_path


def tune(
    model: Model = None,
    repo: Repo = None,
    seconds: Annotated[float, Option(min=1, help="Stop searching in time to finish within about this long.")] = 100,
    most_width: Annotated[int, Option("--max-width", min=1, help="Tune steps of up to this many tokens.")] = 512,
    output: Annotated[Path | None, Option("-o", "--output", help="Write here, and not where `serve` looks.")] = None,
    device: Device = None,
) -> None:
    """Time kernels and their constants on a model's shapes, and write rules for the gains that beat the noise."""
    shapes = unloaded_model(model, repo)
    with closing(Dispatcher(device)) as dispatcher:
        facts = dispatcher.facts
        dispatcher.overrides = dataclasses.replace(dispatcher.overrides, rules=())  # gains are over the shipped rules
        switched = [rule.id for rule in rulebook(facts, dispatcher.overrides).rules if "switch" in rule.guard.keys]
        if switched and not output:
            raise PumiceError(
                f"rules tuned under {switched[0]} would also be served without it; unset it, or pass -o FILE"
            )
        path = output or tuning_path(facts)
        if output:
            check_replaceable(output)
        cases = cases_of(workloads_of(step_launches(shapes, dispatcher.planner, 1)), most_width)
        with Bench(dispatcher) as bench, progress_bar(f"Tuning {facts.name}") as progress:
            tuner = Tuner(bench, seconds, progress)
            verdicts = tuner.run(cases)
    entries = [
        tuned_rule(facts, each.case.work.ops, each.case.widths, each.winner, _evidence(each))
        for each in verdicts
        if each.winner
    ]
    settled = [each for each in verdicts if each.winner or not tuner.cut_short]  # a hurried run undoes no earlier gain
    save_tuned(path, entries, (tuned_id(each.case.work.ops, each.case.widths) for each in settled))
    _print_gains(verdicts)
    print(f"Timed {sum(len(case.seen) for case in cases)} plans. Wrote {len(entries)} rules to {path}")
    if tuner.cut_short:
        print("There was not time for every candidate; more --seconds may find more.")


def _evidence(verdict: Verdict) -> str:
    return f"{verdict.before * 1e6:.1f} to {verdict.after * 1e6:.1f} us at n = {verdict.case.widths[-1]}"


def _print_gains(verdicts: Sequence[Verdict]) -> None:
    for verdict in sorted(
        verdicts, key=lambda each: (each.case.work.label, each.case.work.ops[0].type, each.case.widths[-1])
    ):
        if verdict.winner:
            work, changes = verdict.case.work, " ".join(f"{name}={value}" for name, value in verdict.winner.changes)
            types = "+".join(dict.fromkeys(op.type for op in work.ops))
            print(f"{work.label:<12} {types:<10} {_evidence(verdict):<32} {verdict.winner.kernel} {changes}")
