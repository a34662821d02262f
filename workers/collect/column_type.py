"""The nesting, shapes and dtypes of a column that has no space to follow, such as an extra or the recurrent state."""

import numpy as np

from headrace.core import nest
from headrace.core.batch.dtypes import holds
from headrace.core.errors import BatchError
from headrace.core.nest import Array, DType, Nest, RowSpec
from headrace.workers.collect.acting import check_rows


def _stays(dtype: DType, values: Array) -> bool:
    """Even a float of 0.0 widens whole numbers, and at once, since a stream's fragments must agree on their dtypes."""
    return (dtype.kind == "f" or values.dtype.kind != "f") and holds(dtype, values)


class ColumnType:
    """The first value fixes the nesting and the shape of a row. A dtype widens when a later value needs it."""

    def __init__(self, name: str, example: Nest, rows: int) -> None:
        check_rows(name, example, rows)
        leaves, structure = nest.flatten(example, sorted_levels=0)
        self.spec = RowSpec.of([np.asarray(leaf) for leaf in leaves], structure)
        self._name = name

    def admit(self, value: Nest, rows: int) -> list[Array]:
        """The value's leaves, which from now on fit `spec`."""
        spec = self.spec
        leaves, structure = ([value], None) if spec.structure is None else nest.flatten(value, sorted_levels=0)
        if structure != spec.structure:
            leaves, structure = nest.flatten(nest.in_order(value, spec.structure), sorted_levels=0)
            now = nest.paths(structure)
            before = nest.paths(spec.structure)
            if now != before:
                raise BatchError(f"{self._name!r} must keep its nesting, but has the parts {now} after {before}.")
        leaves = [np.asarray(leaf) for leaf in leaves]
        for index, (leaf, dtype, shape) in enumerate(zip(leaves, spec.dtypes, spec.shapes, strict=True)):
            if leaf.shape == (rows, *shape) and (leaf.dtype == dtype or _stays(dtype, leaf)):
                continue
            kinds = {leaf.dtype.kind, dtype.kind}
            if leaf.shape != (rows, *shape) or not (len(kinds) == 1 or kinds <= set("biufc")):
                raise BatchError(
                    f"{self._name!r} must keep its form, with one row for each of the {rows} envs, but is "
                    f"{leaf.dtype}{list(leaf.shape)} after {dtype}{[rows, *shape]}."
                )
            dtypes = list(self.spec.dtypes)
            dtypes[index] = np.promote_types(dtype, leaf.dtype)
            self.spec = spec._replace(dtypes=tuple(dtypes))
        return leaves

    def conform(self, value: Nest, rows: int) -> Nest:
        """A copy of the value, in the column's dtypes."""
        leaves = self.admit(value, rows)
        return nest.unflatten(self.spec.structure, list(map(np.array, leaves, self.spec.dtypes)))
