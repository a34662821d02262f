"""How often, and how soon, an actor that failed is started again. The clock and Ray are passed in."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from headrace.core.errors import WorkerError
from headrace.core.report import Failure

Handle = TypeVar("Handle")

DEFAULT_MAX_RESTARTS = 5
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0


def _without_traceback(message: str) -> str:
    """The message's first line, and then the error and its notes, which follow the traceback's indented lines."""
    lines = message.splitlines()
    if len(lines) <= 2:
        return message
    indented = [number for number, line in enumerate(lines) if line.startswith("  ")]
    error_and_notes = lines[indented[-1] + 1 :] if indented else []
    if not error_and_notes:
        error_and_notes = [lines[-1].strip()]
    return " ".join([lines[0], *error_and_notes])


@dataclass
class Supervisor(Generic[Handle]):
    """Keeps one actor running.

    It allows `max_restarts` in a row, after ever longer pauses. A delivery clears the count, so rare faults never
    add up. Its owner calls `note_ready`, `note_delivery` and `fail` as it learns of those events, and `restart_if_due`
    regularly.
    """

    actor: Handle
    stop: Callable[[Handle, bool], None]
    """Gets the actor, and whether it is still alive."""
    replace: Callable[[Handle], Handle | None]
    """Gets the stopped actor. Returns a new one, or None if none is wanted any more."""
    max_restarts: int
    start_timeout_s: float = math.inf
    clock: Callable[[], float] = time.monotonic
    warn: Callable[[str], None] = logging.getLogger("headrace").warning

    def __post_init__(self) -> None:
        self.life = 0
        """How many actors came before this one."""
        self.ready_at: float | None = None
        """When this actor had started. None until then."""
        self.given_up: WorkerError | None = None
        """The error that `fail` raised, once there are to be no more restarts."""
        self._started_at = self.clock()
        self._restart_at: float | None = None
        """None while the actor runs, and infinite if it will not be restarted."""
        self.in_a_row = 0
        """Restarts since the last delivery."""
        self._has_delivered = False

    @property
    def stopped(self) -> bool:
        return self._restart_at is not None

    def late_start(self, name: str) -> Failure | None:
        """The failure of an actor that has been starting for too long, or None."""
        is_starting = not self.stopped and self.ready_at is None
        if not is_starting or self.clock() - self._started_at <= self.start_timeout_s:
            return None
        return Failure(name, f"did not start in {self.start_timeout_s:g} s (worker_start_timeout_s).")

    def note_ready(self) -> None:
        self.ready_at = self.clock()

    def note_delivery(self) -> None:
        self.in_a_row = 0
        self._has_delivered = True

    def fail(self, failure: Failure) -> None:
        """Stops the actor, and sets the time of its restart. Raises WorkerError if there is to be none."""
        self._restart_at = math.inf
        self.ready_at = None
        self.stop(self.actor, failure.alive)
        message = f"{failure.name} {failure.reason.rstrip()}"
        limit = self.max_restarts
        if failure.fatal or self.in_a_row >= limit:
            used_up = f"\n{failure.name} has used up its {limit} restarts in a row (max_worker_restarts={limit})."
            self.given_up = WorkerError(message if failure.fatal else message + used_up)
            raise self.given_up
        pause = min(_FIRST_PAUSE_S * 2.0 ** min(self.in_a_row, 20), _LONGEST_PAUSE_S)
        self.in_a_row += 1
        self._restart_at = self.clock() + pause
        if not self._has_delivered:
            # An actor that never delivered will probably use up its restarts, and that error has the traceback.
            message = _without_traceback(message)
        self._has_delivered = False
        self.warn(f"Restart {self.in_a_row} of {limit} in {pause:.1f} s: {message}")

    def restart_if_due(self) -> bool:
        """Returns whether the pause has just ended. If `replace` gave no actor, `stopped` stays true for good."""
        if self._restart_at is None or self.clock() < self._restart_at:
            return False
        self._restart_at = math.inf
        replacement = self.replace(self.actor)
        if replacement is not None:
            self.actor = replacement
            self.life += 1
            self._started_at = self.clock()
            self._restart_at = None
        return True
