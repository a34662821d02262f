"""Links a batch's steps to one another and encodes them. This slow part of adding needs no lock."""

from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import NEW_MASK_KNOWN
from headrace.core.batch.next_masks import NEW_ACTION_MASK
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.codec.chunks import as_bytes
from headrace.core.errors import BatchError
from headrace.core.nest import Array
from headrace.replay.buffer.last_masks import encode_masks, masks_in
from headrace.replay.buffer.linking import UnlinkedStep
from headrace.replay.buffer.new_steps import UNKNOWN, NewSteps, digest, sequence_starts
from headrace.replay.buffer.row_codec import RowCodec
from headrace.replay.buffer.row_store import EncodedRows

NONE = -1
_MOST_COMPARED_BYTES = 1 << 18


class Codecs(NamedTuple):
    steps: RowCodec
    observations: RowCodec
    states: RowCodec | None
    """From the first batch with recurrent state on, in a buffer of sequences."""


class PackedSteps(NamedTuple):
    """`next`, `new_obs` and `state` give each step a row of `steps`, `observations` and `states`, or `NONE`."""

    codecs: Codecs
    steps: EncodedRows
    observations: EncodedRows
    """Each step's own, and then the successors that are no step's own."""
    states: EncodedRows | None
    next: Array
    new_obs: Array
    state: Array
    unlinked: list[UnlinkedStep]
    last_masks: dict[int, bytes]
    """By step, for those whose next step is not among these."""


def has_state(batch: SampleBatch) -> bool:
    return batch.initial_state is not None and any(leaf.size for leaf in nest.leaves(batch.initial_state))


def pack(batch: SampleBatch, steps: NewSteps, codecs: Codecs | None, sequences: bool) -> PackedSteps:
    """Raises if the steps do not fit `codecs`. Where there are none yet, these steps set them."""
    codecs = codecs or Codecs(RowCodec.like(steps.others), RowCodec.like({"obs": steps.obs}), None)
    others = codecs.steps.conform(steps.others)
    obs = codecs.observations.conform({"obs": steps.obs})
    try:
        new_obs = codecs.observations.conform({"obs": steps.new_obs})
    except BatchError as error:
        raise BatchError(f"The successors (new_obs) differ in form from the observations. {error}") from error
    following = _next_in_episode(batch, steps, obs, new_obs)
    count = len(following)
    lasts = np.flatnonzero(following == NONE)
    successors = following.copy()
    successors[lasts] = np.arange(count, count + len(lasts))
    uses = 1 + np.bincount(following[following != NONE], minlength=count + len(lasts))
    unlinked = _unlinked_steps(steps, following, obs, new_obs)
    last_masks = _last_masks(batch, steps, lasts, codecs.steps)
    states = None
    state_rows = np.full(count, NONE)
    offsets = batch.offsets
    if sequences and offsets is not None:
        starts = sequence_starts(batch)[steps.places]
        _link_across_episode_ends(batch, steps, starts, following)
        if has_state(batch):
            firsts = np.flatnonzero(starts)
            given = {"initial_state": nest.take(batch.initial_state, offsets.searchsorted(steps.places[firsts]))}
            state_codec = codecs.states or RowCodec.like(given)
            codecs = codecs._replace(states=state_codec)
            arrays = state_codec.conform(given)
            states = EncodedRows.of(state_codec, [arrays], {}) if len(firsts) else None
            state_rows[firsts] = np.arange(len(firsts))
    own_fields = steps.scalars | {"stateless": np.full(count, not has_state(batch))}
    step_rows = EncodedRows.of(codecs.steps, [others], own_fields)
    obs_rows = EncodedRows.of(codecs.observations, [obs, [leaf[lasts] for leaf in new_obs]], {"uses": uses})
    return PackedSteps(codecs, step_rows, obs_rows, states, following, successors, state_rows, unlinked, last_masks)


def _link_across_episode_ends(batch: SampleBatch, steps: NewSteps, starts: Array, following: Array) -> None:
    """Changes `following`, so that a drawn sequence crosses an episode's end wherever one of the batch's does."""
    t = steps.scalars["t"][1:]
    # A recurrent sequence can reach a step only from the row before it, so that row is linked even without `t`.
    may_be_first = (t == 0) | ((t == UNKNOWN) & has_state(batch))
    goes_on = (np.diff(steps.places) == 1) & ~starts[1:] & may_be_first
    rows = np.flatnonzero(steps.ends[:-1] & goes_on)
    following[rows] = rows + 1


