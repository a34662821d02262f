"""Reads one stream through Ctrl-C, and checks every step against all that came before."""

import time
from collections import Counter, defaultdict
from typing import Any

import numpy as np

import headrace
from headrace.testing import CountingPolicy
from soaking.env import EPISODE, NAME, SEAT, START, T


class Reader:
    interruptible = False
    """Whether a stream is being called. Only then does Ctrl-C raise, so that the soak's own counts stay right."""

    def __init__(self, stream: Any, policy: CountingPolicy, options: dict[str, Any], counts: Counter) -> None:
        self.stream = stream
        self.demonstrated_at = 0.0
        self._policy = policy
        self._options = options
        self._counts = counts
        self._newest_version: dict[int, int] = {}
        """By seat, that of the last fresh step."""
        self._next_t: dict[int, bytearray] = defaultdict(bytearray)
        """By env and episode, the first step that has not been delivered. At a byte an episode it hides no leak."""
        self._received = Counter(num_steps_delivered=0, num_steps_replayed=0, num_batches=0)

    @property
    def version(self) -> int:
        return int(self.stream.stats()["weights_version"])

    def read(self) -> None:
        """Takes the batches that are ready."""
        while self._read_one():
            pass

    def _read_one(self) -> bool:
        self._policy.action = self.version + 1  # So each action names its version.
        batch = None
        began = time.monotonic()
        try:
            try:
                Reader.interruptible = True
                batch = self.stream.next_batch(timeout=0.03)
            finally:
                Reader.interruptible = False
        except KeyboardInterrupt:
            self._counts["ctrl_c"] += 1
        except headrace.StorageError:
            self._counts["storage_errors"] += 1
        except headrace.SampleTimeoutError:
            pass
        self._counts["longest_call_ms"] = max(self._counts["longest_call_ms"], int(1000 * (time.monotonic() - began)))
        if batch is not None:
            self._check(batch)
        self.stream.pop_episodes()
        stats = self.stream.stats()
        accounted = sum(stats[f"num_steps_{name}"] for name in ("delivered", "dropped", "buffered"))
        miscounted = any(stats[name] != count for name, count in self._received.items())
        self._counts["ledger_off"] += miscounted or stats["num_steps_sampled"] != accounted
        return batch is not None and stats["num_steps_buffered"] >= self._options["train_batch_size"]

    def _check(self, batch: headrace.SampleBatch) -> None:
        fresh = ~batch["replayed"]
        self._received.update(num_steps_delivered=fresh.sum(), num_steps_replayed=(~fresh).sum(), num_batches=1)
        self._counts["wrong_weights"] += int((batch["actions"] != batch["weights_version"]).sum())
        if (batch["eps_id"] < 0).any():
            self.demonstrated_at = time.monotonic()
        for obs, version in zip(batch["obs"][fresh].tolist(), batch["actions"][fresh].tolist(), strict=True):
            next_t = self._next_t[obs[NAME]]
            next_t.extend(bytes(max(obs[EPISODE] + 1 - len(next_t), 0)))
            self._counts["repeated_steps"] += obs[T] < next_t[obs[EPISODE]]
            next_t[obs[EPISODE]] = obs[T] + 1
            self._newest_version[obs[SEAT]] = version
        if "max_policy_lag" in self._options:
            lags = self.version - batch["weights_version"][fresh]
            self._counts["too_old"] += int((lags > self._options["max_policy_lag"]).sum())
        if self._options.get("batch_mode") == "episodes":
            self._check_episodes(batch)

    def _check_episodes(self, batch: headrace.SampleBatch) -> None:
        group_size = self._options.get("group_size", 1)
        starts_of_groups = defaultdict(list)
        for first, stop in zip(batch.offsets[:-1], batch.offsets[1:], strict=True):
            obs = batch["obs"][first:stop]
            is_whole = np.array_equal(obs[:, T], np.arange(len(obs))) and batch["terminateds"][stop - 1]
            is_one = (obs[:, [NAME, EPISODE]] == obs[0, [NAME, EPISODE]]).all()
            self._counts["broken_episodes"] += not (is_whole and is_one)
            if group_size > 1 and not batch["replayed"][first]:
                starts_of_groups[batch["group"][first]].append(obs[0, START])
        for starts in starts_of_groups.values():
            self._counts["broken_groups"] += starts != [starts[0]] * group_size

    def all_deliver_after(self, version: int) -> bool:
        """Whether every env has delivered a step on weights newer than `version`."""
        num_envs = self._options["num_workers"] * self._options.get("num_envs_per_worker", 1)
        return sum(newest > version for newest in self._newest_version.values()) == num_envs
