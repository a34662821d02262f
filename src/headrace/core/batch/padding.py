"""Lays sequences of any length side by side, as `SampleBatch.padded` gives them."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from headrace.core import limits, nest
from headrace.core.batch.columns import BOOTSTRAP_OBS, COLUMNS, FINAL_OBS, PARTS, episode_ends
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest

GAPS = {"eps_id": -1, "action_mask": True, "new_action_mask": True}
"""The padding value of each column in which it is not zero."""


def _with_successors(parts: Mapping[str, Nest], offsets: Array, ends: Array) -> dict[str, Nest]:
    """Adds `bootstrap_obs` and `final_obs` where the batch has their values elsewhere, as a recorded one does."""
    given = {name: part for name, part in parts.items() if part is not None}
    last_rows = offsets[1:] - 1
    if BOOTSTRAP_OBS in given and FINAL_OBS in given:
        return given
    if (new_obs := parts[COLUMNS].get("new_obs")) is not None:
        return {BOOTSTRAP_OBS: nest.take(new_obs, last_rows), FINAL_OBS: nest.take(new_obs, ends)} | given
    if FINAL_OBS in given and ends[last_rows].all():
        return {BOOTSTRAP_OBS: nest.take(given[FINAL_OBS], ends.cumsum()[last_rows] - 1)} | given
    return given


def padded_view(parts: Mapping[str, Nest], offsets: Array) -> dict[str, Nest]:
    columns = parts[COLUMNS]
    count = int(offsets[-1])
    lengths = np.diff(offsets)
    shape = int(lengths.max(initial=0)), len(lengths)
    if shape[0] * shape[1] > limits.STEPS:
        raise BatchError(
            f"Padding {shape[1]:,} sequences to {shape[0]:,} rows each would make more than {limits.STEPS:,} rows. "
            "Take minibatches() first, or use offsets."
        )
    ends = episode_ends(columns, count)
    parts = _with_successors(parts, offsets, ends)
    sequences = np.arange(len(lengths)).repeat(lengths)
    steps = np.arange(count) - offsets[sequences]

    def pad(leaf: Array, gap: Array | int | None = None) -> Array:
        padded = np.zeros((*shape, *leaf.shape[1:]), leaf.dtype)
        if gap is not None:
            padded[...] = np.asarray(gap)
        padded[steps, sequences] = leaf
        return padded

    # A network is run on the padding too, and zero need not lie in a space.
    fillers = {name: nest.take(columns[name], offsets[1:] - 1) for name in ("obs", "actions") if name in columns}
    if "obs" in fillers and parts.get(BOOTSTRAP_OBS) is not None:
        fillers["obs"] = parts[BOOTSTRAP_OBS]

    view = {}
    for name, column in columns.items():
        if name in fillers:
            view[name] = nest.map_leaves(pad, column, fillers[name])
        else:
            view[name] = nest.map_leaves(partial(pad, gap=GAPS.get(name)), column)
    if "valid" not in view:
        view["valid"] = pad(np.ones(count, bool))
    view["final_index"] = steps[ends], sequences[ends]
    return view | {name: parts.get(name) for name in PARTS[1:]}
