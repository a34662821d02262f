"""A Report as bytes, between two processes of one stream.

It is pickled as plain tuples and bytes. Pickle looks up each class and array by name at both ends, which would cost
more than all else that is done to a small fragment.
"""

import pickle
from typing import Any

import numpy as np

from headrace.core.codec import Packed, Table
from headrace.core.episodes import NO_EPISODES, RECORD, Details, Episodes
from headrace.core.errors import BatchError
from headrace.core.fragment import Fragment, Selection, Unrolls
from headrace.core.layout import Record, layout_from_text
from headrace.core.report import Report

_INT = np.dtype(np.int64)


def dumps(report: Report) -> bytes:
    fragments = [_plain_fragment(fragment) for fragment in report.fragments]
    rare = report.failures, report.episodes, report.connector_updates, report.timesteps, report.unseen_info_keys
    return pickle.dumps((fragments, report.heard_from, report.counts, report.gauges, report.recording, *rare), 5)


def loads(data: bytes | memoryview) -> Report:
    """Raises a BatchError for a malformed message. It is a pickle, so its sender must be trusted."""
    try:
        fragments, *others = pickle.loads(data)
        return Report([_fragment(*plain) for plain in fragments], *others)
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise BatchError(f"A worker's message of {len(data)} bytes is malformed: {error!r}") from error


def _plain_fragment(fragment: Fragment) -> tuple[object, ...]:
    distinct = {id(selection.unrolls): selection.unrolls for selection in fragment.selections}
    unrolls = {key: _plain_unrolls(one) for key, one in distinct.items()}
    return unrolls, [(id(s.unrolls), s[1:]) for s in fragment.selections], fragment.nbytes, fragment.raw_bytes


def _fragment(plain: dict[int, Any], selections: list[Any], nbytes: int, raw_bytes: int) -> Fragment:
    unrolls = {key: _unrolls(*one) for key, one in plain.items()}
    return Fragment([Selection(unrolls[key], *rest) for key, rest in selections], nbytes, raw_bytes)


def _plain_unrolls(unrolls: Unrolls) -> tuple[object, ...]:
    (layout, steps, finals, final_offsets, payload), step_offsets, versions, oldest, episodes, *others = unrolls
    tables = [(table.records, b"" if table.spans is None else table.spans.tobytes()) for table in (steps, finals)]
    arrays = [array.tobytes() for array in (final_offsets, step_offsets, versions, episodes.table)]
    return layout.text, *tables, payload, arrays, episodes.details, versions.dtype.char, oldest, others


def _unrolls(
    text: str,
    steps: tuple[bytes, bytes],
    finals: tuple[bytes, bytes],
    payload: bytes,
    arrays: list[bytes],
    details: Details,
    code: str,
    oldest: int,
    others: list[Any],
) -> Unrolls:
    layout, read = layout_from_text(text), np.frombuffer
    final_offsets, step_offsets, versions, records = arrays
    packed = Packed(
        layout, _table(layout.steps, *steps), _table(layout.finals, *finals), read(final_offsets, _INT), payload
    )
    episodes = Episodes(read(records, RECORD), details) if records else NO_EPISODES
    return Unrolls(
        packed, read(step_offsets, _INT), read(versions, code).reshape(-1, layout.length), oldest, episodes, *others
    )


def _table(record: Record, records: bytes, spans: bytes) -> Table:
    return Table(records, np.frombuffer(spans, _INT).reshape(-1, record.num_chunks, 2) if spans else None)
