"""Where an aggregator's fragments come from."""

from collections.abc import Sequence
from typing import Any, Protocol

from headrace.aggregator.config import Options
from headrace.aggregator.serving.session import Report, Session
from headrace.core.errors import OptionError, WorkerError
from headrace.core.unroll import fresh_steps
from headrace.weights.snapshot import Snapshot


class Source(Protocol):
    """One thread at a time calls these, except that any may call `publish` and `waiting_for`."""

    def publish(self, snapshot: Snapshot) -> None: ...

    def request(self) -> None:
        """Asks for as much as the bounds allow."""

    def poll(self, timeout: float) -> Report:
        """What has come in. Its counts include `num_steps_sampled`, and its failures are yet to be settled."""

    def settle(self, report: Report) -> Report:
        """Deals with the report's failures, or raises WorkerError. Returns what more there is to count."""

    def change(self, added: Sequence[Any], removed: Sequence[Any]) -> Report: ...

    def handles(self) -> list[Any]: ...

    def gauges(self) -> dict[str, int]:
        """`num_workers`, and what is held outside this process: `num_steps_buffered` and `replay_bytes`."""

    def waiting_for(self) -> list[str]: ...

    def close(self) -> None: ...


def count_sampled(report: Report) -> Report:
    if report.fragments:
        report.count("num_steps_sampled", sum([fresh_steps(fragment.unrolls) for fragment in report.fragments]))
    return report


class InlineSource:
    """Samples in the caller's thread, through the same session as a remote worker, without Ray."""

    def __init__(self, worker: Any, options: Options, run: int, snapshot: Snapshot) -> None:
        self._session = Session(worker, "the worker in this process", options, run)
        self._snapshot = snapshot

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def request(self) -> None:
        """There is nothing to ask ahead for."""

    def poll(self, timeout: float) -> Report:
        payloads = {key: part.blob for key, part in self._snapshot.since(self._session.version).items()}
        return count_sampled(self._session.serve(self._snapshot.version, payloads))

    def settle(self, report: Report) -> Report:
        for failure in report.failures:
            raise WorkerError(f"{failure.name} {failure.reason}") from self._session.error
        return Report()

    def change(self, added: Sequence[Any], removed: Sequence[Any]) -> Report:
        raise OptionError("A stream with num_workers=0 cannot take on remote workers.")

    def handles(self) -> list[Any]:
        return []

    def gauges(self) -> dict[str, int]:
        return {"num_workers": 0}

    def waiting_for(self) -> list[str]:
        return [self._session.name]

    def close(self) -> None:
        """The worker is its WorkerSet's to close."""
