"""Exports a module as an ONNX graph. Its weights are traced as inputs, so that the exporter cannot fold them in."""

import logging
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.policies.torch.compiling.onnx_network import Graph, GraphInput
from headrace.policies.torch.compiling.operators import with_exact_operators
from headrace.policies.torch.network import Network
from headrace.policies.torch.tensors import map_tensors, to_numpy

if TYPE_CHECKING:
    import onnx

_TORCH = os.path.dirname(torch.__file__) + os.sep
# ONNX Runtime is much faster at these, and at large products, if their weights are constants that it can lay out.
_PREPARED_OPS = {"Conv", "ConvTranspose", "LSTM", "GRU", "RNN"}
# Constant weights need a new session at each broadcast. Below this size that costs more than the constants gain.
_LARGE_BYTES = 1 << 18


class _Flat(torch.nn.Module):
    """From the leaves of `(obs, state)` to those of the logits, value, next state, extras and initial state."""

    def __init__(self, network: Network, example: Nest) -> None:
        super().__init__()
        self.module = network.module
        self.network = network
        self.initial_state = getattr(network.inner, "initial_state", None)
        self.positions = leaf_positions(example)

    def forward(self, leaves: list[Tensor]) -> list[Tensor]:
        obs, state = fill(self.positions, leaves)
        logits, value, state, extras = self.network.step(obs, state, leaves[0].shape[0])
        initial = self.initial_state(1) if self.initial_state else ()
        return [logits, *([] if value is None else [value]), *nest.leaves((state, extras, initial))]


def leaf_positions(example: Nest) -> Nest:
    """The nest with each leaf's number in `nest.leaves` in its place, for `fill`.

    `nest.unflatten` would sort a dict's keys and make a named tuple plain, and a module may rely on both.
    """
    positions = {id(leaf): position for position, leaf in enumerate(nest.leaves(example))}
    return nest.map_leaves(lambda leaf: positions[id(leaf)], example)


def fill(positions: Nest, leaves: list[Tensor]) -> Nest:
    """As `nest.map_leaves`, in Python that the tracer can follow. It clones, since a module may work in place."""
    if isinstance(positions, int):
        return leaves[positions].clone()
    if isinstance(positions, dict):
        return {key: fill(part, leaves) for key, part in positions.items()}
    parts = [fill(part, leaves) for part in positions]
    return type(positions)(parts) if type(positions) in (list, tuple) else type(positions)(*parts)


class _Pure(torch.nn.Module):
    """Takes the named weights of `flat` as an argument."""

    def __init__(self, flat: _Flat, names: list[str]) -> None:
        super().__init__()
        self.flat = flat
        self.names = names

    def forward(self, leaves: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self.names, weights, strict=True))
        outputs: list[Tensor] = torch.func.functional_call(self.flat, given, (leaves,))
        return outputs


def export(network: Network, obs: Nest, state: Nest) -> Graph:
    """`obs` and `state` are an example of several rows. The module must be in evaluation mode, on the CPU."""
    example = map_tensors(network.tensor, (obs, state))
    leaves, structure = nest.flatten(example)
    inputs = [
        GraphInput(_input_name(*path), path, to_numpy(leaf[:1]))
        for path, leaf in zip(nest.paths(structure), leaves, strict=True)
    ]
    flat = _Flat(network, example)
    attributes = {id(tensor): name for name, tensor in (*flat.named_parameters(), *flat.named_buffers())}
    weights = network.module.state_dict(keep_vars=True)
    # Of tied weights the last name counts, as in `load_state_dict`.
    names = {attributes[id(tensor)]: name for name, tensor in weights.items() if id(tensor) in attributes}
    aliases = {f"weight {name}": name for name in names.values()}

    rows = len(leaves[0])
    step = network.step(map_tensors(network.tensor, obs), map_tensors(network.tensor, state), rows)
    has_value = step.value is not None
    extra_leaves, extras_structure = nest.flatten(step.extras)
    state_leaves, state_structure = nest.flatten(state)
    step_outputs = ["logits", *(["value"] if has_value else []), *(f"next {i}" for i in range(len(state_leaves)))]
    step_outputs += [f"extra {i}" for i in range(len(extra_leaves))]
    initial_outputs = [f"initial {i}" for i in range(len(state_leaves))]
    pure = _Pure(flat, list(names))
    program = trace(pure, leaves, [weights[name].detach().clone() for name in names.values()])
    _refuse_frozen_weights(program, weights)
    model = to_onnx(program, [*(each.name for each in inputs), *aliases], step_outputs + initial_outputs)
    is_large = sum(weights[name].nbytes for name in names.values()) >= _LARGE_BYTES
    prepared = is_large or any(node.op_type in _PREPARED_OPS for node in model.graph.node)
    built_in = _build_in(model.graph, set(aliases)) if prepared else []
    return Graph(
        module_name=network.name,
        model=model.SerializeToString(),
        inputs=inputs,
        weight_types={name: (array.shape, array.dtype) for name, array in network.get_weights().items()},
        fed={alias: name for alias, name in aliases.items() if alias not in built_in},
        built_in={alias: aliases[alias] for alias in built_in},
        step_outputs=step_outputs,
        has_value=has_value,
        initial_outputs=initial_outputs,
        state_structure=state_structure,
        extras_structure=extras_structure,
    )


