"""An env whose every step can be told from all others, and that breaks on demand."""

import os
import secrets
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np

import headrace

LENGTHS = (20, 3, 70)
WAYS_TO_BREAK = ("raises", "gives NaN", "gives a wrong shape", "raises, and its close() hangs", "hangs", "crashes")
NAME, EPISODE, T, START, SEAT = range(5)
"""The entries of an observation. NAME is the env object's. START follows from the seed of the reset, and so is the same
in all episodes of a group. SEAT numbers a stream's envs, and a replacement keeps it."""


class BreakableEnv(gymnasium.Env):
    """The first env to end an episode while the file `fuse` exists breaks as that file says.

    It claims the fuse by renaming it to `fuse.PID`.
    """

    observation_space = gymnasium.spaces.Box(0, 2**62, (5,), np.int64)
    action_space = gymnasium.spaces.Discrete(2**31 - 1)

    def __init__(self, fuse: Path, step_seconds: float) -> None:
        context = headrace.worker_context()
        seat = context.worker_index * context.num_envs + (context.env_index or 0)
        self._obs = np.array([secrets.randbits(62), 0, 0, 0, seat], np.int64)
        self._fuse = fuse
        self._step_seconds = step_seconds
        self._broken = ""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._obs[EPISODE] += 1
        self._obs[T] = 0
        self._obs[START] = self.np_random.integers(2**31)
        return self._obs.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(self._step_seconds)
        self._obs[T] += 1
        terminated = bool(self._obs[T] == LENGTHS[self._obs[START] % len(LENGTHS)])
        if terminated:
            self._claim_fuse()
        if self._broken.startswith("raises"):
            raise RuntimeError("The soak broke this env.")
        if self._broken == "hangs":
            time.sleep(3600)
        if self._broken == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        obs = self._obs[:2] if self._broken == "gives a wrong shape" else self._obs
        reward = np.nan if self._broken == "gives NaN" else 1.0
        return obs.copy(), reward, terminated, False, {}

    def _claim_fuse(self) -> None:
        try:
            claimed = self._fuse.rename(f"{self._fuse}.{os.getpid()}")
        except FileNotFoundError:
            return
        self._broken = claimed.read_text()

    def close(self) -> None:
        if self._broken.endswith("close() hangs"):
            time.sleep(3600)
