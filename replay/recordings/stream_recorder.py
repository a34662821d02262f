"""A stream's recording: the recorders of its workers, and the numbers of its resumed runs."""

import os
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from headrace.core.checks import flag
from headrace.core.conversion import MAPPED
from headrace.core.errors import StorageError
from headrace.core.interfaces import StreamWriter
from headrace.core.process.context import worker_context
from headrace.core.report import Outage
from headrace.replay.recordings.extras import pafs
from headrace.replay.recordings.header import Provenance
from headrace.replay.recordings.location import Location, StoragePath, locate
from headrace.replay.recordings.recorder import Recorder, new_run_id, run_folder, run_number
from headrace.replay.recordings.rows import RUN_ID


class StreamRecorder(Recorder, StreamWriter):
    """A worker's Recorder. It retries a file for as long as that takes, and the worker samples nothing meanwhile."""

    _patient = True
    _flushes_on_sigterm = False  # The worker flushes this recorder on SIGTERM.

    def __init__(self, output: Location, stamp: str, env_obs: bool | None, **options: Any) -> None:
        """The `run_id` in the rows is made from `stamp`. The option `run_id` names only the folder."""
        super().__init__(output, **options)
        self._run_id = run_number(stamp)
        self.wants_env_obs = env_obs
        self.describe_policies_with(lambda policy_id: {})

    def describe_policies_with(self, describe: Callable[[str], Mapping[str, object]]) -> None:
        self._describe = describe
        self._provenances = dict[str, Provenance]()

    def _provenance(self, module_id: str) -> Provenance:
        if module_id not in self._provenances:
            mapped = {MAPPED: True} if self._to_rows else {}
            self._provenances[module_id] = {RUN_ID: self._run_id, **self._describe(module_id), **mapped}
        return self._provenances[module_id]

    def _check_place(self) -> None:
        """A worker's replacement may start in the middle of an outage. Then its first file makes the check."""
        if not worker_context().num_restarts:
            super()._check_place()

    def wait_for_storage(self, timeout_s: float) -> Outage | None:
        outage = self._writer.outage(timeout_s)
        if outage is None:
            return None
        reason, seconds = outage
        return Outage(reason, self.buffer_size, seconds, self._writer.timeout_s)


@dataclass(frozen=True)
class StreamRecording:
    output: Location = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    """Recorder's keywords. They may hold keys, as `output` may."""
    stamp: str
    """What the `run_id` in the rows is made from."""
    env_obs: bool | None
    """Whether the observations from before the connectors are recorded too. None: only if there are any."""
    learners_host: str | None = None
    """If given, a worker on any other host must see the run's folder, which the learner has made."""

    def __call__(self, *, worker_index: int) -> StreamRecorder:
        if self.learners_host not in (None, socket.gethostname()) and not os.path.isdir(self._run_folder().path):
            raise self._not_shared_with([socket.gethostname()])
        return StreamRecorder(self.output, self.stamp, self.env_obs, worker_index=worker_index, **self.options)

    def check_shared(self, hosts_without: Callable[[str], Sequence[str]]) -> None:
        """Asks for a new file and not for the folder, which an earlier run may have left on each node's own disk."""
        if self.learners_host is None:
            return
        with tempfile.NamedTemporaryFile(prefix=".", suffix=".probe", dir=self._run_folder().path) as probe:
            hosts = hosts_without(probe.name)
        if hosts:
            raise self._not_shared_with(hosts)

    def _not_shared_with(self, hosts: Sequence[str]) -> StorageError:
        return StorageError(
            f"output={self.output!r} is another folder on {', '.join(hosts)} than on {self.learners_host}, so the "
            "recording would be scattered over the nodes. Use a shared folder or a bucket. To record to each node's "
            f"own disk on purpose, pass output='file://{self.output}'."
        )

    def _root(self) -> StoragePath:
        return locate("output", self.output, self.options.get("filesystem"), self.options.get("filesystem_kwargs"))

    def _run_folder(self) -> StoragePath:
        return self._root().child(run_folder(self.options["env_name"], self.options[RUN_ID]))

    def in_one_folder(self) -> Self:
        """For a local path, which on a cluster may name another folder on each node."""
        folder = self._run_folder().path
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise StorageError(f"output cannot be written to {folder}: {error}") from error
        return replace(self, learners_host=socket.gethostname())

    def apart_from_earlier_runs(self) -> Self:
        """A stream that is not resumed counts its episodes anew, so a name that is taken gets a random ending."""
        folder = self._run_folder()
        try:
            taken = bool(folder.files())
        except Exception as error:
            raise StorageError(f"output cannot be listed at {folder.path}: {error}") from error
        return replace(self, stamp=f"{self.stamp}-{secrets.token_hex(4)}") if taken else self

    def claim_run(self, rank: int, first: int) -> int:
        """Takes the first free run number from `first` on. Two resumed runs with one number would share episode ids."""
        root = self._root()
        try:
            for run in count(first):
                marker = root.child(f"_resumed-{rank}-{run}")
                if root.filesystem.get_file_info(marker.path).type == pafs.FileType.NotFound:
                    break
            marker.put(b"")
        except Exception as error:
            raise StorageError(f"output cannot be written to {root.path}: {error}") from error
        return run


@contextmanager
def new_recording(
    output: Location, options: Mapping[str, Any], suffix: str, resumed: bool
) -> Iterator[StreamRecording]:
    """Checks the options and the place, and makes the run's folder. If the block fails, new empty folders are removed.

    Args:
        output: A folder or a URI.
        options: Recorder's keywords, with `env_name`, and perhaps `env_obs`.
        suffix: Ends the run's name, to keep several learners apart.
        resumed: Whether the stream goes on from a saved state, and so may go on with a run of the same name.
    """
    options = dict(options)
    env_obs = options.pop("env_obs", None)
    if env_obs is not None:
        env_obs = flag("output_env_obs", env_obs)
    given_name = options.get(RUN_ID)
    root = locate("output", output, options.get("filesystem"), options.get("filesystem_kwargs"))
    run_folder(options["env_name"], "run" if given_name is None else given_name)  # Refuses a bad name.
    is_plain_path = "://" not in os.fspath(output) and not options.get("filesystem")
    if is_plain_path:
        output = root.path  # It is absolute, and the workers may have another working directory.
    name = (given_name or new_run_id()) + suffix
    recording = StreamRecording(output, options | {RUN_ID: name}, stamp=name, env_obs=env_obs)
    with _new_folders_removed_on_failure(root.child(run_folder(options["env_name"], name))):
        Recorder(output, **options).close()
        if is_plain_path:
            recording = recording.in_one_folder()
        if given_name and not resumed:
            recording = recording.apart_from_earlier_runs()
        yield recording


@contextmanager
def _new_folders_removed_on_failure(folder: StoragePath) -> Iterator[None]:
    """Covers `folder` and those above it, on a local disk."""
    path = Path(folder.path)
    is_local = folder.filesystem.type_name == "local"
    new = [one for one in (path, *path.parents) if is_local and not os.path.exists(one)]
    try:
        yield
    except BaseException:
        for one in new:
            with suppress(OSError):  # It was never made, or another program has put something there.
                one.rmdir()
        raise
