"""RayInferenceWorkerSet: one server computes the actions of many callers."""

import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from headrace.core.closing import Closing
from headrace.core.errors import BatchError, HeadraceError, OptionError, OptionTypeError
from headrace.core.options import real_number, whole_number
from headrace.workers import building
from headrace.workers.inference import passes
from headrace.workers.inference.batcher import Batcher, Job
from headrace.workers.inference.frames import DataFrame, UnknownStrategyError, example_of, read_frame
from headrace.workers.inference.members import Members
from headrace.workers.inference.passes import Piece
from headrace.workers.policies.calling import PolicyCaller
from headrace.workers.policies.checkpoint import save_policies
from headrace.workers.policies.pipeline import pipeline_for
from headrace.workers.policies.policy_map import PolicyMap
from headrace.workers.policies.strategy import StrategySpec

_COUNTS = ("num_requests", "num_rows", "num_forward_passes", "num_errors", "batch_size_max")
_PHASES = ("check_s", "queue_s", "weights_s", "forward_s")


class RayInferenceWorkerSet(Closing):
    """Serves `governed_agents` (any agent, if None), in this process or as an actor: see `as_remote`.

    It keeps nothing of an episode: the recurrent state and the member travel with each request. Calls from different
    threads share forward passes of up to `max_batch_size` rows, for which the first waits `max_wait_s` at most, or
    until `num_callers` have come. Before a pass it asks for newer weights, unless it did so in `check_weights_every_s`.
    """

    def __init__(
        self,
        agent_id: Any,
        observation_space: Any,
        action_space: Any,
        parameter_server: Any,
        governed_agents: Collection[Any] | None,
        *,
        device: str | None = None,
        max_batch_size: int = 1024,
        max_wait_s: float = 0.005,
        num_callers: int | None = None,
        max_queued_requests: int = 1024,
        check_weights_every_s: float = 0.0,
        capacity: int = 10,
        timeout_s: float = 60.0,
        seed: int | None = None,
    ) -> None:
        if not hasattr(parameter_server, "get_weights"):
            raise OptionTypeError(f"parameter_server must be a ParameterServer or its actor, not {parameter_server!r}.")
        if isinstance(governed_agents, str) or not isinstance(governed_agents, Collection | None):
            raise OptionTypeError(f"governed_agents must be a list of agents, not {governed_agents!r}.")
        max_queued = whole_number("max_queued_requests", max_queued_requests)
        max_jobs = max_queued if num_callers is None else whole_number("num_callers", num_callers)
        max_rows = whole_number("max_batch_size", max_batch_size)
        real_number("max_wait_s", max_wait_s, allow_zero=True)
        real_number("check_weights_every_s", check_weights_every_s, allow_zero=True)
        self.agent_id = agent_id
        self.governed_agents = None if governed_agents is None else list(governed_agents)
        self._spaces = (observation_space, action_space)
        self._timeout_s = real_number("timeout_s", timeout_s)
        self._random = np.random.default_rng(seed)
        self._strategies: dict[Any, StrategySpec] = {}
        self._examples: dict[str, Any] = {}
        self._stats: Counter[str] = Counter(dict.fromkeys(_COUNTS + _PHASES, 0))
        self._counting = threading.Lock()
        self._computing = threading.Lock()
        policies = PolicyMap(capacity=capacity, seed=seed)
        self._members = Members(policies, parameter_server, self._spaces, device, check_weights_every_s, timeout_s)
        self._batcher = Batcher(self._run, max_rows, max_jobs, max_wait_s, max_queued)

    @classmethod
    def as_remote(cls, **actor_options: Any) -> Any:
        """The actor class. It takes calls side by side, as it must if they are to share a pass."""
        import ray

        return ray.remote(**{"max_concurrency": 64} | actor_options)(cls)

    def compute_action(
        self, dataframes: Sequence[DataFrame], runtime_config: Mapping[str, Any] | None = None
    ) -> list[DataFrame]:
        """Answers each frame, in order. `runtime_config["strategy_specs"]` maps agents to their StrategySpecs.

        An agent's strategy is remembered, so later calls may leave it out.
        """
        if not isinstance(dataframes, Sequence) or not all(isinstance(frame, DataFrame) for frame in dataframes):
            raise OptionTypeError("dataframes must be a list of DataFrames.")
        try:
            with self._timing("check_s"):
                given = (runtime_config or {}).get("strategy_specs", {})
                by_frame = [self._split(frame, given) for frame in dataframes]
            pieces = [piece for own in by_frame for piece in own]
            self._batcher.submit(sum(piece.count for piece in pieces), pieces, self._timeout_s)
            return [
                DataFrame(frame.identifier, passes.join(own), frame.meta_data)
                for frame, own in zip(dataframes, by_frame, strict=True)
            ]
        except Exception:
            self._count(num_errors=1)
            raise

    def _split(self, frame: DataFrame, given: Mapping[Any, StrategySpec]) -> list[Piece]:
        agent = frame.identifier
        if self.governed_agents is not None and agent not in self.governed_agents:
            raise OptionError(f"Server {self.agent_id!r} governs {self.governed_agents}, not agent {agent!r}.")
        strategy = given.get(agent, self._strategies.get(agent))
        if strategy is None:
            raise UnknownStrategyError(f"runtime_config['strategy_specs'] has no strategy for agent {agent!r}.")
        if not isinstance(strategy, StrategySpec) or strategy.policy_spec is None:
            raise OptionTypeError(f"Agent {agent!r} needs a StrategySpec that has a policy_spec, not {strategy!r}.")
        if strategy.id not in self._examples:
            spec = building.spec_for(strategy.policy_spec, None, self._spaces)
            # Connectors run with the caller, so what comes is what they give.
            seen = pipeline_for(spec.observation_space, spec.action_space, spec.config or {})[1]
            self._examples[strategy.id] = example_of(seen)
        inputs = read_frame(frame, self._examples[strategy.id])
        self._strategies[agent] = strategy
        return passes.split(inputs, strategy, not frame.meta_data.get("evaluate", False), self._random)

    def _run(self, jobs: list[Job]) -> None:
        now = time.monotonic()
        self._count(num_requests=len(jobs), queue_s=sum(now - job.queued_at for job in jobs))
        groups: dict[tuple[Any, ...], list[Piece]] = {}
        for job in jobs:
            for piece in job.request:
                groups.setdefault(piece.group, []).append(piece)
        with self._computing:
            for pieces in groups.values():
                self._pass(pieces)
        for job in jobs:
            self._batcher.answer(job, None)

    def _pass(self, pieces: list[Piece]) -> None:
        rows, began = sum(piece.count for piece in pieces), time.monotonic()
        try:
            with self._members.using(pieces[0].strategy, pieces[0].policy_id) as (policy, version):
                self._count(weights_s=time.monotonic() - began)
                with self._timing("forward_s"):
                    passes.forward(pieces, PolicyCaller(policy), version, self._stats["num_rows"])
        except Exception as error:
            if len(pieces) > 1:  # Each goes alone, so that only the one at fault fails.
                for piece in pieces:
                    self._pass([piece])
            elif isinstance(error, HeadraceError):
                pieces[0].result = error
            else:
                pieces[0].result = BatchError(f"Policy {pieces[0].policy_id!r} failed on this request: {error!r}")
                pieces[0].result.__cause__ = error
            return
        self._count(num_forward_passes=1, num_rows=rows, batch_size_max=max(rows - self._stats["batch_size_max"], 0))

    def _count(self, **amounts: Any) -> None:
        with self._counting:
            self._stats.update(amounts)

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._count(**{phase: time.monotonic() - began})

    def stats(self) -> dict[str, float]:
        """Counts, rows a forward pass, and the seconds spent in each phase."""
        with self._counting:
            mean = self._stats["num_rows"] / max(self._stats["num_forward_passes"], 1)
            return {**self._stats, "batch_size_mean": mean, "num_weight_loads": self._members.num_loads}

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        """Writes the members that have played, on their newest weights, for `load_policies_from_checkpoint`."""
        with self._computing:
            save_policies(model_dir, self._members)

    def shutdown(self) -> None:
        """Fails the calls that are waiting, and any later ones."""
        self._batcher.close()
        self._members.close()

    def close(self) -> None:
        self.shutdown()

    def _answer(self, request: bytes, strategy: StrategySpec | None = None) -> bytes:
        """`compute_action` for one frame. Ray passes bytes on much faster than it pickles small arrays."""
        frame = DataFrame(*pickle.loads(request))
        (answer,) = self.compute_action([frame], strategy and {"strategy_specs": {frame.identifier: strategy}})
        return pickle.dumps(answer.data, 5)