def _last_masks(batch: SampleBatch, steps: NewSteps, lasts: Array, codec: RowCodec) -> dict[int, bytes]:
    """The masks after those steps, if the batch has them. Raises if no later batch could bring one that is needed."""
    if not codec.has("action_mask"):
        return {}
    columns = nest.take(steps.others, lasts)
    if NEW_ACTION_MASK in batch:
        masks = nest.take(batch[NEW_ACTION_MASK], steps.places[lasts])
    else:
        masks = masks_in(nest.take(steps.new_obs, lasts), columns["action_mask"])
    known = np.full(len(lasts), masks is not None)
    if NEW_MASK_KNOWN in batch:
        known &= batch[NEW_MASK_KNOWN][steps.places[lasts]].astype(bool)
    truncated = steps.scalars["truncateds"][lasts] & ~steps.scalars["terminateds"][lasts]
    lacking = steps.places[lasts[truncated & ~known]]
    if len(lacking):
        from_env = "Have the env give it in info['final_info'], or use next-step autoreset"
        by_hand = f"Give the batch a column {NEW_ACTION_MASK!r} with the mask after each step"
        raise BatchError(
            f"Row {lacking[0]} is truncated, so its target needs the action mask of its last observation, which the "
            f"batch lacks. {from_env if NEW_MASK_KNOWN in batch else by_hand}. If you need no masks, delete the "
            "column 'action_mask'."
        )
    if not known.any():
        return {}
    try:
        arrays = codec.conform(columns | {"action_mask": masks})
    except BatchError as error:
        raise BatchError(f"{NEW_ACTION_MASK} differs in form from action_mask. {error}") from error
    conformed = nest.unflatten(codec.spec.structure, arrays)["action_mask"]
    return dict(zip(lasts[known].tolist(), encode_masks(nest.take(conformed, known)), strict=True))


def _next_in_episode(batch: SampleBatch, steps: NewSteps, obs: list[Array], new_obs: list[Array]) -> Array:
    """For each row, its episode's next row in the batch if that is its next step, else `NONE`."""
    order = np.lexsort(steps.ids)
    follows = steps.follow(order[:-1], order[1:])
    earlier = order[:-1][follows]
    later = order[1:][follows]
    # Ids are unique only within a run, so the observations must agree too: bit for bit, since NaN is not NaN.
    same = np.ones(len(earlier), bool)
    in_doubt = np.arange(len(earlier))
    if "new_obs" not in batch:  # Within a sequence, each successor was then copied from the next row.
        places = steps.places[later]
        in_doubt = np.flatnonzero((places != steps.places[earlier] + 1) | sequence_starts(batch)[places])
    for seen, next_seen in zip(obs, new_obs, strict=True):
        if seen.size:
            seen = _comparable(seen)
            next_seen = _comparable(next_seen)
            at_once = max(_MOST_COMPARED_BYTES // seen[0].nbytes, 1)
            for pairs in (in_doubt[start : start + at_once] for start in range(0, len(in_doubt), at_once)):
                same[pairs] &= (next_seen[earlier[pairs]] == seen[later[pairs]]).all(axis=1)
    following = np.full(len(order), NONE)
    following[earlier[same]] = later[same]
    return following


def _comparable(array: Array) -> Array:
    if array.dtype.kind in "SU":
        return array.reshape(len(array), -1)
    rows = as_bytes(array).reshape(len(array), -1)
    return rows if rows.shape[1] % 8 else rows.view(np.uint64)


def _bytes_of(array: Array, row: int) -> bytes:
    """A string gives the same bytes whatever its column's width."""
    return repr(array[row].tolist()).encode() if array.dtype.kind in "SU" else array[row].tobytes()


def _unlinked_steps(steps: NewSteps, following: Array, obs: list[Array], new_obs: list[Array]) -> list[UnlinkedStep]:
    """Sorted by `t`, so that a tail comes before the head after its gap. Without `t` they stay in row order."""
    t = steps.scalars["t"]
    ids = steps.ids
    is_head = t != 0
    is_head[following[following != NONE]] = False
    is_tail = (following == NONE) & ~steps.ends
    unlinked = []
    for row, as_tail in np.argwhere(np.stack([is_head, is_tail], axis=1)).tolist():
        episode = digest([repr([column.item(row) for column in ids]).encode()])
        link_t = UNKNOWN if t[row] == UNKNOWN else t.item(row) + as_tail
        seen = [_bytes_of(leaf, row) for leaf in (new_obs if as_tail else obs)]
        link = digest([b"%d %d " % (episode, link_t), *seen])
        unlinked.append(UnlinkedStep(row, bool(as_tail), episode, link_t, link))
    return sorted(unlinked, key=lambda step: step.t)
