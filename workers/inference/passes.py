"""Splits frames by the member that plays each row, and joins the pieces of many callers into one forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.core import nest
from headrace.core.batch.dtypes import holds
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.infos import batch_infos
from headrace.policies.calling import PolicyCaller
from headrace.policies.numpy.distributions import FORBIDDEN
from headrace.policies.strategy import StrategySpec
from headrace.workers.collect.acting import check_rows
from headrace.workers.inference.frames import Inputs


@dataclass(eq=False)
class Piece:
    """The rows of one frame that one member plays."""

    strategy: StrategySpec
    policy_id: str
    explore: bool
    inputs: Inputs
    rows: Array | slice
    count: int
    result: dict[str, Nest] | Exception | None = None

    @property
    def group(self) -> tuple[str, str, bool, bool]:
        return self.strategy.id, self.policy_id, self.explore, self.inputs.mask is None


def split(inputs: Inputs, strategy: StrategySpec, explore: bool, random: np.random.Generator) -> list[Piece]:
    """A row keeps the member that it came with until its episode ends."""
    if inputs.members is None and len(strategy.policy_ids) == 1:
        return [Piece(strategy, strategy.policy_ids[0], explore, inputs, slice(None), inputs.count)]
    members = [""] * inputs.count if inputs.members is None else inputs.members.tolist()
    rows: dict[str, list[int]] = {}
    for row, member in enumerate(members):
        if inputs.restarted[row] or not member:
            member = strategy.sample(random)
        elif member not in strategy.policy_ids:
            raise BatchError(f"'policy_id' names {member!r}, which is no member of strategy {strategy.id!r}.")
        rows.setdefault(member, []).append(row)
    return [Piece(strategy, member, explore, inputs, np.array(own), len(own)) for member, own in rows.items()]


def _like(like: Array, leaf: Array) -> Array:
    """No caller may change the precision of the others, unless its values would be cut."""
    dtype = np.asarray(like).dtype
    return leaf.astype(dtype, copy=False) if holds(dtype, leaf) else leaf


def _state(piece: Piece, caller: PolicyCaller, fresh: Nest) -> Nest:
    """In the form of `fresh`, one row of initial state."""
    state = nest.take(piece.inputs.state, piece.rows)
    if state is None:
        return caller.initial_state(piece.count)
    leaves, likes = nest.leaves(state), nest.leaves(fresh)
    if (shapes := [leaf.shape[1:] for leaf in leaves]) != (wanted := [np.shape(like)[1:] for like in likes]):
        raise BatchError(f"'state' has rows of shapes {shapes}, but policy {piece.policy_id!r} keeps {wanted}.")
    state = nest.map_leaves(_like, fresh, nest.unflatten(nest.flatten(fresh)[1], leaves)) if leaves else ()
    restarted = piece.inputs.restarted[piece.rows]
    return nest.where(restarted, caller.initial_state(piece.count), state) if restarted.any() else state


def _infos(piece: Piece) -> list[Mapping[str, Nest]]:
    infos = piece.inputs.infos or [{}] * piece.inputs.count
    return [infos[row] for row in np.arange(len(infos))[piece.rows]]


def forward(pieces: Sequence[Piece], caller: PolicyCaller, version: int, timestep: int) -> None:
    """One pass for pieces of the same group."""
    first, total, fresh = pieces[0], sum(piece.count for piece in pieces), caller.initial_state(1)
    masks = [nest.take(piece.inputs.mask, piece.rows) for piece in pieces]
    actions, state, extras = caller.act(
        nest.concatenate([nest.take(piece.inputs.obs, piece.rows) for piece in pieces]),
        nest.concatenate([_state(piece, caller, fresh) for piece in pieces]),
        explore=first.explore,
        action_mask=None if masks[0] is None else nest.concatenate(masks),
        timestep=timestep,
        info=batch_infos([info for piece in pieces for info in _infos(piece)]) if caller.wants_info else None,
    )
    outputs = {"actions": actions, "state": state}
    outputs |= {"policy_id": np.full(total, first.policy_id), "weights_version": np.full(total, version, np.int64)}
    if taken := outputs.keys() & extras.keys():
        raise BatchError(f"The policy's extras hold {sorted(taken)}, but the server writes those. Rename them.")
    outputs |= extras
    check_rows("the policy's output", outputs, total)
    leaves, structure = nest.flatten(outputs, sorted_levels=0)
    start = 0
    for piece in pieces:
        piece.result = nest.unflatten(structure, [np.array(leaf[start : start + piece.count]) for leaf in leaves])
        start += piece.count


def with_probabilities(answer: Mapping[str, Nest], mask: Nest) -> Mapping[str, Nest]:
    """Where `logits` are those of one choice, masks them, and adds their softmax as `action_probs`."""
    actions, logits = answer["actions"], answer.get("logits")
    if "action_probs" in answer or not (isinstance(logits, np.ndarray) and isinstance(actions, np.ndarray)):
        return answer
    if logits.ndim != 2 or actions.ndim != 1 or actions.dtype.kind not in "iu":
        return answer
    if isinstance(mask, np.ndarray) and mask.shape == logits.shape:
        logits = np.where(mask | ~mask.any(axis=1, keepdims=True), logits, FORBIDDEN)
    scaled = np.exp(logits - logits.max(axis=1, keepdims=True))
    return {**answer, "logits": logits, "action_probs": scaled / scaled.sum(axis=1, keepdims=True)}


def join(pieces: Sequence[Piece]) -> Mapping[str, Nest]:
    """One frame's answer, in the order of its rows. Raises what any of its pieces met."""
    results: list[Nest] = [piece.result for piece in pieces]
    for result in results:
        if isinstance(result, Exception):
            raise result
    if len(results) > 1:
        results = [nest.take(nest.concatenate(results), np.concatenate([p.rows for p in pieces]).argsort())]
    answer: Mapping[str, Nest] = results[0]
    return answer
