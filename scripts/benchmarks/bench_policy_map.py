"""Measures a PolicyMap of 1 MB policies: its memory, the time of a hit, and the time of a swap."""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gymnasium.spaces import Box, Discrete

from headrace import MLPPolicy, PolicyMap

CAPACITY = 10
CONFIG = {"hidden_sizes": (480, 480)}
SPACES = Box(-1, 1, (36,)), Discrete(2)


def filled(count: int, folder: str) -> PolicyMap:
    league = PolicyMap(capacity=CAPACITY, path=folder, policy_config=CONFIG, seed=0)
    for index in range(count):
        # An MLPPolicy allocates its weights on first use.
        league.create_policy(f"p{index}", MLPPolicy, *SPACES).get_weights()
    return league


def peak_megabytes(count: int, folder: str) -> float:
    """The peak of the whole process, after every policy was made and then used."""
    with filled(count, folder) as league:
        for policy in league.values():
            policy.get_weights()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def medians(rounds: int, *steps: Callable[[], object]) -> list[float]:
    """Microseconds for each step. They take turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append((time.perf_counter() - start) * 1e6)
    return [statistics.median(own) for own in times]


def thousand_hits(league: PolicyMap) -> Callable[[], object]:
    in_memory = list(league)[-CAPACITY:] * (1000 // CAPACITY)
    return lambda: [league[policy_id] for policy_id in in_memory]


def plain_swap(folder: Path, size: int, count: int) -> Callable[[], None]:
    """Writes a new file, and reads and removes the oldest of as many files as the map has."""
    data, numbers = bytes(range(256)) * (size // 256), itertools.count()
    for index in range(count):
        (folder / str(index)).write_bytes(data)

    def swap() -> None:
        oldest = next(numbers)
        (folder / str(oldest + count)).write_bytes(data)
        (folder / str(oldest)).read_bytes()
        (folder / str(oldest)).unlink()

    return swap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", type=int, default=1000, help="in the large map (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=500, help="timings of each kind (default: %(default)s)")
    parser.add_argument("--path", help="where to spill: 2 MB for each policy (default: the temporary folder)")
    options = parser.parse_args()
    if options.policies <= CAPACITY or options.rounds < 1:
        parser.error(f"--policies must be above {CAPACITY}, and --rounds at least 1")
    size = sum(array.nbytes for array in MLPPolicy(*SPACES, CONFIG).get_weights().values())
    print(f"Policies of {size / 1e6:.2f} MB, capacity {CAPACITY}")
    with tempfile.TemporaryDirectory(dir=options.path) as folder:
        for count in (0, CAPACITY, options.policies):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print(f"peak memory, {count} policies: {fresh.submit(peak_megabytes, count, folder).result():.1f} MB")
        with filled(100, folder) as small, filled(options.policies, folder) as large:
            hits = medians(options.rounds, thousand_hits(small), thousand_hits(large))
            for league, microseconds in zip((small, large), hits, strict=True):
                print(f"hit, {len(league)} policies: {microseconds / 1000:.3f} us")
            # In order of age, so that every look-up misses.
            ids = itertools.cycle(large)
            plain = plain_swap(Path(folder), size, options.policies - CAPACITY)
            swap, baseline = medians(options.rounds, lambda: large[next(ids)], plain)
            print(f"swap: {swap:.0f} us ({large.stats()['loads']} loads in {options.rounds} look-ups)")
            print(f"plain write, read and removal of the same bytes: {baseline:.0f} us")
            print(f"swap / plain: {swap / baseline:.2f}")


if __name__ == "__main__":
    main()
