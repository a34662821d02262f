"""The memory that a fragment takes while a ring holds it."""

from collections.abc import Sequence

from headrace.core.codec.items import Items

# What Python and NumPy add to the data, as measured on CPython 3.11. With short unrolls it is most of the whole.
_FRAGMENT = 300
_POLICY = 560
_ARRAY = 200
_LIST = 60
_NUMBER = 16


def footprint(fragment: Items) -> int:
    """In bytes, for a fragment from `Items.for_replay`: its data, and all the objects that hold them."""
    total = _FRAGMENT + _of_offsets(fragment.step_offsets)
    for policy in fragment.policies:
        packed = policy.packed
        total += _POLICY + packed.nbytes + policy.versions.nbytes
        total += _of_offsets(policy.item_offsets) + _of_offsets(packed.offsets) + _of_offsets(packed.final_offsets)
        for place in packed.places:
            total += _NUMBER if isinstance(place, int) else _ARRAY + place.nbytes
    return total


def _of_offsets(offsets: Sequence[int] | None) -> int:
    return _LIST + _NUMBER * len(offsets) if isinstance(offsets, list) else 0
