"""One panel of bars for each workload."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from comparison.report import Record, figure
from comparison.workloads import NUM_WORKERS, RATE, SECONDS, SHARE, is_ours

_OURS, _PEER, _REFERENCE = "#1667b8", "#9aa3ad", "#dfe3e8"
_UNITS = {RATE: "steps/s, more is better", SECONDS: "seconds, less is better", SHARE: "share of the raw bytes sent"}
_TITLE_ROWS = 1.9
_INCHES_A_ROW = 0.23


def _panel(axes: Any, workload: Record) -> None:
    unit, results = workload["unit"], workload["contestants"]
    for row, (name, result) in enumerate(results.items()):
        colour = _OURS if is_ours(name) else _REFERENCE if name.startswith(("limit", "ray")) else _PEER
        axes.barh(row, result["median"], 0.75, color=colour)
        axes.plot([result["min"], result["max"]], [row, row], color="black", linewidth=1)
        lag = "" if result["policy_lag"] is None else f"  (lag {result['policy_lag']:.1f})"
        text = figure(result["median"], unit) + lag
        axes.annotate(text, (result["max"], row), (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(results)), [result["label"] for result in results.values()], fontsize=9)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlim(0, 1 if unit == SHARE else 1.85 * max(result["max"] for result in results.values()))
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(workloads: dict[str, Record], path: Path) -> None:
    """Fills two columns, top to bottom, with bars of one thickness."""
    heights = [len(workload["contestants"]) + _TITLE_ROWS for workload in workloads.values()]
    split = min(range(1, len(heights) + 1), key=lambda count: max(sum(heights[:count]), sum(heights[count:])))
    rows = max(sum(heights[:split]), sum(heights[split:])) + 2
    page = Figure(figsize=(11, rows * _INCHES_A_ROW), facecolor="white")
    for index, workload in enumerate(workloads.values()):
        left, above = (0.0, sum(heights[:index])) if index < split else (0.5, sum(heights[split:index]))
        page.text(left + 0.01, 1 - (above + 1.0) / rows, workload["title"], fontsize=10, fontweight="bold")
        page.text(left + 0.01, 1 - (above + 1.7) / rows, _UNITS[workload["unit"]], fontsize=8, color="#555555")
        bars = heights[index] - _TITLE_ROWS
        _panel(page.add_axes((left + 0.205, 1 - (above + heights[index]) / rows, 0.285, bars / rows)), workload)
    cores = "/".join(sorted({str(workload["hardware"]["logical_cpus"]) for workload in workloads.values()}))
    note = (
        f"{cores} CPUs and {NUM_WORKERS} workers (the peers take more on uneven envs), sampling only. Bars are "
        "medians, lines run from min to max, and each panel has its own scale. Lag is in versions of the weights."
    )
    page.text(0.01, 0.5 / rows, note, fontsize=8, color="#555555")
    page.savefig(path, format="png", dpi=150)
