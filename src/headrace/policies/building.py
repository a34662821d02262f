"""Makes policies from what the user gave: an instance, a class, a factory or a spec."""

import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache, partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from headrace.core import pickling
from headrace.core.checks import whole_number
from headrace.core.context import entered, worker_context
from headrace.core.errors import OptionError, OptionTypeError, StorageError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Policy, PolicyFactory
from headrace.core.nest import Nest
from headrace.policies.calling import check_is_policy, close_policy, seed_policy, validate_policy_id
from headrace.policies.compiled import CompiledFactory, CompiledPolicy
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.noise import warn_of_identical_noise
from headrace.policies.own_connectors import rebuilt_with_own_connectors
from headrace.policies.random_policy import RandomPolicy
from headrace.policies.session_creator import CloseWithSession, SessionCreator, enter_session
from headrace.policies.spaces import Space
from headrace.policies.spec import (
    Config,
    PolicyLike,
    PolicySpec,
    can_build,
    connectors_for,
    listed_connectors,
    merge_configs,
    spec_of,
    without_device,
)
from headrace.policies.state import policy_state

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from headrace.policies.torch.policy import TorchPolicy

_Built = TypeVar("_Built", bound=Policy)
_Held = TypeVar("_Held")


def is_instance(given: PolicyLike) -> "TypeIs[Policy]":
    """False for what has yet to be built. Raises for what is neither that nor a policy."""
    if given is None or isinstance(given, type | PolicySpec):
        return False
    if callable(given) and not hasattr(given, "compute_actions"):
        return False
    check_is_policy(given, "policy")
    return True


def spec_for(
    given: PolicyFactory | PolicySpec | None, config: Config | None, spaces: tuple[Space, Space] | None
) -> PolicySpec:
    """A whole spec for anything but an instance."""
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
            A device scope such as `torch.device("cuda")`, or a session's `as_default()`, is left once it is built.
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
    config["policy_id"], config["worker_index"] = policy_id, whole_number("worker_index", worker_index, 0)
    config["seed"] = config.get("seed") if seed is None else whole_number("seed", seed, 0)
    with ExitStack() as unless_built:
        with ExitStack() as construction:
            if session_creator is not None:
                enter_session(session_creator(), construction, unless_built)
            if seed is not None and (context := worker_context()).seed is not None:
                construction.enter_context(entered(replace(context, seed=config["seed"])))
            built, brings_listed = _construct(policy_class, spec, seen_spaces, config)
        policy: Any = built  # It gains attributes that its class does not declare.
        check_is_policy(policy, f"What {getattr(policy_class, '__name__', 'the factory')} returns")
        if session_creator is not None:
            policy.close = CloseWithSession(getattr(policy, "close", None), unless_built.pop_all())
        unless_built.callback(close_policy, policy)
        if connectors is not None and not brings_listed:
            if connectors_of(policy) is not None:
                raise OptionError(f"Policy {policy_id!r} brings its own connectors, and its config lists more.")
            policy.connectors = connectors
        with suppress(AttributeError):  # A policy with __slots__ still works; saving it takes `specs=`.
            policy.policy_spec = _storable(spec, policy)
        if seed is not None:
            seed_policy(policy, config["seed"])
        unless_built.pop_all()
    return built


def _construct(
    policy_class: Callable[..., _Built], spec: PolicySpec, seen_spaces: list[Space], config: Config
) -> tuple[_Built, bool]:
    """Also says whether the policy has set up the spec's connectors by itself."""
    try:
        built = policy_class(*seen_spaces, config)
    except Exception:  # Its own connectors may not take what the same connectors give.
        if (again := rebuilt_with_own_connectors(policy_class, spec, config)) is None:
            raise
        return again, True
    if connectors_of(built) is None or (again := rebuilt_with_own_connectors(policy_class, spec, config)) is None:
        return built, False
    close_policy(built)
    return again, True


def _storable(spec: PolicySpec, policy: Policy) -> PolicySpec:
    """Prefers what a factory's product knows of itself: a class can be stored, a lambda cannot."""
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


