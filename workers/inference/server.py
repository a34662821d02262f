"""RayInferenceWorkerSet: one server computes the actions of many callers."""

import os
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.core.checks import real_number, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.spaces.values import Space
from headrace.policies import building
from headrace.policies.spec import PolicySpec, connectors_for
from headrace.policies.storage.class_names import is_nameable, name_of
from headrace.policies.strategy import StrategySpec
from headrace.workers.envs.env_info import Agent
from headrace.workers.inference.batcher import Batcher
from headrace.workers.inference.forward_pass import ForwardPasses
from headrace.workers.inference.frames import DataFrame, ObsReader, SplitFrame, UnknownStrategyError, read_frame
from headrace.workers.inference.parameters import ParameterReader
from headrace.workers.inference.served_policies import MemberId, PolicySource, ServedPolicies


class _KnownStrategy(NamedTuple):
    """What the server keeps of a strategy, from the first call that named it."""

    given_spec: PolicySpec
    spec: PolicySpec
    """With both spaces. The strategy's members are built from it."""
    obs_reader: ObsReader


def _specs_differ(first: PolicySpec, second: PolicySpec) -> bool:
    if first is second:
        return False
    if _comparable(first.policy_class) != _comparable(second.policy_class):
        return True
    return _comparable(first.config or {}) != _comparable(second.config or {})


def _comparable(value: object) -> object:
    """Keeps plain data, and replaces any other object with its name or that of its class.

    An actor gets a new copy of the spec with each call, and copies of most objects do not compare equal.
    """
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, str | int | float | None):
        return repr(value)
    return name_of(value if is_nameable(value) else type(value))


