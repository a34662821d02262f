"""Which of a file's columns a reader decodes."""

from collections.abc import Collection
from typing import NamedTuple

from headrace.core.batch.columns import END_FLAGS, POSITION, WEIGHTS_VERSION, check_end_flag_names
from headrace.core.errors import BatchError, StorageError
from headrace.replay.recordings.header import Header
from headrace.replay.recordings.rows import AGENT_INDEX, IDS, LIFE, RUN_ID

ADDED_RUN_ID = "_headrace_run"
"""While rows are read, the `run_id` that a Recorder added goes by this name. A column of the user's keeps its own."""
EPISODE_COLUMNS = frozenset((RUN_ID, *IDS, LIFE, AGENT_INDEX, *POSITION, *END_FLAGS))
"""The columns that put a step into its episode."""


class Projection(NamedTuple):
    """The columns that a caller wants."""

    names: frozenset[str] | None = None
    """None for all but those that a Recorder added."""
    for_episodes: bool = False
    """Whether to add the columns that it takes to gather episodes."""
    required: bool = False
    """Whether a file that lacks one of the names is an error."""
    in_path: frozenset[str] = frozenset()
    """The columns that the file's folders give."""

    @property
    def needs_run(self) -> bool:
        return self.for_episodes or RUN_ID in (self.names or ())

    def among(self, available: Collection[str], header: Header | None) -> list[str]:
        """The columns to decode, in their order. A `run_id` that a Recorder added is among them only if needed."""
        self.check_end_flags(available, header)
        wanted = set(available) - {LIFE} if self.names is None else set(self.names)
        if self.for_episodes:
            wanted |= EPISODE_COLUMNS
            has_ids = header and RUN_ID in header.provenance and {*POSITION} <= header.columns.keys() & {*available}
            if not has_ids or AGENT_INDEX in available:
                wanted |= {"obs", "new_obs"}  # Only these can show which step follows which.
        if not self.needs_run and has_added_run_id(available, header):
            wanted.discard(RUN_ID)
        if wanted & self.in_path and wanted.isdisjoint(available):
            # Only a column in the file can tell how many rows the folders' values stand for.
            wanted.add("rewards" if "rewards" in available else next(iter(available), ""))
        return [name for name in available if name in wanted]

    def check_end_flags(self, available: Collection[str], header: Header | None) -> None:
        """Refuses end flags under other names, unless the caller has named the columns and needs no episodes."""
        if self.names is not None and not self.for_episodes:
            return
        names = dict.fromkeys((*available, *self.in_path))
        if header is None and "dones" in available:  # RLlib's older name, which is converted.
            del names["dones"]
            names["terminateds"] = None
        try:
            check_end_flag_names(names, "it")
        except BatchError as error:
            raise StorageError(f"{error} To read it as it is, name the columns in read_recording(columns=)") from error


def has_added_run_id(available: Collection[str], header: Header | None) -> bool:
    """Whether a `run_id` among a file's columns is the one that a Recorder added."""
    if header:
        return RUN_ID in header.provenance and RUN_ID not in header.columns
    # A tool that partitions by one of the ids moves that column into the path.
    return WEIGHTS_VERSION in available and not {"agent_id", "module_id"}.isdisjoint(available)
