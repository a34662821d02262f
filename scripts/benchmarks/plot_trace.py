"""Draws a file from `stream.trace` as a picture, with a row for each thread. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {
    "env_step": "#1b7837",
    "env_reset": "#a6dba0",
    "policy": "#2166ac",
    "weights": "#b2182b",
    "packing": "#e08214",
    "recording": "#8c510a",
    "idle": "#e0e0e0",
    "caller": "#762a83",
    "waiting": "#bdbdbd",
    "broadcast": "#f768a1",
    "decoding": "#000000",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    events = json.loads(args.trace.read_text())["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    threads = [event for event in events if event["name"] == "thread_name"]
    figure = Figure(figsize=(10, 1.1 + 0.4 * len(threads)), layout="constrained")
    axes = figure.subplots()
    legend = {}
    for stage, colour in COLOURS.items():
        for row, thread in enumerate(threads):
            spans = [event for event in events if event["name"] == stage and event["tid"] == thread["tid"]]
            if spans:
                bars = [(span["ts"] / 1000, span["dur"] / 1000) for span in spans]
                legend[stage] = axes.broken_barh(bars, (row - 0.4, 0.8), color=colour, linewidth=0)
    axes.set_yticks(range(len(threads)), [f"{processes[one['pid']]}: {one['args']['name']}" for one in threads])
    axes.invert_yaxis()
    axes.margins(x=0)
    axes.set_xlabel("milliseconds")
    figure.legend(
        legend.values(),
        legend.keys(),
        loc="outside upper center",
        ncols=len(legend),
        frameon=False,
        columnspacing=1,
        handlelength=1,
    )
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
