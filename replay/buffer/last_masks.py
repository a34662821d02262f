"""The action masks that follow the steps which have no next step to read one from."""

from collections.abc import Iterable

import numpy as np

from headrace.core import nest
from headrace.core.batch.next_masks import has_masks, write_flags
from headrace.core.codec.chunks import as_bytes
from headrace.core.nest import Array, Nest

# A bytes object's header and rounding, an int, and a dict entry at its sparsest.
_OVERHEAD_BYTES = 200


def bytes_of_masks(masks: Iterable[bytes]) -> int:
    return sum(len(mask) + _OVERHEAD_BYTES for mask in masks)


def encode_masks(masks: Nest) -> list[bytes]:
    """For each row, the bytes of its leaves end to end."""
    leaves = [as_bytes(leaf).reshape(len(leaf), -1) for leaf in nest.leaves(masks)]
    return [row.tobytes() for row in np.concatenate(leaves, axis=1)]


def masks_in(new_obs: Nest, like: Nest) -> Nest:
    """The masks that the observations hold, in the form of `like`. None if they leave a flag unknown."""
    if not has_masks(new_obs):
        return None
    # A flag that the observations do not give keeps its first value, and so differs between these two.
    from_zeros = nest.map_leaves(np.zeros_like, like)
    from_ones = nest.map_leaves(np.ones_like, like)
    for masks in (from_zeros, from_ones):
        write_flags(new_obs["action_mask"], masks, np.arange(len(nest.leaves(like)[0])))
    all_written = all(map(np.array_equal, nest.leaves(from_zeros), nest.leaves(from_ones)))
    return from_ones if all_written else None


class LastMasks:
    """The masks by slot. Only a step that came without its next step has one, so a field would waste memory."""

    def __init__(self) -> None:
        self.by_slot: dict[int, bytes] = {}
        self.nbytes = 0

    def hold(self, masks: dict[int, bytes]) -> None:
        self.by_slot |= masks
        self.nbytes += bytes_of_masks(masks.values())

    def release(self, slots: Array) -> None:
        if self.by_slot:
            gone = [self.by_slot.pop(slot) for slot in slots.tolist() if slot in self.by_slot]
            self.nbytes -= bytes_of_masks(gone)

    def holds(self, slots: Array) -> Array:
        return np.fromiter(map(self.by_slot.__contains__, slots.tolist()), bool, len(slots))

    def write(self, slots: Array, masks: Nest, rows: Array) -> None:
        """Writes those slots' masks to those rows of `masks`."""
        if not len(slots):
            return
        joined = b"".join(self.by_slot[slot] for slot in slots.tolist())
        remaining = np.frombuffer(joined, np.uint8).reshape(len(slots), -1)
        for leaf in nest.leaves(masks):
            own, remaining = np.split(remaining, [leaf[:1].nbytes], axis=1)
            leaf[rows] = np.frombuffer(own.tobytes(), leaf.dtype).reshape(len(slots), *leaf.shape[1:])
