"""The tables and the chart of the GPU comparison."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path

COMPILED_PEERS = ["cuda_graph", "cuda_graph_tuned"]


@dataclass
class Row:
    """Times are in seconds, by runner."""

    model: str
    batch: int
    #: With a wait for the GPU after every call, and with many calls in a row.
    waited: dict[str, float] = field(default_factory=dict)
    queued: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    floor: float = math.nan
    kernels: int = 0
    cold_start: float = math.nan
    warm_start: float = math.nan
    envoi_bytes: int = 0
    eager_bytes: int = 0

    @property
    def is_right(self) -> bool:
        return self.errors["envoi"] <= 2 * self.errors["eager"]


def speedup(times: dict[str, float]) -> float:
    """The faster compiled peer's time over Envoi's."""
    peers = [times[name] for name in COMPILED_PEERS if name in times]
    return min(peers, default=math.nan) / times["envoi"]


def _table(header: str, lines: list[list[str]]) -> str:
    rule = "|---" * (header.count("|") + 1) + "|"
    return "\n".join([f"| {header} |", rule, *(f"| {' | '.join(cells)} |" for cells in lines)])


def _speed_cells(row: Row) -> list[str]:
    times = [row.floor, *map(row.waited.get, ("envoi", "eager", *COMPILED_PEERS))]
    return [
        f"{row.model}, {row.batch}",
        *("-" if time is None else f"{time * 1e3:.3f}" for time in times),
        f"{speedup(row.waited):.2f}",
        f"{speedup(row.queued):.2f}",
    ]


def _cost_cells(row: Row) -> list[str]:
    return [
        f"{row.model}, {row.batch}",
        str(row.kernels),
        f"{row.cold_start:.2f}",
        f"{row.warm_start:.2f}",
        f"{row.envoi_bytes / 2**20:.0f} / {row.eager_bytes / 2**20:.0f}",
        f"{row.errors['envoi']:.1e} / {row.errors['eager']:.1e}" + " WRONG" * (not row.is_right),
    ]


def format_tables(rows: list[Row]) -> str:
    speed = "Model, batch | Floor | Envoi | Eager | Compiled | Max-autotune | Speed-up | Queued"
    cost = "Model, batch | Kernels | Cold, s | Warm, s | MiB / eager's | Error / eager's"
    parts = [
        _table(speed, list(map(_speed_cells, rows))),
        _table(cost, list(map(_cost_cells, rows))),
    ]
    networks = [row for row in rows if row.model != "chain"]
    for batch in sorted({row.batch for row in networks}):
        logs = [math.log(speedup(row.waited)) for row in networks if row.batch == batch]
        parts.append(f"Geometric mean at batch {batch}: {math.exp(statistics.fmean(logs)):.2f}")
    return "\n\n".join(parts)


def draw_chart(rows: list[Row], setting: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 0.32 * len(rows) + 1.2), layout="constrained")
    labels = [f"{row.model}, batch {row.batch}" for row in rows]
    bars = axes.barh(labels, [speedup(row.waited) for row in rows], color="#3b7dd8")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#444444", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Envoi's speed relative to torch.compile in a CUDA graph")
    axes.set_xlabel(setting)
    figure.savefig(path)
