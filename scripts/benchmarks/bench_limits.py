"""Real memory against two stated limits: `replay_buffer_max_bytes`, and the 256 MiB of `write_episodes`.

Each case runs in a process of its own. It needs Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import headrace
from headrace.aggregator import wire
from headrace.aggregator.serving.packing import Packer
from headrace.core.report import Report
from headrace.replay.ring import ReplayRing

MIB = 1 << 20


def memory(name="VmRSS"):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def tic_tac_toe():
    from pettingzoo.classic import tictactoe_v3

    return tictactoe_v3.env()


def ring_case(env, length, num_envs, limit):
    """Fills a ring twice over with a worker's fragments, each received anew as from a worker."""
    packer = Packer("a worker", length)
    with headrace.RolloutWorker(env, None, num_envs, length) as worker:
        messages = [wire.dumps(Report([packer.pack(worker.sample(), 0)])) for _ in range(100)]
    ring, before, added, evicted = ReplayRing(10**9, limit), memory(), 0, 0
    while 2 * evicted <= added:
        evicted += len(ring.add(wire.loads(messages[added % len(messages)]).fragments[0].for_replay()))
        added += 1
    return f"RSS grew by {(memory() - before) / limit:.2f} of the limit, with {added - evicted} fragments"


def episode_case(shape, highest, megabytes, options):
    """One episode that never ends, in batches of about 4 MiB."""
    rng = np.random.default_rng(0)
    rows = 4 * MIB // (int(np.prod(shape)) + 32)
    obs = rng.integers(highest, size=(rows + 1, *shape), dtype=np.uint8)
    obs[-1] = obs[0]
    batch = {"obs": obs[:-1], "new_obs": obs[1:], "actions": np.zeros(rows, int), "rewards": np.zeros(rows)}
    with tempfile.TemporaryDirectory() as folder:
        with headrace.Recorder(folder, write_episodes=True, **options) as recorder:
            before, started = memory(), time.process_time()
            for number in range(megabytes // 4):
                recorder.write(batch | {"t": number * rows + np.arange(rows)})
        return (
            f"peak RSS grew by {(memory('VmHWM') - before) / MIB:.0f} MiB; {time.process_time() - started:.1f} s of CPU"
        )


def alone(label, case, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"{label}: {pool.submit(case, *arguments).result()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["replay", "episodes"])
    if parser.parse_args().which == "replay":
        for env, name in (("CartPole-v1", "CartPole"), (tic_tac_toe, "tic-tac-toe")):
            for length, num_envs in ((1, 1), (5, 1), (1, 16), (50, 8)):
                alone(f"{name}, {num_envs} envs of {length} steps", ring_case, env, length, num_envs, 32 * MIB)
    else:
        for label, shape, highest, options in [
            ("noise", (4, 84, 84), 256, {}),
            ("blank frames", (4, 84, 84), 1, {}),
            ("small rows", (16,), 256, {}),
            ("noise, no codec", (4, 84, 84), 256, {"compress_columns": []}),
            ("noise, snappy", (4, 84, 84), 256, {"write_method_kwargs": {"compression": "snappy"}}),
            ("noise, JSON", (4, 84, 84), 256, {"write_method": "json"}),
        ]:
            alone(label, episode_case, shape, highest, 600, options)
