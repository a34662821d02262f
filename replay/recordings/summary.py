"""What `headrace inspect` says about a recording."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import END_FLAGS, episode_ends
from headrace.core.nest import DType, RowSpec
from headrace.replay.recordings.header import Header
from headrace.replay.recordings.location import Filesystem
from headrace.replay.recordings.projection import ADDED_RUN_ID, Projection
from headrace.replay.recordings.reading.files import Locations, StoredFile, find_files
from headrace.replay.recordings.reading.gathering import MISSING_STEPS, EpisodePart, gathered
from headrace.replay.recordings.reading.steps import read_file
from headrace.replay.recordings.rows import LIFE, RUN_ID, Rows, count


class _Returns:
    """Counts episodes, and sums up the returns of those that end, have rewards and lack no step."""

    def __init__(self) -> None:
        self.begun = 0
        self.ended = 0
        self.whole = 0
        self.lacking = 0
        self.total = 0.0
        self.least = np.inf
        self.most = -np.inf
        self._sum = 0.0
        self._is_whole = True

    def add(self, part: EpisodePart) -> None:
        if not part.continues:
            self.begun += 1
            self._sum = 0.0
            self._is_whole = not part.lacks_steps and "rewards" in part.rows
        self.lacking += part.lacks_steps
        if self._is_whole:
            self._sum += float(part.rows["rewards"].sum(dtype=np.float64))
        if episode_ends(part.rows, count(part.rows))[-1]:
            self.ended += 1
            if self._is_whole:
                self.whole += 1
                self.total += self._sum
                self.least = min(self.least, self._sum)
                self.most = max(self.most, self._sum)


class _Survey:
    """Collects what a summary says of steps, runs, columns and policies."""

    def __init__(self) -> None:
        self.steps = 0
        self.runs = set[str]()
        self.steps_without_flags = 0
        self.steps_without_t = 0
        self.leaf_types: dict[str, list[dict[str, object]]] = {}
        self.policies: dict[str, list[dict[str, object]]] = {}

    def steps_that_may_end(self, files: Sequence[StoredFile]) -> Iterator[Rows]:
        for file in files:
            for rows in read_file(file, Projection(for_episodes=True), note_header=self._note):
                if rows.keys().isdisjoint(END_FLAGS):
                    self.steps_without_flags += count(rows)
                else:
                    self.steps_without_t += 0 if "t" in rows else count(rows)
                    yield rows

    def _note(self, header: Header | None, rows: Rows) -> None:
        self.steps += count(rows)
        if ADDED_RUN_ID in rows:
            runs = rows[ADDED_RUN_ID]
            self.runs.update(runs[:1].tolist() if (runs == runs[0]).all() else runs.tolist())
        policy = {name: value for name, value in header.provenance.items() if name != RUN_ID} if header else {}
        if policy:
            _note_once(self.policies, str(rows.get("module_id", ["policy"])[0]), policy)
        for name in (name for name in rows if name not in (ADDED_RUN_ID, LIFE)):
            for keys, dtype, shape in RowSpec.of(*nest.flatten(rows[name])).leaves():
                _note_once(self.leaf_types, "/".join(map(str, (name, *keys))), describe_leaf(dtype, shape))


def describe_leaf(dtype: DType, shape: Sequence[int]) -> dict[str, object]:
    return {"dtype": {"U": "str", "S": "bytes"}.get(dtype.kind, dtype.name), "shape": list(shape)}


def _note_once(known: dict[str, list[dict[str, object]]], name: str, value: dict[str, object]) -> None:
    if value not in known.setdefault(name, []):
        known[name].append(value)


def _numbered(known: Mapping[str, Sequence[object]]) -> dict[str, object]:
    return {
        name if number == 1 else f"{name} ({number})": value
        for name, values in known.items()
        for number, value in enumerate(values, 1)
    }


def _for_returns(rows: Rows) -> Rows:
    return {name: rows[name] for name in ("rewards", *END_FLAGS) if isinstance(rows.get(name), np.ndarray)}


def _warning(survey: _Survey, returns: _Returns) -> str:
    """Why the episodes and the returns may not be what was played."""
    causes = []
    unfinished = returns.begun - returns.ended
    if survey.steps_without_flags:
        causes.append(f"{survey.steps_without_flags:,} steps have no terminateds or truncateds, and end no episode.")
    if returns.lacking and survey.steps_without_t:
        causes.append(f"{MISSING_STEPS} Without t, some of the returns may be of parts of episodes.")
    elif returns.lacking:
        causes.append(f"{MISSING_STEPS} The returns are of the {returns.whole:,} whole ones.")
    elif unfinished > max(returns.ended, 1):
        causes.append(f"{unfinished:,} episodes have no end: the recording is short, or last steps were filtered out.")
    return " ".join(causes)


def describe_recording(
    path: Locations, *, filesystem: "Filesystem | None" = None, filesystem_kwargs: Mapping[str, object] | None = None
) -> dict[str, object]:
    """Plain values, fit for JSON. `episodes` counts those that end, each agent's apart.

    The returns are of those among them that have rewards and lack no step, and None without any. There is a `warning`
    if some lack steps, if most have no end, or if the end flags are missing.
    `columns` maps each leaf's path to its `dtype` and a row's `shape`. A column that has several forms, as with
    policies whose spaces differ, is listed again as "obs (2)". `runs` counts the run ids, if there are several.
    `policies` has the spaces and connectors as the headers do, if they do.
    """
    files = find_files(path, filesystem, filesystem_kwargs)
    survey = _Survey()
    returns = _Returns()
    for part in gathered(survey.steps_that_may_end(files), _for_returns):
        returns.add(part)
    optional = {
        "runs": len(survey.runs) if len(survey.runs) > 1 else None,
        "policies": _numbered(survey.policies),
        "warning": _warning(survey, returns),
    }
    return {
        "steps": survey.steps,
        "episodes": returns.ended,
        "return_mean": returns.total / returns.whole if returns.whole else None,
        "return_min": returns.least if returns.whole else None,
        "return_max": returns.most if returns.whole else None,
        "columns": _numbered(survey.leaf_types),
        "files": len(files),
        "bytes": sum(file.size for file in files),
    } | {name: value for name, value in optional.items() if value}