def _input_name(position: nest.Key, *keys: nest.Key) -> str:
    return ("state" if position else "obs") + "".join(f"[{key!r}]" for key in keys)


def trace(module: torch.nn.Module, leaves: list[Tensor], weights: list[Tensor]) -> torch.export.ExportedProgram:
    """Traces `module(leaves, weights)` for any number of rows in the leaves.

    `torch.export` raises where the code branches on a tensor's values or on the batch's size.
    """
    rows = torch.export.Dim("rows")
    shapes = ([{0: rows}] * len(leaves), [None] * len(weights))
    with _quietly(), _without_validation():
        try:
            return torch.export.export(module, (leaves, weights), dynamic_shapes=shapes, strict=False)
        except Exception as error:
            # torch keeps the classes of these errors in modules that are private or experimental.
            if "data-dependent" in str(error):
                raise OptionError(f"it branches on the values of a tensor{_place(error)}. Use torch.where.") from error
            if "Constraints violated" not in str(error):
                raise
        try:  # `len(tensor)` fixes the batch's size, unless the tracer reads the bytecode.
            return torch.export.export(module, (leaves, weights), dynamic_shapes=shapes, strict=True)
        except Exception as error:
            raise OptionError("it depends on the size of the batch. For len(x), write x.shape[0].") from error


def to_onnx(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> "onnx.ModelProto":
    with _quietly():
        converted = torch.onnx.export(
            with_exact_operators(program), input_names=inputs, output_names=outputs, dynamo=True, verbose=False
        )
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # Stack traces, which are most of the model's size.
    return model


@contextmanager
def _without_validation() -> Iterator[None]:
    """By default a distribution checks its arguments, which is a branch on a tensor's values."""
    base = torch.distributions.Distribution
    saved = base._validate_args  # noqa: SLF001 (torch has no public way to ask)
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(saved)


def _place(error: Exception) -> str:
    """The last line that ran outside torch."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_TORCH)]
    return f" at {frames[-1].filename}:{frames[-1].lineno}"


def _refuse_frozen_weights(program: torch.export.ExportedProgram, weights: dict[str, Tensor]) -> None:
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in weights.items() if tensor.numel()}
    for constant in program.constants.values():
        if isinstance(constant, Tensor) and (name := owners.get(constant.untyped_storage().data_ptr())):
            raise OptionError(f"it reads weight {name!r} through a second reference, which new weights would miss.")


def _build_in(graph: "onnx.GraphProto", weights: set[str]) -> list[str]:
    """Turns the weights that are read into placeholders for constants, which each session fills. Returns them."""
    read = {name for node in graph.node for name in node.input}
    chosen = [each for each in graph.input if each.name in weights & read]
    for each in chosen:
        kind = each.type.tensor_type
        shape = [dim.dim_value for dim in kind.shape.dim]
        placeholder = graph.initializer.add(name=each.name, data_type=kind.elem_type, dims=shape)
        placeholder.data_location = placeholder.EXTERNAL
        placeholder.external_data.add(key="location", value="session")
        graph.input.remove(each)
    return [each.name for each in chosen]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of every library that it could support."""
    with warnings.catch_warnings(), ExitStack() as restore:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir", "onnxscript")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
