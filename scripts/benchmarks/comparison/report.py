"""Turns runs into medians, verdicts and Markdown."""

import statistics
from typing import Any

from comparison.workloads import CONTESTANTS, RATE, SECONDS, SHARE, Goal

Record = dict[str, Any]


def summarise(name: str, runs: list[Record], versions: dict[str, str]) -> Record:
    values = [run["value"] for run in runs]
    lags = [run["policy_lag"] for run in runs if run["policy_lag"] is not None]
    return {
        "label": CONTESTANTS[name].label,
        "median": statistics.median(values),
        "min": min(values),
        "max": max(values),
        "policy_lag": statistics.median(lags) if lags else None,
        "versions": versions,
        "runs": runs,
    }


def judge(goal: Goal, unit: str, results: dict[str, Record]) -> Record:
    """Compares the medians. `min` and `max` compare the runs of one round with each other."""
    ours, theirs = results[goal.contestant], results[goal.against or goal.contestant]
    text, compare = {
        RATE: (f"at least {goal.target:g} x {theirs['label']}", lambda a, b: a / b),
        SECONDS: (f"at most {goal.target:g} s more than {theirs['label']}", lambda a, b: a - b),
        SHARE: (f"at most {goal.target:g} {SHARE} sent, and rebuilt exactly", lambda a, b: a),
    }[unit]
    reached = compare(ours["median"], theirs["median"])
    rounds = [compare(a["value"], b["value"]) for a, b in zip(ours["runs"], theirs["runs"], strict=True)]
    met = reached >= goal.target if unit == RATE else reached <= goal.target
    verdict = goal._asdict() | {"text": f"{ours['label']}: {text}", "reached": reached}
    if unit == SHARE:
        verdict["rebuilt_exactly"] = not any(run["rows_wrong"] for run in ours["runs"])
        met = met and verdict["rebuilt_exactly"]
    return verdict | {"min": min(rounds), "max": max(rounds), "met": met}


def figure(value: float, unit: str) -> str:
    return format(value, {RATE: ",.0f", SECONDS: ".1f", SHARE: ".3f"}[unit])


def markdown(workloads: dict[str, Record]) -> str:
    figures = ["| Workload | Contestant | Median | Min to max | Policy lag |", "|---|---|---|---|---|"]
    goals = ["| Workload | Target | Kind | Reached | Min to max | Met |", "|---|---|---|---|---|---|"]
    for workload in workloads.values():
        title, unit = workload["title"], workload["unit"]
        for index, result in enumerate(workload["contestants"].values()):
            median, low, high = (figure(result[key], unit) for key in ("median", "min", "max"))
            lag = "" if result["policy_lag"] is None else f"{result['policy_lag']:.2f}"
            figures.append(_row("" if index else title, result["label"], f"{median} {unit}", f"{low} to {high}", lag))
        for goal in workload["goals"]:
            met = "yes" if goal["met"] else "no" if goal.get("rebuilt_exactly", True) else "no: frames differ"
            spread = f"{goal['min']:.2f} to {goal['max']:.2f}"
            goals.append(_row(title, goal["text"], goal["level"], f"{goal['reached']:.2f}", spread, met))
    return "\n".join([*figures, "", *goals])


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
