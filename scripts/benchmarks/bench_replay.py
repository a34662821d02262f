"""ReplayBuffer: prioritised draws of vector steps beside cpprb, Atari steps, and the longest `add`."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import numpy as np
import psutil

import headrace

ALPHA, BETA = 0.6, 0.4
OBS_SIZE, ACTION_SIZE, EPISODE_LENGTH = 17, 6, 1000
ATARI_BATCH = 400


def microseconds(rounds: dict[str, Callable[[], object]], calls: int, repeats: int = 15) -> dict[str, list[float]]:
    """CPU time for one call. The contenders take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in rounds}
    for _ in range(repeats):
        for name, call in rounds.items():
            began = time.process_time()
            for _ in range(calls):
                call()
            times[name].append((time.process_time() - began) / calls * 1e6)
    return times


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):6.0f} us ({min(times):.0f} to {max(times):.0f})"


def vectors(args: argparse.Namespace) -> None:
    """All hold the same steps and priorities. A round draws 256 and gives them new priorities."""
    import cpprb

    random = np.random.default_rng(0)
    shapes = {"obs": OBS_SIZE, "act": ACTION_SIZE, "rew": 1, "next_obs": OBS_SIZE, "done": 1}
    theirs = cpprb.PrioritizedReplayBuffer(args.steps, {name: {"shape": n} for name, n in shapes.items()}, alpha=ALPHA)
    ours = {n: headrace.ReplayBuffer(args.steps, n_step=n, alpha=ALPHA, seed=0) for n in (1, 3)}
    t = np.arange(EPISODE_LENGTH)
    for episode in range(args.steps // EPISODE_LENGTH):
        obs, actions = random.random((len(t) + 1, OBS_SIZE), np.float32), random.random((len(t), ACTION_SIZE), "f")
        rewards, ends, priorities = random.random(len(t), np.float32), t == t[-1], random.exponential(size=len(t))
        theirs.add(obs=obs[:-1], act=actions, rew=rewards, next_obs=obs[1:], done=ends, priorities=priorities)
        columns = {"obs": obs[:-1], "actions": actions, "rewards": rewards, "new_obs": obs[1:], "terminateds": ends}
        for buffer in ours.values():
            buffer.add(columns | {"eps_id": np.full(len(t), episode), "t": t}, priorities)
    assert len(ours[1]) == len(ours[3]) == theirs.get_stored_size() == args.steps

    def their_round() -> None:
        theirs.update_priorities(theirs.sample(256, beta=BETA)["indexes"], random.exponential(size=256))

    def our_round(buffer: headrace.ReplayBuffer) -> Callable[[], None]:
        return lambda: buffer.update_priorities(
            buffer.sample(256, beta=BETA)["replay_key"], random.exponential(size=256)
        )

    rounds = {"cpprb": their_round} | {f"Headrace, n_step={n}": our_round(buffer) for n, buffer in ours.items()}
    times = microseconds(rounds, calls=400)
    print(f"Draw and update 256 of {args.steps:,} steps: median CPU time, range, and median share of cpprb's")
    for name, own in times.items():
        print(f"  {name:20} {summary(own)}  {statistics.median(np.divide(own, times['cpprb'])):.2f}")
    print(f"  Headrace holds {ours[1].nbytes / args.steps:.0f} bytes a step")


def growth(args: argparse.Namespace) -> None:
    """Fills a buffer with vector steps, an episode at a time, and goes on for a fifth more."""
    buffer = headrace.ReplayBuffer(args.steps, alpha=ALPHA, seed=0)
    t = np.arange(EPISODE_LENGTH)
    obs = np.random.default_rng(0).random((len(t) + 1, OBS_SIZE), np.float32)
    columns = {"obs": obs[:-1], "new_obs": obs[1:], "actions": obs[:-1, :ACTION_SIZE], "rewards": obs[:-1, 0]}
    milliseconds = []
    for episode in range(args.steps * 6 // 5 // EPISODE_LENGTH):
        began = time.thread_time()
        buffer.add(columns | {"terminateds": t == t[-1], "eps_id": np.full(len(t), episode), "t": t})
        milliseconds.append((time.thread_time() - began) * 1e3)
    print(f"CPU time of one add of {EPISODE_LENGTH:,} steps, after the first")
    for number, times in enumerate(np.array_split(milliseconds[1:], 6), 1):
        label = f"up to {number * args.steps // 5:,} steps" if number < 6 else "full"
        print(f"  {label}: median {np.median(times):.2f} ms, longest {times.max():.1f} ms")


def random_play(game: str, steps: int) -> Iterator[headrace.SampleBatch]:
    options = {"num_workers": 0, "num_envs_per_worker": 8, "train_batch_size": ATARI_BATCH, "seed": 0}
    with headrace.sample_stream(f"ALE/{game}-v5", **options) as stream:
        yield from itertools.islice(stream, -(-steps // ATARI_BATCH))


def in_laps(played: list[headrace.SampleBatch]) -> Iterator[headrace.SampleBatch]:
    """The same steps again and again. Four pixels of each frame hold the lap, so that laps share no frame."""
    for lap in itertools.count():
        for batch in played:
            batch = batch.copy()
            batch["eps_id"] += lap << 20
            for obs in (batch["obs"], batch.bootstrap_obs, batch.final_obs):
                obs[:, :, 0, :4] = list(lap.to_bytes(4))
            yield batch


def atari(args: argparse.Namespace) -> None:
    process, adding = psutil.Process(), 0.0
    buffer = headrace.ReplayBuffer(args.steps, n_step=3, alpha=ALPHA, seed=0)
    batches = random_play(args.game, args.played or args.steps)
    batches = in_laps([batch.compress() for batch in batches]) if args.played else batches
    for batch in batches:
        if not len(buffer):
            before = process.memory_info().rss
        began = time.process_time()
        buffer.add(batch)
        adding += time.process_time() - began
        if len(buffer) == args.steps:
            break
    grown = process.memory_info().rss - before
    print(f"{len(buffer):,} steps of {args.game}, {len(buffer) * batch['obs'][0].nbytes / 1e6:,.0f} MB as raw stacks")
    print(f"  resident memory grew by {grown / 1e6:,.0f} MB; nbytes is {buffer.nbytes / 1e6:,.0f} MB")
    print(f"  add: {adding / len(buffer) * 1e6:.0f} us of CPU a step")
    print(f"  draw 32, n_step=3: {summary(microseconds({'': lambda: buffer.sample(32)}, calls=100)[''])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["vectors", "atari", "growth"])
    parser.add_argument("--steps", type=int, default=1_000_000, help="a multiple of 1,000")
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--played", type=int, metavar="STEPS", help="play only this many Atari steps, and repeat them")
    args = parser.parse_args()
    if args.steps < 1 or args.steps % EPISODE_LENGTH:
        parser.error("--steps must be a positive multiple of 1,000")
    if args.part == "vectors" and not find_spec("cpprb"):
        parser.error("vectors needs cpprb: pip install cpprb")
    {"vectors": vectors, "atari": atari, "growth": growth}[args.part](args)


if __name__ == "__main__":
    main()
