"""Compiles a module in the learner's process, and holds the result to the eager module."""

import copy
import hashlib
import io
import pickle
import threading
from collections import OrderedDict
from types import FunctionType

import cloudpickle
import numpy as np
import torch

from headrace.core import nest
from headrace.core.checks import require
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.policies.onnx_network import Graph, OnnxNetwork, import_runtime
from headrace.policies.random_policy import RandomPolicy
from headrace.policies.spaces import Space
from headrace.policies.torch.export import export
from headrace.policies.torch.network import Network, map_tensors, to_numpy

_EXPORT_ROWS = 3
# The exporter takes a batch for at least two rows, so code that treats one apart shows only here.
_CHECK_ROWS = (1, 2, 7)
_TOLERANCE = 1e-3
_LARGEST_EXAMPLE = 1e4
_GRAPHS_KEPT = 16

# An export takes about a second, and a league's policies mostly differ in their weights alone.
_graphs: OrderedDict[bytes, Graph] = OrderedDict()
_lock = threading.Lock()


def compile_network(original: Network, observation_space: Space) -> Graph:
    """Works on a copy, and leaves torch's global generator as it was."""
    import_runtime()
    require("onnxscript", "onnx")
    with _lock, torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            network = copy.deepcopy(original)
            network.modes.stay_in_evaluation()
            return _checked_graph(network, observation_space)
        except Exception as error:
            raise OptionError(
                f"{original.name} cannot be compiled: {_reason(error)}\n"
                'Change the module, or drop "compile" from the config.'
            ) from error


def _checked_graph(network: Network, space: Space) -> Graph:
    obs, state = _example(network, space, _EXPORT_ROWS, np.random.default_rng(0))
    key = _fingerprint(network, nest.map_leaves(lambda leaf: (leaf.shape, leaf.dtype.str), obs))
    _check_is_a_function(network, obs, state)
    graph = _graphs.pop(key, None) if key else None
    if graph is None or _difference(network, graph, space):
        graph = export(network, obs, state)
        if difference := _difference(network, graph, space):
            raise OptionError(difference)
    if key:
        _graphs[key] = graph
    if len(_graphs) > _GRAPHS_KEPT:
        _graphs.popitem(last=False)
    return graph


def _example(network: Network, space: Space, rows: int, rng: np.random.Generator) -> tuple[Nest, Nest]:
    """Random observations, and the initial state."""

    def of_moderate_size(leaf: Array) -> Array:
        if leaf.dtype.kind not in "biuf":
            raise OptionError(f"its observations must be arrays of numbers, not from {space}.")
        if leaf.dtype.kind != "f":
            return leaf
        # Many a Box has the limits of its dtype for bounds.
        return np.where(abs(leaf) < _LARGEST_EXAMPLE, leaf, rng.normal(size=leaf.shape)).astype(leaf.dtype)

    sampler = RandomPolicy(space, space, {"seed": int(rng.integers(2**32))})
    obs = nest.map_leaves(of_moderate_size, sampler.compute_actions(np.zeros(rows)).actions)
    return obs, map_tensors(to_numpy, network.initial_state(rows))


def _eager(network: Network, obs: Nest, state: Nest) -> Nest:
    obs, state = map_tensors(network.tensor, (obs, state))
    outputs = network.step(obs, state, len(nest.leaves(obs)[0]))
    return map_tensors(lambda tensor: None if tensor is None else to_numpy(tensor), outputs)


