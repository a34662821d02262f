"""Compiles a module in the learner's process, and holds the result to the eager module."""

import copy
import hashlib
import io
import pickle
import textwrap
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces

from headrace.core import nest
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import require
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space, parts_of, structure_of
from headrace.policies.numpy.random_policy import RandomPolicy
from headrace.policies.torch.compiling.export import export
from headrace.policies.torch.compiling.onnx_network import Graph, OnnxNetwork, import_runtime
from headrace.policies.torch.distributions import own_names
from headrace.policies.torch.network import Network
from headrace.policies.torch.tensors import differing_rows, map_tensors, to_numpy

_EXPORT_ROWS = 3
# The exporter assumes at least two rows, so only a check with one row finds code that treats that size apart.
_CHECK_ROWS = (1, 2, 7)
_TOLERANCE = 1e-3
_LARGEST_EXAMPLE = 1e4
_GRAPHS_KEPT = 16
_EDGE_ROWS = 64
# Scaling the weights by this fraction changes a module's outputs about as much as rounding does.
_ROUNDING = 1e-5
_ROUNDING_TRIALS = 12
_USUAL_CAUSE = "The usual cause is a tie in topk or sort, which a small multiple of each entry's index breaks."
_CURE = 'Change the module, or drop "compile" from the config.'

# An export takes about a second, and a league's policies mostly differ in their weights alone.
_graphs: OrderedDict[bytes, Graph] = OrderedDict()
_lock = threading.Lock()


def compile_network(original: Network, observation_space: Space) -> Graph:
    with exporting(original, "compiled", _CURE) as network:
        return _checked_graph(network, observation_space)


@contextmanager
def exporting(original: Network, verb: str, cure: str = "") -> Iterator[Network]:
    """Yields a copy on the CPU, in evaluation mode. Any error in the block becomes a refusal that names the module.

    torch's global generator is left as it was.
    """
    import_runtime()
    require("onnxscript", "onnx")
    with _lock, torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            network = copy.deepcopy(original)
            network.modes.stay_in_evaluation()
            yield network
        except Exception as error:
            raise OptionError(f"{original.name} cannot be {verb}: {_reason(error)}\n{cure}".strip()) from error


class CompiledCheck:
    """Runs the graph and the module on a batch's observations, both with the module's present weights."""

    def __init__(self, original: Network, observation_space: Space) -> None:
        self._original = original
        self._structure = structure_of(observation_space)
        self._compiled = OnnxNetwork(compile_network(original, observation_space))
        # A copy on the CPU, since a GPU rounds otherwise, and the learner's layers must keep their modes.
        self._network = copy.deepcopy(original)
        self._network.modes.stay_in_evaluation()

    def check(self, batch: SampleBatch) -> None:
        """Raises an `OptionError` if they differ on any row."""
        weights = self._original.get_weights()
        self._network.set_weights(weights)
        self._compiled.set_weights(weights)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for obs, state in self._inputs(batch):
                rows = _differing_rows(self._network, self._compiled, obs, state)
                if len(rows):
                    raise OptionError(
                        f"{self._original.name} cannot be compiled: its graph gives other outputs than the module for "
                        f"{len(rows)} of {len(nest.leaves(obs)[0])} of the env's observations, such as "
                        f"{_shown(obs, rows[0])}. {_USUAL_CAUSE}\n{_CURE}"
                    )

    def _inputs(self, batch: SampleBatch) -> Iterator[tuple[Nest, Nest]]:
        """The real rows, each with the state that the module gives it: all at once, or else one step at a time."""
        network = self._network
        obs = nest.in_order(batch["obs"], self._structure)
        valid = np.asarray(batch["valid"], bool) if "valid" in batch else np.ones(batch.count, bool)
        if not network.recurrent:
            if valid.any():
                yield nest.take(obs, np.flatnonzero(valid)), ()
            return
        offsets = np.arange(batch.count + 1) if batch.offsets is None else batch.offsets
        firsts = offsets[:-1]
        lengths = np.diff(offsets)
        state = fresh = map_tensors(to_numpy, network.initial_state(len(firsts)))
        if batch.initial_state is not None:
            state = nest.map_leaves(lambda _, leaf: leaf, fresh, batch.initial_state)
        for step in range(lengths.max(initial=0)):
            goes_on = np.flatnonzero(lengths > step)
            firsts = firsts[goes_on]
            lengths = lengths[goes_on]
            rows = firsts + step
            fresh, state = nest.take((fresh, state), goes_on)
            state = nest.where(batch["t"][rows] == 0, fresh, state)
            real = np.flatnonzero(valid[rows])
            if len(real):
                yield nest.take(obs, rows[real]), nest.take(state, real)
            state = network.step_on_arrays(nest.take(obs, rows), state)[2]


