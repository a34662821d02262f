"""TorchPolicy: acts with the user's `nn.Module`, and evaluates batches for the learner that trains it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from headrace.core import nest
from headrace.core.batch import SampleBatch
from headrace.core.checks import flag, whole_number
from headrace.core.errors import BatchError, OptionError, OptionTypeError
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.policies.distributions import distribution_for
from headrace.policies.spaces import Space
from headrace.policies.spec import Config, connectors_for, own_spec
from headrace.policies.torch.evaluation import Evaluation, evaluate
from headrace.policies.torch.network import Network, map_tensors, to_numpy


class TorchPolicy:
    """Wraps `module`, or builds `config["module_class"](**config["module_kwargs"])`. Only the second can be stored.

    A feed-forward module has `forward(obs) -> logits` or `-> (logits, value)`. A recurrent one has
    `initial_state(batch_size) -> state` and, for one step, `forward(obs, state) -> (logits, value, state)`.
    Every tensor has the batch as its first axis. A row of `logits` holds n numbers for `Discrete(n)`, `sum(nvec)`
    for `MultiDiscrete`, and for a `Box` the means followed by the logs of the standard deviations.

    `config` may also hold `connectors`, `device`, `seed`, and `emit_logits=True` for a `logits` column. A copy of the
    policy, such as a worker gets, is always on the CPU.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        config: Mapping[str, Any] | None = None,
        *,
        module: torch.nn.Module | None = None,
    ) -> None:
        config = {} if config is None else config
        if not isinstance(config, Mapping):
            raise OptionTypeError(f"config must be a dict, not {type(config).__name__}. Pass a module as module=.")
        if (module is None) == (config.get("module_class") is None):
            raise OptionError('TorchPolicy needs exactly one of module= and config["module_class"].')
        # What is stored must also open where that device is absent.
        spec = own_spec(self, observation_space, action_space, {k: v for k, v in config.items() if k != "device"})
        self.policy_spec = spec if module is None else None
        self.connectors, self.observation_space, self.action_space = connectors_for(spec)
        self._distribution = distribution_for(self.action_space, "TorchPolicy")
        if isinstance(self.action_space, spaces.MultiBinary):
            raise OptionError("TorchPolicy's action_space cannot be MultiBinary. Use MultiDiscrete([2, 2, ...]).")
        self._emit_logits = flag("emit_logits", config.get("emit_logits", False))
        seed = None if config.get("seed") is None else whole_number("seed", config["seed"], minimum=0)
        self._rng = np.random.default_rng(seed)
        if module is None:
            module = _build(config["module_class"], config.get("module_kwargs") or {}, seed)
        if not isinstance(module, torch.nn.Module):
            raise OptionTypeError(f"module must be an instance of torch.nn.Module, not {module!r}.")
        if (device := config.get("device")) is not None:
            try:
                module.to(torch.empty(0, device=device).device)
            except (RuntimeError, AssertionError, TypeError, ImportError) as error:
                raise OptionError(f"device={device!r} cannot be used: {error}") from error
        self._network = Network(module, self._distribution.width, self._distribution.meaning)

    @property
    def module(self) -> torch.nn.Module:
        return self._network.module

    def seed(self, seed: int | None) -> None:
        """Seeds the choice of actions. torch's global generator is left alone."""
        self._rng = np.random.default_rng(seed)

    def get_initial_state(self, batch_size: int) -> Nest:
        return map_tensors(to_numpy, self._network.initial_state(batch_size))

    def compute_actions(
        self, obs: Nest, state: Nest = (), *, explore: bool = True, action_mask: Array | None = None
    ) -> PolicyOutput:
        """Samples actions, or with `explore=False` takes the likeliest. The module runs in evaluation mode."""
        network = self._network
        rows = len(obs if type(obs) is np.ndarray else nest.leaves(obs)[0])
        with torch.inference_mode():
            if not network.recurrent:
                state = ()
            elif state is None or not nest.leaves(state):
                raise OptionError("The module is recurrent, so it needs a state. Start from get_initial_state(n).")
            else:
                state = map_tensors(network.tensor, state)
            output, value, state = network.infer(map_tensors(network.tensor, obs), state, rows)
        plain = output.dtype is torch.float32 and output.is_cpu and not output.requires_grad
        logits = output.numpy() if plain else to_numpy(output).astype(np.float32, copy=False)
        actions, logp = self._distribution.choose(logits, action_mask, self._rng if explore else None)
        if not math.isfinite(sum(logp.tolist())):
            raise OptionError(
                f"{type(self.module).__name__}'s logits give no distribution: {logits[~np.isfinite(logp)][:1]}. "
                "Has training diverged, or does an observation hold NaN?"
            )
        extras = {"action_logp": logp}
        if value is not None:
            extras["vf_preds"] = to_numpy(value).astype(np.float32, copy=False).reshape(rows)
        if self._emit_logits:
            extras["logits"] = logits.copy()
        return PolicyOutput(actions, map_tensors(to_numpy, state) if network.recurrent else (), extras)

    def evaluate(self, batch: Mapping[str, Nest]) -> Evaluation:
        """Runs the module over a `SampleBatch` or its `time_major()`, as arrays or tensors, with gradients.

        A recurrent module starts from `initial_state`, and afresh at each episode's first row, as on the worker.
        """
        if isinstance(batch, SampleBatch):
            batch = batch.time_major()
        if not isinstance(batch, Mapping) or "final_index" not in batch:
            raise BatchError(
                "evaluate() takes a SampleBatch, or the dict from its time_major(). Of a MultiAgentBatch, pass one "
                "policy's part."
            )
        return evaluate(self._network, self._distribution, batch)

    def get_weights(self) -> dict[str, Array]:
        """A snapshot of the module's `state_dict()`, which later optimiser steps do not change."""
        return self._network.get_weights()

    def set_weights(self, weights: Nest) -> None:
        self._network.set_weights(weights)


def _build(module_class: object, kwargs: Config, seed: int | None) -> torch.nn.Module:
    if not (isinstance(module_class, type) and issubclass(module_class, torch.nn.Module)):
        raise OptionTypeError(f"module_class must be a subclass of torch.nn.Module, not {module_class!r}.")
    # Layers draw their first weights from torch's global generator, which is the user's.
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed % 2**64)
        try:
            return module_class(**kwargs)
        except TypeError as error:
            raise OptionTypeError(
                f"{module_class.__name__} cannot be made from module_kwargs={kwargs}: {error}"
            ) from error
