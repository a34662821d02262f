"""Tells users what is wrong with their own policies and workers."""

import copy
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.aggregator.assembly import Assembler
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.packing import Packer
from headrace.core import nest
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import HeadraceError, OptionError
from headrace.core.interfaces import ALL_WEIGHTS, DEFAULT_POLICY_ID, Allowance, Batch, Policy
from headrace.core.nest import Nest
from headrace.core.process.event_loop import EventLoop
from headrace.core.spaces.conform import batched
from headrace.core.spaces.values import Space, clipper
from headrace.core.user_worker import UserProducer
from headrace.policies import building, cloning
from headrace.policies.calling import PolicyCaller, close_policy, seed_policy
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.spec import Config, PolicyLike, PolicySpec
from headrace.workers.collect.acting import check_extras, check_rows

_WORKER_TIMEOUT_S = 300.0


class CheckError(HeadraceError, AssertionError):
    """A policy or worker breaks its protocol."""


def _expect(holds: object, problem: str) -> None:
    if not holds:
        raise CheckError(problem)


@contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except CheckError:
        raise
    except Exception as error:
        raise CheckError(f"{what} failed: {error if isinstance(error, HeadraceError) else repr(error)}") from error


def _same(one: Nest, other: Nest, equal: Callable[[Nest, Nest], bool] = np.array_equal) -> bool:
    ours, structure = nest.flatten(one)
    theirs, other_structure = nest.flatten(other)
    return structure == other_structure and all(map(equal, ours, theirs))


def _form(value: Nest) -> object:
    leaves, structure = nest.flatten(value)
    return structure, [(np.asarray(leaf).dtype.name, np.shape(leaf)[1:]) for leaf in leaves]


def check_policy(
    policy: PolicyLike,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    config: Config | None = None,
) -> None:
    """Raises an AssertionError that says how a policy breaks the protocol.

    It acts on batches of 1 and 7 random observations, and checks the shapes, the recurrent state and that the actions
    lie in their space. Then it checks that weights which are set come back, and that `seed` repeats the actions. A
    policy that ignores `action_mask` gets a warning.

    Args:
        policy: An instance, class, factory or `PolicySpec`. An instance is left as it was: the check runs on a copy.
        observation_space: The env's own. It may be left out for an instance that has a `policy_spec`.
        action_space: Likewise.
        config: For a policy that has to be built.
    """
    spec = getattr(policy, "policy_spec", None)
    if isinstance(spec, PolicySpec):
        observation_space = spec.observation_space if observation_space is None else observation_space
        action_space = spec.action_space if action_space is None else action_space
    if observation_space is None or action_space is None:
        raise OptionError("check_policy needs observation_space and action_space.")
    with ExitStack() as cleanup:
        with _doing("Making a copy of the policy, as each worker does,"):
            if building.is_instance(policy):
                spec = None
                policy = cloning.clone(policy, 0)
            else:
                spec = building.spec_for(policy, config, (observation_space, action_space))
                policy = building.create(DEFAULT_POLICY_ID, spec, 0, 0)
            if spec is None or not cloning.may_share(spec):
                cleanup.callback(close_policy, policy)
            building.check_noise(policy, spec)
        _check_built(policy, observation_space, action_space)


def _check_built(policy: Policy, observation_space: Space, action_space: Space) -> None:
    if connectors := connectors_of(policy):
        observation_space = connectors.observation_space
        action_space = connectors.action_space
    observation_space = copy.deepcopy(observation_space)
    observation_space.seed(0)
    for rows in (1, 7):
        obs = batched(observation_space, [observation_space.sample() for _ in range(rows)])
        for explore in (True, False):
            with _doing(f"compute_actions(explore={explore}) on {rows} rows"):
                _check_call(PolicyCaller(policy), obs, rows, action_space, explore)
    with _doing("compute_actions with an action_mask"):
        _check_mask(PolicyCaller(policy), obs, rows, action_space)
    with _doing("set_weights(get_weights())"):
        _check_weights(policy)
    with _doing("seed()"):
        _check_seed(PolicyCaller(policy), obs, rows)


def _check_call(caller: PolicyCaller, obs: Nest, rows: int, action_space: Space, explore: bool) -> None:
    state = caller.initial_state(rows)
    given = copy.deepcopy(obs)
    check_rows("get_initial_state()", state, rows)
    actions, next_state, extras = caller.act(given, state, explore=explore, info={})
    _expect(_same(given, obs), "compute_actions() writes to obs, which belongs to the env.")
    check_extras(extras)
    for name, value in {"actions": actions, "state": next_state, **extras}.items():
        for leaf in check_rows(name, value, rows):
            _expect(leaf.dtype.kind != "f" or not np.isnan(leaf).any(), f"{name!r} holds NaN.")
    _expect(
        _form(next_state) == _form(state),
        f"The state that comes out, {_form(next_state)}, is unlike that of get_initial_state(), {_form(state)}.",
    )
    if isinstance(action_space, spaces.Box):
        shape = (rows, *action_space.shape)
        _expect(np.shape(actions) == shape, f"actions has shape {np.shape(actions)}, not {shape}.")
    clip = clipper(action_space)
    for row in range(rows):
        action = nest.take(clip(actions) if clip else actions, row)
        _expect(action_space.contains(action), f"The action {action!r} is not in the action space {action_space}.")
    if "action_logp" in extras:
        shape = np.shape(extras["action_logp"])
        _expect(shape == (rows,), f"action_logp has shape {shape}, not {(rows,)}: sum it over the action's parts.")


