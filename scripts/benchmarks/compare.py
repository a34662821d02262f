"""Runs the same workloads on Headrace, its peers and the no-transport limit, side by side.

It needs Linux or macOS, Headrace's extras `torch`, `onnx`, `atari` and `plot`, psutil and mpe2. The first run installs
each peer in a virtual environment of its own; after that nothing leaves the machine. The contestants of a workload take
turns, and those that wait are frozen. Keep the machine otherwise idle for the 20 minutes or so that it takes.
The compiled peers need a C++ compiler.
"""

import argparse
import json
import platform
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import psutil
from comparison import chart, fragments, peers, report, workloads
from comparison.process import ROOT, ContestantProcess
from comparison.report import Record
from comparison.workloads import CONTESTANTS, SECONDS, WORKLOADS

from headrace import HeadraceError
from headrace.core.checks import real_number, whole_number
from headrace.core.files import replacing

_MOST_START_UPS = 3


def turns(names: list[str], runs: int) -> Iterator[str]:
    """Each round starts with another contestant."""
    for index in range(runs):
        first = index % len(names)
        yield from names[first:] + names[:first]


def start_fastest(
    python: Path, contestant: str, name: str, seconds: float, folder: Path, cleanup: ExitStack
) -> tuple[ContestantProcess, Record]:
    """Starts the contestant with each of its candidate settings, and keeps the fastest, frozen."""
    workload = WORKLOADS[name]
    candidates = workload.candidates.get(contestant, ({},))
    trials: dict[ContestantProcess, float] = {}
    for settings in candidates:
        process = cleanup.enter_context(ContestantProcess(python, contestant, name, folder, settings))
        process.wait_until_ready()
        # The first batch shows only that one worker is up, and its memory is still cold.
        trials[process] = process.run(seconds if len(candidates) > 1 else min(seconds, 1), workload.warm_up_s)["value"]
        process.freeze()
    fastest = max(trials, key=trials.__getitem__)
    for process in trials.keys() - {fastest}:
        process.close()
    if candidates == ({},):
        return fastest, {}
    tried = [{"settings": process.settings, "value": value} for process, value in trials.items()]
    print(f"{name}: {contestant} tried {json.dumps(tried)}", file=sys.stderr)
    return fastest, {"settings": fastest.settings, "tried": tried}


def measure(name: str, pythons: dict[str, Path], runs: int, seconds: float, folder: Path) -> dict[str, Record]:
    """A start-up is timed in a fresh process each run. For all else, each contestant starts once."""
    results: dict[str, list[Record]] = {contestant: [] for contestant in pythons}
    details: dict[str, Record] = {contestant: {} for contestant in pythons}
    processes: dict[str, ContestantProcess] = {}
    unit = WORKLOADS[name].unit
    with ExitStack() as cleanup:
        if unit != SECONDS:
            for contestant, python in pythons.items():
                started = start_fastest(python, contestant, name, seconds, folder, cleanup)
                processes[contestant], details[contestant] = started
        for contestant in turns(list(pythons), min(runs, _MOST_START_UPS) if unit == SECONDS else runs):
            if unit == SECONDS:
                with ContestantProcess(pythons[contestant], contestant, name, folder, {}) as process:
                    run = {"value": process.wait_until_ready(), "policy_lag": None}
                    details[contestant]["versions"] = process.versions()
            else:
                process = processes[contestant]
                process.thaw()
                run = process.run(seconds, WORKLOADS[name].warm_up_s)
                details[contestant]["versions"] = process.versions()
                process.freeze()
            results[contestant].append(run)
            print(f"{name}: {contestant} {report.figure(run['value'], unit)} {unit}", file=sys.stderr)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {name: report.summarise(name, results[name], details[name], now) for name in pythons}


def hardware() -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.processor() or platform.machine()),
        "logical_cpus": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def compare(name: str, pythons: dict[str, Path], runs: int, seconds: float) -> Record:
    """The record stands alone, since `--only` may put it beside those of another day."""
    workload = WORKLOADS[name]
    settings = {
        "env": workload.env,
        "policy": workload.policy,
        "num_workers": workloads.NUM_WORKERS,
        "num_envs_per_worker": workload.num_envs,
        "rollout_fragment_length": workloads.FRAGMENT_LENGTH,
        "train_batch_size": workload.train_batch_size,
        "broadcast_interval": workloads.BROADCAST_INTERVAL,
    }
    if workload.unit == workloads.RATE:
        settings["warm_up_s"] = workload.warm_up_s
    with tempfile.TemporaryDirectory(prefix="headrace-compare-") as folder:
        if workload.ready_made:
            settings["different_fragments"] = fragments.save(workload, Path(folder))
        results = measure(name, pythons, runs, seconds * workload.stretch, Path(folder))
    described = {"title": workload.title, "unit": workload.unit, "hardware": hardware(), "settings": settings}
    return described | {"contestants": results}