class RayInferenceWorkerSet(Closing):
    """An inference server, which joins the calls of many threads into one forward pass for each policy.

    It works in this process, or as an actor: see `as_remote`. It keeps nothing of an episode, since the recurrent state
    and the strategy's member travel with each request. Before each pass it asks the parameter server for newer weights.
    A stream with `inference="central"` starts its own servers.

    Args:
        agent_id: The server's name, for error messages.
        observation_space: For strategies whose `policy_spec` has none. It counts only together with `action_space`.
        action_space: The same, for the actions.
        parameter_server: A `ParameterServer`, or its actor.
        governed_agents: The agents that it serves, or None for any.
        device: The policies' `config["device"]`, such as `"cuda"`.
        max_batch_size: The most rows in a pass. A call is never split, so a larger one runs alone.
        max_wait_s: How long a pass waits for more calls. By default it waits only for the callers that it saw during
            the last pass, and as long as that pass took, up to 50 ms.
        num_callers: A pass starts as soon as this many calls have come.
        max_queued_requests: How many calls may be queued. Further ones wait for room.
        capacity: How many members stay in memory. The others go to disk, as in a `PolicyMap`.
        timeout_s: The longest wait for room in the queue, for an answer, and for the parameter server.
        seed: For drawing members and actions.
    """

    def __init__(
        self,
        agent_id: Agent,
        observation_space: Space | None,
        action_space: Space | None,
        parameter_server: object,
        governed_agents: Collection[Agent] | None,
        *,
        device: str | None = None,
        max_batch_size: int = 1024,
        max_wait_s: float | None = None,
        num_callers: int | None = None,
        max_queued_requests: int = 1024,
        capacity: int = 10,
        timeout_s: float = 60.0,
        seed: int | None = None,
    ) -> None:
        self._timeout_s = real_number("timeout_s", timeout_s)
        if not hasattr(parameter_server, "get_weights"):
            raise OptionTypeError(f"parameter_server must be a ParameterServer or its actor, not {parameter_server!r}.")
        if isinstance(governed_agents, str) or not isinstance(governed_agents, Collection | None):
            raise OptionTypeError(f"governed_agents must be a list of agents, not {governed_agents!r}.")
        max_queued = whole_number("max_queued_requests", max_queued_requests)
        callers = None if num_callers is None else whole_number("num_callers", num_callers)
        max_rows = whole_number("max_batch_size", max_batch_size)
        if max_wait_s is not None:
            real_number("max_wait_s", max_wait_s, allow_zero=True)
        seed = secrets.randbits(32) if seed is None else whole_number("seed", seed, 0)
        self.agent_id = agent_id
        self.governed_agents = None if governed_agents is None else list(governed_agents)
        self._spaces: tuple[Space, Space] | None = None
        if observation_space is not None and action_space is not None:
            self._spaces = observation_space, action_space
        self._random = np.random.default_rng(seed)
        self._strategies: dict[Agent, StrategySpec] = {}
        self._known: dict[str, _KnownStrategy] = {}
        """By the strategy's id."""
        self._parameter_server = parameter_server
        self._policies = ServedPolicies(device, capacity, seed)
        self._passes = ForwardPasses(self._policies)
        self._batcher = Batcher(self._passes.run, max_rows, callers, max_wait_s, max_queued)

    @classmethod
    def as_remote(cls, **actor_options: object) -> Any:
        """The actor class: `RayInferenceWorkerSet.as_remote(num_gpus=1).remote(...)`.

        `actor_options` are those of `ray.remote`, with `max_concurrency=64` by default. A plain `ray.remote` of this
        class takes one call at a time, so its calls never share a pass.
        """
        import ray

        options: dict[str, Any] = {"max_concurrency": 64} | actor_options
        return ray.remote(**options)(cls)

    def compute_action(
        self, dataframes: Sequence[DataFrame], runtime_config: Mapping[str, Any] | None = None
    ) -> list[DataFrame]:
        """Computes the actions for each frame. It is thread-safe, and an error fails this call alone.

        Args:
            dataframes: The requests. `DataFrame` says what they and the answers hold.
            runtime_config: Its `"strategy_specs"` maps agents to `StrategySpec`s that have a `policy_spec`. An agent's
                strategy is remembered, so later calls may leave it out. A strategy may gain members and change their
                probabilities, but one with another `policy_spec` needs another `id`.

        Returns:
            An answer for each frame, in order, with its `identifier` and `meta_data`.

        Raises:
            BatchError: A frame is malformed, or the policy raised an error on it.
            OptionError: An agent is not among `governed_agents`, or a strategy's class or config has changed.
            LookupError: An agent has no strategy, or a member that it drew has no weights on the parameter server.
            ResourceError: A wait took over `timeout_s`, or the parameter server is dead.
            ClosedError: The server is shut down.
        """
        if not isinstance(dataframes, Sequence) or not all(isinstance(frame, DataFrame) for frame in dataframes):
            raise OptionTypeError("dataframes must be a list of DataFrames.")
        given = runtime_config.get("strategy_specs", {}) if isinstance(runtime_config, Mapping) else runtime_config
        if not isinstance(given, Mapping | None):
            raise OptionTypeError("runtime_config must be a dict whose 'strategy_specs' maps agents to StrategySpecs.")
        with self._passes.counting_errors():
            splits = [self._split(frame, given or {}) for frame in dataframes]
            queries = [query for split in splits for query in split.queries]
            self._batcher.submit(sum(query.count for query in queries), queries, self._timeout_s)
            return [
                DataFrame(frame.identifier, split.answer(), frame.meta_data)
                for frame, split in zip(dataframes, splits, strict=True)
            ]

    def _split(self, frame: DataFrame, given: Mapping[Agent, StrategySpec]) -> SplitFrame:
        began_at = time.monotonic()
        agent = frame.identifier
        if self.governed_agents is not None and agent not in self.governed_agents:
            raise OptionError(f"Server {self.agent_id!r} governs {self.governed_agents}, not agent {agent!r}.")
        strategy = given.get(agent, self._strategies.get(agent))
        if strategy is None:
            raise UnknownStrategyError(f"runtime_config['strategy_specs'] has no strategy for agent {agent!r}.")
        if not isinstance(strategy, StrategySpec) or not (strategy.policy_spec and strategy.policy_spec.policy_class):
            raise OptionTypeError(f"Agent {agent!r} needs a StrategySpec whose policy_spec has a class: {strategy!r}.")
        known = self._known.get(strategy.id)
        if known is None:
            known = self._add_strategy(strategy.id, strategy.policy_spec)
        if agent in given and _specs_differ(known.given_spec, strategy.policy_spec):
            raise OptionError(
                f"Strategy {strategy.id!r} came with another policy_spec before, and its members are built from that. "
                "Give the new one another id."
            )
        inputs = read_frame(frame, known.obs_reader, known.spec.action_space)
        explore = not frame.meta_data.get("evaluate", False)
        split = SplitFrame(inputs, strategy, explore, self._random)
        for query in split.queries:
            self._add_member(query.member)
        self._strategies[agent] = strategy
        self._passes.count("check_s", time.monotonic() - began_at)
        return split

    def _add_strategy(self, strategy_id: str, given_spec: PolicySpec) -> _KnownStrategy:
        if self._spaces is None and (given_spec.observation_space is None or given_spec.action_space is None):
            raise OptionError(
                f"The policy_spec of strategy {strategy_id!r} lacks a space. Give it both, or give the server both "
                "observation_space and action_space."
            )
        spec = building.spec_for(given_spec, None, self._spaces)
        # The caller runs the connectors, so its observations are in the space of their output.
        _, observation_space, _ = connectors_for(spec)
        return self._known.setdefault(strategy_id, _KnownStrategy(given_spec, spec, ObsReader(observation_space)))

    def _add_member(self, member: MemberId) -> None:
        if member not in self._policies.sources:
            spec = self._known[member.strategy_id].spec
            reader = ParameterReader(self._parameter_server, member, self._timeout_s)
            # Two threads may get here at once. Replacing the first one's source would build the member again.
            self._policies.sources.setdefault(member, PolicySource(lambda: spec, reader))

    def stats(self) -> dict[str, float]:
        """Totals since the server started.

        - `num_requests` are the calls that reached a pass, and `num_errors` those that failed, at any stage.
        - `num_rows` and `num_forward_passes` count what was computed. `batch_size_mean` and `batch_size_max` are the
          rows in a pass.
        - `num_weight_loads` is how often a member took new weights.
        - `check_s`, `queue_s`, `weights_s` and `forward_s` are the seconds spent on checking frames, in the queue
          (added up over the calls), on fetching and loading weights, and in passes.
        """
        return self._passes.stats()

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        """Writes the members, on their newest weights, to the folder `model_dir` for `load_policies_from_checkpoint`.

        They are all that have played, and all others of the agents' present strategies that have weights. Where two
        strategies share a member's id, the one that was built later is stored as `"<strategy id>.<policy id>"`. No
        pass runs meanwhile.

        Raises:
            ClosedError: The server is shut down.
        """
        self._batcher.check_open()
        for strategy in list(self._strategies.values()):
            for policy_id in strategy.policy_ids:
                self._add_member(MemberId(strategy.id, policy_id))
        self._passes.save(model_dir)

    def shutdown(self) -> None:
        """Closes the policies, and fails waiting and later calls with `ClosedError`. It may be called again."""
        self._batcher.close()
        self._policies.close()

    def close(self) -> None:
        """The same as `shutdown`. Leaving a `with` block calls it."""
        self.shutdown()
