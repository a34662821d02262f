"""The seams between envs that step at their own pace and the slot collector.

    env ── EnvAdapter ── News ──> EnvRunner ──> AdaptedEnvs ── Steps ──> SlotCollector

An adapter knows one kind of env. A runner knows where adapters run: here, on threads or in processes. `AdaptedEnvs`
joins the news of the envs that are ready into columns. EnvPool gives columns itself, and so is an `AsyncEnvs` directly.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from headrace.core.nest import Array, Nest
from headrace.policies.policy_spaces import Spaces
from headrace.workers.envs.env_info import Agent, EnvInfo
from headrace.workers.envs.global_state import StateReader
from headrace.workers.envs.slot_table import SlotTable


class GameEnd(NamedTuple):
    """What a scorekeeper says when an episode ends."""

    score: float | None
    """The game's score so far. None if a reset wiped it before it could be read."""
    is_over: bool
    """False if a wrapper further out ended the episode. The game may then go on, as after a lost life."""


class Began(NamedTuple):
    """An env was reset."""

    game_goes_on: bool = False
    """Whether its scorekeeper still counts the same game, as after a lost life."""


class Ended(NamedTuple):
    """An env's episode is over, and it waits for a reset."""

    game: GameEnd | None = None
    """None if it has no scorekeeper."""


class Lost(NamedTuple):
    """An env crashed or hung, and its episode is gone. A new env has taken its place, and waits for a reset."""

    reason: str


Event = Began | Ended | Lost


class News(NamedTuple):
    """What one env says after a reset or a step. Each field that is a sequence has an entry for each of `agents`.

    Every agent here that is neither terminated nor truncated must act next. The values must be copies, since an env may
    write to its own arrays and dicts again.
    """

    agents: Sequence[Agent]
    """No agent is named twice."""
    obs: Sequence[Nest]
    """A list, or one array with a row for each agent. An entry may be None for an agent that ends without having acted
    since its last news."""
    rewards: Sequence[Nest]
    """What each agent has earned since its last news; 0.0 after a reset."""
    terminateds: Sequence[Nest]
    truncateds: Sequence[Nest]
    infos: Sequence[Nest]
    states: Sequence[Nest] = ()
    """With `include_state`: the env's global state at the moment of each observation."""
    event: Event | None = None
    """`Began` after a reset, `Ended` after the step that ends the episode for all agents, and else None."""
    new_spaces: Mapping[Agent, Spaces] | None = None
    """For an env without `possible_agents`: the spaces of the agents that are new in this episode."""


class EnvAdapter(Protocol):
    """Resets and steps one env. A single-agent env has the one agent None. The env's maker calls its `close()`."""

    def __init__(self, env: Any, read_state: StateReader | None) -> None:
        """With `include_state`, `read_state(env)` gives the value for `News.states`. Only multi-agent envs need it."""

    @staticmethod
    def describe(env: Any, num_envs: int) -> EnvInfo:
        """The agents and their Gymnasium spaces, for a worker with `num_envs` envs like this one."""

    def reset(self, seed: int | None) -> News:
        """Equal seeds must give equal starts, as a group's episodes need. With None, the env's random numbers go on."""

    def step(self, actions: Sequence[Nest]) -> News:
        """Takes an action for each agent that the last news asked to act, in that order. The env may write to them."""


class EnvRunner(Protocol):
    """Runs a worker's adapters. Each env is given one command at a time, and answers each with one News."""

    def reset(self, env: int, seed: int | None) -> None: ...

    def step(self, env: int, actions: Sequence[Nest]) -> None: ...

    def ready(self, timeout_s: float) -> list[tuple[int, News]]:
        """All the answers that have come, within `timeout_s`. It raises what an env raised.

        It waits for the first answer, and then only for envs that are about to answer too.
        A lost env answers with no agents and the event `Lost`. An answer's arrays are valid until its env's next
        command. If this or a command raises, every env counts as having answered or as busy: see `busy`.
        """

    def busy(self) -> Collection[int]:
        """The envs whose answer `ready` has yet to give."""


class Steps(NamedTuple):
    """The news of all the envs that are ready, in columns: a row for each slot. An env's slots stand together."""

    slots: Array
    obs: Sequence[Nest] | Nest
    """A list with a value for each slot, or else a batch: an array, dict or tuple whose leaves have a row for each."""
    rewards: Array
    """As float64."""
    terminateds: Array
    truncateds: Array
    infos: Sequence[Nest]
    """A mapping for each slot. It is read only where it is needed, so it may be made on demand."""
    states: Sequence[Nest]
    events: Sequence[tuple[int, Event]]
    """Pairs of an env and what happened to it."""
    masks: Sequence[Nest] | Nest = None
    """Laid out as `obs`, in the form that a policy gets. None, for all or in the list, where the env gave none."""


class AsyncEnvs(Protocol):
    """Envs that each report when they are ready. After its news an env waits, for actions or for a reset."""

    @property
    def slots(self) -> SlotTable: ...

    def reset(self, env: int, seed: int | None) -> None:
        """Resets an env that waits, or that was abandoned."""

    def abandon(self) -> None:
        """Discards all news that is under way, without waiting for it. Each env then waits for a reset."""

    def send(self, slots: Array, actions: Sequence[Nest] | Nest) -> None:
        """Steps some envs. `slots` are all their waiting slots, in the order of their news.

        `actions` are laid out as `Steps.obs`.
        """

    def recv(self, timeout_s: float) -> Steps | None:
        """None if no env was ready in time. `Steps.slots` stays as it is; the rest is valid until the next command."""
