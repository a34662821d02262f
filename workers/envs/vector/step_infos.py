"""Finds each step's own info in what a vector env returns, whichever its autoreset mode."""

from collections.abc import Collection, Mapping

import numpy as np
from gymnasium.vector import AutoresetMode

from headrace.core.batch.episodes import DetailLog, Path
from headrace.core.nest import Array, Nest
from headrace.workers.envs.info_keys import DEEPEST_INFO, InfoColumns, InfoKey, is_plain_key, scalars_in
from headrace.workers.envs.vector.modes import END_KEYS, final_key
from headrace.workers.envs.vector.scores import SCORE, VectorScores
from headrace.workers.envs.vector.stack import EnvStack


class StepInfos:
    """After `note`, `values` has each declared key's values of that step.

    `log` gains the scalars of each episode's last step, under `step * num_envs + env`.
    """

    def __init__(self, stack: EnvStack, columns: InfoColumns) -> None:
        raw = stack.loop.infos if stack.loop else None
        self.columns = columns
        self.scores = VectorScores(stack)
        self.values: list[Array] = []
        self.log = DetailLog()
        self.by_env = raw is not None and raw.is_all
        """Whether the envs' own infos are read. The vector env's may then be empty."""
        self._raw = raw
        self._width: int = stack.env.num_envs
        self._is_wrapped = stack.is_wrapped
        self._same_step = stack.mode is AutoresetMode.SAME_STEP
        self._has_fillers = stack.mode is AutoresetMode.NEXT_STEP
        self._fillers: list[int] = []
        self._inner_keys: Collection[str] = ()
        """In same-step mode, the keys of the last info beneath all wrappers. At an end, they come from the reset."""
        if self._same_step and self._is_wrapped and raw is None:
            stack.watch(stack.core, self._see_inner_step)

    def _see_inner_step(self, obs: Nest, rewards: Nest, terminateds: Nest, truncateds: Nest, info: Nest) -> None:
        self._inner_keys = list(info) if isinstance(info, Mapping) else ()

    def reset(self) -> None:
        self.log = DetailLog()
        self._fillers = []
        self.scores.reset()

    def restarted(self, envs: list[int]) -> None:
        """Call it once these envs have been reset between two steps."""
        if self._fillers:
            self._fillers = sorted(set(self._fillers).difference(envs))
        if self.scores.has_keeper:
            self.scores.note_resets(envs)

    def note(self, step: int, info: Mapping[str, Nest], terminateds: Array, truncateds: Array) -> None:
        """Call it after each step that ends an episode or has an info, and with declared keys after every step."""
        ended: list[int] = []
        if np.count_nonzero(terminateds) or np.count_nonzero(truncateds):
            ended = np.logical_or(terminateds, truncateds).nonzero()[0].tolist()
        elif not self.columns.keys:
            return
        first_cell = step * self._width
        # The infos of the envs for which `info` holds a reset's, and not this step's. A filler has none.
        own_infos: dict[int, Nest] = {env: {} for env in self._fillers} if self.columns.keys else {}
        if self._raw and self.by_env:
            last_infos = self._raw.finals if self._same_step else self._raw.latest
            own_infos |= {env: last_infos[env] for env in ended}
            rows = [own_infos.get(env, row) for env, row in enumerate(self._raw.latest)] if self.columns.keys else []
            self.values = [key.read(rows) for key in self.columns.keys]
        else:
            if self._same_step:
                own_infos |= {env: self._last_info(info, env) for env in ended}
            elif ended:
                self._note_columns(info, ("info",), first_cell, ended)
            self.values = [self._read(key, info, own_infos) for key in self.columns.keys]
        for env in ended:
            self._note_scalars(first_cell + env, own_infos.get(env))
        if ended and self.scores.has_keeper:
            self.scores.note(first_cell, ended, [self._reported_score(first_cell + env) for env in ended])
        if self._has_fillers:
            self._fillers = ended

    def _reported_score(self, cell: int) -> float | None:
        score = self.log.get(SCORE, cell)
        return score if isinstance(score, int | float) else None

    def note_ends(self, step: int, ended: list[int]) -> None:
        """A quicker `note`, for when `by_env` is true and there is neither a declared key nor a scorekeeper."""
        assert self._raw
        rows = self._raw.finals if self._same_step else self._raw.latest
        for env in ended:
            self._note_scalars(step * self._width + env, rows[env])

    def _note_scalars(self, cell: int, info: Nest) -> None:
        for path, value in scalars_in(info, ("info",)) if info else ():
            self.log.note(path, [(cell, value)])

    def _last_info(self, info: Mapping[str, Nest], env: int) -> Mapping[str, Nest]:
        """In same-step mode: the info of an episode's last step.

        That is `final_info`, and the keys that vector wrappers added. The info's other keys come from the reset.
        """
        outer = info_of_row(info, env, self._width)
        if self._raw:
            of_reset = {*self._raw.latest[env]}
        else:
            of_reset = {*(self._inner_keys if self._is_wrapped else outer)} - {"episode"}  # No reset has a score.
        of_step = {key: value for key, value in outer.items() if key not in of_reset and key not in END_KEYS}
        last = outer.get("final_info")
        return of_step | dict(last) if isinstance(last, Mapping) else of_step

    def final_parts(self, info: Mapping[str, Nest], env: int) -> tuple[Nest, Nest]:
        """In same-step mode: the last observation and info of an env that has just ended, as reported, or None."""
        if self._raw and self.by_env:
            # This info includes any mask that the observation held beyond its space.
            return None, self._raw.finals[env]
        outer = info_of_row(info, env, self._width)
        return outer.get(final_key(outer)), outer.get("final_info")

    def _note_columns(self, info: Mapping[str, Nest], parents: Path, first_cell: int, envs: list[int]) -> None:
        for key, column in info.items():
            if not is_plain_key(key) or key in END_KEYS or _is_mark(key, info):
                continue
            marks = _marks(key, info, self._width)
            givers = envs if marks is None else [env for env in envs if marks[env]]
            if type(column) is np.ndarray and column.shape == (self._width,) and column.dtype.kind in "biuf":
                self.log.note((*parents, key), [(first_cell + env, column.item(env)) for env in givers])
            elif isinstance(column, Mapping):
                if givers and column is not info and len(parents) <= DEEPEST_INFO:
                    self._note_columns(column, (*parents, key), first_cell, givers)
            else:
                for env in givers:
                    for path, value in scalars_in({key: _cell(column, env, self._width)}, parents):
                        self.log.note(path, [(first_cell + env, value)])

    def _read(self, key: InfoKey, info: Mapping[str, Nest], own_infos: Mapping[int, Nest]) -> Array:
        name = key.path[0]
        width = self._width
        column = info.get(name)
        # A filler's value, which is a reset's, may stay in the column, since its row is dropped. That is allowed only
        # once a real step has given the key, or a key that only resets give would count as seen.
        plain = len(key.path) == 1 and (not own_infos or (self._has_fillers and key.seen))
        if plain and column is None:
            return key.gaps(width)
        if plain and type(column) is np.ndarray and column.shape == (width, *key.fill.shape) and column.dtype != object:
            marks = _marks(name, info, width)
            if marks is None or np.count_nonzero(marks) == width:
                return key.checked(column)
            return key.with_gaps(column[marks], marks)
        part = {found: info[found] for found in (name, f"_{name}") if found in info}
        return key.read([own_infos[env] if env in own_infos else info_of_row(part, env, width) for env in range(width)])


