"""The buffers in which a collector writes down a vector env's steps, and the columns that are read from them."""

from collections.abc import Collection, Mapping

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import INFO, NEW_MASK_KNOWN, TRANSITION, WEIGHTS_VERSION
from headrace.core.batch.next_masks import NEW_ACTION_MASK
from headrace.core.nest import Array, Nest
from headrace.workers.collect.acting import check_extras
from headrace.workers.collect.env_obs import UNCONNECTED
from headrace.workers.collect.vector.step_buffer import StepBuffer
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.vector.stepper import Stepper


class RolloutBuffer:
    """A tick is one step of the vector env, and a cell is one env's row of a tick, at `tick * num_envs + env`.

    `examples` has one tick of each buffer that only the collector knows: "obs", "state", and any others.
    """

    def __init__(
        self, stepper: Stepper, info: InfoColumns, examples: Mapping[str, Nest], ticks: int, has_connectors: bool
    ) -> None:
        self.ticks = ticks
        self._width = stepper.num_envs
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
        loose = {"state", "action_mask", "final_masks"}
        if has_connectors:  # A connector need not keep to the space that it declares.
            loose |= {"obs", "finals"}
        self.buffers = {
            name: StepBuffer(name, example, ticks, self._width, name not in loose) for name, example in examples.items()
        }
        self.extras: dict[str, StepBuffer] = {}

    def open_for_policy(self, actions: Nest, extras: Mapping[str, Nest], taken: Collection[str] = ()) -> None:
        """Its first answer gives the form of these buffers. `taken` names more columns that no extra may have."""
        check_extras(extras, (INFO, *taken) if self._info.keys else taken)
        self.buffers["actions"] = StepBuffer("actions", actions, self.ticks, self._width, fixed=True)
        self.extras = {name: StepBuffer(name, value, self.ticks, self._width) for name, value in extras.items()}

    def forget_policy(self) -> None:
        """For a policy that is about to act in another way, and so may give other extras."""
        self.buffers.pop("actions", None)
        self.extras = {}

    def rewind(self, start: int, stop: int) -> None:
        """Moves those ticks to the front of buffers of `ticks`."""
        for buffer in (*self.buffers.values(), *self.extras.values()):
            buffer.rewind(start, stop, self.ticks)

    def columns(self, cells: Array) -> tuple[dict[str, Nest], Array]:
        """All but the info and the rows' positions; and which of the rows end an episode."""
        buffers = self.buffers
        columns = {name: buffers[name].take(cells) for name in (*TRANSITION, "action_mask") if name in buffers}
        if "raw_obs" in buffers:
            columns[UNCONNECTED] = buffers["raw_obs"].take(cells), buffers["raw_successors"].take(cells)
        columns[WEIGHTS_VERSION] = buffers["versions"].take(cells)
        columns |= {name: buffer.take(cells) for name, buffer in self.extras.items()}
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
        """For a tick that ended episodes."""
        buffers = self.buffers
        ended = buffers["terminateds"].rows[tick] | buffers["truncateds"].rows[tick]
        buffers["final_masks"].write((tick, ended), stepper.final_masks, int(np.count_nonzero(ended)))
        if stepper.knows_final_mask is not None:
            buffers["knows_final_mask"].rows[tick] = stepper.knows_final_mask
