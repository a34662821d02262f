"""Stacked frames too large for LZ4's window, live through a stream: the bytes sent, and whether all arrive intact."""

import time
from functools import lru_cache
from typing import Any

import gymnasium
import numpy as np

import headrace
from comparison.workloads import NUM_WORKERS, Workload

FRAME, DEPTH = (256, 256, 3), 4
_KEY_BYTES = 8


@lru_cache(maxsize=2 * DEPTH)
def frame(key: bytes, t: int) -> np.ndarray:
    """Noise that begins with its episode's key, so that the learner can make it again."""
    noise = np.random.default_rng([*key, t]).bytes(np.prod(FRAME) - _KEY_BYTES)
    return np.frombuffer(key + noise, np.uint8).reshape(FRAME)


def is_stack(stack: np.ndarray, key: bytes, t: int) -> bool:
    return all(np.array_equal(seen, frame(key, max(t - DEPTH + 1 + place, 0))) for place, seen in enumerate(stack))


class Noise(gymnasium.Env):
    """Episodes last 20 to 60 steps, so most unrolls cross a reset."""

    observation_space = gymnasium.spaces.Box(0, 255, FRAME, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._key, self._t, self._length = self.np_random.bytes(_KEY_BYTES), 0, self.np_random.integers(20, 61)
        return frame(self._key, 0), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._t += 1
        return frame(self._key, self._t), 0.0, bool(self._t == self._length), False, {}


def stacked_noise() -> gymnasium.Env:
    return gymnasium.wrappers.FrameStackObservation(Noise(), DEPTH)


class Stacks:
    def __init__(self, workload: Workload) -> None:
        self._stream = headrace.sample_stream(
            stacked_noise,
            num_workers=NUM_WORKERS,
            num_envs_per_worker=workload.num_envs,
            train_batch_size=workload.train_batch_size,
        )
        self._keys: dict[int, bytes] = {}

    def first_batch(self) -> None:
        self._check(self._stream.next_batch())

    def _check(self, batch: headrace.SampleBatch) -> None:
        for obs, successor, episode, t in zip(batch["obs"], batch.next_obs(), batch["eps_id"], batch["t"], strict=True):
            key = self._keys.setdefault(int(episode), obs.reshape(-1)[:_KEY_BYTES].tobytes())
            if not (is_stack(obs, key, int(t)) and is_stack(successor, key, int(t) + 1)):
                raise headrace.HeadraceError(f"Step {t} of episode {episode} has frames that the env did not make.")

    def run(self, seconds: float, warm_up_s: float) -> dict[str, Any]:
        """All that was sent, over the raw bytes of the `obs` column alone."""
        before = after = self._stream.stats()
        rows = resets = 0
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline or after["num_steps_sampled"] == before["num_steps_sampled"]:
            batch = self._stream.next_batch()
            rows += batch.count
            self._check(batch)
            resets += int(batch["terminateds"].sum())
            after = self._stream.stats()
        sent, steps = (after[name] - before[name] for name in ("num_bytes_received", "num_steps_sampled"))
        share = sent / (steps * DEPTH * int(np.prod(FRAME)))
        return {"value": share, "policy_lag": None, "rows_checked": rows, "resets": resets}

    def close(self) -> None:
        self._stream.close()
