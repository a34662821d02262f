"""The thread that turns rows into files and stores them."""

import threading
import time
from collections import deque
from collections.abc import Callable

from headrace.core.errors import ClosedError, ResourceError, StorageError
from headrace.core.redaction import redact_error, redacted
from headrace.replay.recordings.writing.file_splitter import FileSplitter, WholeFile

_MOST_QUEUED_BYTES = 64 << 20
_JOB_OVERHEAD = 4096
_PAUSES_S = (0.05, 0.2, 0.8)
_QUICK_BYTES_PER_S = 1.5e9
"""A caller waits for the encoding only at this speed or more, where that takes a few times as long as a copy."""
_WARM_UP_S = 0.05
_ENCODING_S = 600.0
"""The longest wait for one batch's encoding. `timeout_s` is for storage, and may be shorter than a sound encoding."""


class BackgroundWriter:
    """Runs jobs in order, and stores the files that each leaves in the splitter before it takes the next.

    It also ends the splitter's files as they get old, whether or not jobs come.

    When a file cannot be stored, everything stays where it is and the thread rests. The caller's next call raises
    the error, and sets the thread going again. If it is `patient`, the thread just keeps trying.
    """

    def __init__(
        self, splitter: FileSplitter, put: Callable[[WholeFile], None], where: str, timeout_s: float, patient: bool
    ) -> None:
        self._splitter = splitter
        self._ready = splitter.ready
        self._put = put
        self._where = where
        self.timeout_s = timeout_s
        self._patient = patient
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._queued_bytes = 0
        self._failure: Exception | None = None
        """While this is set, the thread rests."""
        self._last_error: Exception | None = None
        """Why the latest attempt to store the next file failed."""
        self._stuck_since: float | None = None
        self._reported: Exception | None = None
        self._crash: Exception | None = None
        """An error in encoding, which ends the thread for good."""
        self._stopping = False
        self._is_storing = False
        self._encoded_bytes = 0
        self._encoding_s = 0.0
        self._thread: threading.Thread | None = None
        self.steps_stored = 0

    def outage(self, timeout_s: float) -> tuple[str, float] | None:
        """None once files are being stored and there is room. Else why not, and for how many seconds."""
        with self._changed:
            if self._changed.wait_for(lambda: self._crash or self._is_flowing(), timeout_s):
                return None
            self._stuck_since = self._stuck_since or time.monotonic() - timeout_s
            reason = self._last_error or "it takes the files more slowly than they come"
            return redacted(f"Could not write to {self._where}: {reason}."), time.monotonic() - self._stuck_since

    def _is_flowing(self) -> bool:
        return self._last_error is None and self._queued_bytes < _MOST_QUEUED_BYTES

    def wait_for_room(self) -> None:
        with self._changed:
            if not self._wait_until(lambda: self._queued_bytes < _MOST_QUEUED_BYTES):
                reason = self._last_error or f"nothing was stored in {self.timeout_s:g} s (write_timeout_s)"
                raise ResourceError(
                    f"The batch was not taken: the buffer for {self._where} is full, since {reason}"
                ) from self._failure

    def submit(self, job: Callable[[], None], nbytes: int = 0) -> None:
        with self._changed:
            self._jobs.append((job, nbytes + _JOB_OVERHEAD))
            self._queued_bytes += nbytes + _JOB_OVERHEAD
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="headrace-recorder", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def is_quick_and_idle(self) -> bool:
        """Whether a job would start at once, and those so far took little time for their bytes."""
        with self._changed:
            is_quick = self._encoding_s < _WARM_UP_S + self._encoded_bytes / _QUICK_BYTES_PER_S
            return is_quick and not self._jobs

    def submit_if_idle(self, job: Callable[[], None], nbytes: int) -> bool:
        """False if the job would have to wait for others, and so perhaps for storage."""
        with self._changed:
            if self._jobs:
                return False
            self.submit(job, nbytes)
            return True

    def wait_until_encoded(self) -> None:
        """Returns once the job from `submit_if_idle` has run."""

        def has_run() -> bool:
            return bool(not self._jobs or self._is_storing or self._crash)

        with self._changed:
            if not self._changed.wait_for(lambda: has_run() or self._stopping, _ENCODING_S):
                raise StorageError(
                    f"Rows for {self._where} were not encoded in {_ENCODING_S:g} s. They are kept, but in the batch's "
                    "own memory. Leave the batch unchanged until flush() or close() has returned."
                )
            if not has_run():
                raise ClosedError("This Recorder was closed before it had taken the batch.")

    def raise_failure(self) -> None:
        with self._changed:
            failure = self._failure
            self._resume()
            if failure and failure is not self._reported:
                raise self._kept(failure) from failure

    def drain(self) -> None:
        """Returns once every job has run and every whole file is stored."""
        with self._changed:
            if not self._wait_until(lambda: not self._jobs):
                self._reported = self._failure
                reason = self._last_error or f"it took more than {self.timeout_s:g} s (write_timeout_s)"
                raise self._kept(reason) from self._failure

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        if self._thread:
            self._thread.join(self.timeout_s)

    def _kept(self, reason: object) -> StorageError:
        return StorageError(
            f"Could not write to {self._where}: {reason}. The rows are kept, and flush() or close() tries again."
        )

    def _resume(self) -> None:
        self._failure = None
        self._changed.notify_all()

    def _wait_until(self, done: Callable[[], bool]) -> bool:
        """False if a file could not be stored, or the time ran out."""
        if not done():
            self._resume()
            self._changed.wait_for(lambda: done() or self._failure or self._crash, self.timeout_s)
        if self._crash:
            raise StorageError(f"Rows for {self._where} could not be encoded: {self._crash!r}") from self._crash
        return done()

    def _run(self) -> None:
        while self._wait_for_job():
            job, nbytes = self._jobs[0]
            began = time.thread_time()
            try:
                job()
                self._splitter.end_due_files()
            except Exception as error:
                with self._changed:
                    self._crash = error
                    self._changed.notify_all()
                return
            del job  # Otherwise its rows would stay in memory until the next job.
            with self._changed:
                self._encoding_s += time.thread_time() - began
                self._encoded_bytes += nbytes
                if self._ready:
                    self._is_storing = True
                    self._changed.notify_all()
            while self._ready and self._wait_for_work():
                self._store_next()
            with self._changed:
                self._jobs.popleft()
                self._queued_bytes -= nbytes
                self._is_storing = False
                self._stuck_since = None
                self._changed.notify_all()

    def _wait_for_job(self) -> bool:
        """False once the thread is to stop."""
        with self._changed:
            due_s = self._splitter.seconds_until_due()
            timeout_s = None if due_s is None else min(due_s, threading.TIMEOUT_MAX)
            if not self._changed.wait_for(lambda: self._stopping or self._jobs, timeout_s):
                self.submit(self._splitter.end_due_files)
        return self._wait_for_work()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or (self._jobs and not self._failure))
            return not self._stopping

    def _store_next(self) -> None:
        began = time.monotonic()
        for pause_s in (0, *_PAUSES_S):
            time.sleep(pause_s)
            try:
                self._put(self._ready[0])
            except Exception as error:
                redact_error(error)  # The caller's thread will raise it as the cause of a StorageError.
                failure = error
            else:
                with self._changed:
                    self.steps_stored += self._ready.popleft().steps
                    self._last_error = None
                    self._stuck_since = None
                    self._changed.notify_all()
                return
        with self._changed:
            self._last_error = failure
            self._stuck_since = self._stuck_since or began
            self._failure = None if self._patient else failure
            self._changed.notify_all()
