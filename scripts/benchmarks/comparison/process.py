"""A contestant's process, and all that it starts."""

import json
import os
import select
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from comparison.workloads import Options
from headrace import HeadraceError
from headrace.core.closing import Closing

ROOT = Path(__file__).resolve().parents[3]
_ANSWER_TIMEOUT_S = 300
_CLOSE_TIMEOUT_S = 15
_ENVIRONMENT = {
    # The peers start Ray with Headrace's function, so they need its source too.
    "PYTHONPATH": os.pathsep.join([str(ROOT / "scripts" / "benchmarks"), str(ROOT / "src")]),
    # Ray reads the first of these once, on import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"),
}


class ContestantProcess(Closing):
    """Speaks to `comparison.serve`. It leads a session of its own, by which even orphaned children are found."""

    def __init__(self, python: Path, contestant: str, workload: str, folder: Path, settings: Options) -> None:
        self.settings = settings
        self._name = f"{contestant} on {workload}"
        self._log = folder / f"{contestant}-{uuid.uuid4().hex}.log"
        self._began = time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "comparison.serve", contestant, workload, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=folder,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,
            )

    def wait_until_ready(self) -> float:
        """Returns the seconds from the process's start to its first batch."""
        self._answer(_ANSWER_TIMEOUT_S)
        return time.perf_counter() - self._began

    def versions(self) -> dict[str, str]:
        return self._ask("versions", _ANSWER_TIMEOUT_S)

    def run(self, seconds: float, warm_up_s: float) -> dict[str, Any]:
        return self._ask([seconds, warm_up_s], _ANSWER_TIMEOUT_S + seconds)

    def freeze(self) -> None:
        """An idle Ray still polls, and some peers' workers spin, which would slow whoever runs next."""
        self._each(psutil.Process.suspend)

    def thaw(self) -> None:
        self._each(psutil.Process.resume)

    def close(self) -> None:
        if self._process.stdout.closed:
            return
        try:
            self.thaw()
            self._process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_TIMEOUT_S)
        finally:
            self._each(psutil.Process.kill)
            self._process.wait(_CLOSE_TIMEOUT_S)
            self._process.stdout.close()

    def _each(self, act: Callable[[psutil.Process], None]) -> None:
        for pid in psutil.pids():
            with suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
                if os.getsid(pid) == self._process.pid:
                    act(psutil.Process(pid))

    def _ask(self, request: Any, timeout: float) -> Any:
        with suppress(BrokenPipeError):  # Waiting for the answer reports why.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self._answer(timeout)

    def _answer(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        # Forked workers keep the pipe open after a crash, so its end is not a sure sign.
        while self._process.poll() is None and time.monotonic() < deadline:
            if select.select([self._process.stdout], [], [], 1)[0]:
                if line := self._process.stdout.readline():
                    return json.loads(line)
                break
        what = "stopped" if time.monotonic() < deadline else f"gave no answer in {timeout:g} s"
        raise HeadraceError(f"{self._name} {what}. Its last output:\n{self._log.read_text(errors='replace')[-4000:]}")
