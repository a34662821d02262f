"""The memory that a fragment takes while a ring holds it."""

from headrace.core.fragment import Fragment
from headrace.core.layout import Layout

# What Python and NumPy add to the data, as measured on CPython 3.11. With short unrolls it is most of the whole.
_FRAGMENT = 200
_SELECTION = 300
_UNROLLS = 1000
_ARRAY = 200
_DETAIL = 700
_LAYOUT = 2000
_LEAF = 900


def footprint(fragment: Fragment) -> int:
    """In bytes: its data, and all the objects that hold them."""
    total, last = _FRAGMENT + fragment.nbytes, None
    for selection in fragment.selections:
        total += _SELECTION
        if (unrolls := selection.unrolls) is last:  # Those that share their unrolls stand together.
            continue
        last = unrolls
        (_, (_, spans), (_, final_spans), _, _), offsets, versions, _, (table, details), _, _ = unrolls
        total += _UNROLLS + 2 * offsets.nbytes + versions.nbytes
        if spans is not None:
            total += _ARRAY + spans.nbytes
        if final_spans is not None:
            total += _ARRAY + final_spans.nbytes
        if size := table.nbytes:
            total += 2 * _ARRAY + size
            for places, values in details.values():
                total += _DETAIL + places.nbytes + values.nbytes
    return total


def layout_footprint(layout: Layout) -> int:
    """In bytes. It counts where each length of fragment has a layout of its own."""
    return _LAYOUT + _LEAF * len(layout.leaves)
