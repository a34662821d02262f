"""`progress=True`: one line with a stream's rate, score, lag and bottleneck, which a thread keeps current."""

import importlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.text import Text

from headrace.aggregator.profiling.profile import Profile

_UPDATE_EVERY_S = 0.5
_LOG_EVERY_S = 10.0
_UPDATES_IN_WINDOW = 20
_JOIN_S = 5.0

_Show = Callable[[str], object]
_last_line_of_terminal = threading.Lock()
"""Held by the one stream that draws there."""


class StatsReading(NamedTuple):
    at: float
    stats: Mapping[str, float]
    profile: Profile


def describe(now: StatsReading, earlier: StatsReading) -> str:
    """The rate and the bottleneck are those of the time between the two readings."""
    stats = now.stats
    if not stats["steps_per_s"]:
        return "waiting for the first batch"
    steps = stats["num_steps_delivered"]
    rate = (steps - earlier.stats["num_steps_delivered"]) / (now.at - earlier.at)
    score = stats["episode_return_mean"]
    bottleneck = now.profile.since(earlier.profile).bottleneck
    if bottleneck == "unknown":  # The learner has asked for no batch lately, or no worker has answered.
        bottleneck = now.profile.bottleneck
    parts = [
        f"{steps:,} steps",
        f"{rate:,.0f}/s",
        "no score yet" if math.isnan(score) else f"score {score:,.{2 if abs(score) < 100 else 0}f}",
        f"lag {stats['policy_lag_mean']:.1f}",
        f"bottleneck: {bottleneck}",
    ]
    return " | ".join(parts)


class ProgressLine:
    """It is given the engine's methods and not the stream, which must stay collectable."""

    def __init__(self, stats: Callable[[], Mapping[str, float]], profile: Callable[[], Profile]) -> None:
        self._stats = stats
        self._profile = profile
        self._window = deque([self._read()], maxlen=_UPDATES_IN_WINDOW)
        self._closing = threading.Event()
        # The display opens here, since a notebook takes the cell that is to show it from the calling thread.
        self._display = _open_display()
        self._show = self._display.__enter__()
        self._thread = threading.Thread(target=self._run, name="headrace-progress", daemon=True)
        self._thread.start()

    def _read(self) -> StatsReading:
        return StatsReading(time.perf_counter(), self._stats(), self._profile())

    def _run(self) -> None:
        try:
            while not self._closing.wait(_UPDATE_EVERY_S):
                self._update()
            self._update()
        finally:
            self._display.__exit__(None, None, None)

    def _update(self) -> None:
        now = self._read()
        self._show(describe(now, self._window[0]))
        if not now.stats["steps_per_s"]:
            self._window.clear()  # The rate is to leave out the wait for the first batch.
        self._window.append(now)

    def close(self) -> None:
        """The last line stays."""
        self._closing.set()
        if self._thread is not threading.current_thread():  # The garbage collector may close a stream on any thread.
            self._thread.join(_JOIN_S)


def _open_display() -> AbstractContextManager[_Show]:
    console = Console(stderr=True, highlight=False)
    if console.is_jupyter:
        return _in_notebook()
    if console.is_interactive and _last_line_of_terminal.acquire(blocking=False):
        return _in_terminal(console)
    return _in_log()


@contextmanager
def _in_notebook() -> Iterator[_Show]:
    """rich would need ipywidgets for this."""
    handle = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
    yield lambda line: handle.update({"text/plain": line}, raw=True)


@contextmanager
def _in_terminal(console: Console) -> Iterator[_Show]:
    """rich puts what the program prints above the line. Output that goes to a file or a pipe must still go there."""
    try:
        with Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()) as live:
            console.show_cursor()  # rich hides the cursor, and a killed process would leave it hidden.
            yield lambda line: live.update(Text(line, no_wrap=True, overflow="ellipsis"), refresh=True)
    finally:
        _last_line_of_terminal.release()


@contextmanager
def _in_log() -> Iterator[_Show]:
    """Prints a line now and then, and the last one."""
    unprinted = ""
    printed_at = time.monotonic()

    def show(line: str) -> None:
        nonlocal unprinted, printed_at
        unprinted = line
        if time.monotonic() - printed_at >= _LOG_EVERY_S:
            print(line, file=sys.stderr, flush=True)
            unprinted = ""
            printed_at = time.monotonic()

    yield show
    if unprinted:
        print(unprinted, file=sys.stderr, flush=True)
