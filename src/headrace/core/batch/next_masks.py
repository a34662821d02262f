"""The mask of each step's successor, for steps that came without one: older recordings, and batches of the user's."""

from collections.abc import Mapping

import numpy as np

from headrace.core import nest
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.nest import Array, Nest

NEW_ACTION_MASK = "new_action_mask"


def with_new_masks(batch: SampleBatch) -> SampleBatch:
    """Adds `new_action_mask` to a batch that has only `action_mask`, and returns that batch."""
    if "action_mask" not in batch or NEW_ACTION_MASK in batch:
        return batch
    is_last = batch.episode_ends()
    is_last[slice(-1, None) if batch.offsets is None else batch.offsets[1:] - 1] = True
    if "valid" in batch:
        is_last[:-1] |= np.logical_not(batch["valid"][1:])
    obs = batch.get("obs")
    new_obs = batch.next_obs() if has_masks(obs) else None
    batch[NEW_ACTION_MASK] = masks_of_successors(batch["action_mask"], new_obs, is_last)
    return batch


def has_masks(obs: Nest) -> bool:
    return isinstance(obs, Mapping) and "action_mask" in obs


def masks_of_successors(masks: Nest, new_obs: Nest, is_last: Array) -> Nest:
    """The next row's mask. A row that `is_last` gets the mask in its `new_obs`, or else one that allows everything."""
    following = nest.map_leaves(lambda leaf: np.roll(leaf, -1, axis=0), masks)
    for leaf in nest.leaves(following):
        leaf[is_last] = True
    if has_masks(new_obs) and is_last.any():
        write_flags(nest.take(new_obs["action_mask"], is_last), following, is_last)
    return following


def write_flags(given: Nest, masks: Nest, rows: Array) -> None:
    """Writes masks in Gymnasium's forms to those rows of flags, wherever the two correspond."""
    if isinstance(masks, Mapping) and isinstance(given, Mapping):
        for key in masks.keys() & given.keys():
            write_flags(given[key], masks[key], rows)
    elif isinstance(masks, tuple) and isinstance(given, tuple):
        for part, flags in zip(given, masks, strict=False):
            write_flags(part, flags, rows)
    elif isinstance(masks, np.ndarray):
        values = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in nest.leaves(given)], axis=1)
        if 2 * values[0].size == masks[0].size:  # A MultiBinary's: 0 and 1 fix an entry, and 2 leaves it free.
            values = np.stack([values != 1, values != 0], axis=-1)
        if values[0].size == masks[0].size:
            masks[rows] = values.reshape(-1, *masks.shape[1:])