def _is_mark(key: object, info: Mapping[str, Nest]) -> bool:
    return isinstance(key, str) and key[:1] == "_" and key[1:] in info


def _marks(key: object, info: Mapping[str, Nest], width: int) -> Array | None:
    """Which envs gave the key. None stands for all."""
    marks = info.get(f"_{key}")
    return marks if type(marks) is np.ndarray and marks.dtype == bool and marks.shape == (width,) else None


def _cell(column: Nest, env: int, width: int) -> object:
    """One env's entry in a column of the info. A value that has no row for each env holds for all of them."""
    if isinstance(column, list | tuple):
        return column[env] if len(column) == width else column
    if tuple(getattr(column, "shape", ()))[:1] != (width,):
        return column
    cell = column[env]
    # `tolist` also reads a tensor that is on a GPU.
    return cell if isinstance(column, np.ndarray) or not hasattr(cell, "tolist") else cell.tolist()


def info_of_row(info: Mapping[str, Nest], env: int, width: int, depth: int = 0) -> dict[str, Nest]:
    """One env's part of a vector env's info."""
    row: dict[str, Nest] = {}
    for key, column in info.items():
        marks = _marks(key, info, width)
        if _is_mark(key, info) or (marks is not None and not marks[env]):
            continue
        if not isinstance(column, Mapping):
            row[key] = _cell(column, env, width)
        elif depth < DEEPEST_INFO and column is not info:
            row[key] = info_of_row(column, env, width, depth + 1)
    return row
