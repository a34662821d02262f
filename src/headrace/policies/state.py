"""Takes a policy's state, and puts it back."""

import copy
import zlib
from collections.abc import Collection, Mapping

import numpy as np

from headrace.core import nest
from headrace.core.codec.chunks import as_bytes
from headrace.core.errors import OptionError
from headrace.core.interfaces import Policy
from headrace.core.nest import Nest
from headrace.core.process import pickling
from headrace.policies.calling import ATTRIBUTES
from headrace.policies.cloning import as_torch_policy
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.numpy.mlp import MLPPolicy
from headrace.policies.spec import spec_of


def live_weights(policy: Policy) -> Nest:
    """The weights for a broadcast, which copies them at once. So they may share memory with the policy."""
    if type(policy) is MLPPolicy:
        return policy.get_weights(copy=False)
    # Looked up on the class: a wrapper that forwards attributes to an inner policy may have more weights than it.
    own = getattr(type(policy), "live_weights", None)
    return own(policy) if own else policy.get_weights()


def live_state(policy: Policy) -> Nest:
    """As `policy_state`, but it may share memory with the policy: for writing out at once."""
    state: Nest
    if type(policy) is MLPPolicy:
        state = policy.get_weights(copy=False)
    elif hasattr(policy, "get_state") and hasattr(policy, "set_state"):
        state = policy.get_state()
    else:
        state = policy.get_weights()
    if isinstance(state, dict) and (attributes := module_attributes(policy)):
        state = {**state, ATTRIBUTES: attributes}
    connectors = connectors_of(policy)
    return state if connectors is None else {"policy": state, "connectors": connectors.get_state()}


def module_attributes(policy: Policy) -> dict[str, object]:
    """What a TorchPolicy's module has that neither its class nor its weights would give it again."""
    found = as_torch_policy(policy)
    if found is None:
        return {}
    from headrace.policies.torch.attributes import get_attributes

    return get_attributes(found.module, found.values_as_built, drawn_values(policy))


def drawn_values(policy: Policy) -> Collection[str]:
    """The names of the plain values that the constructor of a TorchPolicy's `module_class` draws at random."""
    found = as_torch_policy(policy)
    spec = spec_of(policy)
    config = (spec.config if spec else None) or {}
    if found is None or config.get("module_class") is not type(found.module):
        return ()
    from headrace.policies.torch.attributes import drawn_names

    kwargs = config.get("module_kwargs") or {}
    return drawn_names(found.module, kwargs, found.values_as_built)


def policy_state(policy: Policy) -> Nest:
    """A snapshot of `get_state()`, else of the weights. With connectors, `{"policy": that, "connectors": theirs}`."""
    return snapshot(live_state(policy))


def restore_policy_state(policy: Policy, state: Nest, *, adopt: bool = False) -> None:
    """The policy gets a copy, so that training cannot alter the snapshot, unless it may `adopt` the state."""
    state = state if adopt else snapshot(state)
    if (connectors := connectors_of(policy)) is not None:
        if not isinstance(state, Mapping) or set(state) != {"policy", "connectors"}:
            raise OptionError("This policy has connectors, but the state is that of a policy without any.")
        connectors.set_state(state["connectors"])
        state = state["policy"]
    attributes = None
    if isinstance(state, dict) and ATTRIBUTES in state:
        state = dict(state)
        attributes = state.pop(ATTRIBUTES)
    if type(policy) is MLPPolicy:
        policy.set_weights(state, copy=False)
    elif hasattr(policy, "get_state") and hasattr(policy, "set_state"):
        policy.set_state(state)
    else:
        policy.set_weights(state)
    if attributes and (found := as_torch_policy(policy)):  # A compiled policy has the attributes in its graph.
        from headrace.policies.torch.attributes import set_attributes

        set_attributes(found.module, attributes)


def state_checksum(policy: Policy) -> int:
    """A checksum of the policy's state, to tell later whether the state has changed."""
    checksum = 0
    for leaf in nest.leaves(live_state(policy)):
        if is_tensor(leaf):  # The pickle of a tensor holds its address.
            leaf = (leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf).numpy(force=True)
        array = np.asarray(leaf) if hasattr(leaf, "__array__") and not isinstance(leaf, type) else None
        data = pickling.dumps(leaf) if array is None or array.dtype.hasobject else as_bytes(array).data
        checksum = zlib.crc32(data, checksum)
    return checksum


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "numpy") and not isinstance(value, type)


def snapshot(value: Nest) -> Nest:
    """A deep copy."""
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    # `deepcopy` refuses a tensor that is part of a graph.
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)