def _check_mask(caller: PolicyCaller, obs: Nest, rows: int, action_space: Space) -> None:
    if isinstance(action_space, spaces.Discrete) and action_space.n <= 10_000:
        allowed = np.arange(rows) % action_space.n
        mask = np.arange(action_space.n) == allowed[:, None]
        actions = caller.act(obs, caller.initial_state(rows), explore=True, action_mask=mask, info={})[0]
        if not np.array_equal(actions, allowed + action_space.start):
            warnings.warn("The policy ignores action_mask. That matters only if the env gives one.", stacklevel=4)


def _check_weights(policy: Policy) -> None:
    def is_float(leaf: object) -> bool:
        return isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"

    def is_near(kept: Nest, given: Nest) -> bool:
        return is_float(given) and np.shape(kept) == given.shape and np.allclose(kept, given, rtol=0.01)

    weights = copy.deepcopy(policy.get_weights())
    moved = nest.map_leaves(lambda leaf: np.asarray(leaf + 1, leaf.dtype) if is_float(leaf) else leaf, weights)
    policy.set_weights(copy.deepcopy(moved))
    try:
        # A policy may keep them in half precision.
        kept = _same(policy.get_weights(), moved, lambda a, b: np.array_equal(a, b) or is_near(a, b))
    finally:
        policy.set_weights(weights)  # A factory may have wrapped the very module that the caller trains.
    _expect(kept, "get_weights() does not return what set_weights() was given.")


def _check_seed(caller: PolicyCaller, obs: Nest, rows: int) -> None:
    def actions() -> list[Nest]:
        seed_policy(caller.policy, 1)
        return [caller.act(obs, caller.initial_state(rows), explore=True, info={})[0] for _ in range(5)]

    if hasattr(caller.policy, "seed"):
        _expect(_same(actions(), actions()), "After seed(1), twice, the policy's actions differ.")


def check_worker(worker: object, weights: Nest = None, *, rollout_fragment_length: int = 50) -> None:
    """Raises an AssertionError that says how a worker of your own breaks the protocol.

    It calls `set_weights`, and takes three fragments. Their columns must agree, and each sequence must be consecutive
    steps of one env. `async` methods run on one event loop, as they do in a stream.

    Args:
        worker: An instance, or a Ray actor. Each call has 300 seconds, and so has a `sample()` that returns None.
        weights: What `set_weights` gets. By default that is the worker's own, if it has `get_weights`.
        rollout_fragment_length: As the aggregator will have it, for fragments of plain rows.
    """
    for method in ("sample", "set_weights"):
        _expect(hasattr(worker, method), f"A worker needs a {method}() method.")
    packer = Packer("the worker", rollout_fragment_length)
    assembler = Assembler(AggregatorConfig(), lambda items, for_age: None)
    with closing(EventLoop()) as loop:
        caller = _caller_of(worker)
        producer = UserProducer(caller, loop, _WORKER_TIMEOUT_S)
        with _doing("set_weights()"):
            if weights is None and hasattr(worker, "get_weights"):
                weights = producer.call(caller.get_weights)
            if weights is not None:
                producer.load({ALL_WEIGHTS: weights}, 0)
        for _ in range(3):
            with _doing("sample()"):
                batch = _next_fragment(producer)
                fragment = packer.pack(batch, 0)
                _expect(fragment is not None, "sample() returns no rows.")
                assert fragment is not None
                assembler.add(fragment)
                for part in [batch] if isinstance(batch, SampleBatch) else batch.values():
                    _check_rows_follow(part)


def _caller_of(worker: Any) -> Any:
    if not hasattr(worker.sample, "remote"):
        return worker
    from headrace.cluster.actor_caller import ActorCaller  # Only an actor needs Ray.

    return ActorCaller(worker, _WORKER_TIMEOUT_S)


def _next_fragment(producer: UserProducer) -> Batch:
    deadline = time.monotonic() + _WORKER_TIMEOUT_S
    while not (produced := producer.produce(Allowance())):
        _expect(time.monotonic() < deadline, f"sample() has returned only None for {_WORKER_TIMEOUT_S:g} s.")
    return produced[0].batch


def _check_rows_follow(batch: SampleBatch) -> None:
    offsets = batch.offsets
    if offsets is not None and "t" in batch:
        follows = ~batch.episode_ends()[:-1] & ~np.isin(np.arange(1, batch.count), offsets)
        if "valid" in batch:
            follows &= batch["valid"][1:]
        wrong = np.flatnonzero(follows & (np.diff(batch["t"]) != 1))
        _expect(not len(wrong), f"A sequence must be consecutive steps of one env, but 't' jumps after rows {wrong}.")
    if batch.bootstrap_obs is not None:
        batch.next_obs()
