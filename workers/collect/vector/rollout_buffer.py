"""The buffers in which a collector writes down a vector env's steps, and the columns that are read from them."""

from collections.abc import Mapping

import numpy as np
from numpy import ndarray

from headrace.core import nest
from headrace.core.batch.columns import NEW_MASK_KNOWN, TRANSITION, WEIGHTS_VERSION
from headrace.core.batch.next_masks import NEW_ACTION_MASK
from headrace.core.nest import Array, Nest
from headrace.workers.collect.acting import check_extras
from headrace.workers.collect.column_type import ColumnType
from headrace.workers.collect.env_obs import UNCONNECTED
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.vector.stepper import Stepper


class StepBuffer:
    """One column, as a nest of `[ticks, envs, ...]` arrays. `rows[tick] = value` never cuts or broadcasts a value.

    `fixed` says that all values are known to have the first one's shape and, unless they are strings, its dtype.
    """

    def __init__(self, name: str, example: Nest, ticks: int, num_envs: int, fixed: bool = False) -> None:
        column_type = ColumnType(name, example, num_envs)
        self._column_type = column_type
        self._width = num_envs
        self._is_plain = fixed and column_type.spec.structure is None and column_type.spec.dtypes[0].kind != "U"
        # Zeros, since widening converts the cells that were never written too.
        self._hold(column_type.spec.zeros(ticks, num_envs))

    def _hold(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self._cells = [array.reshape(len(array) * self._width, *array.shape[2:]) for array in arrays]
        self._usual = (arrays[0].dtype, arrays[0].shape[1:]) if self._column_type.spec.structure is None else None
        # For a plain array the write then costs no Python call.
        self.rows: Nest = arrays[0] if self._is_plain else self

    def __setitem__(self, tick: int, value: Nest) -> None:
        if type(value) is ndarray and (value.dtype, value.shape) == self._usual:
            self._arrays[0][tick] = value
        else:
            self.write(tick, value, self._width)

    def write(self, index: int | tuple[int, Array], value: Nest, rows: int) -> None:
        if self._is_plain:
            self._arrays[0][index] = value
            return
        leaves = self._column_type.admit(value, rows)
        dtypes = self._column_type.spec.dtypes
        if tuple([array.dtype for array in self._arrays]) != dtypes:
            self._hold([a.astype(dtype, copy=False) for a, dtype in zip(self._arrays, dtypes, strict=True)])
        for array, leaf in zip(self._arrays, leaves, strict=True):
            array[index] = leaf

    def take(self, cells: Array) -> Nest:
        """The rows at `tick * num_envs + env`."""
        if self._column_type.spec.structure is None:
            return self._cells[0].take(cells, 0)
        return nest.unflatten(self._column_type.spec.structure, [array.take(cells, 0) for array in self._cells])

    def rewind(self, start: int, stop: int, ticks: int) -> None:
        """Moves the ticks from `start` to `stop` to the front of a buffer of `ticks`."""
        olds = self._arrays
        if olds and len(olds[0]) != ticks:
            self._hold([np.zeros((ticks, *old.shape[1:]), old.dtype) for old in olds])
        for old, new in zip(olds, self._arrays, strict=True):
            new[: stop - start] = old[start:stop]


class RolloutBuffer:
    """A tick is one step of the vector env, and a cell is one env's row of a tick, at `tick * num_envs + env`.

    It makes a `StepBuffer` from each example, which is one tick's value. The collector gives the `examples` that only
    it knows, such as "obs" and "state", and writes to the buffers in its step loop.
    """

    def __init__(
        self,
        stepper: Stepper,
        config: WorkerConfig,
        info: InfoColumns,
        examples: Mapping[str, Nest],
        ticks: int,
        has_connectors: bool,
    ) -> None:
        self.ticks = ticks
        self._width = stepper.num_envs
        self._config = config
        self._info = info
        flags = np.zeros(self._width, bool)
        examples = dict(examples, rewards=flags.astype(np.float32), versions=flags.astype(np.int64))
        examples |= {"terminateds": flags, "truncateds": flags}
        if stepper.mask is not None:
            examples["action_mask"] = examples["final_masks"] = stepper.mask
        if stepper.knows_final_mask is not None:
            examples["knows_final_mask"] = flags
        for key in info.keys:
            examples[key.name] = key.gaps(self._width)
        changeable = {"state", "action_mask", "final_masks"}
        if has_connectors:  # A connector need not keep to the space that it declares.
            changeable |= {"obs", "finals"}
        self.buffers: dict[str, StepBuffer] = {}
        for name, example in examples.items():
            self.buffers[name] = StepBuffer(name, example, ticks, self._width, fixed=name not in changeable)
        self._extras: dict[str, StepBuffer] = {}

    def note_outputs(self, tick: int, actions: Nest, extras: Mapping[str, Nest]) -> None:
        if "actions" not in self.buffers:
            self._open_for_policy(actions, extras)
        self.buffers["actions"].rows[tick] = actions
        if self._extras or extras:
            if extras.keys() != self._extras.keys():
                check_extras(extras, self._config.optional_columns(), earlier=self._extras)
            for name, buffer in self._extras.items():
                buffer.rows[tick] = extras[name]

    def _open_for_policy(self, actions: Nest, extras: Mapping[str, Nest]) -> None:
        """Makes the buffers for the policy's outputs from its first answer."""
        check_extras(extras, self._config.optional_columns())
        self.buffers["actions"] = StepBuffer("actions", actions, self.ticks, self._width, fixed=True)
        self._extras = {name: StepBuffer(name, value, self.ticks, self._width) for name, value in extras.items()}

    def forget_policy(self) -> None:
        """Drops the buffers of the policy's outputs, since a policy that acts in another mode may give other extras."""
        self.buffers.pop("actions", None)
        self._extras = {}

    def rewind(self, start: int, stop: int) -> None:
        """Moves those ticks to the front of buffers of `ticks`."""
        for buffer in (*self.buffers.values(), *self._extras.values()):
            buffer.rewind(start, stop, self.ticks)

    def columns(self, cells: Array) -> tuple[dict[str, Nest], Array]:
        """Returns the cells' columns, except `info`, `eps_id` and `t`, and whether each cell ends an episode."""
        buffers = self.buffers
        columns = {name: buffers[name].take(cells) for name in (*TRANSITION, "action_mask") if name in buffers}
        if "raw_obs" in buffers:
            columns[UNCONNECTED] = buffers["raw_obs"].take(cells), buffers["raw_successors"].take(cells)
        columns[WEIGHTS_VERSION] = buffers["versions"].take(cells)
        columns |= {name: buffer.take(cells) for name, buffer in self._extras.items()}
        ends = columns["terminateds"] | columns["truncateds"]
        if "action_mask" in buffers:
            following = buffers["action_mask"].take(cells + self._width)
            columns[NEW_ACTION_MASK] = nest.where(ends, buffers["final_masks"].take(cells), following)
        if "knows_final_mask" in buffers:
            columns[NEW_MASK_KNOWN] = ~ends | buffers["knows_final_mask"].take(cells)
        return columns, ends

    def info(self, cells: Array) -> dict[str, Nest]:
        return self._info.nested([self.buffers[key.name].take(cells) for key in self._info.keys])

    def note_final_masks(self, tick: int, stepper: Stepper) -> None:
        """Call it after a tick that ended episodes."""
        buffers = self.buffers
        ended = buffers["terminateds"].rows[tick] | buffers["truncateds"].rows[tick]
        buffers["final_masks"].write((tick, ended), stepper.final_masks, int(np.count_nonzero(ended)))
        if stepper.knows_final_mask is not None:
            buffers["knows_final_mask"].rows[tick] = stepper.knows_final_mask
