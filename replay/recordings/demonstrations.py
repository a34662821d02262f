"""Makes unrolls or whole episodes of a recording, which can share a train batch with live ones."""

import logging
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain, pairwise
from itertools import count as count_from
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from headrace.core import nest
from headrace.core.batch.columns import END_FLAGS, GROUP, POSITION, check_end_flag_names, episode_ends
from headrace.core.batch.next_masks import NEW_ACTION_MASK, masks_of_successors
from headrace.core.batch.sample_batch import SampleBatch, labels_of
from headrace.core.conversion import ENV_OBS, OBS, Conversion, StepConverter
from headrace.core.errors import BatchError, OptionError, OptionTypeError
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.episodes.joiner import MOST_OPEN_EPISODES, episode_spans
from headrace.replay.recordings.header import Header, Provenance
from headrace.replay.recordings.projection import ADDED_RUN_ID, EPISODE_COLUMNS, Projection
from headrace.replay.recordings.reading.files import Locations, StoredFile, find_files, is_location
from headrace.replay.recordings.reading.gathering import MISSING_STEPS, gathered
from headrace.replay.recordings.reading.steps import read_file
from headrace.replay.recordings.rows import RUN_ID, Rows, concatenate, count, leaf_at, nbytes, sequence_ids, take

logger = logging.getLogger("headrace")

_Batches: TypeAlias = Iterable[tuple[SampleBatch, Provenance]]
"""Each with what the header of its file says, if it has one."""
_NO_HEADER: Provenance = {}
_FROM_ENV = "_headrace_from_env"
"""A column that marks the rows whose observations have still to pass through the connectors."""
_LACKS_NEW_MASK = "_headrace_lacks_new_mask"
"""A column that marks the rows whose `new_action_mask` has still to be worked out."""
_GROUP_NAMES = (RUN_ID, ADDED_RUN_ID, GROUP)
"""The columns in which the episodes of one recorded group agree."""
_MOST_BUFFERED_BYTES = 256 << 20


def as_unrolls(
    recording: Locations | Iterable[SampleBatch],
    like: SampleBatch,
    fill_values: Mapping[str, Nest] | None = None,
    converter: StepConverter | None = None,
) -> Iterator[SampleBatch]:
    """Yields batches of one unroll each, with the columns, dtypes, shapes and parts of `like`.

    Episodes are laid end to end, with the ids -2, -3, ... One that is unfinished counts as truncated if another
    follows it. The last rows, which fill no unroll, are left out. `converter` takes observations and actions to the
    policy's side of its connectors.
    """
    if like.unroll_length is None:
        raise BatchError("Demonstrations are cut into unrolls, but the stream's fragments have no unroll_length.")
    return _unrolls(_episodes(recording, like, fill_values, converter), like, like.unroll_length)


def as_groups(
    recording: Locations | Iterable[SampleBatch],
    like: SampleBatch,
    fill_values: Mapping[str, Nest] | None = None,
    converter: StepConverter | None = None,
    taken: Mapping[str, Collection[Hashable]] | None = None,
) -> Iterator[SampleBatch]:
    """As `as_unrolls`, for a stream of sequences of any length: each batch is a recorded group, or else one episode.

    An episode is a sequence, and counts as truncated if it is unfinished. The values of `eps_id` and `group` are -2,
    -3, ..., without those that are `taken` in that column.
    """
    ids = {name: _free_ids(name, like[name], (taken or {}).get(name, ())) for name in ("eps_id", GROUP) if name in like}
    episodes = _episodes(recording, like, fill_values, converter)
    return (_whole_episodes(group, like, ids) for group in _groups(episodes))


def _episodes(
    recording: object, like: SampleBatch, fill_values: Mapping[str, Nest] | None, converter: StepConverter | None
) -> Iterator[Rows]:
    if not isinstance(fill_values, Mapping | None):
        raise OptionTypeError(f"fill_values must map column names to values, not be {fill_values!r}.")
    for name in fill_values or ():
        if name not in like:
            raise OptionError(f"fill_values has {name!r}, which is not among the stream's columns: {sorted(like)}.")
    batches, stored = _batches(recording, like)
    conformed = (
        _conformed(
            batch, like, fill_values or {}, converter.conversion(provenance, batch) if converter else Conversion()
        )
        for batch, provenance in batches
        if batch.count
    )
    episodes: Iterator[Rows] = map(_with_new_masks, _unbroken_episodes(conformed, like, may_be_endless=not stored))
    if converter:
        episodes = (_observed(episode, like, converter) for episode in episodes)
    return episodes


