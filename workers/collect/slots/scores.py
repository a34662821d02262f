"""Adds up what each slot earns, and keeps each episode's result until its last row has been handed over."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.core.batch.episodes import NO_EPISODES, RECORD, DetailLog, Episodes, Path
from headrace.core.nest import Array, Nest
from headrace.workers.collect.slots.columns import grown
from headrace.workers.collect.slots.seating import Seating
from headrace.workers.envs.game_score import Games, ReportedScores
from headrace.workers.envs.info_keys import scalars_in
from headrace.workers.envs.interfaces import GameEnd
from headrace.workers.envs.slot_table import SlotTable

_SCORE = ("episode", "r")


@dataclass(slots=True)
class Result:
    env: int
    eps_id: int
    episode_return: float
    length: int
    terminated: bool
    details: list[tuple[Path, object]]


class Scores:
    """An agent's score is its statistics wrapper's, else `info["episode"]["r"]`, else the sum of its rewards.

    It includes the rewards that no row holds: from before the agent's first move, and after it left.
    """

    def __init__(self, table: SlotTable, seating: Seating) -> None:
        self._table = table
        self._seating = seating
        self._rewards: Array = np.zeros(0)
        """By slot, the sum of its rewards in the present episode."""
        self._exits: dict[int, _Exit] = {}
        """By slot, how it last left the present episode."""
        self._reported = defaultdict[Hashable, ReportedScores](ReportedScores)
        self._games = Games[Result]()
        self.results: list[Result] = []
        """The episodes that have ended and are not handed over yet, in the order in which they ended."""

    def grow(self, num_slots: int) -> None:
        self._rewards = grown(self._rewards, num_slots)

    def add(self, slots: Array, rewards: Array) -> None:
        self._rewards[slots] += rewards

    def note_exit(self, slot: int, steps: int, terminated: bool, info: Nest) -> None:
        """Call it after `add`. An agent that has taken no `steps` since it last left keeps that exit."""
        earlier = self._exits.get(slot)
        if earlier and not steps:
            return
        scalars = dict(scalars_in(info, ())) if info else {}
        reported = scalars.get(_SCORE)
        rewards = self._rewards.item(slot)
        lives = earlier.lives if earlier else []
        earned = rewards - (earlier.rewards if earlier else 0.0)
        lives.append((earned, float(reported) if isinstance(reported, int | float) else None))
        self._exits[slot] = _Exit(terminated, scalars, rewards, steps + (earlier.steps if earlier else 0), lives)

    def steps_of_past_lives(self, slot: int) -> int:
        return self._exits[slot].steps if slot in self._exits else 0

    def note_reset(self, env: int, game_goes_on: bool) -> None:
        self.results += self._games.note_reset(env, game_goes_on)

    def end(self, env: int, eps_id: int, game: GameEnd | None) -> None:
        result = Result(env, eps_id, 0.0, 0, True, [])
        for slot in self._seating.slots_of[env]:
            agent = self._table.agents[slot]
            exit = self._exits[slot]
            score = self._score(slot, exit) if game is None or game.score is None else game.score
            length = exit.steps
            result.episode_return += score
            result.length += length
            result.terminated &= exit.terminated
            info_path: Path = ("info",)
            if agent is not None:
                name = int(agent) if isinstance(agent, int | np.integer) else str(agent)  # As in `agent_id`.
                info_path = ("info", name)
                result.details += [
                    (("agents", name, "policy_id"), self._seating.member_of(slot).policy_id),
                    (("agents", name, "episode_return"), score),
                    (("agents", name, "length"), length),
                ]
            if exit.scalars:
                result.details += [((*info_path, *path), value) for path, value in exit.scalars.items()]
        self.results += self._games.note_end(result, is_over=game is None or game.is_over)

    def _score(self, slot: int, exit: "_Exit") -> float:
        """Each life counts as a single env's episode does."""
        total: float = self._rewards.item(slot)
        reported_scores = self._reported[None if slot in self._table.unlisted else self._table.agents[slot]]
        scores = [reported_scores.choose(earned, reported) for earned, reported in exit.lives]
        if all(reported is None for _, reported in exit.lives):
            return total
        return sum(scores) + (total - exit.rewards)

    def clear(self, slots: Sequence[int]) -> None:
        """Forgets the episode of these slots, which is over or abandoned."""
        self._rewards[slots] = 0
        for slot in slots:
            self._exits.pop(slot, None)

    def abandon(self) -> None:
        self.results = []
        self._games = Games[Result]()

    def take(self, unsent_ids: Collection[int]) -> list[Result]:
        """Removes and returns the results, but for those of episodes that still have rows to send."""
        taken = [result for result in self.results if result.eps_id not in unsent_ids]
        self.results = [result for result in self.results if result.eps_id in unsent_ids]
        return taken


@dataclass(slots=True)
class _Exit:
    terminated: bool
    scalars: dict[Path, object]
    """The numbers, flags and short strings in the agent's last info."""
    rewards: float
    """The sum of the agent's rewards in the episode, up to this exit."""
    steps: int
    """The agent's steps in the episode, up to this exit."""
    lives: list[tuple[float, float | None]]
    """For each life, the sum of its rewards and the score that the env reported."""


def as_episodes(results: Sequence[Result], places: Sequence[int]) -> Episodes:
    if not results:
        return NO_EPISODES
    records = []
    by_path = defaultdict[Path, list[tuple[int, object]]](list)
    for number, (result, place) in enumerate(zip(results, places, strict=True)):
        records.append((place, result.eps_id, 0, result.episode_return, result.length, result.terminated))
        for path, value in result.details:
            by_path[path].append((number, value))
    log = DetailLog()
    for path, numbered in by_path.items():
        log.note(path, numbered)
    return Episodes(np.array(records, RECORD), log.take(range(len(results))))
