"""The aggregator's code inside a worker's process: it loads weights, samples and packs."""

import asyncio
import inspect
import pickle
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.aggregator.config import Options
from headrace.aggregator.serving.packing import Cutter
from headrace.core.errors import HeadraceError
from headrace.core.interfaces import Notes, OwnWorker
from headrace.core.nest import Nest
from headrace.core.unroll import Fragment
from headrace.weights.snapshot import Blob, thaw


class Failure(NamedTuple):
    name: str
    reason: str
    fatal: bool
    """Whether a new worker would fail in the same way."""
    alive: bool = False
    """Whether the worker itself told of it."""


@dataclass(slots=True)
class Report:
    """What came back from workers."""

    fragments: list[Fragment] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    heard_from: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """To be added to the statistics of the same names."""
    connector_updates: list[Mapping[str, Nest]] = field(default_factory=list)
    recording: dict[str, int] = field(default_factory=dict)
    """Rows not yet written, by worker."""
    gauges: dict[str, dict[str, int]] = field(default_factory=dict)
    """What each aggregation actor holds."""

    def count(self, name: str, amount: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + amount

    def dumps(self) -> bytes:
        """Ray passes bytes on as they are, while its own pickler calls back into Python for every object."""
        return pickle.dumps(self, 5)

    def extend(self, other: "Report") -> None:
        self.fragments += other.fragments
        self.failures += other.failures
        self.heard_from += other.heard_from
        self.connector_updates += other.connector_updates
        self.recording |= other.recording
        self.gauges |= other.gauges
        for name, amount in other.counts.items():
            self.count(name, amount)


def _result(value: Any) -> Any:
    """Finishes the call if the actor's method is a coroutine. Its own event loop is busy running this."""
    if not inspect.iscoroutine(value):
        return value
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, value).result()


class Session:
    """One worker's service to one aggregator."""

    def __init__(self, worker: Any, name: str, options: Options, run: int, token: str = "") -> None:
        self.name = name
        self.token = token
        self._closed = False
        self.own = isinstance(worker, OwnWorker)
        self.reader: Any = None
        self.version = -1
        self.error: Exception | None = None
        self._worker = worker
        self._fragments_per_request = options.fragments_per_request
        self._cutter = Cutter(name, options.rollout_fragment_length, compress=options.compress, stamped=self.own)
        if self.own:
            worker._begin(run)

    def serve(self, version: int = -1, payloads: Mapping[Any, Blob | bytes] | None = None) -> Report:
        """Answers one request, which may bring weights."""
        if self._closed:
            return Report()
        report = Report(heard_from=[self.name])
        stage = "set_weights"
        try:
            if version > self.version:
                self._load(version, payloads or {}, report)
            for _ in range(self._fragments_per_request):
                stage = "fetching the weights"
                if self.reader and (update := self.reader.newer_than(self.version)):
                    stage = "set_weights"
                    self._load(update[0], update[1], report)
                stage = "sample"
                sampled = _result(self._worker.sample())
                notes = self._worker._notes() if self.own else Notes()
                stage = "packing its fragment"
                report.fragments.append(self._cutter.cut(sampled, self.version, notes))
                if notes.connector_updates:
                    report.connector_updates.append(notes.connector_updates)
                report.recording[self.name] = notes.recording_buffer_size
        except Exception as error:
            self.error = error
            curable = self.own and stage in ("sample", "fetching the weights") and not isinstance(error, HeadraceError)
            reason = f"failed in {stage}:\n{traceback.format_exc()}"
            report.failures.append(Failure(self.name, reason, fatal=not curable, alive=True))
        return report

    def _load(self, version: int, payloads: Mapping[Any, Blob | bytes], report: Report) -> None:
        parts = {key: thaw(payload) for key, payload in payloads.items()}
        if self.own:
            self._worker._load(parts, version)
        elif None in parts:
            _result(self._worker.set_weights(parts[None]))
        self.version = version
        report.count("num_weight_syncs", bool(parts))

    def close(self) -> None:
        self._closed = True
        if self.reader:
            self.reader.close()
