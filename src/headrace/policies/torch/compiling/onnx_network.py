"""Runs an exported module through ONNX Runtime, on weights that keep changing. It needs no torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.checks import require
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Key, Nest, Structure
from headrace.policies.calling import as_numpy, check_weights
from headrace.policies.state import is_tensor

_MOST_BOUND_CALLS = 32


class GraphInput(NamedTuple):
    name: str
    path: tuple[Key, ...]
    """Where it is in the pair `(obs, state)`."""
    example: Array
    """One row, in the dtype that the graph takes."""


@dataclass(frozen=True)
class Graph:
    """An ONNX model that holds no weight, and how to call it. `fed` and `built_in` map its names to the weights'."""

    module_name: str
    model: bytes
    inputs: list[GraphInput]
    weight_types: Mapping[str, tuple[tuple[int, ...], np.dtype[np.generic]]]
    fed: Mapping[str, str]
    """The weights that are inputs of every call. Replacing them costs nothing."""
    built_in: Mapping[str, str]
    """The weights that are constants, which ONNX Runtime can lay out. Replacing them needs a new session."""
    step_outputs: list[str]
    """The logits, the value if there is one, and the leaves of the next state and of the extras."""
    has_value: bool
    initial_outputs: list[str]
    """The leaves of one row of initial state."""
    state_structure: Structure
    extras_structure: Structure


class _BoundCall:
    """A step for one batch size, on memory that the session knows. That halves the time of a small network."""

    def __init__(
        self, session: Any, graph: Graph, fed: Mapping[str, Array], inputs: list[Array], outputs: list[Array]
    ) -> None:
        """The arrays of `fed` are bound as they are, so new weights are written into them. The rest are copied."""
        self._session = session
        self._binding = session.io_binding()
        self._inputs = [array.copy() for array in inputs]
        self._outputs = [array.copy() for array in outputs]
        share = import_runtime().OrtValue.ortvalue_from_numpy
        for name, array in (*fed.items(), *zip([each.name for each in graph.inputs], self._inputs, strict=True)):
            self._binding.bind_ortvalue_input(name, share(array))
        for name, array in zip(graph.step_outputs, self._outputs, strict=True):
            self._binding.bind_ortvalue_output(name, share(array))

    def __call__(self, inputs: list[Array]) -> list[Array]:
        for own, array in zip(self._inputs, inputs, strict=True):
            own[...] = array
        self._session.run_with_iobinding(self._binding)
        return [array.copy() for array in self._outputs]


class OnnxNetwork:
    """The counterpart of `torch.network.Network`. It makes a session when it first needs one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weights: dict[str, Array] = {}
        self._session: Any = None
        self._bound: dict[tuple[int, ...], _BoundCall] = {}
        self._initial_row: list[Array] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_session": None, "_bound": {}}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        self._weights = self.get_weights()  # Arrays that come through Ray are read-only.

    def get_weights(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self._weights.items()}

    def set_weights(self, weights: Nest) -> None:
        graph = self._graph
        check_weights(graph.module_name, weights, {name: shape for name, (shape, _) in graph.weight_types.items()})
        copies = {}
        for name, (_, dtype) in graph.weight_types.items():
            value = as_numpy(weights[name]) if is_tensor(weights[name]) else weights[name]
            try:
                copies[name] = np.array(value, dtype, order="C")
            except (TypeError, ValueError) as error:
                raise OptionError(f"Weight {name!r} is not an array of numbers: {error}") from error
        self._initial_row = None
        if self._bound:
            for name, array in copies.items():
                self._weights[name][...] = array
            return
        if graph.built_in:
            self._session = None
        self._weights = copies

    def initial_state(self, rows: int) -> Nest:
        """The graph computes it, since it may depend on the weights."""
        graph = self._graph
        if not graph.initial_outputs:
            return ()
        if self._initial_row is None:
            self._initial_row = self._run(graph.initial_outputs, [each.example for each in graph.inputs])
        return nest.unflatten(graph.state_structure, [leaf.repeat(rows, axis=0) for leaf in self._initial_row])

    def step(self, obs: Nest, state: Nest) -> tuple[Array, Array | None, Nest, Nest]:
        """Returns logits, values or None, the next state, and the module's extras."""
        graph = self._graph
        inputs = [self._read(each, obs, state) for each in graph.inputs]
        rows = tuple(map(len, inputs))
        bound = self._bound.get(rows)
        if bound:
            outputs = bound(inputs)
        else:
            outputs = self._run(graph.step_outputs, inputs)
            if not graph.built_in and len(self._bound) < _MOST_BOUND_CALLS:
                self._bound[rows] = _BoundCall(self._session, graph, self._fed(), inputs, outputs)
        logits, *rest = outputs
        value = rest.pop(0) if graph.has_value else None
        if not rest:
            return logits, value, (), {}
        state = nest.unflatten(graph.state_structure, rest)
        return logits, value, state, nest.unflatten(graph.extras_structure, rest[len(graph.initial_outputs) :])

    def _read(self, wanted: GraphInput, obs: Nest, state: Nest) -> Array:
        value: Nest = (obs, state)
        try:
            for key in wanted.path:
                value = value[key]
            array: Array = np.asarray(value).astype(wanted.example.dtype, casting="same_kind", copy=False)
            if not array.ndim or array.shape[1:] != wanted.example.shape[1:]:
                raise ValueError(f"it has shape {list(array.shape)}")
        except (LookupError, TypeError, ValueError) as error:
            raise OptionError(
                f"{self._graph.module_name} was compiled for {wanted.name} with {wanted.example.dtype} rows of shape "
                f"{list(wanted.example.shape[1:])}, and got something else: {error!r}."
            ) from error
        return array

    def _fed(self) -> dict[str, Array]:
        return {alias: self._weights[name] for alias, name in self._graph.fed.items()}

    def _run(self, outputs: list[str], inputs: list[Array]) -> list[Array]:
        if self._session is None:
            if self._graph.weight_types and not self._weights:
                raise OptionError(f"The compiled {self._graph.module_name} has no weights yet. Call set_weights().")
            self._session = self._new_session()
        named = {each.name: array for each, array in zip(self._graph.inputs, inputs, strict=True)}
        arrays: list[Array] = self._session.run(outputs, self._fed() | named)
        return arrays

    def _new_session(self) -> Any:
        runtime = import_runtime()
        options = runtime.SessionOptions()
        # Headrace sets this for each actor, to the CPUs that it holds.
        threads = os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = int(threads) if threads.isdecimal() else 1
        options.log_severity_level = 3
        # For a small network, planning its memory costs more than allocating it.
        options.enable_mem_pattern = options.enable_cpu_mem_arena = bool(self._graph.built_in)
        constants = [
            runtime.OrtValue.ortvalue_from_numpy(self._weights[name]) for name in self._graph.built_in.values()
        ]
        options.add_external_initializers(list(self._graph.built_in), constants)
        return runtime.InferenceSession(self._graph.model, options, providers=["CPUExecutionProvider"])


def import_runtime() -> Any:
    # Its official builds report usage over the network, unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", "onnx")
