"""A stream's recording: the recorders of its workers, and the numbers of its resumed runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from headrace.core.context import worker_context
from headrace.core.errors import StorageError
from headrace.core.interfaces import PatientWriter
from headrace.core.report import Outage
from headrace.replay.offline.content import Content
from headrace.replay.offline.extras import pafs
from headrace.replay.offline.location import Location, locate
from headrace.replay.offline.recorder import Recorder


class StreamRecorder(Recorder, PatientWriter):
    """It goes on trying to store a file for as long as that takes, and its worker samples nothing meanwhile."""

    _patient = True

    def _check_place(self) -> None:
        """A worker's replacement may start in the middle of an outage. Then its first file makes the check."""
        if not worker_context().num_restarts:
            super()._check_place()

    def wait_for_storage(self, timeout_s: float) -> Outage | None:
        if (trouble := self._writer.trouble(timeout_s)) is None:
            return None
        reason, seconds = trouble
        return Outage(reason, self.buffer_size, seconds, self._writer.timeout_s)


@dataclass(frozen=True)
class StreamRecording:
    output: Location
    options: Mapping[str, Any]
    """Recorder's keywords."""

    def __call__(self, *, worker_index: int) -> StreamRecorder:
        return StreamRecorder(self.output, worker_index=worker_index, **self.options)

    def claim_run(self, rank: int, first: int) -> int:
        """Episode ids come from the run's number, so two runs that resume from one file must not record under one."""
        root = locate("output", self.output, self.options.get("filesystem"), self.options.get("filesystem_kwargs"))
        try:
            for run in count(first):
                marker = root.child(f"_resumed-{rank}-{run}")
                if root.filesystem.get_file_info(marker.path).type == pafs.FileType.NotFound:
                    break
            marker.put(Content([b""]))
        except OSError as error:
            raise StorageError(f"output cannot be written to {root.path}: {error}") from error
        return run
