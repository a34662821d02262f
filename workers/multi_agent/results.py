"""Adds up what each agent earns in an episode."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from headrace.core.episodes import RECORD, DetailLog, Episodes, Path
from headrace.core.nest import Nest
from headrace.workers.envs.env_info import Agent
from headrace.workers.envs.info_keys import numbers_in


@dataclass(slots=True)
class Tally:
    """One agent's result so far. It includes the rewards that no row holds: before it moved, and after it left."""

    policy_id: str
    episode_return: float = 0.0
    length: int = 0
    is_out: bool = False
    terminated: bool = False
    last_numbers: list[tuple[Path, object]] = field(default_factory=list)

    def leave(self, terminated: bool, info: Nest) -> None:
        self.is_out, self.terminated, self.last_numbers = True, bool(terminated), list(numbers_in(info, ()))


class Results:
    """The episodes of one fragment."""

    def __init__(self) -> None:
        self._records: list[tuple[int, int, int, float, int, bool]] = []
        self._log = DetailLog()

    def __len__(self) -> int:
        return len(self._records)

    def add(self, eps_id: int, tallies: Mapping[Agent, Tally]) -> None:
        place, own = len(self._records), tallies.values()
        total, length = sum(tally.episode_return for tally in own), sum(tally.length for tally in own)
        self._records.append((0, eps_id, 0, total, length, all(tally.terminated for tally in own)))
        for agent, tally in tallies.items():
            name = int(agent) if isinstance(agent, int | np.integer) else str(agent)  # As in the column `agent_id`.
            for part in ("policy_id", "episode_return", "length"):
                self._log.note(("agents", name, part), [(place, getattr(tally, part))])
            for path, value in tally.last_numbers:
                self._log.note(("info", name, *path), [(place, value)])

    def episodes(self) -> Episodes:
        return Episodes(np.array(self._records, RECORD), self._log.take(range(len(self._records))))
