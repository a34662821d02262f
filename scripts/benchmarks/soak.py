"""Runs two streams on two nodes under Ctrl-C, while one fault after another strikes a process, a node or the disk.

One stream has the local channel, a tree, demonstrations and a recording; the other has Ray calls and central inference.
Exits with 1 if a fault is not survived, a step repeats, a ledger is ever off, or memory grows.
"""

import argparse
import json
import logging
import random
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
from ray.cluster_utils import Cluster
from soaking import faults
from soaking.checks import Reader

import headrace
from headrace.cluster.embedded_ray import loopback_only
from headrace.testing import CountingEnv, CountingPolicy

LONGEST_RECOVERY_S = 180
MOST_GROWTH = 1.1
PROBLEMS = ("not_recovered", "repeated_steps", "ledger_off", "wrong_weights", "recorded_twice", "memory_grew")


def open_streams(stack: ExitStack, address: str, folder: Path, seed: int, counts: Counter) -> list[Reader]:
    (folder / "volume").mkdir()
    (folder / "disk").symlink_to(folder / "volume")
    common = {"address": address, "num_cpus": 0, "train_batch_size": 200, "sample_timeout_s": 12, "seed": seed}
    common |= {"replay_proportion": 1, "replay_buffer_num_slots": 200}
    local = {"num_workers": 3, "resources": {"local": 1}, "num_aggregation_workers": 2}
    local |= {"output": folder / "disk/out", "output_max_rows_per_file": 500, "output_write_timeout_s": 6}
    central = {"num_workers": 2, "resources": {"central": 1}, "transport": "ray", "inference": "central"}
    central |= {"inference_num_cpus": 0, "inference_timeout_s": 8, "rollout_fragment_length": 20}
    readers = []
    for options, step_seconds in ((local, 0.002), (central, 0.01)):
        env, policy = partial(faults.BreakableEnv, folder, step_seconds), CountingPolicy()
        stream = stack.enter_context(headrace.sample_stream(env, policy, **common, **options))
        readers.append(Reader(stream, policy, options["num_workers"], counts))
    with headrace.RolloutWorker(CountingEnv, CountingPolicy, num_envs=20) as expert:
        readers[0].stream.fill_replay([expert.sample()], {"action_logp": 0.0, "state_in": 0})
    return readers


def catalogue(readers: list[Reader], node: faults.SecondNode, folder: Path) -> list[tuple[str, Callable]]:
    local, central = (reader.stream for reader in readers)
    victims = [("worker", stream.workers.remote_workers) for stream in (local, central)]
    found = [
        (f"env {how}", partial(faults.broken, workers, folder, how))
        for _, workers in victims
        for how in ("raised", "gave NaN", "gave a wrong shape", "raised, and its close() hung")
    ]
    victims += [
        (
            "aggregation actor",
            lambda: [branch.supervisor.actor for branch in local._engine._source._route.branches.values()],
        ),
        ("weights actor", lambda: [local._engine._weights.relay.actor]),
        ("inference server", central.workers.inference_servers),
        ("parameter server", lambda: [central.workers.local_worker().central_inference._relay.actor]),
    ]
    for name, actors in victims:
        found += [(f"{name} {how}", partial(faults.signalled, actors, how == "frozen")) for how in ("killed", "frozen")]
    found += [
        (f"storage away for {seconds} s", partial(faults.outage, folder / "disk", seconds)) for seconds in (4, 12)
    ]
    return [*found, ("second node away for 15 s", partial(node.lost, 15))]


def recovery(readers: list[Reader]) -> faults.Fault:
    """Until every worker has acted on weights from after the fault, and demonstrations are still replayed."""
    versions, began = [reader.version for reader in readers], time.monotonic()
    while not all(map(Reader.all_deliver_after, readers, versions)) or readers[0].demonstrated_at < began:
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
    if Reader.exposed:
        raise KeyboardInterrupt


def memory_mb() -> dict[str, int]:
    learner, total = psutil.Process(), 0
    for process in [learner, *learner.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return {"learner": learner.memory_info().rss >> 20, "all": total >> 20}


def soak(readers: list[Reader], found: list[tuple[str, Callable]], minutes: float, counts: Counter) -> dict:
    recoveries, memory, coming = defaultdict(list), [], []
    counts["not_recovered"] += not survives(readers, partial(recovery, readers))
    began = time.monotonic()
    while (now := time.monotonic()) < began + 60 * minutes and not counts["not_recovered"]:
        coming = coming or random.sample(found, len(found))
        name, fault = coming.pop()
        survived = survives(readers, fault, partial(recovery, readers))
        counts["not_recovered"] += not survived
        recoveries[name].append(time.monotonic() - now)
        survives(readers, partial(faults.pause, 1))
        memory.append(memory_mb())
        print(
            f"{now - began:5.0f} s  {name}: {recoveries[name][-1]:.1f} s, {survived=}, MB {memory[-1]}", file=sys.stderr
        )
    # The first quarter is for warming up.
    quarters = {
        name: [int(np.median(part)) for part in np.array_split([sample[name] for sample in memory], 4) if len(part)]
        for name in ("learner", "all")
    }
    counts["memory_grew"] = sum(mb[-1] > MOST_GROWTH * mb[min(1, len(mb) - 1)] for mb in quarters.values() if mb)
    summary = {
        name: {"count": len(times), "median_s": round(statistics.median(times), 1), "max_s": round(max(times), 1)}
        for name, times in sorted(recoveries.items())
    }
    return {"faults": summary, "median_mb_by_quarter": quarters}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show the streams' warnings")
    args = parser.parse_args()
    random.seed(args.seed)
    logging.getLogger("headrace").setLevel(logging.WARNING if args.verbose else logging.ERROR)
    counts = Counter(dict.fromkeys(PROBLEMS, 0))
    with tempfile.TemporaryDirectory() as name, loopback_only():
        with ExitStack() as stack:
            head = {"num_cpus": 0, "resources": {"local": 2, "central": 1}, "include_dashboard": False}
            stack.callback((cluster := Cluster(initialize_head=True, head_node_args=head)).shutdown)
            node = faults.SecondNode(cluster, {"local": 1, "central": 1})
            readers = open_streams(stack, cluster.address, Path(name), args.seed, counts)
            signal.signal(signal.SIGINT, interrupt)
            stack.callback((stopping := threading.Event()).set)
            threading.Thread(target=press_ctrl_c, args=[stopping]).start()
            report = soak(readers, catalogue(readers, node, Path(name)), args.minutes, counts)
        recording = headrace.read_recording(Path(name, "volume"))
        steps = np.concatenate([np.stack([batch["eps_id"], batch["t"]], 1) for batch in recording])
        counts.update(recorded=len(steps), recorded_twice=len(steps) - len(np.unique(steps, axis=0)))
    stats = [reader.stream.stats() for reader in readers]
    ledgers = [{name: value for name, value in own.items() if name.startswith("num_") and value} for own in stats]
    print(json.dumps({**report, **counts, "ledgers": ledgers}, indent=1, default=int))
    sys.exit(any(counts[name] for name in PROBLEMS))


if __name__ == "__main__":
    main()
