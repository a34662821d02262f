"""Reads four streams on two hosts under Ctrl-C, while one fault after another strikes a process, a link or the disk.

The hosts are network namespaces on this machine. It exits with 1 if a fault is not survived, a step repeats, an episode
or group is not whole, a ledger is ever off, or memory grows.
"""

import argparse
import json
import logging
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from soaking import faults, network
from soaking.checks import Reader
from soaking.env import EPISODE, NAME, WAYS_TO_BREAK, BreakableEnv, T

import headrace
from headrace.cluster.embedded_ray import loopback_only
from headrace.testing import CountingPolicy

LONGEST_RECOVERY_S = 400
MOST_GROWTH = 1.1
STEP_SECONDS = 0.02
PROBLEMS = (
    "not_recovered",
    "repeated_steps",
    "ledger_off",
    "wrong_weights",
    "too_old",
    "broken_episodes",
    "broken_groups",
    "recorded_twice",
    "memory_grew",
)
COMMON = {
    "num_workers": 2,
    "num_cpus": 0,
    "train_batch_size": 100,
    "rollout_fragment_length": 25,
    "sample_timeout_s": 15,
    "replay_proportion": 1,
    "replay_buffer_num_slots": 200,
}
STREAMS = {
    "tree": {"num_aggregation_workers": 2, "output_max_rows_per_file": 500, "output_write_timeout_s": 6},
    "central": {
        "inference": "central",
        "inference_num_cpus": 0,
        "inference_timeout_s": 10,
        "transport": "ray",
        "env_stepping": "threads",
        "env_timeout_s": 10,
        "num_envs_per_worker": 2,
    },
    "episodes": {
        "batch_mode": "episodes",
        "max_policy_lag": 4,
        "env_stepping": "processes",
        "env_timeout_s": 10,
        "num_envs_per_worker": 2,
    },
    "groups": {"batch_mode": "episodes", "group_size": 2, "num_envs_per_worker": 2},
}
# Each host has one of each, so every stream has one worker beside the learner and one across the link.
RESOURCES = dict.fromkeys(STREAMS, 1)

Catalogue = list[tuple[str, Callable[[], faults.Fault]]]


def open_streams(stack: ExitStack, folder: Path, seed: int, counts: Counter) -> dict[str, Reader]:
    """The stream "tree" also records, and replays demonstrations."""
    (folder / "volume").mkdir()
    (folder / "disk").symlink_to(folder / "volume")
    readers = {}
    for name, own in STREAMS.items():
        options = {**COMMON, **own, "address": network.ADDRESS, "resources": {name: 1}, "seed": seed}
        if name == "tree":
            options["output"] = folder / "disk/out"
        env = partial(BreakableEnv, folder / f"{name}-fuse", STEP_SECONDS)
        policy = CountingPolicy()
        stream = stack.enter_context(headrace.sample_stream(env, policy, **options))
        readers[name] = Reader(stream, policy, options, counts)
    expert_env = partial(BreakableEnv, folder / "no-fuse", 0)
    with headrace.RolloutWorker(expert_env, CountingPolicy, num_envs=20) as expert:
        readers["tree"].stream.fill_replay([expert.sample()], {"action_logp": 0.0, "state_in": 0})
    return readers


def catalogue(readers: dict[str, Reader], host: network.Host, folder: Path) -> Catalogue:
    """Each fault as "victim: what happens"."""
    found: Catalogue = []
    victims = {
        "aggregation actor": partial(faults.pids_of_class, "AggregationWorker"),
        "weights actor": partial(faults.pids_of_class, "RelayedWeights"),
        "inference server": partial(faults.pids_of, readers["central"].stream.workers.inference_servers),
    }
    for name, reader in readers.items():
        victims[f"worker of {name}"] = partial(faults.pids_of, reader.stream.workers.remote_workers)
        for how in WAYS_TO_BREAK:
            found.append((f"env of {name}: {how}", partial(faults.broken_env, folder / f"{name}-fuse", how)))
    for name, find_pids in victims.items():
        found.append((f"{name}: killed", partial(faults.signalled, find_pids, signal.SIGKILL)))
        found.append((f"{name}: frozen", partial(faults.signalled, find_pids, signal.SIGSTOP)))
    for seconds in (4, 12):
        found.append((f"storage: away for {seconds} s", partial(faults.outage, folder / "disk", seconds)))
    for seconds in (5, 25):
        found.append((f"host: cut off for {seconds} s", partial(faults.partition, host, seconds)))
    found.append(("host: cut off until declared dead", partial(faults.partition, host, None)))
    found.append(("host: loses power", partial(faults.power_cut, host)))
    return found


