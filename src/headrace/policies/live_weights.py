"""A policy's weights for a broadcast, which copies them at once and so needs no copy from the policy."""

from headrace.core.interfaces import Policy
from headrace.core.nest import Nest
from headrace.policies.numpy.mlp import MLPPolicy


def live_weights(policy: Policy) -> Nest:
    """What another copy's `set_weights` takes. It may share memory with the policy."""
    if type(policy) is MLPPolicy:
        return policy.get_weights(copy=False)
    # Asked of the class: a wrapper that passes attributes on to its policy may have weights of its own besides.
    own = getattr(type(policy), "live_weights", None)
    return own(policy) if own else policy.get_weights()
