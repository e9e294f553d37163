"""The rows of a comparison: how they are named, and how their results are shown."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pumice.bench.tables import markdown
from pumice.bench.timing import Workload
from pumice.errors import PumiceError

Kind = Literal["stream", "slots", "http", "launch"]

GROUPS = {
    "stream": "tg128,pp512,pp2048",
    "slots": "slots2,slots4,slots8,slots16,slots32,slots64",
    "depth": "pp1024@d15360,tg128@d15360",
    "http": "http1,http4,http16,http32",
    "engine": "stream,slots,depth",
    "all": "engine,http,launch",
}
_NAME = re.compile(r"(?P<kind>pp|tg|slots|http)(?P<size>[1-9]\d{0,6})(?:@d(?P<depth>\d{1,7}))?")


@dataclass(frozen=True)
class Row:
    name: str
    kind: Kind
    workload: Workload


def parse_rows(names: str) -> list[Row]:
    rows: list[Row] = []
    for name in names.lower().replace(" ", "").split(","):
        rows += parse_rows(GROUPS[name]) if name in GROUPS else [_row(name)]
    return list(dict.fromkeys(rows))


def _row(name: str) -> Row:
    if name == "launch":
        return Row(name, "launch", Workload(128, 256))
    match = _NAME.fullmatch(name)
    if not match or (match["depth"] and match["kind"] not in ("pp", "tg")):
        raise PumiceError(f"unknown row {name!r}; write ppN, tgN, either with @dN, slotsN, httpN, launch, or a group: "
                          + ", ".join(GROUPS))  # fmt: skip
    size, depth = int(match["size"]), int(match["depth"] or 0)
    return {
        "pp": Row(name, "stream", Workload(prompt=size, depth=depth)),
        "tg": Row(name, "stream", Workload(generate=size, depth=depth)),
        "slots": Row(name, "slots", Workload(128, 64, slots=size)),
        "http": Row(name, "http", Workload(128, 256, slots=size)),
    }[match["kind"]]


@dataclass
class Result:
    """Each engine is judged by its best sample."""

    name: str
    unit: Literal["t/s", "ms", "s"] = "t/s"
    pumice: list[float] = field(default_factory=list)
    peer: list[float] = field(default_factory=list)
    divergence: float | None = None  # None: not checked
    fastest: float | None = None  # what the device's limits allow

    def best(self, samples: Sequence[float]) -> float:
        return max(samples) if self.unit == "t/s" else min(samples)

    @property
    def ratio(self) -> float | None:
        """Above 1 when pumice is faster."""
        if not (self.pumice and self.peer):
            return None
        ratio = self.best(self.pumice) / self.best(self.peer)
        return ratio if self.unit == "t/s" else 1 / ratio

    @property
    def share_of_limit(self) -> float | None:
        return self.best(self.pumice) / self.fastest if self.pumice and self.fastest else None

    def record(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio, "share_of_limit": self.share_of_limit}

    def cells(self) -> dict[str, str]:
        def shown(value: float | None, layout: str) -> str:
            return "-" if value is None else layout.format(value)

        def figure(samples: Sequence[float]) -> str:
            return shown(self.best(samples) if samples else None, "{:,.2f}" if self.unit == "s" else "{:,.1f}")

        def spread(samples: Sequence[float]) -> str:
            return shown((max(samples) - min(samples)) / max(samples) if len(samples) > 1 else None, "{:.0%}")

        return {
            "row": self.name,
            "unit": self.unit,
            "pumice": figure(self.pumice),
            "llama.cpp": figure(self.peer),
            "ratio": shown(self.ratio, "{:.2f}x"),
            "spread": f"{spread(self.pumice)} / {spread(self.peer)}",
            "of limit": shown(self.share_of_limit, "{:.0%}"),
            "KL": shown(self.divergence, "{:.4f}"),
        }


def table(results: Sequence[Result]) -> str:
    return markdown([result.cells() for result in results], left=("row", "unit"))


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    timed = [result for result in results if result.ratio]
    figure = Figure(figsize=(9, 1.4 + 0.32 * len(timed)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([result.name for result in timed], [result.ratio or 0 for result in timed], color="#c8553d")
    labels = ["{ratio}  ({pumice} against {0} {unit})".format(c["llama.cpp"], **c) for c in map(Result.cells, timed)]
    axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.45, y=0.02)
    axes.set_title(title, fontsize=10)
    axes.set_xlabel("speed of pumice, where llama.cpp's is 1")
    figure.savefig(path, dpi=120)
