"""Finished episodes: as arrays while they travel, and as objects once someone asks for them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from headrace.core.nest import Array

RECORD = np.dtype(
    [
        ("place", "i8"),  # The sequence in which it ends; once the fragment is packed, the item.
        ("eps_id", "i8"),
        ("worker_index", "i8"),
        ("return", "f8"),
        ("length", "i8"),
        ("terminated", "?"),
    ],
    align=True,
)
Path: TypeAlias = tuple[Hashable, ...]
"""Leads to a value in an Episode, such as `("info", "is_success")` or `("agents", "red", "length")`."""
Details: TypeAlias = Mapping[tuple[Path, str], tuple[Array, Array]]
"""By path and kind of dtype: the places, in order, of the episodes that have such a value, and the values."""


@dataclass(slots=True)
class AgentResult:
    """One agent's part in an Episode.

    Attributes:
        policy_id: The policy that it played throughout the episode.
        episode_return: The sum of its rewards, with any from before its first action and after it left.
        length: The number of its actions.
    """

    policy_id: str
    episode_return: float
    length: int


@dataclass(slots=True)
class Episode:
    """A finished episode, from `pop_episodes()` or `evaluate()`.

    Attributes:
        eps_id: As in the batch. Of a game with several lives, that of the last. -1 if your own worker gives none.
        worker_index: That of the worker that played it.
        episode_return: The score of the env's statistics wrapper or of an Atari game, else the sum of the rewards.
            With several agents, the sum of their returns.
        length: The number of steps. With several agents, the sum of theirs.
        terminated: False if it was only cut short. With several agents, whether all of them terminated.
        info: The numbers, flags and strings of up to 200 characters in the last step's info, nested as they were.
            With several agents, by agent.
        agents: Each agent's AgentResult, by its `agent_id`. It is empty unless the env is a PettingZoo env.
        frames: From `evaluate(render=True)`, what the env rendered after its reset and after each step, stacked into
            one array. Otherwise it is None.
    """

    eps_id: int
    worker_index: int
    episode_return: float
    length: int
    terminated: bool
    info: dict[Any, Any]
    agents: dict[Any, AgentResult]
    frames: Array | None = field(default=None, repr=False, compare=False)


class Episodes(NamedTuple):
    """Finished episodes as arrays, in the order of the sequences in which they ended."""

    table: Array
    """A `RECORD` for each episode."""
    details: Details

    @classmethod
    def concatenate(cls, pieces: Sequence["Episodes"]) -> "Episodes":
        found: dict[tuple[Path, str], list[tuple[Array, Array]]] = {}
        start = 0
        for table, details in pieces:
            for key, (places, values) in details.items():
                found.setdefault(key, []).append((places + start, values))
            start += len(table)
        # Joining bytes is faster than `np.concatenate`, which compares the dtypes field by field for each piece.
        table = np.frombuffer(bytearray().join([piece.table.tobytes() for piece in pieces]), RECORD)
        return cls(table, {key: _joined(parts) for key, parts in found.items()})

    def between(self, start: int, stop: int) -> "Episodes":
        details = {}
        for key, (places, values) in self.details.items():
            first, last = places.searchsorted((start, stop)).tolist()
            if first < last:
                details[key] = places[first:last] - start, values[first:last]
        return Episodes(self.table[start:stop], details)

    def placed_at(self, places: Array | int) -> "Episodes":
        table = self.table.copy()
        table["place"] = places
        return Episodes(table, self.details)

    def as_objects(self) -> list[Episode]:
        columns = [self.table[name].tolist() for name in ("eps_id", "worker_index", "return", "length", "terminated")]
        parts: dict[Hashable, list[dict[Any, Any]]] = {name: [{} for _ in columns[0]] for name in ("info", "agents")}
        for ((part, *parents, name), _), (places, values) in self.details.items():
            holders = parts[part]
            for place, value in zip(places.tolist(), values.tolist(), strict=True):
                holder = holders[place]
                for parent in parents:
                    holder = holder.setdefault(parent, {})
                holder[name] = value
        for agents in filter(None, parts["agents"]):
            agents.update({agent: AgentResult(**result) for agent, result in agents.items()})
        return list(map(Episode, *columns, parts["info"], parts["agents"]))


NO_EPISODES = Episodes(np.empty(0, RECORD), {})


def _joined(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    return np.concatenate([places for places, _ in parts]), np.concatenate([values for _, values in parts])


def _by_kind(places: Array, values: list[Any]) -> dict[str, tuple[Array, Array]]:
    """Groups values by kind of dtype. A single array would turn flags into numbers, and round large integers."""
    array = np.array(values)
    types = set(map(type, values))
    if types in ({float}, {bool}, {str}) or (types == {int} and array.dtype.kind == "i"):
        return {array.dtype.kind: (places, array)}
    rows_by_kind: dict[str, list[int]] = {}
    for row, value in enumerate(values):
        rows_by_kind.setdefault(np.array(value).dtype.kind, []).append(row)
    return {kind: (places[rows], np.array([values[row] for row in rows])) for kind, rows in rows_by_kind.items()}


class DetailLog:
    """Keeps the values of episodes that have ended, each under a number, until their rows are handed over."""

    def __init__(self) -> None:
        self._values: dict[Path, dict[int, object]] = {}

    def note(self, path: Path, numbered: Iterable[tuple[int, object]]) -> None:
        self._values.setdefault(path, {}).update(numbered)

    def get(self, path: Path, number: int) -> Any:
        """None if there is no such value."""
        return self._values.get(path, {}).get(number)

    def take(self, numbers: Sequence[int]) -> Details:
        details: dict[tuple[Path, str], tuple[Array, Array]] = {}
        for path, logged in self._values.items():
            if places := [place for place, number in enumerate(numbers) if number in logged]:
                values = [logged.pop(numbers[place]) for place in places]
                for kind, found in _by_kind(np.array(places), values).items():
                    details[path, kind] = found
        self._values = {path: logged for path, logged in self._values.items() if logged}
        return details

    def __bool__(self) -> bool:
        return bool(self._values)
