"""Turns runs into medians, ratios and Markdown."""

import statistics
from collections.abc import Iterator
from typing import Any

from comparison.workloads import CONTESTANTS, RATE, SECONDS, SHARE, is_ours

Record = dict[str, Any]


def summarise(name: str, runs: list[Record], details: Record, measured_at: str) -> Record:
    values = [run["value"] for run in runs]
    lags = [run["policy_lag"] for run in runs if run["policy_lag"] is not None]
    return {
        "label": CONTESTANTS[name].label,
        "median": statistics.median(values),
        "min": min(values),
        "max": max(values),
        "policy_lag": statistics.median(lags) if lags else None,
        "measured_at": measured_at,
        **details,
        "runs": runs,
    }


def figure(value: float, unit: str) -> str:
    return format(value, {RATE: ",.0f", SECONDS: ".1f", SHARE: ".3f"}[unit])


def _ratios(results: dict[str, Record]) -> Iterator[tuple[str, ...]]:
    """Each Headrace contestant over plain Headrace, and over everyone who is not Headrace."""
    for name, ours in results.items():
        for other, theirs in results.items():
            if is_ours(name) and other != name and (other == "headrace" or not is_ours(other)):
                yield ours["label"], theirs["label"], f"{ours['median'] / theirs['median']:.2f}", _spread(ours, theirs)


def _spread(ours: Record, theirs: Record) -> str:
    if ours.get("measured_at") != theirs.get("measured_at"):
        return "not measured side by side"
    rounds = [a["value"] / b["value"] for a, b in zip(ours["runs"], theirs["runs"], strict=True)]
    return f"{min(rounds):.2f} to {max(rounds):.2f}"


def markdown(workloads: dict[str, Record]) -> str:
    figures = ["| Workload | Contestant | Median | Min to max | Policy lag |", "|---|---|---|---|---|"]
    ratios = ["| Workload | Contestant | Over | Ratio of medians | Within a round |", "|---|---|---|---|---|"]
    for workload in workloads.values():
        title, unit = workload["title"], workload["unit"]
        for index, result in enumerate(workload["contestants"].values()):
            median, low, high = (figure(result[key], unit) for key in ("median", "min", "max"))
            lag = "" if result["policy_lag"] is None else f"{result['policy_lag']:.2f}"
            figures.append(_row("" if index else title, result["label"], f"{median} {unit}", f"{low} to {high}", lag))
        ratios += [_row("" if index else title, *cells) for index, cells in enumerate(_ratios(workload["contestants"]))]
    return "\n".join([*figures, "", *ratios])


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
