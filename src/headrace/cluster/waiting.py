"""Waits for Ray calls with a deadline.

A plain `ray.get` cannot tell a slow actor from a Ray that has died, and it holds up a `ray.shutdown()` on another
thread. So these functions wait in short ticks, and call `check` before each. `check` ends the wait by raising.
"""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import ray

from headrace.cluster.health import check_ray

T = TypeVar("T")

_TICK_S = 0.1
_FETCH_S = 5.0


def wait_for_calls(
    refs: "Iterable[ray.ObjectRef[T]]", timeout_s: float, check: Callable[[], None] = check_ray
) -> "set[ray.ObjectRef[T]]":
    """Returns the calls that have ended, with a result or an error, once all have or `timeout_s` has passed.

    It looks at least once, so a timeout of 0 is a poll.
    """
    deadline = time.monotonic() + timeout_s
    pending = list(refs)
    ended: set[ray.ObjectRef[T]] = set()
    while pending:
        check()
        left_s = max(deadline - time.monotonic(), 0)
        ready, pending = ray.wait(pending, num_returns=len(pending), timeout=min(left_s, _TICK_S))
        ended.update(ready)
        if not left_s:
            break
    return ended


def call_result(ref: "ray.ObjectRef[T]", timeout_s: float, check: Callable[[], None] = check_ray) -> T:
    """As `ray.get(ref, timeout=timeout_s)`: it raises the call's own error, or Ray's GetTimeoutError."""
    if not wait_for_calls([ref], timeout_s, check):
        raise ray.exceptions.GetTimeoutError(f"It gave no answer in {timeout_s:g} s.")
    return ray.get(ref, timeout=_FETCH_S)
