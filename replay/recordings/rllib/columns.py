"""What it takes to make rows of the columns in a file without our header: RLlib's, or one that was saved again."""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from headrace.core.batch.columns import END_FLAGS
from headrace.core.errors import StorageError
from headrace.core.nest import Array
from headrace.replay.recordings.header import SHAPES, reshaped
from headrace.replay.recordings.null_columns import NEVER_NULL
from headrace.replay.recordings.projection import ADDED_RUN_ID, Projection
from headrace.replay.recordings.rows import RUN_ID, Rows, check_plain, in_file_order

INFOS = "infos"
TIME_LIMIT = "TimeLimit.truncated"
_ENDS = frozenset((*END_FLAGS, "dones"))
_NUMBERS = ("rewards", "t", *sorted(_ENDS))
# These hold objects, or one value a batch or a sequence.
_NOT_COLUMNS = re.compile(r"type|infos|seq_lens|state_in(_\d+)?")
_TIME_LIMIT_IN_TEXT = re.compile(r"""TimeLimit\.truncated["']: *true""", re.IGNORECASE)
# The key, an opcode that notes it for later use, and the opcode for True.
_TIME_LIMIT_IN_PICKLE = b"TimeLimit.truncated\x94\x88"
_MINARI = frozenset(("observations", "actions", "rewards", "terminations", "truncations"))
_MINARI_METADATA = frozenset(("rewards_sum", "total_episodes"))


def is_index(name: str) -> bool:
    """pandas saves its index once rows were sorted or left out."""
    return bool(re.fullmatch(r"__index_level_\d+__", name))


def to_read(available: Collection[str], projection: Projection) -> list[str]:
    """The chosen columns, and those that `normalised` makes them from."""
    if {*available} >= _MINARI or _MINARI_METADATA & {*available}:
        raise StorageError(
            "it is one of Minari's own files, whose last row in each episode is no step. Load the data set with "
            "Minari, and write its episodes to a Recorder, as from_minari() in docs/recording-training.md does"
        )
    if not NEVER_NULL & {*available}:
        raise StorageError(f"it is no recording, having none of obs, actions and rewards among {sorted(available)}")
    names = projection.among(
        [name for name in available if not _NOT_COLUMNS.fullmatch(name) and not is_index(name)], None
    )
    ends = projection.names is None or projection.for_episodes or projection.names & _ENDS
    sources = {SHAPES, INFOS, *_ENDS} if ends else {SHAPES}
    return names + [name for name in available if name in sources and name not in names]


def time_limits(infos: Iterable[object]) -> Array:
    """Marks the steps at which Gym's time limit ended the episode. What JSON could not hold, RLlib wrote as text."""
    return np.array([_has_time_limit(info) for info in infos], bool)


def _has_time_limit(info: object) -> bool:
    if isinstance(info, Mapping):
        return info.get(TIME_LIMIT) in (True, "True", "true")
    if isinstance(info, bytes):  # Ray Data pickles what Arrow cannot hold.
        return _TIME_LIMIT_IN_PICKLE in info
    return isinstance(info, str) and bool(_TIME_LIMIT_IN_TEXT.search(info))


def normalised(rows: Rows, run_id_is_added: bool) -> Rows:
    """`rows` has the columns that `to_read` names, with the `time_limits` in the place of `infos`."""
    check_plain(rows)
    for name in _NUMBERS:  # To NumPy, the text "False" is true.
        column = rows.get(name)
        if isinstance(column, np.ndarray) and column.dtype.kind in "SU" and column.size:
            raise StorageError(f"column {name!r} holds the text {column.item(0)!r} where a number belongs")
    if SHAPES in rows:
        texts = rows.pop(SHAPES)
        rows = reshaped(rows, texts)
    if run_id_is_added and RUN_ID in rows:
        rows[ADDED_RUN_ID] = rows.pop(RUN_ID).astype(str, copy=False)
    if "dones" in rows:
        dones = rows.pop("dones").astype(bool)
        rows.setdefault("terminateds", dones & ~rows.get("truncateds", np.False_).astype(bool))
        rows.setdefault("truncateds", dones & ~rows["terminateds"].astype(bool))
    limits = rows.pop(INFOS, np.False_)
    if limits.any():
        terminateds, truncateds = (rows.get(name, np.zeros_like(limits)) for name in END_FLAGS)
        if not limits.shape == np.shape(terminateds) == np.shape(truncateds):
            raise StorageError(f"it has {len(limits)} infos for {len(terminateds)} steps, so {TIME_LIMIT} fits no step")
        rows["terminateds"] = np.where(limits, False, terminateds)
        rows["truncateds"] = np.where(limits, True, truncateds)
    return in_file_order(rows)
