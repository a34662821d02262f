"""Chooses the sequences or rows of `select` and `minibatches`."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from headrace.core import nest
from headrace.core.batch.columns import COLUMNS, FINAL_OBS, POSITION, episode_ends
from headrace.core.checks import whole_number
from headrace.core.errors import BatchError, OptionError, OptionTypeError
from headrace.core.nest import Array, Nest

Indices: TypeAlias = ArrayLike | slice
Randomness: TypeAlias = np.random.Generator | int | None


def positions(indices: Indices, size: int, unit: str) -> Array:
    """Turns whole numbers, flags or a slice into positions from 0, among `size` sequences or rows."""
    try:
        chosen = np.arange(size)[indices] if isinstance(indices, slice) else np.asarray(indices)
    except (TypeError, ValueError) as error:
        raise BatchError(f"indices must be a slice, or a list of whole numbers or flags: {error}") from error
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise BatchError(
            f"indices must be a slice, or a list of whole numbers or flags, not {chosen.dtype} of shape "
            f"{list(chosen.shape)}."
        )
    if chosen.dtype.kind == "b":
        if len(chosen) != size:
            raise BatchError(f"indices has {len(chosen)} flags, but the batch has {size} {unit}.")
        return np.flatnonzero(chosen)
    if chosen.size and not -size <= int(chosen.min()) <= int(chosen.max()) < size:
        raise BatchError(f"indices run from {chosen.min()} to {chosen.max()}, but the batch has {size} {unit}.")
    return chosen.astype(np.intp) % max(size, 1)


def with_whole_groups(chosen: Array, groups: Array) -> Array:
    """Adds the sequences that `chosen` lacks of its groups, each after the group's last one that is there."""
    lacking = np.isin(groups, groups[chosen])
    lacking[chosen] = False
    added = np.flatnonzero(lacking)
    after_last = {group: place + 1 for place, group in enumerate(groups[chosen].tolist())}
    places = np.array([after_last[group] for group in groups[added].tolist()], np.intp)
    return np.insert(chosen, places, added)


def rows_of(offsets: Array, chosen: Array) -> Array:
    """The rows of the chosen sequences, one sequence after the other."""
    starts = offsets[chosen]
    lengths = offsets[chosen + 1] - starts
    new_starts = lengths.cumsum() - lengths
    rows: Array = np.arange(lengths.sum()) + (starts - new_starts).repeat(lengths)
    return rows


def take(
    parts: Mapping[str, Nest], count: int, offsets: Array | None, choices: Sequence[Array]
) -> list[dict[str, Nest]]:
    """For each choice, copies of a batch's parts for those sequences or, without `offsets`, for those single rows."""
    columns = parts[COLUMNS]
    final_obs = parts.get(FINAL_OBS)
    if offsets is None and not all(name in columns for name in POSITION):
        final_obs = None  # With this part, `next_obs()` would take each row's new neighbour for its successor.
    if final_obs is not None:
        ends = episode_ends(columns, count)
        final_rows = ends.cumsum() - 1
        wrong_lengths = {len(leaf) for leaf in nest.leaves(final_obs)} - {int(ends.sum())}
        if wrong_lengths:
            raise BatchError(f"final_obs has {wrong_lengths.pop()} rows, but {ends.sum()} episodes end in this batch.")
    taken = []
    for chosen in choices:
        rows = chosen if offsets is None else rows_of(offsets, chosen)
        new = {COLUMNS: {name: nest.take(column, rows) for name, column in columns.items()}}
        if offsets is not None:
            new |= {name: nest.take(part, chosen) for name, part in parts.items() if name not in (COLUMNS, FINAL_OBS)}
        if final_obs is not None:
            new[FINAL_OBS] = nest.take(final_obs, final_rows[rows[ends[rows]]])
        taken.append(new)
    return taken


def deal(
    units: Sequence[Array], labels: Sequence[Array] | None, num_minibatches: int, rng: Randomness, unit: str
) -> list[list[Array]]:
    """Shuffles the units of each of several batches, and deals them out like cards: `[batch][minibatch]`.

    `labels` has each unit's team or group. Units that share one go to one minibatch, in the order that they had.
    """
    hands = whole_number("num_minibatches", num_minibatches)
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise OptionTypeError(f"rng must be a NumPy Generator, a seed of 0 or more, or None, not {rng!r}.") from error
    names = np.unique(np.concatenate(labels)) if labels else None
    total = sum(map(len, units)) if names is None else len(names)
    if total < hands:
        raise OptionError(f"num_minibatches={hands}, but the batch has only {total} {unit}.")
    if labels and names is not None:
        hand_of_label = generator.permutation(total) % hands
        held_by = [hand_of_label[names.searchsorted(own)] for own in labels]
        return [[own[by == hand] for hand in range(hands)] for own, by in zip(units, held_by, strict=True)]
    dealt = []
    first = 0
    for own in units:  # Each batch goes on where the last stopped, so that small ones leave no minibatch empty.
        shuffled = generator.permutation(own)
        dealt.append([shuffled[(hand - first) % hands :: hands] for hand in range(hands)])
        first += len(own)
    return dealt
