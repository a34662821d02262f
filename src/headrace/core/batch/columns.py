"""The names of a batch's parts, and of the columns that mean something to Headrace."""

import re
from collections.abc import Mapping

import numpy as np

from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest

COLUMNS = "columns"
BOOTSTRAP_OBS = "bootstrap_obs"
INITIAL_STATE = "initial_state"
FINAL_OBS = "final_obs"
PARTS = (COLUMNS, BOOTSTRAP_OBS, INITIAL_STATE, FINAL_OBS)

END_FLAGS = ("terminateds", "truncateds")
TRANSITION = ("obs", "actions", "rewards", *END_FLAGS)
POSITION = ("eps_id", "t")
"""A row's episode, and its place in it."""
WEIGHTS_VERSION = "weights_version"
REPLAYED = "replayed"
STAMPS = (WEIGHTS_VERSION, REPLAYED)
"""The aggregator writes these."""
INFO = "info"
"""Only with `info_keys`."""
STATE = "state"
NEW_STATE = "new_state"
STATES = (STATE, NEW_STATE)
"""Only with `include_state`."""
NEW_MASK_KNOWN = "new_action_mask_known"
"""Only from an env that may withhold an episode's last action mask. Where false, `new_action_mask` is only a filler."""
TEAM = "team"
TEAM_STEP = "team_step"
TEAM_COLUMNS = (TEAM, TEAM_STEP)
"""Only with `keep_agents_together`."""
GROUP = "group"
"""Only with `batch_mode="episodes"`, or from a worker of the user's own."""
RESERVED = frozenset(
    (
        *TRANSITION,
        *POSITION,
        *STAMPS,
        *PARTS[1:],
        "action_mask",
        "new_action_mask",
        NEW_MASK_KNOWN,
        "agent_id",
        "valid",
        "final_index",
        "new_obs",
        "module_id",
    )
)
"""The names in a batch, its views and its recordings. No extra of a policy may take one."""

# What other libraries and data sets call the end flags, matched in lower case and without punctuation.
_OTHER_NAME = re.compile(
    r"""(next)?(is|was|has)?(episode|ep|env)?(
        (?P<termination>terminal|terminate|terminated|termination|term|absorbing|gameover)
        | (?P<truncation>(timelimit)?truncated|truncate|truncation|trunc|timeout|timedout|timelimit)
        | (?P<either>done|last|end|ended|endofepisode)
        | (?P<indirect>notdone|(not|non)terminal|notterminated|continue|discount|first|start|steptype)
    )s?(flags?|float|masks?|buf)?""",
    re.VERBOSE,
)


def episode_ends(columns: Mapping[str, Nest], count: int) -> Array:
    """Marks which of the `count` rows end an episode."""
    flags = [columns[name] for name in END_FLAGS if name in columns]
    return np.logical_or(flags[0], flags[-1]) if flags else np.zeros(count, bool)


def check_end_flag_names(columns: Mapping[str, Nest], holder: str = "The batch") -> None:
    """Refuses a column such as `done` or `timeouts` that stands in the place of `terminateds` or `truncateds`.

    Taken for an ordinary column, it would let returns run on past an episode's end. It is allowed if the flags that
    it stands for are there too. `holder` starts the message.
    """
    if all(flag in columns for flag in END_FLAGS):
        return
    inner = columns.get("next")  # TorchRL keeps its flags there.
    nested = {f"next/{name}": value for name, value in inner.items()} if isinstance(inner, Mapping) else {}
    for name, value in {**columns, **nested}.items():
        match = _OTHER_NAME.fullmatch(re.sub("[^a-z]", "", str(name).lower()))
        if match is None or name in END_FLAGS:
            continue
        wanted = "truncateds" if match["truncation"] else "terminateds"
        if match["either"] and wanted in columns and _marks_other_rows(value, columns[wanted]):
            wanted = "truncateds"
        if wanted not in columns:
            raise BatchError(
                f"{holder} has {name!r}, which looks like a mark of episodes' ends, but no {wanted!r}. Headrace reads "
                "only 'terminateds', for real ends, and 'truncateds', for time limits. Rename the column or make those "
                "two from it. If it means something else, give both of them beside it."
            )


def _marks_other_rows(marks: Nest, terminateds: Nest) -> bool:
    """Whether `marks` may flag a row that `terminateds` does not."""
    if not (isinstance(marks, np.ndarray) and isinstance(terminateds, np.ndarray) and marks.size == terminateds.size):
        return True
    return bool(np.any(marks.ravel().astype(bool) & ~terminateds.ravel().astype(bool)))