def _checked_graph(network: Network, space: Space) -> Graph:
    obs, state = random_example(network, space, _EXPORT_ROWS, np.random.default_rng(0))
    key = _fingerprint(network, nest.map_leaves(lambda leaf: (leaf.shape, leaf.dtype.str), obs))
    check_is_a_function(network, obs, state)
    step = network.step(map_tensors(network.tensor, obs), map_tensors(network.tensor, state), _EXPORT_ROWS)
    if names := own_names(step.policy):
        raise OptionError(
            f"it returns the distribution {names[0]}, which only torch can draw from. Logits, Categorical, Bernoulli "
            "and Normal can be compiled."
        )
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


def random_example(network: Network, space: Space, rows: int, rng: np.random.Generator) -> tuple[Nest, Nest]:
    """Random observations, and the initial state."""

    def of_moderate_size(leaf: Array) -> Array:
        if leaf.dtype.kind not in "biuf":
            raise OptionError(
                f"its observations must be arrays of numbers, not from {space}. Encode or remove the other parts in a "
                "wrapper of the env, such as Gymnasium's FilterObservation."
            )
        if leaf.dtype.kind != "f":
            return leaf
        # Many Boxes have their dtype's limits for bounds, and such values would overflow.
        return np.where(abs(leaf) < _LARGEST_EXAMPLE, leaf, rng.normal(size=leaf.shape)).astype(leaf.dtype)

    sampler = RandomPolicy(space, space, {"seed": int(rng.integers(2**32))})
    obs = nest.map_leaves(of_moderate_size, sampler.compute_actions(np.zeros(rows)).actions)
    return obs, map_tensors(to_numpy, network.initial_state(rows))


def _edge_example(network: Network, space: Space, rng: np.random.Generator) -> Nest:
    """Observations from the space with what random numbers lack: zeros, equal values, and padding at the end."""
    # The fraction of each row's entries that are not padding. It is zero in the first row.
    kept = np.where(np.arange(_EDGE_ROWS) % 2, 1, np.linspace(0, 1, _EDGE_ROWS))

    def with_edges(part: Space, leaf: Nest) -> Nest:
        if (inner := parts_of(part)) is not None:
            made = {key: with_edges(each, leaf[key]) for key, each in inner}
            return made if isinstance(part, spaces.Dict) else tuple(made.values())
        if not isinstance(part, spaces.Box | spaces.MultiBinary):
            return leaf
        values = rng.integers(-2, 3, leaf.shape).reshape(_EDGE_ROWS, -1)
        values[np.arange(values.shape[1]) >= kept[:, None] * values.shape[1]] = 0
        low, high = (part.low, part.high) if isinstance(part, spaces.Box) else (0, 1)
        return np.clip(values.reshape(leaf.shape), low, high).astype(leaf.dtype)

    return with_edges(space, random_example(network, space, _EDGE_ROWS, rng)[0])


