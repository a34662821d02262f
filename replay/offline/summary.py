"""What `headrace inspect` says about a recording."""

from collections.abc import Hashable, Mapping

import numpy as np

from headrace.core import nest
from headrace.replay.offline.episodes.joiner import MOST_OPEN_EPISODES, split_runs
from headrace.replay.offline.location import Filesystem, Location, locate
from headrace.replay.offline.reader import find_files, read_file
from headrace.replay.offline.rows import BOOKKEEPING, Rows


class _Returns:
    """Sums each agent's rewards until its episode ends."""

    def __init__(self) -> None:
        self._open: dict[Hashable, float] = {}
        self.episodes, self.total, self.least, self.most = 0, 0.0, np.inf, -np.inf

    def add(self, rows: Rows) -> None:
        rows, runs = split_runs(rows)
        for key, span, ended in runs:
            earlier = self._open.pop(key, 0.0)
            # Another run may use the id of an episode that this one left unfinished.
            value = 0.0 if "t" in rows and rows["t"][span.start] == 0 else earlier
            value += float(rows["rewards"][span].sum(dtype=np.float64))
            if ended:
                self.episodes, self.total = self.episodes + 1, self.total + value
                self.least, self.most = min(self.least, value), max(self.most, value)
            else:
                self._open[key] = value
            if len(self._open) > 16 * MOST_OPEN_EPISODES:
                del self._open[next(iter(self._open))]


def describe_recording(
    path: Location, *, filesystem: "Filesystem | None" = None, filesystem_kwargs: Mapping[str, object] | None = None
) -> dict[str, object]:
    """Plain values, fit for JSON. `episodes` counts those that end, each agent's apart; without any, returns are None.

    `columns` maps each leaf's path to its `dtype` and a row's `shape`. A column that has several forms, as with
    policies whose spaces differ, is listed again as "obs (2)".
    """
    files = find_files(locate("path", path, filesystem, filesystem_kwargs))
    steps, returns = 0, _Returns()
    forms: dict[str, list[dict[str, object]]] = {}
    for place, _ in files:
        for batch in read_file(place):
            steps += batch.count
            for name, value in batch.items():
                leaves, structure = nest.flatten(value)
                for keys, leaf in zip(nest.paths(structure), leaves, strict=True):
                    dtype = {"U": "str", "S": "bytes"}.get(leaf.dtype.kind, leaf.dtype.name)
                    known = forms.setdefault("/".join(map(str, (name, *keys))), [])
                    if (form := {"dtype": dtype, "shape": list(leaf.shape[1:])}) not in known:
                        known.append(form)
            if "rewards" in batch:
                returns.add({name: batch[name] for name in (*BOOKKEEPING, "rewards") if name in batch})
    return {
        "steps": steps,
        "episodes": returns.episodes,
        "return_mean": returns.total / returns.episodes if returns.episodes else None,
        "return_min": returns.least if returns.episodes else None,
        "return_max": returns.most if returns.episodes else None,
        "columns": {
            name if number == 1 else f"{name} ({number})": form
            for name, known in forms.items()
            for number, form in enumerate(known, 1)
        },
        "files": len(files),
        "bytes": sum(size for _, size in files),
    }
