"""What a source of fragments has to tell."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.core.batch.episodes import Episodes
from headrace.core.codec.items import Items
from headrace.core.nest import Nest
from headrace.core.process.stages import WorkerTimes


class Failure(NamedTuple):
    name: str
    reason: str
    fatal: bool = False
    """Whether a new actor would fail in the same way."""
    alive: bool = False
    """Whether the actor itself told of it."""


class Outage(NamedTuple):
    """A worker's recording cannot be stored, so the worker samples nothing."""

    reason: str
    steps: int
    """Those that it keeps meanwhile."""
    seconds: float
    timeout_s: float


class Outstanding(NamedTuple):
    """What an actor that works on between its answers has been allowed, and has not yet sent."""

    steps: float
    """As many as that is expected to hold."""
    oldest: int
    """The lowest version in what it has begun; NEVER_STALE if it has begun nothing."""
    steps_per_permit: float
    """The usual size of what it begins as one: an episode, a group, a call or a request."""


@dataclass(slots=True)
class Report:
    fragments: list[Items] = field(default_factory=list)
    heard_from: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """To be added to the statistics of the same names."""
    gauges: dict[str, int] = field(default_factory=dict)
    """The sender's present totals of statistics such as `num_requests_in_flight`. `extend` does not take them over."""
    recording: dict[str, int | Outage] = field(default_factory=dict)
    """By worker: its rows not yet written, as of a fragment that it has sampled; or why it could not sample."""
    failures: list[Failure] = field(default_factory=list)
    episodes: list[Episodes] = field(default_factory=list)
    """Those that ended in rows which a worker dropped itself."""
    connector_updates: list[Mapping[str, Nest]] = field(default_factory=list)
    timesteps: dict[int, int] = field(default_factory=dict)
    """How far each worker's policies have got, by its index."""
    unseen_info_keys: list[tuple[Collection[str], int, int]] = field(default_factory=list)
    """Each is what `MissingKeys.note` takes."""
    times: tuple[tuple[int, WorkerTimes], ...] = ()
    """Now and then: a worker's index, and how it has spent the time since it last told."""
    outstanding: Outstanding | None = None
    """Only in one actor's answer, under a lag bound."""
    error: Exception | None = None
    """To be raised once the rest has been taken in. It never leaves its process."""

    def count(self, name: str, amount: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + amount

    def extend(self, other: "Report") -> None:
        self.fragments += other.fragments
        self.failures += other.failures
        self.episodes += other.episodes
        self.heard_from += other.heard_from
        self.connector_updates += other.connector_updates
        self.unseen_info_keys += other.unseen_info_keys
        self.times += other.times
        self.timesteps |= other.timesteps
        self.recording |= other.recording
        for name, amount in other.counts.items():
            self.count(name, amount)
