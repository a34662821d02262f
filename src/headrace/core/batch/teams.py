"""Lines up the agents of each team, whichever policies played them."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import INITIAL_STATE, STATES, TEAM, TEAM_STEP
from headrace.core.batch.padding import GAPS
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest

_NOT_BY_ROW = ("agent_id", TEAM, TEAM_STEP)


class _Placed(NamedTuple):
    """Some rows or unrolls of one policy, and where in the view they go."""

    policy_id: str
    columns: Mapping[str, Nest]
    rows: Array
    places: tuple[Array, ...]


def line_up(batches: Mapping[str, SampleBatch], agents: Sequence[Hashable] | None) -> dict[str, Nest]:
    """`MultiAgentBatch.teams`, which describes the result."""
    batches = {policy_id: batch for policy_id, batch in batches.items() if batch.count}
    offsets = _offsets(batches)
    first_rows = {policy_id: own[:-1] for policy_id, own in offsets.items()}
    names = _agent_names(batches, first_rows, agents)
    teams, numbers = _number_teams(batches, first_rows)
    place_of = {name: place for place, name in enumerate(names.tolist())}
    steps = []
    starts = []
    for policy_id, batch in batches.items():
        firsts = first_rows[policy_id]
        sequence = np.arange(len(firsts)).repeat(np.diff(offsets[policy_id]))
        agent = np.array([place_of.get(name, -1) for name in batch["agent_id"][firsts].tolist()])[sequence]
        rows = np.flatnonzero(batch["valid"] & (agent >= 0))
        if len(rows):
            columns = {**batch, "new_obs": batch.next_obs(), "policy_id": np.broadcast_to(policy_id, batch.count)}
            places = batch[TEAM_STEP][rows], teams[policy_id][sequence[rows]], agent[rows]
            steps.append(_Placed(policy_id, columns, rows, places))
            first = rows == firsts[sequence[rows]]
            state = {INITIAL_STATE: batch.initial_state}
            starts.append(_Placed(policy_id, state, sequence[rows[first]], tuple(axis[first] for axis in places)))
    if not steps:
        raise BatchError(f"None of the agents {names.tolist()} has a step in this batch.")
    num_rounds = max(batch.unroll_length or int(batch[TEAM_STEP].max()) + 1 for batch in batches.values())
    shape = num_rounds, len(numbers), len(names)
    common = [name for name in steps[0].columns if all(name in other.columns for other in steps)]
    view = {name: _scatter(name, steps, shape) for name in common if name not in _NOT_BY_ROW}
    if all(name in view for name in STATES):
        rounds = *np.indices(shape[:2]), view["valid"].argmax(axis=2)
        view |= {name: nest.map_leaves(lambda leaf: leaf[rounds], view[name]) for name in STATES}
    view[INITIAL_STATE] = _initial_state(starts, view["valid"])
    return view | {TEAM: numbers, "agent_id": names}


def _offsets(batches: Mapping[str, SampleBatch]) -> dict[str, Array]:
    if not batches:
        raise BatchError("This batch has no steps, so it has no teams.")
    if not all(TEAM in batch and TEAM_STEP in batch for batch in batches.values()):
        raise BatchError(
            f"teams() needs the columns {TEAM!r} and {TEAM_STEP!r}. Sample with keep_agents_together=True."
        )
    offsets = {policy_id: own for policy_id, batch in batches.items() if (own := batch.offsets) is not None}
    if len(offsets) < len(batches):
        raise BatchError("teams() needs whole unrolls or episodes, but this batch is flat.")
    return offsets


def _agent_names(
    batches: Mapping[str, SampleBatch], first_rows: Mapping[str, Array], agents: Sequence[Hashable] | None
) -> Array:
    found = np.unique(np.concatenate([batch["agent_id"][first_rows[key]] for key, batch in batches.items()]))
    if agents is None:
        return found
    if isinstance(agents, str) or not isinstance(agents, Sequence | np.ndarray):
        raise BatchError(f"agents must be a list of agents, not {agents!r}.")
    names = np.array(list(map(str, agents)) if found.dtype.kind == "U" else list(agents))
    if len(set(names.tolist())) < len(names):
        raise BatchError(f"agents names an agent twice: {names.tolist()}.")
    return names


def _number_teams(
    batches: Mapping[str, SampleBatch], first_rows: Mapping[str, Array]
) -> tuple[dict[str, Array], Array]:
    """Each sequence's place on the axis B, by policy, and the team at each place.

    Replay can put a team into one batch twice, so a sequence that comes again begins a new place. An agent's second
    life in an episode does not, as it starts in another round.
    """
    keys: dict[str, list[tuple[int, int]]] = {}
    for policy_id, batch in batches.items():
        seen = Counter[tuple[int, object, int]]()
        keys[policy_id] = []
        firsts = first_rows[policy_id]
        starts = [batch[name][firsts].tolist() for name in (TEAM, "agent_id", TEAM_STEP)]
        for team, agent, step in zip(*starts, strict=True):
            keys[policy_id].append((team, seen[team, agent, step]))
            seen[team, agent, step] += 1
    places = {key: place for place, key in enumerate(sorted({key for own in keys.values() for key in own}))}
    teams = {policy_id: np.array([places[key] for key in own]) for policy_id, own in keys.items()}
    return teams, np.array([team for team, _ in places])


def _scatter(name: str, placed: Sequence[_Placed], shape: tuple[int, ...]) -> Nest:
    values = [one.columns[name] for one in placed]
    forms = [(structure, [leaf.shape[1:] for leaf in leaves]) for leaves, structure in map(nest.flatten, values)]
    for one, form in zip(placed, forms, strict=True):
        if form != forms[0]:
            raise BatchError(
                f"The policies {placed[0].policy_id!r} and {one.policy_id!r} differ in {name!r}, with rows of "
                f"{forms[0][1]} and {form[1]}, so their agents cannot be lined up. Pass the agents that are alike."
            )
    return nest.map_leaves(partial(_filled, placed, shape, GAPS.get(name)), *values)


def _filled(placed: Sequence[_Placed], shape: tuple[int, ...], gap: int | None, *leaves: Array) -> Array:
    filled = np.zeros((*shape, *leaves[0].shape[1:]), np.result_type(*leaves))
    if gap is not None:
        filled[...] = gap
    for one, leaf in zip(placed, leaves, strict=True):
        filled[one.places] = leaf[one.rows]
    return filled


def _initial_state(starts: Sequence[_Placed], valid: Array) -> Nest:
    """An agent that changed its policy has several unrolls, and the state is that of its first."""
    states = [one.columns[INITIAL_STATE] for one in starts]
    if any(state is None or not nest.leaves(state) for state in states):
        return ()
    first_step = valid.argmax(axis=0)
    firsts = []
    for one in starts:
        step, team, agent = one.places
        is_first = step == first_step[team, agent]
        firsts.append(one._replace(rows=one.rows[is_first], places=(team[is_first], agent[is_first])))
    return _scatter(INITIAL_STATE, firsts, valid.shape[1:])
