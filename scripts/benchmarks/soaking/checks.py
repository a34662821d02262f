"""Reads one stream through Ctrl-C, and checks every step against all that came before."""

import time
from collections import Counter
from typing import Any

import headrace
from headrace.testing import CountingPolicy


class Reader:
    exposed = False
    """Whether Ctrl-C would land inside a stream now. The soak's own bookkeeping is spared."""

    def __init__(self, stream: Any, policy: CountingPolicy, num_workers: int, counts: Counter) -> None:
        self.stream, self.num_workers = stream, num_workers
        self.newest_version: dict[int, int] = {}
        """Of each env's last fresh step, by its name."""
        self.demonstrated_at = 0.0
        self._policy, self._counts = policy, counts
        self._last_step: dict[int, tuple[int, int]] = {}
        self._received = Counter(num_steps_delivered=0, num_steps_replayed=0, num_batches=0)

    @property
    def version(self) -> int:
        return int(self.stream.stats()["weights_version"])

    def read(self) -> None:
        self._policy.action = self.version + 1  # So each action names its version.
        batch, began = None, time.monotonic()
        try:
            try:
                Reader.exposed = True
                batch = self.stream.next_batch(timeout=0.05)
            finally:
                Reader.exposed = False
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

    def _check(self, batch: headrace.SampleBatch) -> None:
        fresh = ~batch["replayed"]
        self._received.update(num_steps_delivered=fresh.sum(), num_steps_replayed=(~fresh).sum(), num_batches=1)
        self._counts["wrong_weights"] += int((batch["actions"] != batch["weights_version"]).sum())
        if (batch["eps_id"] < 0).any():
            self.demonstrated_at = time.monotonic()
        for (name, episode, t, _), version in zip(batch["obs"][fresh].tolist(), batch["actions"][fresh], strict=True):
            # An env's steps come in order, so one that is no later than the last is a repeat.
            self._counts["repeated_steps"] += (episode, t) <= self._last_step.get(name, (-1, -1))
            self._last_step[name], self.newest_version[name] = (episode, t), version

    def all_deliver_after(self, version: int) -> bool:
        return sum(newest > version for newest in self.newest_version.values()) >= self.num_workers
