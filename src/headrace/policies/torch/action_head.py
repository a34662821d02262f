"""What follows a torch module's forward pass, eager or compiled. It needs no torch."""

import math

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.policies.numpy.distributions import Choices, Gaussian


class ActionHead:
    """Draws actions from a module's logits, and names the extras."""

    def __init__(self, module_name: str, distribution: Choices | Gaussian, emit_logits: bool, seed: int | None) -> None:
        self.module_name, self.distribution = module_name, distribution
        self._emit_logits = emit_logits
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)

    def draw_seed(self) -> int:
        """For a module's own noise, which so follows the policy's seed."""
        return int(self._rng.integers(2**63))

    def act(self, logits: Array, value: Array | None, state: Nest, explore: bool, mask: Nest) -> PolicyOutput:
        """`value` and `state` become the caller's own. `logits` is only read."""
        logits = logits.astype(np.float32, copy=False)
        actions, logp = self.distribution.choose(logits, mask, self._rng if explore else None)
        if not math.isfinite(sum(logp.tolist())):
            raise OptionError(
                f"{self.module_name}'s logits give no distribution: {logits[~np.isfinite(logp)][:1]}. "
                "Has training diverged, or does an observation hold NaN?"
            )
        extras = {"action_logp": logp}
        if value is not None:
            extras["vf_preds"] = value.astype(np.float32, copy=False).reshape(len(logits))
            if math.isnan(sum(extras["vf_preds"].tolist())):
                raise OptionError(f"{self.module_name}'s values hold NaN. Has training diverged?")
        if self._emit_logits:
            extras["logits"] = logits.copy()
        return PolicyOutput(actions, state, extras)
