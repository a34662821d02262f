"""Makes policies from what the user gave: an instance, a class, a factory or a spec."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from headrace.core.checks import whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Policy, PolicyFactory
from headrace.core.process.context import entered, worker_context
from headrace.core.spaces.values import Space
from headrace.policies.calling import check_is_policy, close_policy, seed_policy, validate_policy_id
from headrace.policies.cloning import CloneFactory, clone
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.generators import refuse_identical_noise
from headrace.policies.numpy.random_policy import RandomPolicy
from headrace.policies.spec import (
    Config,
    PolicyLike,
    PolicySpec,
    connectors_for,
    listed_connectors,
    merge_configs,
    rebuilding,
    spec_of,
)

if TYPE_CHECKING:
    from typing_extensions import TypeIs


SessionCreator: TypeAlias = Callable[[], object]
_Built = TypeVar("_Built", bound=Policy)


def is_instance(given: PolicyLike) -> "TypeIs[Policy]":
    """True for a policy, and False for a class, factory, spec or None. Raises for anything else."""
    if given is None or isinstance(given, type | PolicySpec):
        return False
    if callable(given) and not hasattr(given, "compute_actions"):
        return False
    check_is_policy(given, "policy")
    return True


def spec_for(
    given: PolicyFactory | PolicySpec | None, config: Config | None, spaces: tuple[Space, Space] | None
) -> PolicySpec:
    """Fills in the class, spaces and config that `given` leaves open."""
    spec = given if isinstance(given, PolicySpec) else PolicySpec(given)
    defaults = spaces or (None, None)
    observation_space = defaults[0] if spec.observation_space is None else spec.observation_space
    action_space = defaults[1] if spec.action_space is None else spec.action_space
    if observation_space is None or action_space is None:
        raise OptionError("The agents' spaces differ, so a policy that no agent plays needs a PolicySpec with them.")
    merged = merge_configs(config, spec.config)
    return PolicySpec(spec.policy_class or RandomPolicy, observation_space, action_space, merged)


def create(policy_id: str, spec: PolicySpec, worker_index: int = 0, seed: int | None = None) -> Policy:
    spaces = spec.observation_space, spec.action_space
    return create_policy_for_framework(policy_id, spec.policy_class, spec.config, *spaces, worker_index, seed=seed)


def create_policy_for_framework(
    policy_id: str,
    policy_class: Callable[..., _Built] | None,
    merged_config: Config | None,
    observation_space: Space,
    action_space: Space,
    worker_index: int = 0,
    session_creator: SessionCreator | None = None,
    seed: int | None = None,
) -> _Built:
    """Builds a policy, and gives it its `policy_spec` and the connectors that its config lists.

    Args:
        policy_id: An id that `validate_policy_id` allows.
        policy_class: Is called with `(observation_space, action_space, config)`, where the spaces are those behind the
            connectors.
        merged_config: The policy gets a copy, without `connectors`, and with `policy_id`, `worker_index` and `seed`.
        observation_space: The env's own.
        action_space: The env's own too.
        worker_index: The worker that the policy is for. 0 is the learner.
        session_creator: Returns a context, which is entered before the policy is built and ends with `policy.close()`.
            A `torch.device` or `torch.cuda.device`, or a session's `as_default()`, is left once it is built.
        seed: Takes the place of the config's, and is passed to the policy's `seed` method, if it has one.

    Raises:
        OptionTypeError: If `policy_class` cannot be called, or returns no policy.
    """
    validate_policy_id(policy_id)
    if not callable(policy_class):
        raise OptionTypeError(f"policy_class must be a class or a factory, not {policy_class!r}.")
    if session_creator is not None and not callable(session_creator):
        raise OptionTypeError(f"session_creator must be a callable that returns a context, not {session_creator!r}.")
    spec = PolicySpec(policy_class, observation_space, action_space, merge_configs(merged_config))
    config = merge_configs(spec.config)
    connectors, *seen_spaces = connectors_for(spec)
    config.pop("connectors", None)
    config["policy_id"] = policy_id
    config["worker_index"] = whole_number("worker_index", worker_index, 0)
    config["seed"] = config.get("seed") if seed is None else whole_number("seed", seed, 0)
    with ExitStack() as unless_built:
        with ExitStack() as construction:
            if session_creator is not None:
                _enter_session(session_creator(), construction, unless_built)
            if seed is not None and worker_context().seed is not None:
                construction.enter_context(entered(replace(worker_context(), seed=config["seed"])))
            built, has_connectors = _construct(policy_class, spec, seen_spaces, config)
        policy: Any = built  # The policy gains attributes that its class does not declare.
        check_is_policy(policy, f"What {getattr(policy_class, '__name__', 'the factory')} returns")
        if session_creator is not None:
            policy.close = _CloseWithSession(getattr(policy, "close", None), unless_built.pop_all())
        unless_built.callback(close_policy, policy)
        if connectors is not None and not has_connectors:
            if connectors_of(policy) is not None:
                raise OptionError(f"Policy {policy_id!r} brings its own connectors, and its config lists more.")
            policy.connectors = connectors
        if not isinstance(policy_class, CloneFactory):  # A copy keeps the spec of its original, if that has one.
            with suppress(AttributeError):  # A policy with __slots__ still works; saving it takes `specs=`.
                policy.policy_spec = _storable(spec, policy)
        if seed is not None:
            seed_policy(policy, config["seed"], built_from=(policy_class, spec.config))
        unless_built.pop_all()
    return built


def _construct(
    policy_class: Callable[..., _Built], spec: PolicySpec, seen_spaces: list[Space], config: Config
) -> tuple[_Built, bool]:
    """Also returns whether the policy has set up the spec's connectors by itself.

    A subclass that adds connectors in its constructor needs the env's own spaces. It may declare that with
    `adds_connectors = True`. Otherwise an instance shows it, by having connectors although it was given none.
    """
    listed = list(listed_connectors(spec))
    if not listed or not isinstance(policy_class, type):
        return policy_class(*seen_spaces, config), False
    is_declared = getattr(policy_class, "adds_connectors", False)
    if not is_declared:
        try:
            built = policy_class(*seen_spaces, config)
        except Exception:  # Its own connectors may not fit the spaces behind them.
            if not _adds_connectors(policy_class, spec, config):
                raise
        else:
            if connectors_of(built) is None:
                return built, False
            close_policy(built)
    with rebuilding(spec):
        built = policy_class(spec.observation_space, spec.action_space, {**config, "connectors": listed})
    if is_declared and connectors_of(built) is None:
        close_policy(built)
        raise OptionError(f"{policy_class.__name__} has adds_connectors = True, but its instance has no connectors.")
    # Only a shipped constructor notes a spec, and so takes part in `rebuilding`. The caller refuses any other class.
    return built, bool(listed_connectors(spec_of(built)))


def _adds_connectors(policy_class: Callable[..., Policy], spec: PolicySpec, config: Config) -> bool:
    """Whether an instance for the env's own spaces has connectors, although it was given none."""
    try:
        built = policy_class(spec.observation_space, spec.action_space, config)
    except Exception:  # The class works for neither pair of spaces. The caller raises its first error.
        return False
    has_connectors = connectors_of(built) is not None
    close_policy(built)
    return has_connectors


