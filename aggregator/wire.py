"""A Report as bytes, between two processes of one stream.

It is pickled as plain tuples and bytes. Pickle looks up each class and array by name at both ends, which would cost
more than all else that is done to a small fragment.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.core.batch.episodes import NO_EPISODES, RECORD, Details, Episodes
from headrace.core.codec.codec import Packed, Place
from headrace.core.codec.items import Items, PolicyRows
from headrace.core.codec.layout import layout_from_text
from headrace.core.errors import BatchError
from headrace.core.report import Report

_INT = np.dtype(np.int64)

_PlainOffsets = tuple[int, int] | Sequence[int]
"""A `range` travels as a tuple of its stop and step, and all other offsets are lists."""


def dumps(report: Report) -> bytes:
    fragments = [_plain_items(items) for items in report.fragments]
    usual = report.heard_from, report.counts, report.gauges, report.recording
    rare = report.failures, report.episodes, report.connector_updates, report.timesteps, report.unseen_info_keys
    return pickle.dumps((fragments, *usual, *rare, report.times, report.outstanding), 5)


def loads(data: bytes | memoryview) -> Report:
    """Raises a BatchError for a malformed message. It is a pickle, so its sender must be trusted."""
    try:
        fragments, *others = pickle.loads(data)
        return Report([_items(*plain) for plain in fragments], *others)
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise BatchError(f"A worker's message of {len(data)} bytes is malformed: {error!r}") from error


def _plain_offsets(offsets: Sequence[int]) -> _PlainOffsets:
    return (offsets.stop, offsets.step) if isinstance(offsets, range) else offsets


def _offsets(plain: _PlainOffsets) -> Sequence[int]:
    return range(0, plain[0], plain[1]) if type(plain) is tuple else plain


def _plain_items(items: Items) -> tuple[object, ...]:
    """The plain form of a whole, fresh fragment."""
    policies = [_plain_rows(policy) for policy in items.policies]
    episodes = items.episodes.table.tobytes(), items.episodes.details
    return policies, _plain_offsets(items.step_offsets), items.oldest, *episodes, items.source, items.was_cut


def _items(
    policies: list[Any],
    step_offsets: _PlainOffsets,
    oldest: list[int],
    records: bytes,
    details: Details,
    source: str,
    was_cut: bool,
) -> Items:
    rows = [_rows(*plain) for plain in policies]
    episodes = Episodes(np.frombuffer(records, RECORD), details) if records else NO_EPISODES
    return Items(0, len(oldest), rows, _offsets(step_offsets), oldest, episodes, source, was_cut)


def _plain_rows(policy: PolicyRows) -> tuple[object, ...]:
    packed = policy.packed
    return (
        packed.layout.text,
        _plain_offsets(packed.offsets),
        packed.final_offsets,
        [place if isinstance(place, int) else place.tobytes() for place in packed.places],
        packed.payload,
        _plain_offsets(policy.item_offsets),
        policy.versions.tobytes(),
        policy.versions.dtype.char,
        None if policy.has_lag is None else policy.has_lag.tobytes(),
        policy.policy_id,
        policy.serial,
    )


def _rows(
    layout_text: str,
    offsets: _PlainOffsets,
    final_offsets: list[int] | None,
    plain_places: list[int | bytes],
    payload: bytes,
    item_offsets: _PlainOffsets,
    versions: bytes,
    version_code: str,
    has_lag: bytes | None,
    policy_id: str | None,
    serial: int,
) -> PolicyRows:
    places: list[Place] = [
        place if isinstance(place, int) else np.frombuffer(place, _INT).reshape(-1, 2) for place in plain_places
    ]
    return PolicyRows(
        Packed(layout_from_text(layout_text), _offsets(offsets), final_offsets, places, payload),
        _offsets(item_offsets),
        np.frombuffer(versions, version_code),
        None if has_lag is None else np.frombuffer(has_lag, bool),
        policy_id,
        serial,
    )
