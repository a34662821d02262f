"""Packs one worker's batches into fragments."""

from functools import lru_cache

import numpy as np

from headrace.aggregator.serving.episode_tally import TALLIED, EpisodeTally
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.columns import COLUMNS, REPLAYED, STAMPS, TEAM, WEIGHTS_VERSION
from headrace.core.episodes import NO_EPISODES, Episodes
from headrace.core.fragment import NEVER_STALE, Fragment, Selection, Unrolls, as_team, narrowed
from headrace.core.interfaces import NO_LEAGUE, Batch, LeagueFacts
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.nest import Array


class Packer:
    """Takes the batches in order. `stamped` says that their `weights_version` column can be trusted."""

    def __init__(
        self, source: str, fragment_length: int, *, compress: bool = True, stamped: bool = False, worker_index: int = 0
    ) -> None:
        self._source = source
        self._fragment_length = fragment_length
        self._compress = compress
        self._stamped = stamped
        self._tally = EpisodeTally(worker_index)
        self._number = 0

    def pack(
        self, batch: Batch, version: int, episodes: Episodes | None = None, league: LeagueFacts = NO_LEAGUE
    ) -> Fragment:
        """Without `episodes`, a single agent's are added up from the rows."""
        self._number += 1
        if isinstance(batch, SampleBatch):
            selections = [self._select(batch, version, episodes)] if batch.count else []
        else:
            selections = self._select_valid(batch, version, episodes or NO_EPISODES, league)
        return Fragment.of(selections)

    def _select_valid(
        self, batch: MultiAgentBatch, version: int, episodes: Episodes, league: LeagueFacts
    ) -> list[Selection]:
        """The episodes count once the last unroll is taken."""
        selections = []
        for policy_id, part in batch.items():
            if not part.count:
                continue
            whole = self._select(part, version, NO_EPISODES)
            unrolls = whole.unrolls._replace(policy_id=policy_id, serial=league.serials.get(policy_id, 0))
            steps = np.count_nonzero(part["valid"].reshape(whole.stop, -1), axis=1) if "valid" in part else None
            if steps is not None:
                unrolls = unrolls._replace(step_offsets=np.concatenate(([0], steps.cumsum())))
            if policy_id in league.frozen:
                unrolls = unrolls._replace(oldest=NEVER_STALE)
            pieces = whole._replace(unrolls=unrolls).split_where_changes(np.diff(unrolls.step_offsets) > 0)
            selections += [piece for piece in pieces if piece.steps]
        if league.in_teams:
            selections = _team_after_team(selections, batch)
        if not selections:
            return []
        last = selections[-1]
        ending = last.unrolls._replace(episodes=episodes.in_unrolls(last.stop - 1))
        return [s._replace(unrolls=ending) if s.unrolls is last.unrolls else s for s in selections]

    def _select(self, batch: SampleBatch, version: int, episodes: Episodes | None) -> Selection:
        rows, given_length = batch.count, batch.unroll_length
        flat = given_length is None and rows % self._fragment_length != 0
        length = rows if flat else given_length or self._fragment_length
        if self._stamped:
            versions = narrowed(batch[WEIGHTS_VERSION].reshape(-1, length))
            version = versions.item(versions.argmin())
        else:
            versions = _all_of_one_version(version, rows // length, length)
        if WEIGHTS_VERSION in batch or REPLAYED in batch:
            columns = {name: value for name, value in batch.parts[COLUMNS].items() if name not in STAMPS}
            batch = SampleBatch.from_parts(batch.parts | {COLUMNS: columns}, rows, given_length)
        packed = batch.pack(length, self._compress)
        if episodes is None:
            parts = codec.unpack([packed.whole], only=TALLIED) if batch.is_compressed else batch.parts
            episodes = self._tally.add(parts[COLUMNS], length, one_env=given_length is None)
        unrolls = Unrolls(packed, np.arange(0, rows + 1, length), versions, version, episodes, None, flat)
        return Selection(unrolls, 0, rows // length, rows, self._source, self._number)


def _team_after_team(selections: list[Selection], batch: MultiAgentBatch) -> list[Selection]:
    teams: dict[int, list[Selection]] = {}
    for selection in selections:
        numbers = batch[str(selection.unrolls.policy_id)][TEAM][:: selection.unrolls.packed.layout.length]
        for piece in selection.split_where_changes(numbers[selection.start : selection.stop]):
            teams.setdefault(numbers.item(piece.start), []).append(piece)
    return [selection for number in sorted(teams) for selection in as_team(teams[number])]


@lru_cache(maxsize=1)
def _all_of_one_version(version: int, count: int, length: int) -> Array:
    return np.full((count, length), version, np.min_scalar_type(version))
