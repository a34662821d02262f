"""Builds a policy, takes its state and puts it back. Workers, checkpoints and the PolicyMap all go through here."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from headrace.core.checks import whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Nest
from headrace.policies.calling import check_is_policy, close_policy, seed_policy
from headrace.policies.connectors.chain import connectors_of, pipeline_for
from headrace.policies.mlp import MLPPolicy
from headrace.policies.sessions import CloseWithSession, enter_session
from headrace.policies.spaces import Space
from headrace.policies.spec import PolicySpec, can_build, merge_configs, spec_of

_LONGEST_ID = 255
_NOT_IN_IDS = frozenset('/\\<>:"|?*')


def validate_policy_id(policy_id: Any) -> None:
    """Headrace never makes a path of an id, but your own logs and tools may, so ids that look like one are refused."""
    if not isinstance(policy_id, str):
        raise OptionTypeError(f"A policy id must be a string, not {policy_id!r}.")
    if not 0 < len(policy_id) <= _LONGEST_ID:
        raise OptionError(f"A policy id must have 1 to {_LONGEST_ID} characters, not {len(policy_id)}.")
    if not policy_id.isprintable() or _NOT_IN_IDS.intersection(policy_id) or policy_id.endswith((".", " ")):
        raise OptionError(
            f"The policy id {policy_id!r} is not allowed. An id is printable, holds none of "
            f"{' '.join(sorted(_NOT_IN_IDS))} and does not end in a dot or a space."
        )


def create_policy_for_framework(
    policy_id: str,
    policy_class: Callable[..., Any],
    merged_config: Mapping[str, Any] | None,
    observation_space: Space,
    action_space: Space,
    worker_index: int = 0,
    session_creator: Callable[[], Any] | None = None,
    seed: int | None = None,
) -> Any:
    """Calls `policy_class(observation_space, action_space, config)`, and gives the policy its spec and connectors.

    The config is a copy, with `policy_id`, `worker_index` and `seed`. The spaces are those behind the connectors.
    The context from `session_creator` is entered first, and ends with `policy.close()`.
    """
    validate_policy_id(policy_id)
    if not callable(policy_class):
        raise OptionTypeError(f"policy_class must be a class or a factory, not {policy_class!r}.")
    if session_creator is not None and not callable(session_creator):
        raise OptionTypeError(f"session_creator must be a callable that returns a context, not {session_creator!r}.")
    spec = PolicySpec(policy_class, observation_space, action_space, merge_configs(merged_config))
    config = merge_configs(spec.config)
    pipeline, *seen_spaces = pipeline_for(observation_space, action_space, config)
    config.pop("connectors", None)
    config["policy_id"], config["worker_index"] = policy_id, whole_number("worker_index", worker_index, 0)
    config["seed"] = config.get("seed") if seed is None else whole_number("seed", seed, 0)
    with ExitStack() as unless_built:
        with ExitStack() as construction:
            if session_creator is not None:
                enter_session(session_creator(), construction, unless_built)
            policy = policy_class(*seen_spaces, config)
        check_is_policy(policy, f"What {getattr(policy_class, '__name__', 'the factory')} returns")
        if session_creator is not None:
            policy.close = CloseWithSession(getattr(policy, "close", None), unless_built.pop_all())
        unless_built.callback(close_policy, policy)
        if pipeline is not None:
            if connectors_of(policy) is not None:
                raise OptionError(f"Policy {policy_id!r} brings its own connectors, and its config lists more.")
            policy.connectors = pipeline
        with suppress(AttributeError):  # A policy with __slots__ still works; saving it takes `specs=`.
            policy.policy_spec = _storable(spec, policy)
        if seed is not None:
            seed_policy(policy, config["seed"])
        unless_built.pop_all()
    return policy


def _storable(spec: PolicySpec, policy: Any) -> PolicySpec:
    """Prefers what a factory's product knows of itself: a class can be stored, a lambda cannot."""
    own = spec_of(policy)
    if own is None or isinstance(spec.policy_class, type) or own.policy_class is not type(policy):
        return spec
    if not (connectors := (spec.config or {}).get("connectors")):
        return own
    config = merge_configs(own.config, {"connectors": connectors})
    return PolicySpec(own.policy_class, spec.observation_space, spec.action_space, config)


def check_storable(policy_id: str, policy: Any, spec: PolicySpec | None) -> None:
    """Refuses to store a policy that could not come back, or would with connectors that it never ran."""
    if not isinstance(spec, PolicySpec):
        return
    if isinstance(spec.policy_class, type) and not can_build(spec):
        raise OptionError(
            f"Policy {policy_id!r} could not be built again: {spec.policy_class.__name__} "
            "must take the arguments (observation_space, action_space, config)."
        )
    if (spec.config or {}).get("connectors") and connectors_of(policy) is None:
        raise OptionError(
            f"The spec of policy {policy_id!r} lists connectors, but the policy was built without them. "
            "Build it with create_policy_for_framework()."
        )


def _has_state(policy: Any) -> bool:
    return hasattr(policy, "get_state") and hasattr(policy, "set_state")


def live_state(policy: Any) -> Nest:
    """As `policy_state`, but it may share memory with the policy: for writing out at once."""
    if type(policy) is MLPPolicy:
        state = policy.get_weights(copy=False)
    else:
        state = policy.get_state() if _has_state(policy) else policy.get_weights()
    pipeline = connectors_of(policy)
    return state if pipeline is None else {"policy": state, "connectors": pipeline.get_state()}


def policy_state(policy: Any) -> Nest:
    """A snapshot of `get_state()`, else of the weights. With connectors, `{"policy": that, "connectors": theirs}`."""
    return _snapshot(live_state(policy))


def restore_policy_state(policy: Any, state: Nest, *, adopt: bool = False) -> None:
    """The policy gets a copy, so that training cannot alter the snapshot, unless it may `adopt` the state."""
    state = state if adopt else _snapshot(state)
    if (pipeline := connectors_of(policy)) is not None:
        if not isinstance(state, Mapping) or set(state) != {"policy", "connectors"}:
            raise OptionError("This policy has connectors, but the state is that of a policy without any.")
        pipeline.set_state(state["connectors"])
        state = state["policy"]
    if type(policy) is MLPPolicy:
        policy.set_weights(state, copy=False)
    else:
        (policy.set_state if _has_state(policy) else policy.set_weights)(state)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "numpy") and not isinstance(value, type)


def _snapshot(value: Nest) -> Nest:
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    # `deepcopy` refuses a tensor that is part of a graph.
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)