def _check_is_a_function(network: Network, obs: Nest, state: Nest) -> None:
    """A graph has no memory, and no generator that a seed could reach."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.module.modules()):
        raise OptionError("it holds TorchScript, which torch.export does not take. Pass the module unscripted.")
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in network.module.parameters()):
        raise OptionError("its parameters must be float32 or float64, not of half precision.")
    weights, generator = network.get_weights(), torch.get_rng_state()
    first, second = (_eager(network, obs, state) for _ in range(2))
    if not torch.equal(generator, torch.get_rng_state()):
        raise OptionError("it draws random numbers in evaluation mode.")
    for name, array in network.get_weights().items():
        if not np.array_equal(array, weights[name], equal_nan=True):
            raise OptionError(f"it changes its own {name!r} as it acts.")
    if not _agree(first, second):
        raise OptionError("it gives two answers to one input. Keep what it remembers in its recurrent state.")


def _difference(network: Network, graph: Graph, space: Space) -> str | None:
    """Says where the graph and the module part ways, if they do."""
    rng, compiled = np.random.default_rng(1), OnnxNetwork(graph)
    compiled.set_weights(weights := network.get_weights())
    for rows in _CHECK_ROWS:
        if not _act_alike(network, compiled, space, rows, rng):
            return f"its graph gives other outputs or another initial state for a batch of {rows}."
    changed, twin = {name: _perturbed(array, rng) for name, array in weights.items()}, copy.deepcopy(network)
    twin.set_weights(changed)
    compiled.set_weights(changed)
    if not _act_alike(twin, compiled, space, _CHECK_ROWS[-1], rng):
        return "its graph gives other outputs once the weights change. Does it keep something derived from them?"
    return None


def _act_alike(network: Network, compiled: OnnxNetwork, space: Space, rows: int, rng: np.random.Generator) -> bool:
    """Takes two steps, so that the second starts from a state that is not the initial one."""
    obs, state = _example(network, space, rows, rng)
    expected, found = [state], [compiled.initial_state(rows)]
    for _ in range(2):
        expected.append(_eager(network, obs, state))
        found.append(compiled.step(obs, state))
        obs, state = _example(network, space, rows, rng)[0], expected[-1][2]
    return _agree(expected, found)


def _agree(expected: Nest, found: Nest) -> bool:
    for ours, theirs in zip(nest.leaves(expected), nest.leaves(found), strict=True):
        if ours is not None:
            # Rounding grows with an output's typical size. Masked logits are not typical.
            sizes = np.abs(ours[np.isfinite(ours)].astype(float))
            sizes = sizes[sizes < _LARGEST_EXAMPLE]
            slack = _TOLERANCE * max(float(sizes.mean()) if sizes.size else 0, 0.1)
            if ours.shape != theirs.shape or not np.allclose(theirs, ours, _TOLERANCE, slack, equal_nan=True):
                return False
    return True


def _perturbed(array: Array, rng: np.random.Generator) -> Array:
    """Keeps signs, as a variance needs. Whole numbers may be indices, so they stay."""
    if array.dtype.kind != "f":
        return array
    factors = rng.uniform(0.5, 1.5, array.shape)
    return np.where(array == 0, 0.01 * factors, array * factors).astype(array.dtype)


class _WithoutWeights(pickle.Pickler):
    """Writes a weight as its name, and a class or a function by its code where it has no name to import."""

    def __init__(self, file: io.BytesIO, module: torch.nn.Module) -> None:
        super().__init__(file)
        self._names = {id(tensor): name for name, tensor in module.state_dict(keep_vars=True).items()}

    def persistent_id(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return str(value.dtype), tuple(value.shape), self._names.get(id(value)) or to_numpy(value).tobytes()
        return cloudpickle.dumps(value) if isinstance(value, type | FunctionType) else None


def _fingerprint(network: Network, observations: object) -> bytes | None:
    """Covers all of a module but the values of its weights. One that cannot be pickled has none."""
    pickler = _WithoutWeights(written := io.BytesIO(), network.module)
    try:
        pickler.dump((network.module, observations))
    except Exception:
        return None
    return hashlib.blake2s(written.getvalue()).digest()


def _reason(error: BaseException) -> str:
    """The exporter's own messages run to pages, and stay in the traceback."""
    if isinstance(error, OptionError):
        return str(error)
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"
