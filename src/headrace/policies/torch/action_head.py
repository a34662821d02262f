"""What follows a torch module's forward pass, eager or compiled. It needs no torch."""

import math
from collections.abc import Mapping

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.policies.numpy.distributions import ActionDistribution


class ActionHead:
    """Draws actions from a module's logits, and names the extras."""

    def __init__(self, module_name: str, distribution: ActionDistribution, emit_logits: bool, seed: int | None) -> None:
        self.module_name = module_name
        self.distribution = distribution
        self.emit_logits = emit_logits
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        self.rng = np.random.default_rng(seed)

    def draw_seed(self) -> int:
        """A seed for the module's own noise, which thereby follows the policy's seed."""
        return int(self.rng.integers(2**63))

    def act(
        self, logits: Array, value: Array | None, state: Nest, extras: Mapping[str, Nest], explore: bool, mask: Nest
    ) -> PolicyOutput:
        """`logits` is only read. The other arrays are passed on to the caller without a copy."""
        logits = logits.astype(np.float32, copy=False)
        actions, logp = self.distribution.choose(logits, mask, self.rng if explore else None)
        if not math.isfinite(sum(logp.tolist())):
            raise OptionError(
                f"{self.module_name}'s logits give no distribution: {logits[~np.isfinite(logp)][:1]}. "
                "Has training diverged, or does an observation hold NaN?"
            )
        return PolicyOutput(actions, state, self.extras(logp, value, extras, logits))

    def extras(
        self, logp: Array, value: Array | None, own: Mapping[str, Nest], logits: Array | None = None
    ) -> dict[str, Nest]:
        """TorchPolicy's columns, and then the module's `own`."""
        columns = {"action_logp": logp}
        if value is not None:
            flat = value.astype(np.float32, copy=False).ravel()
            columns["vf_preds"] = flat if len(flat) == len(logp) else flat.reshape(value.shape)
            if math.isnan(sum(flat.tolist())):
                raise OptionError(f"{self.module_name}'s values hold NaN. Has training diverged?")
        if self.emit_logits and logits is not None:
            columns["logits"] = logits.copy()
        if own:
            if taken := columns.keys() & own.keys():
                raise OptionError(f"{self.module_name}'s extras hold {sorted(taken)}, which TorchPolicy writes itself.")
            columns.update(own)
        return columns