def merged(earlier: Record, record: Record) -> Record:
    """`record`, and the contestants that only `earlier` has, if they ran the same workload on the same hardware."""
    if any(earlier[key] != record[key] for key in ("title", "hardware", "settings")):
        print(f"{record['title']}: dropped the earlier results, of other settings or hardware.", file=sys.stderr)
        return record
    results = earlier["contestants"] | record["contestants"]
    return record | {"contestants": {name: results[name] for name in CONTESTANTS if name in results}}


def earlier_records(path: Path) -> dict[str, Record]:
    try:
        return dict(json.loads(path.read_text())["workloads"]) if path.exists() else {}
    except (ValueError, KeyError, TypeError) as error:
        raise HeadraceError(f"This run would update {path}, but that is not a comparison: {error!r}") from error


def line_ups(args: argparse.Namespace) -> dict[str, list[str]]:
    """The contestants of each workload that is to run."""
    found = {}
    for name, workload in WORKLOADS.items():
        wanted = [x for x in args.contestants or workload.contestants if CONTESTANTS[x].peer not in args.without]
        present = [x for x in CONTESTANTS if x in wanted and x in workload.contestants + workload.on_request]
        if present and name in (args.only or WORKLOADS):
            found[name] = present
        elif name in (args.only or ()):
            choices = ", ".join(workload.contestants + workload.on_request)
            raise HeadraceError(f"No contestant is left for {name}. It has: {choices}.")
    for contestant in args.contestants or ():
        if not any(contestant in present for present in found.values()):
            raise HeadraceError(f"--contestants names {contestant}, but --only and --without leave it no workload.")
    return found


def run(args: argparse.Namespace) -> None:
    whole_number("--runs", args.runs)
    real_number("--seconds", args.seconds)
    if args.out.suffix != ".json":
        raise HeadraceError(f"--out must end in .json, not {args.out.name!r}. The chart goes beside it.")
    records = earlier_records(args.out) if args.only or args.contestants else {}
    chosen = line_ups(args)
    pythons = {
        contestant: peers.python_of(peer, args.peers_dir) if (peer := CONTESTANTS[contestant].peer) else sys.executable
        for present in chosen.values()
        for contestant in present
    }
    for name, present in chosen.items():
        record = compare(name, {contestant: pythons[contestant] for contestant in present}, args.runs, args.seconds)
        records[name] = merged(records[name], record) if args.contestants and name in records else record
        records = {name: records[name] for name in WORKLOADS if name in records}
        # After each workload, so that a later failure loses nothing.
        with replacing(args.out) as partial:
            partial.write_text(json.dumps({"workloads": records}, indent=1) + "\n")
        with replacing(args.out.with_suffix(".png")) as partial:
            chart.draw(records, partial)
    print(report.markdown(records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--runs", type=int, default=5, help="runs of each contestant; at most 3 of a start-up (default: %(default)s)")
    add(
        "--seconds",
        type=float,
        default=1.0,
        help="length of a run, doubled on live Pong and tripled on uneven envs (default: %(default)s)",
    )
    add("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help="update just these, of: %(choices)s")
    add(
        "--contestants",
        nargs="+",
        choices=CONTESTANTS,
        metavar="NAME",
        help="update just these, wherever they can take part, also where they do not by default: %(choices)s",
    )
    add("--without", nargs="+", default=[], choices=peers.NAMES, help="peers to skip; the classic loop needs rllib")
    add("--peers-dir", type=Path, default=ROOT / ".peers", help="where the peers are installed (default: .peers)")
    add(
        "--out",
        type=Path,
        default=ROOT / "docs" / "comparison.json",
        help="the JSON file; the chart goes beside it, as .png (default: docs/comparison.json)",
    )
    args = parser.parse_args()
    # The default action would skip the clean-up, and leave frozen processes behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        run(args)
    except HeadraceError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
