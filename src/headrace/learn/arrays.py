"""NumPy, torch and JAX behind the array API, and the few things that they need and the standard lacks.

Neither torch nor JAX is imported here: a caller who passes one of their arrays has imported it already.
"""

import sys
from typing import Any, Protocol, TypeAlias

import numpy as np
from array_api_compat import array_namespace, is_jax_array, is_torch_array
from numpy.typing import ArrayLike

from headrace.core.errors import BatchError


class Shaped(Protocol):
    """A NumPy array, a torch tensor or a JAX array."""

    @property
    def shape(self) -> tuple[int, ...]: ...


Numbers: TypeAlias = ArrayLike | Shaped
Native: TypeAlias = Any
"""An array of the library that was chosen at run time."""


def is_traced(value: object) -> bool:
    """Whether it stands for a value that is not known yet, as under `jax.jit`."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


class Arrays:
    """Brings inputs to one library, device and precision, without gradients.

    `values` decides all three, unless another input is a tensor or is traced: NumPy could not hold that input.
    """

    def __init__(self, values: Numbers, *others: object, several: bool = False) -> None:
        """With `several`, `values` may have a third axis."""
        leaders = (x for x in (values, *others) if is_torch_array(x) or is_traced(x))
        self._leader: Native = next(leaders, values if is_jax_array(values) else np.empty(0))
        self._jax = sys.modules["jax"] if is_jax_array(self._leader) else None
        self.xp: Any = array_namespace(self._leader)
        # Sums over time lose too much in half precision. JAX's result type is float32 unless it has 64 bits enabled.
        wide = "64" in str(getattr(values, "dtype", "float64"))
        self._float = self.xp.result_type(self.xp.float64 if wide else self.xp.float32)
        self.values = self.floats("values", values)
        if self.values.ndim not in ((2, 3) if several else (2,)) or not len(self.values):
            raise BatchError(f"values must have shape [T, B] with T of 1 or more, not {list(self.values.shape)}.")

    def floats(self, name: str, value: Native) -> Native:
        try:
            if is_torch_array(self._leader):
                tensor = value.detach() if is_torch_array(value) else self.xp.asarray(np.array(value, np.float64))
                return tensor.to(self._leader.device, self._float)
            if self._jax and is_jax_array(value):
                return self._jax.lax.stop_gradient(self.xp.astype(value, self._float))
            return self.xp.asarray(np.asarray(value, self._float))
        except (TypeError, ValueError) as error:
            raise BatchError(f"{name} must be an array of numbers: {error}") from error

    def shaped(self, name: str, value: Numbers, shape: tuple[int, ...], reason: str) -> Native:
        array = self.floats(name, value)
        if tuple(array.shape) != shape:
            raise BatchError(f"{name} has shape {list(array.shape)}, but needs {list(shape)}: {reason}.")
        return array

    def rows(self, name: str, value: Numbers) -> Native:
        """An input with one number for each row of `values`."""
        return self.shaped(name, value, tuple(self.values.shape), "the shape of values")

    def sum_backwards(self, terms: Native, decays: Native) -> Native:
        """`sums[t] = terms[t] + decays[t] * sums[t + 1]`, and the last row's sum is its term.

        A decay of 0 lets nothing through, not even NaN or infinity.
        """
        xp = self.xp
        zeros = xp.zeros_like(terms[-1])

        def add_later(later: Native, row: tuple[Native, ...]) -> tuple[Native, Native]:
            """In the form that `jax.lax.scan` takes: it gives what is carried on, and what is kept."""
            term, decay, is_cut = row
            total = term + decay * xp.where(is_cut, zeros, later)
            return total, total

        earlier_rows = terms[:-1], decays[:-1], decays[:-1] == 0
        if self._jax:  # `jit` would unroll a loop, and take minutes to compile a long one.
            _, earlier = self._jax.lax.scan(add_later, terms[-1], earlier_rows, reverse=True)
            return xp.concat([earlier, terms[-1:]])
        sums = [terms[-1]]
        for row in reversed(list(zip(*earlier_rows, strict=True))):
            sums.append(add_later(sums[-1], row)[0])
        return xp.stack(sums[::-1])

    def put(self, array: Native, index: tuple[Native, ...], values: Native) -> Native:
        """`array[index] = values`, in place where the library allows it. A traced index that is outside is skipped."""
        if not self._jax:
            array[index] = values
            return array
        if not any(map(is_traced, index)):  # JAX never checks an index, so NumPy is made to raise the IndexError.
            index = tuple(map(np.asarray, index))
            np.broadcast_to(0, array.shape)[index]
        return array.at[index].set(values, mode="drop")
