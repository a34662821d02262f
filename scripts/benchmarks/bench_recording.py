"""Measures what recording costs: throughput, CPU time, bytes a step, and memory.

Pong needs the extra `atari`. RLlib's sizes are printed where `ray[rllib]` is installed.
"""

import argparse
import importlib.util
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import headrace

LENGTH = 50
LAYOUTS = {"steps": False, "episodes": True}


def pong() -> Any:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", num_envs=8, num_threads=1)


WORKLOADS: dict[str, dict[str, Any]] = {
    "CartPole": {"env": "CartPole-v1", "policy": headrace.MLPPolicy, "num_envs_per_worker": 16},
    "Pong": {"env": pong, "policy": headrace.RandomPolicy, "num_envs_per_worker": 8},
}


def steps_per_s(stream: Any, seconds: float) -> float:
    # The first batches were sampled while the other streams were being timed.
    for _ in range(8):
        stream.next_batch()
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        steps += stream.next_batch().count
    return steps / (time.perf_counter() - start)


def throughput(name: str, arguments: argparse.Namespace) -> None:
    """The streams take turns, so that a drift in the machine's speed falls on all alike."""
    workload = WORKLOADS[name]
    rates: dict[str, list[float]] = {"off": [], **{layout: [] for layout in LAYOUTS}}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        streams = {}
        for layout in rates:
            output = {"output": folder, "output_write_episodes": LAYOUTS[layout]} if layout in LAYOUTS else {}
            size = 2 * LENGTH * workload["num_envs_per_worker"]
            stream = headrace.sample_stream(**workload, **output, num_workers=2, train_batch_size=size, seed=0)
            streams[layout] = stack.enter_context(stream)
            stream.next_batch()
        for _ in range(arguments.rounds):
            for layout, stream in streams.items():
                time.sleep(1.5 if name == "Pong" else 0.2)  # Lets the last stream fill its queue and fall idle.
                rates[layout].append(steps_per_s(stream, arguments.seconds))
    print(f"{name}, 2 workers, not recording: {statistics.median(rates['off']):,.0f} steps/s")
    for layout in LAYOUTS:
        costs = [1 - on / off for on, off in zip(rates[layout], rates["off"], strict=True)]
        print(
            f"{name}, recording {layout}: {statistics.median(rates[layout]):,.0f} steps/s, median cost "
            f"{statistics.median(costs):.1%} ({min(costs):.1%} to {max(costs):.1%} over {len(costs)} rounds)"
        )


def fragments(name: str, steps: int) -> Iterator[headrace.SampleBatch]:
    workload = WORKLOADS[name]
    options = {"env": workload["env"], "policy": workload["policy"], "num_envs": workload["num_envs_per_worker"]}
    with headrace.RolloutWorker(**options, rollout_fragment_length=LENGTH, seed=0) as worker:
        while steps > 0:
            yield (fragment := worker.sample())
            steps -= fragment.count


def cpu_time(name: str) -> None:
    """Other programs disturb this far less than they do throughput."""
    source = fragments(name, {"CartPole": 200_000, "Pong": 8400}[name])
    first, start = next(source), time.process_time()
    batches = list(source)
    sampling, steps = time.process_time() - start, sum(batch.count for batch in batches)
    for layout, episodes in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            with headrace.Recorder(folder, write_episodes=episodes) as recorder:
                recorder.write(first)
                start = time.process_time()
                for batch in batches:
                    recorder.write(batch)
            recording = time.process_time() - start
        print(
            f"{name}, CPU time a step: sampling {sampling / steps * 1e6:.1f} us, recording {layout} "
            f"{recording / steps * 1e6:.1f} us, which is {recording / (sampling + recording):.1%} of both"
        )


def folder_bytes(folder: str | Path) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def sizes() -> None:
    with tempfile.TemporaryDirectory() as root:
        folders = {layout: Path(root, layout) for layout in LAYOUTS}
        steps = 0
        with (
            headrace.Recorder(folders["steps"]) as rows,
            headrace.Recorder(folders["episodes"], write_episodes=True) as whole,
        ):
            for fragment in fragments("Pong", 8000):
                rows.write(fragment)
                whole.write(fragment)
                steps += fragment.count
        for layout, folder in folders.items():
            print(f"Pong, Headrace, {layout}: {folder_bytes(folder) / steps:,.0f} bytes a step")
        if importlib.util.find_spec("msgpack_numpy") is None:
            print("Pong, RLlib: not measured, since ray[rllib] is not installed")
            return
        for layout, size in rllib_bytes(folders["episodes"]).items():
            print(f"Pong, RLlib, {layout}: {size / steps:,.0f} bytes a step")


def rllib_bytes(recording: Path) -> dict[str, int]:
    """The same steps, in cells made by RLlib's own functions, with the Parquet defaults that Ray Data writes with."""
    import msgpack
    import msgpack_numpy
    import pyarrow as pa
    import pyarrow.parquet as pq
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.compression import pack

    steps: dict[str, list[Any]] = {}
    cells = []
    for rows in headrace.read_recording(recording):
        episode = SingleAgentEpisode(
            observations=[*rows["obs"], rows["new_obs"][-1]],
            actions=list(rows["actions"]),
            rewards=rows["rewards"].tolist(),
            extra_model_outputs={name: list(rows[name]) for name in ("action_logp", "weights_version")},
            len_lookback_buffer=0,
        )
        cells.append(msgpack.packb(episode.get_state(), default=msgpack_numpy.encode))
        for name, column in rows.items():
            steps.setdefault(name, []).extend(map(pack, column) if column.ndim > 1 else column.tolist())
    found = {}
    for layout, columns in (("steps", steps), ("episodes", {"item": cells})):
        pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
        found[layout] = sink.tell()
    return found


def write(folder: str, name: str, steps: int, episodes: bool) -> None:
    with headrace.Recorder(folder, write_episodes=episodes) as recorder:
        for fragment in fragments(name, steps):
            recorder.write(fragment)


def read(folder: str) -> None:
    for _ in headrace.read_recording(folder):
        pass


def peak_mb(function: Callable[..., None], *arguments: Any) -> float:
    function(*arguments)
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage's figure is inherited from the parent process.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory(name: str, layout: str) -> None:
    for steps in {"CartPole": (150_000, 1_500_000), "Pong": (8_000, 80_000)}[name]:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        with tempfile.TemporaryDirectory() as folder, pool:
            writing = pool.submit(peak_mb, write, folder, name, steps, LAYOUTS[layout]).result()
            reading = pool.submit(peak_mb, read, folder).result()
        print(f"{name}, {steps:,} steps as {layout}: peak {writing:.0f} MiB writing, {reading:.0f} MiB reading")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["throughput", "cpu", "size", "memory"], help="measure just this")
    parser.add_argument("--env", choices=list(WORKLOADS), help="just this environment")
    parser.add_argument("--seconds", type=float, default=3.0, help="length of one timing (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each stream (default: %(default)s)")
    parser.add_argument("--layout", choices=list(LAYOUTS), default="steps", help="for memory (default: %(default)s)")
    arguments = parser.parse_args()
    names = [arguments.env] if arguments.env else list(WORKLOADS)
    if arguments.only in (None, "throughput"):
        for name in names:
            throughput(name, arguments)
    if arguments.only in (None, "cpu"):
        for name in names:
            cpu_time(name)
    if arguments.only in (None, "size"):
        sizes()
    if arguments.only in (None, "memory"):
        for name in names:
            memory(name, arguments.layout)


if __name__ == "__main__":
    main()
