"""Writes the stages of a stream's processes in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from headrace.aggregator.profiling.profile import Profiler
from headrace.core.errors import StorageError
from headrace.core.files import replacing
from headrace.core.process.stages import DECODING, STAGES, Span

_Threads = Mapping[str, Sequence[Span]]
"""The spans of one process, by the name of their thread."""


def learner_spans(profiler: Profiler, start: float, end: float) -> _Threads:
    decoding = [span for span in profiler.decoder.spans(start, end) if span.stage == DECODING]
    return {"your loop": profiler.caller.spans(start, end), "decoding": decoding}


def write_trace(path: Path, learner: _Threads, workers: Mapping[int, Sequence[Span]]) -> None:
    """A process's id is its worker's index, or 0 for the learner's. Times count from the first span."""
    processes = {0: learner} | {index: {"sampling": spans} for index, spans in sorted(workers.items())}
    origin = min([spans[0].start for threads in processes.values() for spans in threads.values() if spans], default=0)
    try:
        with replacing(path) as partial, partial.open("w") as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [')
            # One event at a time, since many workers make millions.
            for number, event in enumerate(_events(processes, origin)):
                file.write(f"{',' if number else ''}\n{json.dumps(event)}")
            file.write("\n]}\n")
    except OSError as error:
        raise StorageError(f"The trace cannot be written to {path}: {error}") from error


def _events(processes: Mapping[int, _Threads], origin: float) -> Iterator[dict[str, object]]:
    thread_id = max(processes)
    for index, threads in processes.items():
        name = f"worker {index}" if index else "learner"
        yield {"ph": "M", "name": "process_name", "pid": index, "args": {"name": name}}
        for thread, spans in threads.items():
            thread_id += 1  # Perfetto reads these ids as the system's, so no two threads or processes may share one.
            ids = {"pid": index, "tid": thread_id}
            yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": thread}}
            for span in spans:
                # Whole microseconds, so that no rounding makes a span overlap the next.
                start = round((span.start - origin) * 1e6)
                end = round((span.end - origin) * 1e6)
                if end > start:
                    yield {"ph": "X", "name": STAGES[span.stage], **ids, "ts": start, "dur": end - start}