def _batches(recording: object, like: SampleBatch) -> tuple[_Batches, bool]:
    """The recording's batches, and whether they come from files."""
    given = [recording] if is_location(recording) or isinstance(recording, SampleBatch) else recording
    if not isinstance(given, Iterable):
        raise OptionTypeError(f"recording must be a path, a URI, or a list of those or of batches, not {recording!r}.")
    if isinstance(given, list | tuple) and given and all(map(is_location, given)):
        projection = Projection(frozenset((*like, "new_obs", *ENV_OBS)), for_episodes=True)
        return _stored_batches(find_files(given), projection), True
    return ((_as_batch(batch), _NO_HEADER) for batch in given), False


def _stored_batches(files: Iterable[StoredFile], projection: Projection) -> _Batches:
    provenance = _NO_HEADER

    def note_header(header: Header | None, rows: Rows) -> None:
        nonlocal provenance
        provenance = header.provenance if header else _NO_HEADER

    for file in files:
        for rows in read_file(file, projection, note_header=note_header):
            yield SampleBatch(rows), provenance


def _as_batch(batch: object) -> SampleBatch:
    if not isinstance(batch, Mapping):
        raise OptionTypeError(f"recording must yield batches, not a {type(batch).__name__}.")
    check_end_flag_names(dict.fromkeys(batch), "The recording")
    return batch if isinstance(batch, SampleBatch) else SampleBatch(batch)


def _unbroken_episodes(batches: Iterable[Rows], like: SampleBatch, may_be_endless: bool) -> Iterator[Rows]:
    """Episodes, cut wherever an `obs` is not the last `new_obs`, since an unroll holds only one of the two."""
    names = {*like, "new_obs", "t", *END_FLAGS, _FROM_ENV, _LACKS_NEW_MASK} - {"eps_id"}
    warned = False
    if _has_groups(like):
        names |= {*_GROUP_NAMES, "eps_id"}
    ended = 0
    unfinished = 0

    def keep(rows: Rows) -> Rows:
        return {name: value for name, value in rows.items() if name in names}

    for part in gathered(batches, keep, may_be_endless=may_be_endless):
        spans = episode_spans({name: value for name, value in part.rows.items() if name != "t"}, ())
        if (part.lacks_steps or len(spans) > 1) and not warned:
            warned = True
            cause = MISSING_STEPS if part.lacks_steps else "Some steps' obs is not the new_obs of the step before."
            logger.warning("%s The step before each break is marked truncated.", cause)
        ended += spans[-1].ended
        unfinished += not spans[-1].ended
        yield from (take(part.rows, run.rows) for run in spans)
    if unfinished > max(ended, 1) and not warned:
        logger.warning(
            "%d of the recording's %d episodes have no end, and are marked truncated. It is short, or rows or the end "
            "flags were filtered out.",
            unfinished,
            ended + unfinished,
        )


def _with_new_masks(episode: Rows) -> Rows:
    if _LACKS_NEW_MASK not in episode or not episode[_LACKS_NEW_MASK].any():
        return episode
    is_last = np.arange(count(episode)) == count(episode) - 1
    inferred = masks_of_successors(episode["action_mask"], episode.get("new_obs"), is_last)
    return episode | {NEW_ACTION_MASK: nest.where(episode[_LACKS_NEW_MASK], inferred, episode[NEW_ACTION_MASK])}


def _observed(episode: Rows, like: SampleBatch, converter: StepConverter) -> Rows:
    if _FROM_ENV not in episode:
        return episode
    seen = zip(OBS, converter.observe(episode), strict=True)
    return episode | {name: _cast(name, value, like["obs"]) for name, value in seen}


