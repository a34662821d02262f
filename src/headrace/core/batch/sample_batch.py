"""SampleBatch: steps of experience, stored sequence after sequence."""

from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from headrace.core import nest
from headrace.core.batch import selection
from headrace.core.batch.columns import (
    BOOTSTRAP_OBS,
    COLUMNS,
    FINAL_OBS,
    GROUP,
    INITIAL_STATE,
    PARTS,
    POSITION,
    TEAM,
    episode_ends,
)
from headrace.core.batch.dtypes import with_rows
from headrace.core.batch.padding import padded_view
from headrace.core.checks import flag, whole_number
from headrace.core.codec import codec
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest


def _as_arrays(name: str, value: Nest) -> Nest:
    """Makes every leaf an array. A list of arrays is a list of rows; nest with dicts and tuples."""
    if isinstance(value, Mapping):
        return {key: _as_arrays(f"{name}/{key}", item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_as_arrays(f"{name}/{index}", item) for index, item in enumerate(value))
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise BatchError(f"Column {name!r} is ragged, or not an array: {error}") from error
    if array.ndim == 0:
        raise BatchError(f"Column {name!r} is the single value {value!r}. It needs one value a row.")
    return array


def _check_rows(name: str, value: Nest, expected: int, reason: str) -> None:
    for leaf in [value] if type(value) is np.ndarray else nest.leaves(value):
        if len(leaf) != expected:
            raise BatchError(f"Column {name!r} has {len(leaf)} rows, but {reason} {expected}.")


def _offsets_from(lengths: ArrayLike, count: int) -> Array:
    given = np.asarray(lengths)
    if given.ndim != 1 or (given.size and (given.dtype.kind not in "iu" or given.min() < 1)):
        raise BatchError(f"lengths must be a list of whole numbers from 1, one for each sequence, not {lengths!r:.80}.")
    if sum(given.tolist()) != count:
        raise BatchError(f"lengths add up to {sum(given.tolist())}, but the batch has {count} rows.")
    return offsets_of(given)


def offsets_of(lengths: Array) -> Array:
    """Where each sequence starts, and where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths.cumsum()
    return offsets


class SampleBatch(MutableMapping[str, Nest]):
    """Steps of experience: a mapping from each column's name to an array, or a dict or tuple of arrays.

    Every array has `count` rows. They are stored sequence after sequence, where a sequence is consecutive steps of one
    environment: an unroll, which has `unroll_length` steps and may cross episode ends, or one of any length, such as a
    whole episode. Below, B is the number of sequences and T the greatest length. A flat batch has only single rows.

    A stream's batch has the columns `obs`, `actions`, `rewards`, `terminateds` and `truncateds`, which describe one
    transition a row; `eps_id`, and `t` for the step within that episode; `weights_version`, which chose the action;
    `replayed`; and the policy's extras, such as `action_logp`. Columns can be set and deleted as in a dict.

    Args:
        columns: The arrays by name. They are not copied. A list counts as a list of rows.
        unroll_length: T, which must divide the number of rows. Without it or `lengths`, the batch is flat.
        lengths: In place of `unroll_length`, the rows in each sequence. A stream never cuts such a sequence, and keeps
            those of a fragment together that share a value in the column `group`.
        bootstrap_obs: `[B, ...]`, the true successor of each sequence's last row.
        final_obs: The last observation of each episode that ends in the batch, in row order.
        initial_state: `[B, ...]`, the recurrent state before each sequence.

    Raises:
        BatchError: If a column is ragged, or the numbers of rows do not fit together.
    """

    origins: Array | None = None
    """Internal: in a stream's batch with a `group`, a number for each sequence that tells its fragment from others."""

    def __init__(
        self,
        columns: Mapping[str, Nest],
        *,
        unroll_length: int | None = None,
        lengths: ArrayLike | None = None,
        bootstrap_obs: Nest = None,
        final_obs: Nest = None,
        initial_state: Nest = None,
    ) -> None:
        if not isinstance(columns, Mapping):
            raise BatchError(f"A batch is made from a mapping of names to arrays, not from {type(columns).__name__}.")
        arrays = dict(columns)
        counts = {len(value) if type(value) is np.ndarray and value.ndim else -1 for value in arrays.values()}
        self._count: int = counts.pop() if len(counts) == 1 else -1
        if self._count < 0:  # The columns are not all plain arrays of one length.
            arrays = {name: _as_arrays(name, value) for name, value in arrays.items()}
            firsts = ((name, len(leaf)) for name, value in arrays.items() for leaf in nest.leaves(value))
            first_name, self._count = next(firsts, ("", 0))
            for name, value in arrays.items():
                _check_rows(name, value, self._count, f"column {first_name!r} has")
        self._unroll_length = None if unroll_length is None else whole_number("unroll_length", unroll_length)
        if unroll_length and self._count % unroll_length:
            raise BatchError(f"unroll_length={unroll_length} does not divide the batch's {self._count} rows.")
        if unroll_length and lengths is not None:
            raise BatchError("Give unroll_length or lengths, not both.")
        self._offsets = None if lengths is None else _offsets_from(lengths, self._count)
        """Set only for sequences of any length. The offsets of unrolls follow from `unroll_length`."""
        self._packed: codec.Packed | None = None
        self._unpacked: dict[str, Nest] = {COLUMNS: arrays}
        for name, value in ((BOOTSTRAP_OBS, bootstrap_obs), (INITIAL_STATE, initial_state), (FINAL_OBS, final_obs)):
            if value is not None:
                self._set_part(name, value)

    def _set_part(self, name: str, value: Nest) -> None:
        value = _as_arrays(name, value)
        if name == FINAL_OBS:
            _check_rows(name, value, int(self.episode_ends().sum()), "the episodes that end in this batch number")
        elif (offsets := self.offsets) is not None:
            _check_rows(name, value, len(offsets) - 1, f"the batch's {self._unit} number")
        elif nest.leaves(value):
            raise BatchError(f"{name} has one row a sequence, so the batch needs an unroll_length or lengths.")
        self._unpacked[name] = value

    @classmethod
    def from_parts(
        cls, parts: dict[str, Nest], count: int, unroll_length: int | None, offsets: Array | None = None
    ) -> Self:
        """The inverse of `parts`, for columns of `count` rows. Unlike the constructor, it checks nothing.

        `offsets` count only without an `unroll_length`.
        """
        batch: Self = cls.__new__(cls)
        batch._unpacked = parts
        batch._packed = None
        batch._count = count
        batch._unroll_length = unroll_length
        batch._offsets = None if unroll_length else offsets
        return batch

    @property
    def parts(self) -> dict[str, Nest]:
        """The batch's own dict of `columns` and, if it has them, `bootstrap_obs`, `initial_state` and `final_obs`."""
        if self._packed:
            self.decompress_if_needed()
        return self._unpacked

    @property
    def count(self) -> int:
        """The number of rows, padding included. `len(batch)` is the number of columns."""
        return self._count

    @property
    def unroll_length(self) -> int | None:
        """The number of rows in each unroll, or None if the batch is flat or its sequences may have any length."""
        return self._unroll_length

    @property
    def offsets(self) -> Array | None:
        """`[B + 1]`: sequence i has the rows from `offsets[i]` up to `offsets[i + 1]`. None if the batch is flat."""
        if self._unroll_length:
            return np.arange(0, self._count + 1, self._unroll_length)
        return self._offsets

    @property
    def _unit(self) -> str:
        """What `select` chooses among."""
        return "unrolls" if self._unroll_length else "rows" if self._offsets is None else "sequences"

    @property
    def bootstrap_obs(self) -> Nest:
        """`[B, ...]`: the true successor of each sequence's last row, or None if the batch lacks it.

        If that row ends an episode, it is the episode's final observation, and not the first of the next.
        """
        return self.parts.get(BOOTSTRAP_OBS)

    @property
    def initial_state(self) -> Nest:
        """`[B, ...]`: the recurrent state before each sequence, or None if the batch lacks it.

        It is `()` for a policy without state.
        """
        return self.parts.get(INITIAL_STATE)

    @property
    def final_obs(self) -> Nest:
        """The last observation of each episode that ends here, or None if the batch lacks it.

        It has one row for each row that `episode_ends()` marks, in their order.
        """
        return self.parts.get(FINAL_OBS)

    @property
    def is_compressed(self) -> bool:
        """Whether `compress()` was called, and no column has been read since."""
        return self._packed is not None

    @property
    def nbytes(self) -> int:
        """The bytes held now: fewer after `compress()`."""
        if self._packed:
            return self._packed.nbytes
        return sum(leaf.nbytes for leaf in nest.leaves(self._unpacked))

    def __getitem__(self, name: str) -> Nest:
        return self.parts[COLUMNS][name]

    def __setitem__(self, name: str, value: Nest) -> None:
        value = _as_arrays(name, value)
        if not self and not self._count:
            self._count = next(map(len, nest.leaves(value)), 0)
        _check_rows(name, value, self._count, "the batch has")
        self.parts[COLUMNS][name] = value
        if name == GROUP:  # The caller's own groups may join sequences of any fragments.
            self.origins = None

    def __delitem__(self, name: str) -> None:
        del self.parts[COLUMNS][name]

    def _names(self) -> Collection[str]:
        return self._packed.layout.column_names if self._packed else self._unpacked[COLUMNS]

    def __contains__(self, name: object) -> bool:
        return name in (self._packed.layout.column_names if self._packed else self._unpacked[COLUMNS])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        """The number of columns, as for any mapping. `count` is the number of rows."""
        return len(self._names())

    def __repr__(self) -> str:
        shape = f"unroll_length={self._unroll_length}"
        if self._offsets is not None:
            shape = f"sequences={len(self._offsets) - 1}"
        return f"SampleBatch(count={self._count}, {shape}, columns={list(self)})"

    def episode_ends(self) -> Array:
        """A flag for each row: `terminateds | truncateds`. A column that the batch lacks counts as false."""
        return episode_ends(self.parts[COLUMNS], self._count)

    def unrolls(self) -> dict[str, Nest]:
        """A dict of `[B, T, ...]` views of the columns, with B unrolls of T steps. Nothing is copied.

        It also holds `bootstrap_obs`, `initial_state` and `final_obs`, as the properties give them, and `final_index`:
        a pair of index arrays such that `view["obs"][view["final_index"]]` are the rows that `final_obs` follows.

        Raises:
            BatchError: If the batch has no `unroll_length`.
        """
        return self._views(time_major=False)

    def time_major(self) -> dict[str, Nest]:
        """As `unrolls()`, but the columns are `[T, B, ...]`, as `vtrace` and `gae` take them.

        `final_index` indexes those two axes. `bootstrap_obs` and `initial_state` stay `[B, ...]`.
        """
        return self._views(time_major=True)

    def padded(self) -> dict[str, Nest]:
        """As `time_major()`, for sequences of any length: new `[T, B, ...]` arrays, and `valid` to mark the real rows.

        Padding follows each sequence's last row. It is zero, but `eps_id` is -1, the masks allow everything, and `obs`
        and `actions` stay within their spaces: they show the last row's successor and repeat its action.

        Raises:
            BatchError: If the batch is flat.
        """
        offsets = self.offsets
        if offsets is None:
            raise BatchError("This batch is flat, so it has no sequences to pad. Make it with `lengths`.")
        return padded_view(self.parts, offsets)

    def _views(self, time_major: bool) -> dict[str, Nest]:
        length = self._unroll_length
        if length is None:
            raise BatchError(
                "This batch has no unroll_length: it is flat, or its sequences may differ in length, as whole episodes "
                "and uneven fragments do. For those, use padded() or offsets."
            )

        def fold(leaf: Array) -> Array:
            folded = leaf.reshape(self._count // length, length, *leaf.shape[1:])
            return folded.swapaxes(0, 1) if time_major else folded

        view = {name: nest.map_leaves(fold, value) for name, value in self.parts[COLUMNS].items()}
        unroll, step = np.divmod(np.flatnonzero(self.episode_ends()), length)
        view["final_index"] = (step, unroll) if time_major else (unroll, step)
        return view | {name: self.parts.get(name) for name in PARTS[1:]}

    def next_obs(self) -> Nest:
        """Each row's true successor, as new arrays shaped like `obs`. At an episode's end it is the final observation.

        If the batch has a column `new_obs`, this is a copy of it.

        Raises:
            BatchError: If a successor is unknown: `obs`, `final_obs` or `bootstrap_obs` is needed and missing, or in a
                flat batch a row is not followed by the next step of its episode.
        """
        if "new_obs" in self:
            return nest.map_leaves(np.array, self["new_obs"])
        if "obs" not in self:
            raise BatchError("next_obs() needs an 'obs' column.")
        ends = self.episode_ends()
        offsets = self.offsets
        last_rows = np.arange(self._count)[-1:] if offsets is None else offsets[1:] - 1
        if self._unroll_length is None:
            self._check_successors_follow(ends)
        if self.final_obs is None and ends.any():
            raise BatchError(
                "next_obs() needs final_obs, since episodes end in this batch. Make the batch with "
                "SampleBatch(..., final_obs=...), with the observation after each episode's last step."
            )
        if self.bootstrap_obs is None and not ends[last_rows].all():
            raise BatchError(
                "next_obs() needs bootstrap_obs, since a sequence stops in the middle of an episode. Make the batch "
                "with SampleBatch(..., bootstrap_obs=...), with the observation after each sequence's last step."
            )
        successors = nest.map_leaves(lambda leaf: np.roll(leaf, -1, axis=0), self["obs"])
        for rows, known in ((last_rows, self.bootstrap_obs), (ends, self.final_obs)):
            if known is not None:
                successors = nest.map_leaves(partial(with_rows, rows), successors, known)
        return successors

    def _check_successors_follow(self, ends: Array) -> None:
        """Without unrolls, only an end of an episode or a sequence, or the very next row, says what followed a row."""
        known = ends.copy()
        if self._offsets is not None:
            known[self._offsets[1:] - 1] = True
        if all(name in self for name in POSITION):
            known[:-1] |= (self["eps_id"][1:] == self["eps_id"][:-1]) & (self["t"][1:] == self["t"][:-1] + 1)
        else:
            known[:-1] = True
        if "valid" in self:
            known |= np.logical_not(self["valid"])
        if not known.all():
            raise BatchError(
                f"next_obs() lacks the successor of row {known.argmin()}: a flat batch has no bootstrap_obs, and the "
                'next row does not follow it. Before you take single rows, set batch["new_obs"] = batch.next_obs().'
            )

    def select(self, indices: selection.Indices) -> "SampleBatch":
        """A new batch of those sequences, in that order; of a flat batch, of those rows. It shares no memory with this.

        Each takes its `bootstrap_obs`, `initial_state` and `final_obs` along, and the rest of its `group`. To choose
        within groups, first delete that column. Equal values that a stream got in different fragments are different
        groups.

        Args:
            indices: A list or array of whole numbers, which may repeat or count from the end; or one flag for each
                sequence or row; or a slice.

        Raises:
            BatchError: If `indices` is none of these, or is out of range.
        """
        offsets = self.offsets
        chosen = selection.positions(indices, self._count if offsets is None else len(offsets) - 1, self._unit)
        if groups := _groups_of([self]):
            chosen = selection.with_whole_groups(chosen, groups[0])
        return _taken(self, offsets, [chosen])[0]

    def minibatches(
        self, num_minibatches: int, rng: selection.Randomness = None, *, flat: bool = False
    ) -> list["SampleBatch"]:
        """Shuffled new batches that together hold every step once, and differ by one sequence or row at most.

        They hold whole sequences, as from `select`. Those that share a `group` or a `team` stay together, and the
        minibatches then differ by one of these at most.

        Args:
            num_minibatches: How many to make.
            rng: A NumPy Generator or a seed. By default each call shuffles differently.
            flat: Whether to shuffle single rows instead, and leave out the padding. Of a flat batch it always does.

        Raises:
            OptionError: If there are fewer sequences, groups, teams or rows than minibatches.
        """
        return split([self], num_minibatches, rng, flat)[0]

    def pack(self, length: int | None = None, compress: bool = True) -> codec.Packed:
        """Internal: the batch as it travels between Headrace's processes. To save memory, use `compress()`.

        With a `length`, which must divide `count`, it is packed as unrolls. Else a flat batch is one sequence.
        """
        offsets: Sequence[int]
        length = length or self._unroll_length
        if length:
            offsets = range(0, self._count + 1, length)
        else:
            offsets = [0, self._count] if self._offsets is None else self._offsets.tolist()
        if self._packed and self._packed.offsets == offsets:
            return self._packed
        parts = self.parts
        final_offsets = None
        if (final_obs := parts.get(FINAL_OBS)) is not None:
            edges = np.arange(0, self._count + 1, length) if length else offsets
            final_offsets = self.episode_ends().nonzero()[0].searchsorted(edges).tolist()
            _check_rows(FINAL_OBS, final_obs, final_offsets[-1], "the episodes that end in this batch number")
        return codec.pack(parts, offsets, final_offsets, compress)

    def compress(self) -> Self:
        """Compresses the batch in place, without loss, and returns it.

        Reading a column decompresses it again. Reading `count` or the columns' names does not.

        Raises:
            BatchError: If a column holds anything but numbers, flags or fixed-width strings.
        """
        if self._count:
            self._packed = self.pack()
            self._unpacked = {}
        return self

    def decompress_if_needed(self) -> Self:
        """Undoes `compress()` in place, and returns the batch. Reading a column does so too."""
        if self._packed:
            self._unpacked = codec.unpack([self._packed.whole])
            self._packed = None
        return self

    def copy(self) -> Self:
        """A batch that shares nothing writable with this one."""
        offsets = None if self._offsets is None else self._offsets.copy()
        parts = nest.map_leaves(np.array, self._unpacked)
        twin: Self = self.from_parts(parts, self._count, self._unroll_length, offsets)
        twin._packed = self._packed
        twin.origins = self.origins
        return twin

    @staticmethod
    def concat_samples(batches: Iterable["SampleBatch"]) -> "SampleBatch":
        """A new batch with the rows of all, in their order.

        It keeps their sequences. But if one of them is flat, or all have unrolls and these differ in length, it is flat
        and has no `bootstrap_obs` or `initial_state`.

        Raises:
            BatchError: If they differ in their columns, or in a column's dtype or row shape.
        """
        given = list(batches)
        if others := [type(batch).__name__ for batch in given if not isinstance(batch, SampleBatch)]:
            raise BatchError(f"SampleBatch.concat_samples joins SampleBatches, and was given a {others[0]}.")
        given = [batch for batch in given if batch.count] or given[:1]
        if not given:
            return SampleBatch({})
        lengths = {batch.unroll_length for batch in given}
        length = lengths.pop() if len(lengths) == 1 else None
        offsets = None
        all_offsets = [own for batch in given if (own := batch.offsets) is not None]
        if len(all_offsets) == len(given) and not all(batch.unroll_length for batch in given):
            offsets = offsets_of(np.concatenate([np.diff(own) for own in all_offsets]))
        kept = PARTS if length or offsets is not None else (COLUMNS, FINAL_OBS)
        parts = [{name: part for name, part in batch.parts.items() if name in kept} for batch in given]
        first = codec.layout_for(parts[0])[1]
        for index, other in enumerate(parts[1:], 1):
            if problem := codec.layout_for(other)[1].difference(first):
                raise BatchError(f"Batch {index} does not match batch 0: {problem}.")
        joined = SampleBatch.from_parts(nest.concatenate(parts), sum(batch.count for batch in given), length, offsets)
        if offsets is not None and any(batch.origins is not None for batch in given):
            joined.origins = np.concatenate([_origins_of(batch) for batch in given])
        return joined


def labels_of(batch: SampleBatch, name: str) -> Array | None:
    """Each sequence's `group` or `team`, or None if the batch has no such column.

    `group` is an ordinary column in a batch of unrolls, and wherever it changes within a sequence.
    """
    offsets = batch.offsets
    if offsets is None or name not in batch or (name == GROUP and batch.unroll_length):
        return None
    column = batch[name]
    if not isinstance(column, np.ndarray) or column.ndim != 1:
        return None
    labels: Array = column[offsets[:-1]]
    if name == GROUP and not np.array_equal(column, labels.repeat(np.diff(offsets))):
        return None
    return labels


def _origins_of(batch: SampleBatch) -> Array:
    """The batch's `origins`, or zeros if it does not come from a stream."""
    offsets = batch.offsets
    assert offsets is not None
    return np.zeros(len(offsets) - 1, np.int64) if batch.origins is None else batch.origins


def _all_labels(batches: Sequence[SampleBatch], name: str) -> list[Array] | None:
    """Each batch's `labels_of`, or None if any batch has none."""
    found = [labels for batch in batches if (labels := labels_of(batch, name)) is not None]
    return found if len(found) == len(batches) else None


def _groups_of(batches: Sequence[SampleBatch]) -> list[Array] | None:
    """For each batch, a label for each sequence. Two are equal only if both their `group` and their origin are."""
    labels = _all_labels(batches, GROUP)
    if labels is None or any(batch.origins is None for batch in batches):
        return labels
    names = np.unique(np.concatenate(labels))
    origins = np.unique(np.concatenate([_origins_of(batch) for batch in batches]))
    return [
        names.searchsorted(own) * len(origins) + origins.searchsorted(_origins_of(batch))
        for own, batch in zip(labels, batches, strict=True)
    ]


def take_sequences(batch: SampleBatch, chosen: Array) -> SampleBatch:
    """Exactly the chosen sequences. Unlike `select`, it does not add the rest of their groups."""
    return _taken(batch, batch.offsets, [chosen])[0]


def _taken(batch: SampleBatch, offsets: Array | None, choices: Sequence[Array]) -> list[SampleBatch]:
    """A batch for each choice, of whole sequences or, without `offsets`, of single rows."""
    batches = []
    for parts, chosen in zip(selection.take(batch.parts, batch.count, offsets, choices), choices, strict=True):
        if offsets is None:
            batches.append(SampleBatch.from_parts(parts, len(chosen), None))
        else:
            new_offsets = offsets_of(np.diff(offsets)[chosen])
            taken = SampleBatch.from_parts(parts, int(new_offsets[-1]), batch.unroll_length, new_offsets)
            taken.origins = nest.take(batch.origins, chosen)
            batches.append(taken)
    return batches


def _units(batch: SampleBatch, offsets: Array | None) -> Array:
    """The numbers of the sequences or, without `offsets`, of the rows that are not padding."""
    if offsets is not None:
        return np.arange(len(offsets) - 1)
    return np.flatnonzero(batch["valid"]) if "valid" in batch else np.arange(batch.count)


def split(
    batches: Sequence[SampleBatch], num_minibatches: int, rng: selection.Randomness, flat: bool
) -> list[list[SampleBatch]]:
    """The minibatches of each batch. Some may be empty, but every position has rows from at least one batch."""
    all_offsets = [None if flag("flat", flat) else batch.offsets for batch in batches]
    pairs = list(zip(batches, all_offsets, strict=True))
    units = [_units(batch, offsets) for batch, offsets in pairs]
    labels = None
    if all(offsets is None for offsets in all_offsets):
        unit = "steps"
    else:
        unit = "unrolls" if all(batch.unroll_length for batch in batches) else "sequences"
        if labels := _groups_of(batches):  # A group holds whole teams, so groups take precedence.
            unit = "groups"
        elif labels := _all_labels(batches, TEAM):
            unit = "teams"
    dealt = selection.deal(units, labels, num_minibatches, rng, unit)
    return [_taken(batch, offsets, choices) for (batch, offsets), choices in zip(pairs, dealt, strict=True)]
