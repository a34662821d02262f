"""The names of a batch's parts, and of the columns that mean something to Headrace."""

from collections.abc import Mapping

import numpy as np

from headrace.core.nest import Array, Nest

COLUMNS, BOOTSTRAP_OBS, INITIAL_STATE, FINAL_OBS = PARTS = ("columns", "bootstrap_obs", "initial_state", "final_obs")

END_FLAGS = ("terminateds", "truncateds")
TRANSITION = ("obs", "actions", "rewards", *END_FLAGS)
POSITION = ("eps_id", "t")
"""A row's episode, and its place in it."""
WEIGHTS_VERSION, REPLAYED = STAMPS = ("weights_version", "replayed")
"""The aggregator writes these."""
INFO = "info"
"""Only with `info_keys`."""
STATE, NEW_STATE = STATES = ("state", "new_state")
"""Only with `include_state`."""
TEAM, TEAM_STEP = TEAM_COLUMNS = ("team", "team_step")
"""Only with `keep_agents_together`."""
RESERVED = frozenset(
    (
        *TRANSITION,
        *POSITION,
        *STAMPS,
        *PARTS[1:],
        "action_mask",
        "agent_id",
        "valid",
        "final_index",
        "new_obs",
        "module_id",
    )
)
"""The names in a batch, its views and its recordings. No extra of a policy may take one."""


def episode_ends(columns: Mapping[str, Nest], count: int) -> Array:
    """Marks which of the `count` rows end an episode."""
    flags = [columns[name] for name in END_FLAGS if name in columns]
    return np.logical_or(flags[0], flags[-1]) if flags else np.zeros(count, bool)
