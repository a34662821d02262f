"""TorchPolicy: acts with the user's `nn.Module`, and evaluates batches for the learner that trains it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.core import nest
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import flag, require, whole_number
from headrace.core.errors import BatchError, OptionError, OptionTypeError
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space, structure_of

# Before the imports below, so that a missing torch is reported with the extra that installs it.
if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

from headrace.policies.connectors.skip_check import refuse_skipping
from headrace.policies.numpy.distributions import nested_distribution_for
from headrace.policies.spec import Config, connectors_for, own_spec, without_device
from headrace.policies.torch.action_head import ActionHead
from headrace.policies.torch.agreement import AgreementCheck
from headrace.policies.torch.attributes import plain_values
from headrace.policies.torch.changed_layers import changed_since, code_of
from headrace.policies.torch.compiling.compiled_policy import CompiledFactory
from headrace.policies.torch.compiling.compiler import CompiledCheck, compile_network, random_example
from headrace.policies.torch.distributions import choose, own_names
from headrace.policies.torch.evaluation import BatchEvaluator, Evaluation
from headrace.policies.torch.modes import module_mode, refuse_traced_training
from headrace.policies.torch.network import Network
from headrace.policies.torch.tensors import as_array, map_tensors, to_numpy

# A subclass that overrides one of these cannot be exported, since only the module is.
_ACTING_METHODS = ("compute_actions", "get_initial_state", "get_weights", "set_weights", "get_state", "set_state")
_EXAMPLE_ROWS = 64


class TorchPolicy:
    """Acts with your `nn.Module` on the workers, and evaluates batches for the learner that trains it.

    A feed-forward module has `forward(obs) -> logits` or `-> (logits, value)`. A recurrent one has
    `initial_state(batch_size) -> state` and, for one step, `forward(obs, state) -> (logits, value, state)`.
    Every tensor has the batch as its first axis. A row of `logits` holds n numbers for `Discrete(n)`, `sum(nvec)`
    for `MultiDiscrete`, and for a `Box` the means followed by the logs of the standard deviations. `MultiBinary(n)`
    takes n log-odds, and a `Dict` or `Tuple` a dict or tuple with the logits of each part. In the place of logits the
    module may return a `torch.distributions.Distribution`. `value` is `[N]`, `[N, k]` or None. A dict of extras may
    come last, and its tensors become columns. A recurrent module may also have `forward_sequence(obs, state, firsts)`,
    which `evaluate` then calls once for all steps. A copy of the policy, such as a worker gets, is on the CPU.

    | Key of `config` | Meaning |
    |---|---|
    | `module_class`, `module_kwargs` | The policy builds `module_class(**module_kwargs)`, and can then be stored. |
    | `connectors` | A list of connectors. The module sees the spaces behind them. |
    | `device` | Moves the module there. It is not part of `policy_spec`. |
    | `weight_dtypes` | Casts the parameters and buffers that it names, as in `{"value.bias": "bfloat16"}`. |
    | `seed` | Seeds the choice of actions, and the first weights of a module that the policy builds. |
    | `explore` | The default of `local_policy_inference` and `compute_batch_actions`. |
    | `module_mode` | For dropout, batch norm and noisy layers. `"eval"` and `"train"` act and learn in that mode. |
    | | `"mixed"` acts in evaluation mode, and learns in the mode that you set. |
    | `emit_logits` | True adds the extra `logits`. |
    | `compile` | True makes a stream's workers act through ONNX Runtime, so that they need not import torch. |

    Args:
        observation_space: The env's own.
        action_space: The env's own. Behind the connectors it must be Discrete, MultiDiscrete, MultiBinary, a Box of
            floats, or Dicts and Tuples of them.
        config: The keys above. Others are ignored.
        module: A module to wrap, in the place of `module_class`. It is not copied, so your optimiser trains it.

    Raises:
        OptionError: If both or neither of `module` and `module_class` are given, or a space or device cannot be used.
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
        spec = without_device(own_spec(self, observation_space, action_space, config))
        self.policy_spec = spec if module is None else None
        self.default_explore = config.get("explore", True)  # A policy that wraps a module has no spec to hold this.
        self.connectors, self.observation_space, self.action_space = connectors_for(spec)
        distribution = nested_distribution_for(self.action_space, "TorchPolicy")
        emit_logits = flag("emit_logits", config.get("emit_logits", False))
        self._compile = flag("compile", config.get("compile", False))
        self._mode = module_mode(config.get("module_mode"))
        if self._compile and self._mode == "train":
            raise OptionError('A compiled module acts in evaluation mode. Drop "compile", or module_mode="train".')
        seed = None if config.get("seed") is None else whole_number("seed", config["seed"], minimum=0)
        if module is None:
            module = _build(config["module_class"], config.get("module_kwargs") or {}, seed)
        if not isinstance(module, torch.nn.Module):
            raise OptionTypeError(f"module must be an instance of torch.nn.Module, not {module!r}.")
        device = config.get("device")
        if device is not None:
            try:
                module.to(torch.empty(0, device=device).device)
            except (RuntimeError, AssertionError, TypeError, ImportError) as error:
                raise OptionError(f"device={device!r} cannot be used: {error}") from error
        refuse_traced_training(module)
        self._dtypes_as_built = _dtypes(module)
        self.values_as_built = plain_values(module)  # A saved state holds the values that have changed since.
        self._code_as_built = code_of(module)
        _cast(module, config.get("weight_dtypes") or {})
        self._network = Network(module, distribution)
        self._head = ActionHead(self._network.name, distribution, emit_logits, seed)
        self._agreement = AgreementCheck() if self._mode in (None, "eval") else None

    @property
    def module(self) -> torch.nn.Module:
        """The module that was given or built. Give its `parameters()` to your optimiser."""
        return self._network.module

    def seed(self, seed: int | None) -> None:
        """Seeds the choice of actions. torch's global generator is left alone."""
        self._head.seed(seed)

    def get_initial_state(self, batch_size: int) -> Nest:
        """The module's `initial_state(batch_size)` as NumPy arrays, or `()` if it is feed-forward."""
        return map_tensors(to_numpy, self._network.initial_state(batch_size))

    def compute_actions(
        self, obs: Nest, state: Nest = (), *, explore: bool = True, action_mask: Nest = None, preprocessed: bool = False
    ) -> PolicyOutput:
        """Chooses an action for each of N rows. The module runs without gradients.

        It is in evaluation mode, unless it explores with `module_mode="train"`.

        Args:
            obs: The observations. Connectors do not run here: with any, use `compute_batch_actions`.
            state: For a recurrent module, what `get_initial_state` or the last call returned.
            explore: True samples, and False takes the likeliest action.
            action_mask: Booleans, true where a choice is allowed, and nested as the actions are.
            preprocessed: True says that `obs` has been through the policy's connectors, as a batch's has. A call that
                might skip them is refused without it.

        Returns:
            `(actions, state, extras)` as NumPy arrays. A Box's actions are not clipped. The extras are float32:
                `action_logp`, `[N]`; `vf_preds`, `[N]` or `[N, k]`, if the module gives a value; and `logits`, before
                any mask, with `emit_logits`. The module's own extras follow, in their own dtypes.

        Raises:
            OptionError: If the module's outputs have the wrong shape, or hold NaN.
        """
        if self.connectors is not None and not preprocessed:
            refuse_skipping(self, self.connectors, obs)
        network = self._network
        rows = len(obs if type(obs) is np.ndarray else nest.leaves(obs)[0])
        if not network.recurrent:
            state = ()
        elif state is None or not nest.leaves(state):
            raise OptionError("The module is recurrent, so it needs a state. Start from get_initial_state(n).")
        else:
            state = map_tensors(network.tensor, state)
        obs = map_tensors(network.tensor, obs)
        if self._mode == "train" and explore:
            return network.infer_in_training(self._head.draw_seed(), self._act, obs, state, rows, explore, action_mask)
        return network.infer(self._act, obs, state, rows, explore, action_mask)

    def _act(self, obs: Nest, state: Nest, rows: int, explore: bool, mask: Nest) -> PolicyOutput:
        """It runs in the module's acting mode, since a distribution may call layers as it draws."""
        network = self._network
        policy, value, state, extras = network.step(obs, state, rows, network.inner)
        values = None if value is None else to_numpy(value)
        state = map_tensors(to_numpy, state) if network.recurrent else ()
        if extras:
            extras = map_tensors(to_numpy, extras)
        if not isinstance(policy, torch.Tensor):
            actions, logp = self._choose_from_own(policy, explore, mask)
            return PolicyOutput(actions, state, self._head.extras(logp, values, extras))
        is_plain = policy.dtype is torch.float32 and policy.is_cpu and not policy.requires_grad
        return self._head.act(policy.numpy() if is_plain else to_numpy(policy), values, state, extras, explore, mask)

    def _choose_from_own(self, policy: Nest, explore: bool, mask: Nest) -> tuple[Nest, Array]:
        head = self._head
        if head.emit_logits:
            raise OptionError(
                f"{head.module_name} returns {own_names(policy)}, which have no logits for emit_logits. Return the "
                "parameters that you need among the module's extras."
            )
        actions, logp = choose(head.distribution, policy, mask, head.rng if explore else None)
        # A density may be infinite at its mode, as a Beta's can be.
        is_wrong = ~np.isfinite(logp) if explore else np.isnan(logp)
        if is_wrong.any():
            raise OptionError(
                f"{head.module_name}'s {own_names(policy)} gave an action a log-probability of {logp[is_wrong][0]}. "
                "Has training diverged, or does log_prob fail at the bounds of the actions?"
            )
        return actions, logp

    def evaluate(self, batch: Mapping[str, Nest], *, burn_in: int = 0) -> Evaluation:
        """Runs the module over a batch, with gradients, in the mode that it is in or that `module_mode` names.

        A recurrent module starts from the batch's `initial_state`, and afresh at each episode's first row, as on the
        worker. A feed-forward one also takes a flat batch, or a dict with `obs` and `actions`. An `action_mask` column
        is applied. Rows that are not `valid` reach no other row's results, and no gradient.

        Args:
            batch: A `SampleBatch`, or its `time_major()` or `padded()` as arrays or tensors.
            burn_in: So many first rows of each sequence only bring the state up to date. No gradient flows from or
                into them, but they stay in the results.

        Returns:
            A named tuple of tensors. `logp`, of the batch's actions, `entropy` and `values` are `[T, B]`. `logits`,
                before any mask, is `[T, B, width]`. `bootstrap_values`, `[B]`, and `final_values`, `[K]`, have no
                gradient, and are what `next_values` takes. Of a batch without unrolls, such as one of whole episodes,
                `[N]` stands for `[T, B]`, and the last two are None; its `padded()` gives all of them. If the module
                gives no value, all three kinds of values are None; if it gives k, they have a last axis of k. The
                attribute `extras` holds the module's own.

        Raises:
            BatchError: If the batch lacks a column, or is flat where sequences are needed.
            OptionError: If the module computes otherwise here than when it acts, and `module_mode` does not allow that.
        """
        burn_in = whole_number("burn_in", burn_in, minimum=0)
        if isinstance(batch, SampleBatch) and batch.unroll_length:
            batch = batch.time_major()
        if not isinstance(batch, Mapping) or not ("final_index" in batch or {"obs", "actions"} <= batch.keys()):
            raise BatchError(
                "evaluate() takes a SampleBatch, the dict from its time_major() or padded(), or a flat batch with "
                "'obs' and 'actions'. Of a MultiAgentBatch, pass one policy's part."
            )
        offsets = None
        if isinstance(batch, SampleBatch) and batch.offsets is not None and (self._network.recurrent or burn_in):
            offsets = batch.offsets
            batch = batch.padded()
        self._network.modes.enter(self._mode)
        order = structure_of(self.observation_space)
        seen = {name: nest.in_order(batch.get(name), order) for name in ("obs", "bootstrap_obs", "final_obs")}
        view = {**batch, **seen}
        evaluator = BatchEvaluator(self._network, self._agreement)
        if offsets is not None:
            return evaluator.evaluate_in_order(view, offsets, burn_in)
        return evaluator.evaluate(view, burn_in)

    def get_weights(self) -> dict[str, Array]:
        """The module's `state_dict()` as new NumPy arrays, which optimiser steps leave alone. bfloat16 is float32."""
        return self._network.get_weights()

    def live_weights(self) -> Nest:
        """As `get_weights`, but the module's own memory and dtypes: for a broadcast, which copies them at once."""
        if self._overrides("get_weights") or self._overrides("set_weights"):
            return self.get_weights()
        if self._compile:  # Loading a tensor would import torch.
            return {name: as_array(tensor) for name, tensor in self._network.tensors().items()}
        return self._network.for_broadcast()

    def set_weights(self, weights: Nest) -> None:
        """Copies arrays or tensors, named as in `state_dict()`, into the module.

        The prefix that DDP or `torch.compile` gives the names may be there or not. Other names or shapes are an
        `OptionError`, and change nothing.
        """
        self._network.set_weights(weights)

    def weight_dtypes(self) -> dict[str, str]:
        """The dtype's name for each parameter and buffer that was cast after the module was built, for its spec."""
        return {name: now for name, now in _dtypes(self.module).items() if self._dtypes_as_built.get(name, now) != now}

    def changed_layers(self) -> list[str]:
        """The names of the layers that were added, removed, replaced or hooked after the module was built."""
        return changed_since(self.module, self._code_as_built)

    def example_outputs(self) -> list[Array]:
        """The module's outputs, but for its state, after two steps on random observations that are always the same."""
        network = self._network
        obs, state = random_example(network, self.observation_space, _EXAMPLE_ROWS, np.random.default_rng(0))
        for _ in range(2):
            policy, value, state, extras = network.infer(network.step_on_arrays, obs, state)
        return [array for array in nest.leaves((policy, value, extras)) if array is not None]

    @property
    def compiles(self) -> bool:
        """Internal: whether its config asks for `compile`."""
        return self._compile

    def compiled_factory(self) -> CompiledFactory | None:
        """Exports the module as it is now, and checks the graph against it. None without `compile` in the config.

        A stream calls this as it starts. A module that cannot be compiled is an `OptionError` that says why.
        """
        if not self._compile:
            return None
        network = self.exportable_network("compiled")
        return CompiledFactory(compile_network(network, self.observation_space), self._head, self.connectors)

    def exportable_network(self, verb: str) -> Network:
        """For compiling and `export_onnx`. `verb` says which, in the refusal of a subclass with its own acting."""
        for name in _ACTING_METHODS:
            if self._overrides(name):
                raise OptionError(
                    f"{type(self).__name__} cannot be {verb}: it has its own {name}(), and only the module is "
                    "exported. Move that code into the module."
                )
        return self._network

    def compiled_check(self) -> CompiledCheck | None:
        """What a stream uses to hold compiled acting to the module on real observations. None without `compile`."""
        return CompiledCheck(self._network, self.observation_space) if self._compile else None

    def _overrides(self, method: str) -> bool:
        return method in vars(self) or getattr(type(self), method, None) is not getattr(TorchPolicy, method, None)


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _dtypes(module: torch.nn.Module) -> dict[str, str]:
    return {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in _tensors(module).items()}


def _cast(module: torch.nn.Module, dtypes: Mapping[str, str]) -> None:
    tensors = _tensors(module)
    for name, wanted in dtypes.items():
        dtype = vars(torch).get(wanted)
        if name not in tensors or not isinstance(dtype, torch.dtype):
            raise OptionError(f"weight_dtypes maps {name!r} to {wanted!r}, but needs a weight's name and a dtype's.")
        tensors[name].data = tensors[name].data.to(dtype)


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
