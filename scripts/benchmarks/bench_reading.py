"""Measures how fast Pong's steps are written and read, beside another checkout, and the memory of a shuffled pass.

It needs the extras `atari` and `offline`. Each figure comes from a process of its own.
"""

import argparse
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_recording import LENGTH, folder_bytes, fragments, write

import headrace

STEPS = 8000
# It writes a worker's fragments, and then the same steps as flat batches with a column `new_obs`.
WRITE = """
import pickle, sys, tempfile, time
import headrace

def rate(batches, folder):
    with headrace.Recorder(folder) as recorder:
        start = time.process_time()
        for batch in batches:
            recorder.write(batch)
    return sum(batch.count for batch in batches) / (time.process_time() - start)

batches = [headrace.SampleBatch(**arguments) for arguments in pickle.load(sys.stdin.buffer)]
with tempfile.TemporaryDirectory() as scratch:
    rate(batches, scratch)  # The first pass pays for fresh memory.
    print(rate(batches, sys.argv[1]))
    print(rate([headrace.SampleBatch(dict(batch, new_obs=batch.next_obs())) for batch in batches], scratch))
"""
READ = """
import ast, resource, sys, time, zlib
import headrace, pyarrow.parquet

next(headrace.read_recording(sys.argv[1]))  # The first call imports.
read_recording, options = headrace.read_recording, ast.literal_eval(sys.argv[2])
steps, seconds, checksum, start = 0, 0.0, 0, time.process_time()
for batch in read_recording(sys.argv[1], **options):
    seconds += time.process_time() - start
    steps += batch.count
    if not options:
        checksum = sum(zlib.crc32(row) for name in ("obs", "new_obs") for row in batch[name]) + checksum
    start = time.process_time()
seconds += time.process_time() - start
try:  # On Linux, getrusage's figure is inherited from the parent process.
    peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1024
except FileNotFoundError:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(steps / seconds, peak, checksum)
"""
SHUFFLED = {
    "CartPole": ({"batch_size": 256, "shuffle_buffer": 100_000}, 200_000),
    "Pong": ({"batch_size": 32, "shuffle_buffer": 2_000}, 8_000),
}


def read(folder: str, source: Path, **options: object) -> tuple[float, float, int]:
    """Steps a CPU second, peak MiB, and a checksum of the observations. `source` holds the package."""
    environment = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, "-c", READ, folder, repr(options)]
    printed = subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, check=True, timeout=600)
    rate, peak, checksum = printed.stdout.split()
    return float(rate), float(peak), int(checksum)


def sampled() -> tuple[bytes, int]:
    """The arguments of each fragment's SampleBatch, as a pickle that any checkout reads; and the number of steps."""
    batches = list(fragments("Pong", STEPS))
    arguments = [
        {"columns": dict(x), "unroll_length": LENGTH, "bootstrap_obs": x.bootstrap_obs, "final_obs": x.final_obs}
        for x in batches
    ]
    return pickle.dumps(arguments, 5), sum(batch.count for batch in batches)


def round_trip(source: Path, batches: bytes, steps: int) -> tuple[dict[str, float], int]:
    """The figures of one checkout, and a checksum of the observations that it read back."""
    environment = os.environ | {"PYTHONPATH": str(source)}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", WRITE, folder]
        printed = subprocess.run(
            command, input=batches, env=environment, cwd=folder, stdout=subprocess.PIPE, check=True, timeout=600
        )
        read_rate, _, checksum = read(folder, source)
        from_fragments, from_flat = map(float, printed.stdout.split())
        figures = {
            "steps of fragments written a CPU second": from_fragments,
            "steps with new_obs written a CPU second": from_flat,
            "steps read a CPU second": read_rate,
            "bytes a step": folder_bytes(folder) / steps,
        }
    return figures, checksum


def speed(sources: dict[str, Path], rounds: int) -> None:
    """The checkouts take turns on the same steps, so that a drift in the machine's speed falls on both alike."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in sources}
    checksums = set()
    batches, steps = sampled()
    for _ in range(rounds):
        for name, source in sources.items():
            figures, checksum = round_trip(source, batches, steps)
            results[name].append(figures)
            checksums.add(checksum)
    if len(checksums) > 1:
        sys.exit("The readers gave different observations.")
    for figure in results["this"][0]:
        values = {name: [figures[figure] for figures in results[name]] for name in sources}
        line = ", ".join(f"{name} {statistics.median(found):,.0f}" for name, found in values.items())
        if "baseline" in sources:
            ratios = [ours / theirs for ours, theirs in zip(values["this"], values["baseline"], strict=True)]
            line += f"; {statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"Pong, {figure}: {line}")


def memory(name: str, source: Path, rounds: int) -> None:
    """The largest recording is ten copies of each file of the one before, which spares the sampling."""
    options, fewer = SHUFFLED[name]
    with tempfile.TemporaryDirectory() as root:
        write(f"{root}/1", name, fewer, episodes=False)
        write(f"{root}/10", name, 10 * fewer, episodes=False)
        for copy in range(10):
            shutil.copytree(f"{root}/10", f"{root}/100/{copy}")
        for times in (1, 10, 100):
            peaks = [read(f"{root}/{times}", source, seed=seed, **options)[1] for seed in range(rounds)]
            spread = f"{statistics.median(peaks):.0f} MiB ({min(peaks):.0f} to {max(peaks):.0f})"
            print(f"{name}, {times * fewer:,} steps, {options}: {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"], help="measure just this")
    parser.add_argument("--env", choices=list(SHUFFLED), help="for memory, just this environment")
    parser.add_argument(
        "--baseline", type=Path, help="another checkout of Headrace, to write and read the same steps with"
    )
    parser.add_argument("--rounds", type=int, default=5, help="runs for each figure (default: %(default)s)")
    arguments = parser.parse_args()
    sources = {"this": Path(headrace.__file__).parents[1]}
    if arguments.baseline:
        sources["baseline"] = arguments.baseline.resolve() / "src"
        if not (sources["baseline"] / "headrace").is_dir():
            parser.error(f"{arguments.baseline} is no checkout of Headrace: it lacks src/headrace")
    if arguments.only != "memory":
        speed(sources, arguments.rounds)
    if arguments.only != "speed":
        for name in [arguments.env] if arguments.env else SHUFFLED:
            memory(name, sources["this"], arguments.rounds)


if __name__ == "__main__":
    main()