def check_is_a_function(network: Network, obs: Nest, state: Nest) -> None:
    """Refuses a module that remembers or draws anything: a graph has no memory, and no seed could reach its noise."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.module.modules()):
        raise OptionError("it holds TorchScript, which torch.export does not take. Pass the module unscripted.")
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in network.module.parameters()):
        raise OptionError("its parameters must be float32 or float64, not of half precision.")
    weights = network.get_weights()
    generator = torch.get_rng_state()
    first, second = (network.step_on_arrays(obs, state) for _ in range(2))
    if not torch.equal(generator, torch.get_rng_state()):
        raise OptionError("it draws random numbers in evaluation mode.")
    for name, array in network.get_weights().items():
        if not np.array_equal(array, weights[name], equal_nan=True):
            raise OptionError(f"it changes its own {name!r} as it acts.")
    if not _agree(first, second):
        raise OptionError("it gives two answers to one input. Keep what it remembers in its recurrent state.")


def _difference(network: Network, graph: Graph, space: Space) -> str | None:
    """Describes how the graph's outputs differ from the module's. None if they agree."""
    rng = np.random.default_rng(1)
    weights = network.get_weights()
    compiled = OnnxNetwork(graph)
    compiled.set_weights(weights)
    for rows in _CHECK_ROWS:
        if not _act_alike(network, compiled, space, rows, rng):
            return f"its graph gives other outputs or another initial state for a batch of {rows}."
    edge = _differing_edge(network, compiled, space, rng)
    if edge is not None:
        return f"its graph gives other outputs for observations with zeros or ties, such as {edge}. {_USUAL_CAUSE}"
    changed = {name: _perturbed(array, rng) for name, array in weights.items()}
    twin = copy.deepcopy(network)
    twin.set_weights(changed)
    compiled.set_weights(changed)
    if not _act_alike(twin, compiled, space, _CHECK_ROWS[-1], rng):
        return "its graph gives other outputs once the weights change. Does it keep something derived from them?"
    return None


def _act_alike(network: Network, compiled: OnnxNetwork, space: Space, rows: int, rng: np.random.Generator) -> bool:
    """Takes two steps, so that the second starts from a state that is not the initial one."""
    obs, state = random_example(network, space, rows, rng)
    expected = [state]
    found = [compiled.initial_state(rows)]
    for _ in range(2):
        expected.append(network.step_on_arrays(obs, state))
        found.append(compiled.step(obs, state))
        obs, _ = random_example(network, space, rows, rng)
        state = expected[-1][2]
    return _agree(expected, found)


def _differing_edge(network: Network, compiled: OnnxNetwork, space: Space, rng: np.random.Generator) -> str | None:
    """Shows an observation with zeros or ties that the module answers, and the graph answers otherwise."""
    obs = _edge_example(network, space, rng)
    state = map_tensors(to_numpy, network.initial_state(_EDGE_ROWS))
    try:
        logits = network.step_on_arrays(obs, state)[0]
    except (RuntimeError, IndexError):  # A module need not take all of its space, such as a negative index.
        return None
    answered = ~np.isnan(logits).any(1)
    rows = [row for row in _differing_rows(network, compiled, obs, state) if answered[row]]
    return _shown(obs, rows[0]) if rows else None


def _differing_rows(network: Network, compiled: OnnxNetwork, obs: Nest, state: Nest) -> Array:
    """The rows on which the two differ by more than rounding explains."""
    expected = network.step_on_arrays(obs, state)
    differs = differing_rows(expected, compiled.step(obs, state), _TOLERANCE)
    if differs.any():
        # At a near tie, rounding decides. There the module also differs from itself, on another machine or batch.
        rng = np.random.default_rng(2)
        weights = network.get_weights()
        twin = copy.deepcopy(network)
        for _ in range(_ROUNDING_TRIALS):
            twin.set_weights({name: _jittered(array, rng) for name, array in weights.items()})
            differs &= ~differing_rows(expected, twin.step_on_arrays(obs, state), _TOLERANCE)
    return np.flatnonzero(differs)


def _agree(expected: Nest, found: Nest) -> bool:
    pairs = zip(nest.leaves(expected), nest.leaves(found), strict=True)
    if any(ours is not None and ours.shape != theirs.shape for ours, theirs in pairs):
        return False
    return not differing_rows(expected, found, _TOLERANCE).any()


def _shown(obs: Nest, row: int) -> str:
    return textwrap.shorten(str(nest.map_leaves(lambda leaf: leaf[row].tolist(), obs))[:1000], 200)


def _jittered(array: Array, rng: np.random.Generator) -> Array:
    """Scales a weight by about 1. All entries get the same factor, so that exact ties remain."""
    if array.dtype.kind != "f":
        return array
    return np.asarray(array * rng.uniform(1 - _ROUNDING, 1 + _ROUNDING), array.dtype)


def _perturbed(array: Array, rng: np.random.Generator) -> Array:
    """Changes a weight a lot. Signs stay, as a variance needs, and so do whole numbers, which may be indices."""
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
    written = io.BytesIO()
    pickler = _WithoutWeights(written, network.module)
    try:
        pickler.dump((network.module, observations, repr(network.distribution.space)))
    except Exception:
        return None
    return hashlib.blake2s(written.getvalue()).digest()


def _reason(error: BaseException) -> str:
    """The first line of the root cause. The exporter's own messages run to pages, and stay in the traceback."""
    if isinstance(error, OptionError):
        return str(error)
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"
