"""What a rollout worker is made from, checked."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, get_args

import numpy as np

from headrace.core import limits
from headrace.core.batch.columns import GROUP, INFO, STATES, TEAM_COLUMNS
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import flag, one_of, real_number, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.process.context import WorkerContext
from headrace.core.process.seeds import seed_of_rank
from headrace.policies.calling import validate_policy_id
from headrace.policies.spec import Config, PolicyLike
from headrace.workers.envs import making
from headrace.workers.envs.access import Setting
from headrace.workers.envs.declared_spaces import DeclaredSpace, declared_info
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.info_keys import InfoColumns, InfoKeys
from headrace.workers.league.policy_mapping import MappingFunction

Policies: TypeAlias = Mapping[str, PolicyLike] | Collection[str]
BatchMode: TypeAlias = Literal["unrolls", "episodes"]
EnvStepping: TypeAlias = Literal["lockstep", "threads", "processes"]
Postprocess: TypeAlias = Callable[[SampleBatch, Any], SampleBatch]


class WorkerOptions(TypedDict, total=False):
    """The keywords of WorkerConfig, which RolloutWorker and WorkerSet both take, for a type checker."""

    policy_config: Config | None
    policies: Policies | None
    policy_mapping_fn: MappingFunction | None
    policies_to_train: Collection[str] | None
    policy_map_capacity: int
    observation_space: DeclaredSpace | None
    action_space: DeclaredSpace | None
    info_keys: InfoKeys | None
    use_action_mask: bool
    include_state: bool
    keep_agents_together: bool
    deliver_frozen: bool
    batch_mode: BatchMode
    group_size: int
    postprocess: Postprocess | None
    env_stepping: EnvStepping
    env_timeout_s: float | None


def check_some_are_delivered(to_train: Collection[str] | None, deliver_frozen: bool) -> None:
    if not deliver_frozen and to_train is not None and not len(to_train):
        raise OptionError("With deliver_frozen=False and no policies_to_train, no step could ever be delivered.")


def check_steps(steps: int, options: str, info: EnvInfo | None = None) -> None:
    """Refuses a fragment larger than any real use has, before memory is spent on it.

    `options` names the options that ask for so many steps at once. Given `info`, their bytes are checked too.
    """
    if steps > limits.STEPS:
        raise OptionError(f"{options} asks for {steps:,} steps at once, and the limit is {limits.STEPS:,}.")
    if info is None:
        return
    step_bytes = max(info.step_bytes(), default=0)
    if steps * step_bytes > limits.BYTES:
        raise OptionError(
            f"{options} asks for {steps:,} steps of {step_bytes:,} bytes at once, and the limit is "
            f"{limits.BYTES >> 30} GiB."
        )


@dataclass
class WorkerConfig:
    env: making.EnvLike
    policy: PolicyLike = None
    num_envs: int | None = None
    rollout_fragment_length: int = 50
    seed: int | None = None
    policy_config: Config | None = None
    policies: Policies | None = None
    policy_mapping_fn: MappingFunction | None = None
    policies_to_train: Collection[str] | None = None
    policy_map_capacity: int = 10
    observation_space: DeclaredSpace | None = None
    action_space: DeclaredSpace | None = None
    info_keys: InfoKeys | None = None
    use_action_mask: bool = True
    include_state: bool = False
    keep_agents_together: bool = False
    deliver_frozen: bool = True
    batch_mode: BatchMode = "unrolls"
    group_size: int = 1
    postprocess: Postprocess | None = None
    env_stepping: EnvStepping = "lockstep"
    env_timeout_s: float | None = 180.0

    def __post_init__(self) -> None:
        try:
            self.env = making.resolve(self.env)
        except (OptionError, ImportError):
            if self.declared_env_info() is None:  # With declared spaces, only the workers need to know the env's id.
                raise
        InfoColumns(self.info_keys)
        for name in ("use_action_mask", "include_state", "keep_agents_together", "deliver_frozen"):
            flag(name, getattr(self, name))
        self.rollout_fragment_length = whole_number("rollout_fragment_length", self.rollout_fragment_length)
        whole_number("policy_map_capacity", self.policy_map_capacity)
        if self.num_envs is not None:
            self.num_envs = whole_number("num_envs", self.num_envs, maximum=limits.ENVS_PER_WORKER)
        self._check_fragment(self.num_envs or 1)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, 0)
        if not isinstance(self.policy_config, Mapping | None):
            raise OptionTypeError(f"policy_config must be a dict, not {self.policy_config!r}.")
        if self.policy_mapping_fn is not None and not callable(self.policy_mapping_fn):
            raise OptionTypeError(f"policy_mapping_fn must be callable, not {self.policy_mapping_fn!r}.")
        for name in ("policies", "policies_to_train"):
            ids = getattr(self, name)
            if isinstance(ids, str) or not isinstance(ids, Collection | None):
                raise OptionTypeError(f"{name} must be a collection of policy ids, not {ids!r}.")
            for policy_id in ids or ():
                validate_policy_id(policy_id)
        check_some_are_delivered(self.policies_to_train, self.deliver_frozen)
        self._check_delivery()
        one_of("env_stepping", self.env_stepping, get_args(EnvStepping))
        if self.env_timeout_s is not None:
            self.env_timeout_s = real_number("env_timeout_s", self.env_timeout_s)

    @property
    def whole_episodes(self) -> bool:
        return self.batch_mode == "episodes"

    def optional_columns(self) -> list[str]:
        """The names of the columns that these options add to a batch. No extra of a policy may have one of them."""
        names: list[str] = []
        if InfoColumns(self.info_keys).keys:
            names.append(INFO)
        if self.include_state:
            names += STATES
        if self.keep_agents_together:
            names += TEAM_COLUMNS
        if self.whole_episodes:
            names.append(GROUP)
        return names

    def _check_delivery(self) -> None:
        one_of("batch_mode", self.batch_mode, get_args(BatchMode))
        self.group_size = whole_number("group_size", self.group_size, maximum=limits.GROUP_SIZE)
        if self.group_size > 1 and not self.whole_episodes:
            raise OptionError(f"group_size={self.group_size} groups whole episodes, so it needs batch_mode='episodes'.")
        if self.postprocess is not None and not callable(self.postprocess):
            raise OptionTypeError(f"postprocess must be a function of (batch, policy), not {self.postprocess!r}.")

    def _check_fragment(self, num_envs: int, info: EnvInfo | None = None) -> None:
        length = self.rollout_fragment_length
        check_steps(num_envs * length, f"rollout_fragment_length={length:,} with {num_envs:,} envs a worker", info)

    def declared_env_info(self) -> EnvInfo | None:
        return declared_info(self.observation_space, self.action_space, self.num_envs)

    def check_against(self, info: EnvInfo) -> None:
        self._check_fragment(info.num_envs, info)
        for name in ("policies", "policy_mapping_fn", "policies_to_train"):
            if not info.multi_agent and getattr(self, name) is not None:
                raise OptionError(f"{name} is for PettingZoo envs. This env has one agent: use policy=.")
        for name in ("include_state", "keep_agents_together", "deliver_frozen"):
            if not info.multi_agent and getattr(self, name) != getattr(WorkerConfig, name):
                raise OptionError(f"{name}={getattr(self, name)} is for PettingZoo envs. This env has one agent.")


class WorkerInfo(NamedTuple):
    """A worker's place in its WorkerSet."""

    worker_index: int = 0
    launch_number: int = 0
    """Counts the workers that the set has started, replacements too. Seeds and episode ids are made from it."""
    num_workers: int = 0
    num_restarts: int = 0
    rank: int = 0
    run: int = 0
    """How often the stream has been resumed, as far as is known before its envs are made."""
    settings: Sequence[Setting] = ()
    """What `set_attr` has set so far."""

    def context(self, seed: int | None, num_envs: int | None) -> WorkerContext:
        """What `worker_context()` gives in this worker."""
        seed = seed_of_rank(seed, self.rank)
        if seed is not None:
            sequence = np.random.SeedSequence(seed, spawn_key=(self.launch_number, self.run, 0))
            seed = int(sequence.generate_state(1)[0] >> 2)  # Vector envs add each env's index, and some take 31 bits.
        return WorkerContext(
            self.worker_index, self.num_workers, None, num_envs or 1, seed, self.num_restarts, self.rank
        )