def recovery(readers: list[Reader]) -> faults.Fault:
    """Lasts until every env has acted on weights from after the fault, and demonstrations are still replayed."""
    versions = [reader.version for reader in readers]
    began = time.monotonic()
    while not all(map(Reader.all_deliver_after, readers, versions)):
        yield
    while all(reader.demonstrated_at < began for reader in readers):
        yield


def survives(readers: list[Reader], *stages: Callable[[], faults.Fault]) -> bool:
    deadline = time.monotonic() + LONGEST_RECOVERY_S
    for stage in stages:
        for _ in stage():
            if time.monotonic() > deadline:
                return False
            for reader in readers:
                reader.read()
    return True


def press_ctrl_c(stopping: threading.Event) -> None:
    while not stopping.wait(random.uniform(0, 0.5)):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupt(*_: object) -> None:
    if Reader.interruptible:
        raise KeyboardInterrupt


def memory_mb() -> dict[str, int]:
    total = 0
    for process in psutil.process_iter():  # In these namespaces there are only the soak's own.
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return {"learner": psutil.Process().memory_info().rss >> 20, "all": total >> 20}


def soak(readers: list[Reader], found: Catalogue, minutes: float, counts: Counter) -> dict:
    """Goes through the faults in a random order, again and again."""
    recoveries = defaultdict(list)
    memory = []
    coming: Catalogue = []
    counts["not_recovered"] += not survives(readers, partial(recovery, readers))
    began = time.monotonic()
    while time.monotonic() < began + 60 * minutes and not counts["not_recovered"]:
        coming = coming or random.sample(found, len(found))
        name, fault = coming.pop()
        struck_at = time.monotonic()
        survived = survives(readers, fault, partial(recovery, readers))
        counts["not_recovered"] += not survived
        recoveries[name].append(time.monotonic() - struck_at)
        survives(readers, partial(faults.pause, 1))
        memory.append(memory_mb())
        problems = {problem: counts[problem] for problem in PROBLEMS if counts[problem]}
        outcome = f"{recoveries[name][-1]:.1f} s, MB {memory[-1]}, problems {problems}"
        print(f"{struck_at - began:5.0f} s  {name}: {outcome}", file=sys.stderr)
    quarters = {
        name: [int(np.median(part)) for part in np.array_split([sample[name] for sample in memory], 4) if len(part)]
        for name in ("learner", "all")
    }
    # The first quarter is for warming up.
    counts["memory_grew"] = sum(mb[-1] > MOST_GROWTH * mb[1] for mb in quarters.values() if len(mb) > 1)
    summary = {
        name: {"count": len(times), "median_s": round(statistics.median(times), 1), "max_s": round(max(times), 1)}
        for name, times in sorted(recoveries.items())
    }
    not_reached = [name for name, _ in found if name not in recoveries]
    return {"faults": summary, "not_reached": not_reached, "median_mb_by_quarter": quarters}


def check_recording(volume: Path, counts: Counter) -> None:
    steps = np.concatenate([batch["obs"][:, [NAME, EPISODE, T]] for batch in headrace.read_recording(volume)])
    counts.update(recorded=len(steps), recorded_twice=len(steps) - len(np.unique(steps, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", default="", help="a regular expression: only the faults whose names match it")
    parser.add_argument("--verbose", action="store_true", help="show the streams' warnings")
    args = parser.parse_args()
    if not network.is_isolated():
        reason = network.why_unavailable()
        if reason:
            sys.exit(reason)
        command = network.isolated(sys.executable, *sys.argv)
        os.execvp(command[0], command)
    random.seed(args.seed)
    logging.getLogger("headrace").setLevel(logging.WARNING if args.verbose else logging.ERROR)
    counts = Counter(dict.fromkeys(PROBLEMS, 0))
    # Ray's processes are still writing their logs when the folder is removed.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name, loopback_only():
        folder = Path(name)
        # At Ray's default niceness of 15, other jobs on the machine would starve the actors.
        host = network.Head(folder, RESOURCES, worker_niceness=0).add_host(0, RESOURCES)
        with ExitStack() as stack:
            readers = open_streams(stack, folder, args.seed, counts)
            found = [entry for entry in catalogue(readers, host, folder) if re.search(args.faults, entry[0])]
            if not found:
                parser.error(f"No fault matches {args.faults!r}.")
            signal.signal(signal.SIGINT, interrupt)
            stopping = threading.Event()
            stack.callback(stopping.set)
            threading.Thread(target=press_ctrl_c, args=[stopping]).start()
            report = soak(list(readers.values()), found, args.minutes, counts)
        check_recording(folder / "volume", counts)
    ledgers = {
        name: {key: value for key, value in reader.stream.stats().items() if key.startswith("num_") and value}
        for name, reader in readers.items()
    }
    print(json.dumps({**report, **counts, "ledgers": ledgers}, indent=1, default=int))
    sys.exit(any(counts[name] for name in PROBLEMS))


if __name__ == "__main__":
    main()
