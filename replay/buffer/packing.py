"""Links a batch's steps to one another and encodes them. That is the slow part of adding, and it changes nothing."""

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
from headrace.replay.buffer.loose_ends import LooseEnd
from headrace.replay.buffer.new_steps import UNKNOWN, NewSteps, digest, sequence_starts
from headrace.replay.buffer.row_form import RowForm
from headrace.replay.buffer.row_store import EncodedRows

NONE = -1
_MOST_COMPARED_BYTES = 1 << 18


class Forms(NamedTuple):
    steps: RowForm
    observations: RowForm
    states: RowForm | None
    """From the first batch with recurrent state on, in a buffer of sequences."""


class PackedSteps(NamedTuple):
    """Its arrays have an entry for each step, and name rows of the three kinds, or `NONE`."""

    forms: Forms
    steps: EncodedRows
    observations: EncodedRows
    """Each step's own, and then the successors that are no step's own."""
    states: EncodedRows | None
    next: Array
    new_obs: Array
    state: Array
    loose_ends: list[LooseEnd]
    last_masks: dict[int, bytes]
    """By step, for those whose next step is not among these."""


def has_state(batch: SampleBatch) -> bool:
    return batch.initial_state is not None and any(leaf.size for leaf in nest.leaves(batch.initial_state))


def pack(batch: SampleBatch, steps: NewSteps, forms: Forms | None, sequences: bool) -> PackedSteps:
    """Raises if the steps do not fit `forms`. Where there are none yet, these steps set them."""
    forms = forms or Forms(RowForm.like(steps.others), RowForm.like({"obs": steps.obs}), None)
    others, obs = forms.steps.conform(steps.others), forms.observations.conform({"obs": steps.obs})
    try:
        new_obs = forms.observations.conform({"obs": steps.new_obs})
    except BatchError as error:
        raise BatchError(f"The successors (new_obs) differ in form from the observations. {error}") from error
    following = _next_in_episode(steps, obs, new_obs)
    count, lasts = len(following), np.flatnonzero(following == NONE)
    successors = following.copy()
    successors[lasts] = np.arange(count, count + len(lasts))
    distinct = [obs, [leaf[lasts] for leaf in new_obs]]
    uses = 1 + np.bincount(following[following != NONE], minlength=count + len(lasts))
    loose_ends = _loose_ends(steps, following, obs, new_obs)
    last_masks = _last_masks(batch, steps, lasts, forms.steps)
    states, state = None, np.full(count, NONE)
    if sequences and (offsets := batch.offsets) is not None:
        # Where one of the batch's sequences goes on across an episode's end, so does a drawn one.
        starts = sequence_starts(batch)[steps.places]
        t = steps.scalars["t"][1:]
        # Only from the row before can a step with a recurrent state be reached, so it is linked even without `t`.
        may_be_first = (t == 0) | ((t == UNKNOWN) & has_state(batch))
        goes_on = (np.diff(steps.places) == 1) & ~starts[1:] & may_be_first
        rows = np.flatnonzero(steps.ends[:-1] & goes_on)
        following[rows] = rows + 1
        if has_state(batch):
            firsts = np.flatnonzero(starts)
            given = {"initial_state": nest.take(batch.initial_state, offsets.searchsorted(steps.places[firsts]))}
            forms = forms._replace(states=(form := forms.states or RowForm.like(given)))
            arrays, state[firsts] = form.conform(given), np.arange(len(firsts))
            states = EncodedRows.of(form, [arrays], {}) if len(firsts) else None
    own = steps.scalars | {"stateless": np.full(count, not has_state(batch))}
    encoded = EncodedRows.of(forms.steps, [others], own), EncodedRows.of(forms.observations, distinct, {"uses": uses})
    return PackedSteps(forms, *encoded, states, following, successors, state, loose_ends, last_masks)


def _last_masks(batch: SampleBatch, steps: NewSteps, lasts: Array, form: RowForm) -> dict[int, bytes]:
    """The masks after those steps, if the batch has them. Raises if no later batch could bring one that is needed."""
    if not form.has("action_mask"):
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
    if len(lacking := steps.places[lasts[truncated & ~known]]):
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
        arrays = form.conform(columns | {"action_mask": masks})
    except BatchError as error:
        raise BatchError(f"{NEW_ACTION_MASK} differs in form from action_mask. {error}") from error
    conformed = nest.unflatten(form.structure, arrays)["action_mask"]
    return dict(zip(lasts[known].tolist(), encode_masks(nest.take(conformed, known)), strict=True))


def _next_in_episode(steps: NewSteps, obs: list[Array], new_obs: list[Array]) -> Array:
    """For each row, its episode's next row in the batch if that is its next step, else `NONE`."""
    order = np.lexsort(steps.ids)
    follows = steps.follow(order[:-1], order[1:])
    earlier, later = order[:-1][follows], order[1:][follows]
    # Ids are unique only within a run, so the observations must agree too: bit for bit, since NaN is not NaN.
    same = np.ones(len(earlier), bool)
    for seen, next_seen in zip(obs, new_obs, strict=True):
        if seen.size:
            seen, next_seen = _comparable(seen), _comparable(next_seen)
            at_once = max(_MOST_COMPARED_BYTES // seen[0].nbytes, 1)
            for pairs in (slice(start, start + at_once) for start in range(0, len(same), at_once)):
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
    """The same for a string of any width."""
    return repr(array[row].tolist()).encode() if array.dtype.kind in "SU" else array[row].tobytes()


def _loose_ends(steps: NewSteps, following: Array, obs: list[Array], new_obs: list[Array]) -> list[LooseEnd]:
    """By `t`, so that a tail comes before the head after its gap. Without `t` in row order, a row's head first."""
    t, ids = steps.scalars["t"], steps.ids
    is_loose = np.stack([t != 0, (following == NONE) & ~steps.ends], axis=1)
    is_loose[following[following != NONE], 0] = False
    ends = []
    for row, is_tail in np.argwhere(is_loose).tolist():
        episode = digest([repr([column.item(row) for column in ids]).encode()])
        joint_t = UNKNOWN if t[row] == UNKNOWN else t.item(row) + is_tail
        seen = [_bytes_of(leaf, row) for leaf in (new_obs if is_tail else obs)]
        ends.append(LooseEnd(row, bool(is_tail), episode, joint_t, digest([b"%d %d " % (episode, joint_t), *seen])))
    return sorted(ends, key=lambda end: end.t)