def _storable(spec: PolicySpec, policy: Policy) -> PolicySpec:
    """The spec to note on a new policy. That of a factory's product is preferred, since no lambda can be stored."""
    own = spec_of(policy)
    if own is None or own.policy_class is not type(policy):
        return spec
    connectors = listed_connectors(spec)
    if isinstance(spec.policy_class, type):
        brought = None if connectors else listed_connectors(own)
        return replace(spec, config={**(spec.config or {}), "connectors": brought}) if brought else spec
    if not connectors:
        return own
    config = merge_configs(own.config, {"connectors": connectors})
    return replace(spec, policy_class=own.policy_class, config=config)


def check_noise(policy: Policy, spec: PolicySpec | None = None) -> None:
    """Refuses a policy whose copies, or the policies built from `spec`, would all hold one JAX key."""
    if spec is None:
        refuse_identical_noise(policy, lambda index: clone(policy, index))
    else:
        refuse_identical_noise(policy, lambda index: create(DEFAULT_POLICY_ID, spec, index, index))


def _enter_session(session: object, construction: ExitStack, life: ExitStack) -> None:
    """Enters `session`. It ends with `construction` if it sets a default for the thread, and otherwise with `life`."""
    if hasattr(session, "close"):
        life.callback(session.close)
    if hasattr(session, "as_default"):
        if hasattr(session, "graph"):
            construction.enter_context(session.graph.as_default())
        construction.enter_context(session.as_default())
    elif isinstance(session, AbstractContextManager):
        stack = construction if _is_torch_device_scope(session) else life
        stack.enter_context(session)


def _is_torch_device_scope(session: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(session, torch.device | torch.cuda.device)


class _CloseWithSession:
    """Takes the place of a policy's `close`: closes the policy, and then its session, once."""

    def __init__(self, close: Callable[[], None] | None, session: ExitStack | None = None) -> None:
        self._close, self._session = close, session or ExitStack()

    def __call__(self) -> None:
        close, self._close = self._close, None
        with self._session:
            if close is not None:
                close()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the policy does not own the session.
        return _CloseWithSession, (self._close,)