def _conformed(batch: SampleBatch, like: SampleBatch, fill_values: Mapping[str, Nest], conversion: Conversion) -> Rows:
    """The columns of `like`, and those that tell episodes apart."""
    unchanged = {*EPISODE_COLUMNS, ADDED_RUN_ID, GROUP} if _has_groups(like) else {*EPISODE_COLUMNS, ADDED_RUN_ID}
    rows = {name: batch[name] for name in sorted(unchanged) if name in batch} | sequence_ids(batch)
    wanted = {name: value for name, value in like.items() if name not in POSITION}
    if _has_groups(like):
        del wanted[GROUP]
    if like.bootstrap_obs is not None or like.final_obs is not None:
        wanted["new_obs"] = like["obs"]
    if conversion.env_obs is not None:
        wanted |= dict.fromkeys(OBS, conversion.env_obs)
        rows[_FROM_ENV] = np.ones(batch.count, bool)
    lacks_new_mask = NEW_ACTION_MASK in like and NEW_ACTION_MASK not in batch and NEW_ACTION_MASK not in fill_values
    if lacks_new_mask:
        del wanted[NEW_ACTION_MASK]
    found = dict(batch)
    found |= {name: batch[source] for name, source in zip(OBS, conversion.obs_columns, strict=True) if source in batch}
    if conversion.convert_actions and "actions" in batch:
        found |= conversion.convert_actions(batch)
    for name, model in wanted.items():
        if name in found:
            rows[name] = _cast(name, found[name], model)
        elif name == "new_obs" and (batch.bootstrap_obs is not None or batch.final_obs is not None):
            rows[name] = _cast(name, batch.next_obs(), model)
        elif name in fill_values:
            rows[name] = _filled(name, fill_values[name], model, batch.count)
        elif nest.leaves(model):
            hint = "" if name == "new_obs" else f" To go on without it, pass fill_values={{{name!r}: ...}}."
            raise BatchError(f"The recording has no column {name!r}, which the stream's batches need.{hint}")
        else:
            rows[name] = model
    if NEW_ACTION_MASK in like:
        rows[_LACKS_NEW_MASK] = np.full(batch.count, lacks_new_mask)
        rows.setdefault(NEW_ACTION_MASK, rows["action_mask"])  # `_with_new_masks` replaces this value.
    return rows


def _cast(name: str, value: Nest, model: Nest) -> Nest:
    models, structure = nest.flatten(model, sorted_levels=0)
    try:
        leaves = [leaf_at(value, path) for path in nest.paths(structure)]
    except (LookupError, TypeError):
        leaves = []
    if not len(leaves) == len(models) == len(nest.leaves(value)) or not all(type(x) is np.ndarray for x in leaves):
        raise BatchError(f"Column {name!r} is nested differently in the recording and in the stream.")
    return nest.unflatten(structure, [_cast_leaf(name, *pair) for pair in zip(leaves, models, strict=True)])


def _cast_leaf(name: str, leaf: Array, model: Array) -> Array:
    # Another tool has flattened this column.
    if leaf.ndim == 2 and model.ndim > 2 and leaf.shape[1] == math.prod(model.shape[1:]):
        leaf = leaf.reshape(len(leaf), *model.shape[1:])
    if leaf.shape[1:] == model.shape[1:] and (leaf.dtype.kind in "SU") == (model.dtype.kind in "SU"):
        if leaf.dtype.kind == model.dtype.kind in "SU" and leaf.itemsize > model.itemsize:
            return leaf
        with np.errstate(invalid="ignore"):
            cast = leaf.astype(model.dtype, copy=False)
        if cast is leaf or model.dtype.kind == "f" or np.array_equal(cast, leaf):
            return cast
    raise BatchError(
        f"Column {name!r} has rows of {leaf.dtype}{list(leaf.shape[1:])}, whose values do not fit the stream's "
        f"{model.dtype}{list(model.shape[1:])}."
    )


def _filled(name: str, value: Nest, model: Nest, size: int) -> Nest:
    def fill(leaf: Array, item: ArrayLike = value) -> Array:
        return _cast_leaf(name, np.broadcast_to(item, (size, *leaf.shape[1:])), leaf)

    try:
        if isinstance(value, dict | tuple) and type(model) is not np.ndarray:
            leaves, structure = nest.flatten(model, sorted_levels=0)
            items = [leaf_at(value, path) for path in nest.paths(structure)]
            return nest.unflatten(structure, list(map(fill, leaves, items)))
        return nest.map_leaves(fill, model)
    except (LookupError, TypeError, ValueError) as error:
        raise OptionError(f"fill_values[{name!r}] does not fit that column: {error}") from error


def _unrolls(episodes: Iterator[Rows], like: SampleBatch, length: int) -> Iterator[SampleBatch]:
    rest: list[Rows] = []
    eps_id = -1
    for episode, following in pairwise(chain(episodes, [None])):
        assert episode is not None
        eps_id -= 1
        size = count(episode)
        rows = {name: value for name, value in episode.items() if name in like or name == "new_obs"}
        for name, value in {"eps_id": np.full(size, eps_id), "t": episode.get("t", np.arange(size))}.items():
            if name in like:
                rows[name] = _cast(name, value, like[name])
        if following is not None:
            rows = _with_end(rows)
        rows = concatenate([*rest, rows])
        whole = count(rows) // length * length
        for start in range(0, whole, length):
            yield _sequence(take(rows, np.arange(start, start + length)), like)
        # Where the stream has no flag to mark a break with, an unroll must not cross it.
        rest = [take(rows, slice(whole, None))] if whole < count(rows) and episode_ends(rows, count(rows))[-1] else []