class CopyOf:
    """A factory that makes copies of an instance as it was. All snapshots of one policy share a single one."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __call__(self, observation_space: Space, action_space: Space, config: Config) -> Policy:
        policy: Policy = pickle.loads(self.pickled)
        if (device := config.get("device")) is not None:
            if not (hasattr(policy, "module") and hasattr(policy.module, "to")):
                raise OptionError(
                    f"A copy of this {type(policy).__name__} cannot be moved to device {device!r}. "
                    'Pass its class or a factory, which gets config["device"].'
                )
            policy.module.to(device)
        return policy

    def __repr__(self) -> str:
        return "the copy of an instance that has no spec"

    def __reduce__(self) -> tuple[object, ...]:
        return _copy_factory, (self.pickled,)


@lru_cache(maxsize=8)
def _copy_factory(pickled: bytes) -> CopyOf:
    return CopyOf(pickled)


def copy_of(policy: Policy) -> CopyOf:
    try:
        return CopyOf(pickling.dumps(policy, _pickler_for(policy)))
    except Exception as error:
        raise OptionTypeError(
            f"policy: each worker needs a copy of this {type(policy).__name__}, but it cannot be pickled ({error}). "
            "Pass its class or a factory instead."
        ) from error


def _pickler_for(policy: Policy) -> type[pickling.Pickler]:
    if sys.modules.get("torch") is None:
        return pickling.Pickler
    from headrace.policies.torch.copying import CpuPickler, ModulePickler

    # A policy of the user's may note elsewhere which device its tensors are on.
    return CpuPickler if _as_torch_policy(policy) else ModulePickler


def copy(policy: Policy, seed: int) -> Policy:
    """What a worker would get of this instance, seeded."""
    twin: Policy = pickle.loads(copy_of(policy).pickled)
    seed_policy(twin, seed)
    return twin


def may_share(spec: PolicySpec) -> bool:
    """Whether its factory may return an object that exists already."""
    return isinstance(spec.policy_class, FunctionType | partial)


def reference(value: _Held) -> Callable[[], _Held | None]:
    """A weak one if its class allows that, so that a league's snapshots do not all stay in memory."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def unshared(spec: PolicySpec, *own: Policy | None) -> PolicySpec:
    """A spec whose factory gives a copy wherever it would return one of the `own` policies, or wrap its module."""
    held = [reference(getattr(policy, "module", policy)) for policy in own if policy is not None]
    if not held or not may_share(spec) or (factory := spec.policy_class) is None:
        return spec

    def make(observation_space: Space, action_space: Space, config: Config) -> Policy:
        built = factory(observation_space, action_space, config)
        shared = any(getattr(built, "module", built) is other() for other in held)
        return copy_of(built)(observation_space, action_space, {}) if shared else built

    return replace(spec, policy_class=make)


def check_noise(policy: Policy, spec: PolicySpec | None = None) -> None:
    """Warns if the workers' policies, built from `spec` or else copies of this one, would all draw alike."""
    if spec is None:
        warn_of_identical_noise(policy, lambda index: copy(policy, index))
    else:
        warn_of_identical_noise(policy, lambda index: create(DEFAULT_POLICY_ID, spec, index, index))


def as_cast(spec: PolicySpec, policy: Policy) -> PolicySpec:
    """The spec with the `weight_dtypes` of a TorchPolicy whose module was cast after it was built. Others stay."""
    dtypes = found.weight_dtypes() if (found := _as_torch_policy(policy)) else {}
    if dtypes == (spec.config or {}).get("weight_dtypes", {}):
        return spec
    return replace(spec, config={**(spec.config or {}), "weight_dtypes": dtypes}) if found else spec


def rebuilding_spec(policy: Policy, spaces: tuple[Space, Space]) -> PolicySpec:
    """The policy's own spec if that can build it again, else one that copies it."""
    spec = spec_of(policy) or PolicySpec(None, *spaces)
    if spec.policy_class is not None and can_build(spec.policy_class):
        return as_cast(spec, policy)
    return replace(spec, policy_class=copy_of(policy), config=None)


class PackedPolicy(NamedTuple):
    """A policy as it travels to a worker."""

    spec: PolicySpec
    state: Nest


def pack(policy: Policy, spec: PolicySpec) -> PackedPolicy:
    return PackedPolicy(spec, policy_state(policy))


def for_workers(given: PolicyLike, own: Policy) -> PolicyLike:
    """What a worker gets as `policy=`, where the learner made `own` from `given`.

    That is `given`, unless `own` is to be compiled. Then it is an instance, and `policy_config`, which may name torch's
    classes, must stay behind. Compiling is slow, so keep the answer for later workers.
    """
    if (factory := _compiled_factory(own)) is None:
        return given
    compiled = CompiledPolicy(factory.graph, factory.head, factory.connectors)
    compiled.set_weights(own.get_weights())
    return compiled


def spec_for_workers(spec: PolicySpec, own: Policy) -> PolicySpec:
    """As `for_workers`, for a league's worker or an inference server, which gets the state or weights apart."""
    if (factory := _compiled_factory(own)) is None:
        noted = spec_of(own)
        if noted and noted.policy_class is spec.policy_class and (listed := listed_connectors(noted)):
            return replace(spec, config={**(spec.config or {}), "connectors": listed})
        return spec
    config = {key: value for key, value in (spec.config or {}).items() if key in ("connectors", "seed")}
    if config.get("connectors"):  # Then the builder adds them.
        factory = replace(factory, connectors=None)
    return replace(spec, policy_class=replace(factory, stored_spec=_serialized_spec(own)), config=config)


def _serialized_spec(policy: Policy) -> dict[str, object] | None:
    """None where no checkpoint could hold it. That is an error only once someone saves."""
    spec = spec_of(policy)
    if spec is None or not (isinstance(spec.policy_class, type) and can_build(spec.policy_class)):
        return None
    try:
        return without_device(as_cast(spec, policy)).serialize()
    except StorageError:
        return None


def _compiled_factory(policy: Policy) -> CompiledFactory | None:
    return found.compiled_factory() if (found := _as_torch_policy(policy)) else None


def _as_torch_policy(policy: Policy) -> "TorchPolicy | None":
    if sys.modules.get("torch") is None:  # Then it is no TorchPolicy, and torch need not be imported to see that.
        return None
    from headrace.policies.torch.policy import TorchPolicy

    return policy if isinstance(policy, TorchPolicy) else None
