"""A fragment as it stands in a state file: an index in JSON, and its bytes. docs/state-format.md describes both."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.core.batch.columns import COLUMNS, END_FLAGS, episode_ends
from headrace.core.codec import codec
from headrace.core.codec.chunks import BEST_RATIO, decode_into
from headrace.core.codec.codec import Packed, Place
from headrace.core.codec.items import NEVER_STALE, Items, PolicyRows, narrowed
from headrace.core.codec.layout import BY_ENDING, LeafLayout, layout_from_text

_VERSION = np.dtype("<i8")


def to_saved(fragment: Items) -> tuple[dict[str, object], bytes]:
    """The index, and the bytes."""
    policies = []
    pieces = []
    for policy in fragment.policies:
        packed = policy.packed
        entry = {
            "policy_id": policy.policy_id,
            "layout": packed.layout.text,
            "unroll_length": packed.unroll_length,
            "offsets": list(packed.offsets),
            "final_offsets": packed.final_offsets,
            "item_offsets": list(policy.item_offsets),
            "payload_size": len(packed.payload),
            "places": [place if isinstance(place, int) else place.tolist() for place in packed.places],
        }
        policies.append(entry)
        pieces += [packed.payload, policy.versions.astype(_VERSION).tobytes()]
    index = {"step_offsets": list(fragment.step_offsets), "was_cut": fragment.was_cut, "policies": policies}
    return index, b"".join(pieces)


def stored_int(value: object, what: str, least: int = 0, most: int = NEVER_STALE) -> int:
    """A whole number from a state file. Raises ValueError unless it is one, within the bounds."""
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{what} is {value!r:.40}, not a whole number from {least} to {most}")
    return value


def from_saved(index: Mapping[str, Any], data: bytes) -> Items:
    """The inverse of `to_saved`. It raises, with any kind of error, unless each item can be decoded."""
    step_offsets = _offsets(index["step_offsets"], "step_offsets", least_step=1)
    count = len(step_offsets) - 1
    policies = []
    rest = memoryview(data)
    for entry in index["policies"]:
        policy, rest = _policy(entry, count, rest)
        policies.append(policy)
    if len(rest):
        raise ValueError(f"a fragment has {len(rest)} bytes too many")
    ids = [policy.policy_id for policy in policies]
    if not ids or len(set(ids)) < len(ids) or (None in ids and len(ids) > 1):
        raise ValueError(f"a fragment has the policies {ids!r:.80}")
    was_cut = index["was_cut"] is True and ids == [None]
    fragment = Items(0, count, policies, step_offsets, (), was_cut=was_cut, replayed=True)
    if any(item.steps > item.rows for item in fragment.singly()):
        raise ValueError("an item has more steps than rows")
    return fragment


def _offsets(saved: Sequence[int], what: str, least_step: int) -> Sequence[int]:
    """Running totals from 0. Those that rise evenly become a `range`, as they are in a fresh fragment."""
    offsets = [stored_int(value, f"a number in {what}") for value in saved]
    steps = {end - first for first, end in pairwise(offsets)}
    if not steps or offsets[0] or min(steps) < least_step:
        raise ValueError(f"{what} do not rise from 0")
    return range(0, offsets[-1] + 1, max(steps)) if len(steps) == 1 and max(steps) else offsets


def _policy(entry: Mapping[str, Any], num_items: int, data: memoryview) -> tuple[PolicyRows, memoryview]:
    """Also returns the rest of the data."""
    policy_id = entry["policy_id"]
    if not isinstance(policy_id, str | None):
        raise ValueError(f"a policy_id is {policy_id!r:.40}")
    offsets = _offsets(entry["offsets"], "offsets", least_step=1)
    if entry["unroll_length"] is None:
        offsets = list(offsets)
    elif not (isinstance(offsets, range) and offsets.step == entry["unroll_length"]):
        raise ValueError("offsets do not follow unroll_length")
    item_offsets = _offsets(entry["item_offsets"], "item_offsets", least_step=0)
    if (len(item_offsets) - 1, item_offsets[-1]) != (num_items, len(offsets) - 1):
        raise ValueError("item_offsets do not match the items and the sequences")
    payload_size = stored_int(entry["payload_size"], "payload_size")
    end = payload_size + offsets[-1] * _VERSION.itemsize
    if end > len(data):
        raise ValueError(f"a policy's rows take {end} bytes, and {len(data)} are left")
    versions = np.frombuffer(data[payload_size:end], _VERSION)
    versions = narrowed(versions) if versions.min() >= 0 else versions.astype(np.int64)
    packed = _packed(entry, offsets, bytes(data[:payload_size]))
    return PolicyRows(packed, item_offsets, versions, policy_id=policy_id), data[end:]


def _packed(entry: Mapping[str, Any], offsets: Sequence[int], payload: bytes) -> Packed:
    layout = layout_from_text(entry["layout"])
    final_offsets = None
    if entry["final_offsets"] is not None:
        final_offsets = list(_offsets(entry["final_offsets"], "final_offsets", least_step=0))
    places: list[Place] = []
    packed = Packed(layout, offsets, final_offsets, places, payload)
    if final_offsets is not None and len(final_offsets) != len(offsets):
        raise ValueError("final_offsets do not match the sequences")
    for leaf, saved in zip(layout.leaves, entry["places"], strict=True):
        places.append(_place(packed, leaf, saved))
    if any(leaf.axis == BY_ENDING for leaf in layout.leaves):
        ends = episode_ends(codec.unpack([packed.whole], only=END_FLAGS)[COLUMNS], offsets[-1])
        if np.flatnonzero(ends).searchsorted(list(offsets)).tolist() != final_offsets:
            raise ValueError("the final observations are not as many as the episodes' ends")
    return packed


def _place(packed: Packed, leaf: LeafLayout, saved: Any) -> Place:
    """Checks that the leaf's bytes are there, by decoding each chunk once."""
    _, start, stop = packed.whole
    if not isinstance(saved, list):
        rows = packed.row_ranges(start, stop)[leaf.axis][1]
        return stored_int(saved, f"the place of {leaf.name!r}", 0, len(packed.payload) - rows * leaf.row_bytes)
    spans = [
        (stored_int(first, "a chunk's start"), stored_int(end, "a chunk's end", 0, len(packed.payload)))
        for first, end in saved
    ]
    sizes = packed.chunks_of(leaf, start, stop)[1]
    for (first, end), size in set(zip(spans, sizes, strict=True)):
        if not end - first <= size <= BEST_RATIO * (end - first):
            raise ValueError(f"a chunk of {end - first} bytes cannot hold {size}")
        decode_into(packed.payload, np.array([[first, end]]), [size], np.empty(size, np.uint8).data)
    return np.array(spans, np.int64).reshape(-1, 2)