def _has_groups(like: SampleBatch) -> bool:
    return labels_of(like, GROUP) is not None


def _groups(episodes: Iterable[Rows]) -> Iterator[list[Rows]]:
    """Collects each group's episodes, which may lie anywhere in a sorted file. One without a group comes alone."""
    buffered: dict[Hashable, dict[Hashable, Rows]] = {}
    """By group, oldest first: its episodes by their first steps."""
    buffered_episodes = 0
    buffered_bytes = 0

    def release(key: Hashable) -> list[Rows]:
        nonlocal buffered_episodes, buffered_bytes
        group = list(buffered.pop(key).values())
        buffered_episodes -= len(group)
        buffered_bytes -= sum(map(nbytes, group))
        return group

    for number, episode in enumerate(episodes):
        if GROUP not in episode:
            yield [episode]
            continue
        key = _first_values(episode, _GROUP_NAMES)
        first_step = _first_values(episode, POSITION) if "eps_id" in episode else number
        # Batches do not name their run, so an episode that comes again shows that another run has begun.
        if first_step in buffered.get(key, ()):
            yield release(key)
        # A copy, since a view would keep all the rows that were read with the episode.
        buffered.setdefault(key, {})[first_step] = take(episode, np.arange(count(episode)))
        buffered_episodes += 1
        buffered_bytes += nbytes(episode)
        while buffered_episodes > MOST_OPEN_EPISODES or buffered_bytes > _MOST_BUFFERED_BYTES:
            yield release(next(iter(buffered)))
    for key in list(buffered):
        yield release(key)


def _first_values(episode: Rows, names: Iterable[str]) -> Hashable:
    return tuple(leaf.item(0) for name in names if name in episode for leaf in nest.leaves(episode[name]))


def _free_ids(name: str, model: Array, taken: Collection[Hashable]) -> Iterator[Array]:
    """-2, -3, ... as arrays of one entry. In an unsigned dtype they count down from its top."""
    dtype = model.dtype.kind if model.dtype.kind in "SU" else model.dtype
    for number in count_from(2):
        if model.dtype.kind in "biu" and number > 2 ** (8 * model.itemsize - 1):
            raise BatchError(f"The stream's column {name!r} is {dtype}, too narrow to number all the demonstrations.")
        value = np.array([-number]).astype(dtype)
        if value.item() not in taken:
            yield value


def _whole_episodes(group: list[Rows], like: SampleBatch, ids: Mapping[str, Iterator[Array]]) -> SampleBatch:
    group_id = next(ids[GROUP]) if GROUP in ids else None
    sequences = []
    for episode in group:
        size = count(episode)
        rows = dict(episode)
        if group_id is not None:
            rows[GROUP] = group_id.repeat(size)
        if "eps_id" in ids:
            rows["eps_id"] = next(ids["eps_id"]).repeat(size)
        if "t" in like:
            rows["t"] = _cast("t", episode.get("t", np.arange(size)), like["t"])
        rows = {name: value for name, value in rows.items() if name in like or name == "new_obs"}
        sequences.append(_sequence(_with_end(rows), like))
    return SampleBatch.concat_samples(sequences)


def _with_end(rows: Rows) -> Rows:
    """Marks an unfinished episode's last step truncated, if the stream has that flag."""
    size = count(rows)
    if "truncateds" not in rows or episode_ends(rows, size)[-1]:
        return rows
    return rows | {"truncateds": (np.arange(size) == size - 1).astype(rows["truncateds"].dtype)}


def _sequence(rows: Rows, like: SampleBatch) -> SampleBatch:
    state = like.initial_state
    return SampleBatch(
        {name: rows[name] for name in like},
        unroll_length=like.unroll_length,
        lengths=None if like.unroll_length else [count(rows)],
        bootstrap_obs=None if like.bootstrap_obs is None else nest.take(rows["new_obs"], [-1]),
        final_obs=None if like.final_obs is None else nest.take(rows["new_obs"], episode_ends(rows, count(rows))),
        initial_state=None if state is None else nest.map_leaves(lambda leaf: np.zeros_like(leaf[:1]), state),
    )
