"""The memory that a fragment takes while a ring holds it."""

from headrace.core.episodes import NO_EPISODES
from headrace.core.fragment import Fragment
from headrace.core.layout import Layout

# What Python and NumPy add to the data, as measured on CPython 3.11. With short unrolls it is most of the whole.
# A fragment takes somewhat more if it came from another process, and somewhat less if it was made in this one.
_FRAGMENT = 200
_SELECTION = 300
_UNROLLS = 850
_ARRAY = 200
_LAYOUT = 2000
_LEAF = 900


def lean(fragment: Fragment) -> Fragment:
    """The fragment without its episodes' details, which replay never reads, and which can be most of its memory."""
    for selection in fragment.selections:
        if selection.unrolls.episodes.details:
            break
    else:
        return fragment
    bare = {id(s.unrolls): s.unrolls._replace(episodes=NO_EPISODES) for s in fragment.selections}
    return fragment._replace(selections=[s._replace(unrolls=bare[id(s.unrolls)]) for s in fragment.selections])


def footprint(fragment: Fragment) -> int:
    """In bytes: a `lean` fragment's data, and all the objects that hold them."""
    total, counted = _FRAGMENT + fragment.nbytes, set()
    for selection in fragment.selections:
        total += _SELECTION
        if id(unrolls := selection.unrolls) in counted:
            continue
        counted.add(id(unrolls))
        (_, (_, spans), (_, final_spans), _, _), offsets, versions, _, (table, _), _, _, _ = unrolls
        total += _UNROLLS + 2 * offsets.nbytes + versions.nbytes
        if spans is not None:
            total += _ARRAY + spans.nbytes
        if final_spans is not None:
            total += _ARRAY + final_spans.nbytes
        if size := table.nbytes:
            total += 2 * _ARRAY + size
    return total


def layout_footprint(layout: Layout) -> int:
    """In bytes. It counts where each length of fragment has a layout of its own."""
    return _LAYOUT + _LEAF * len(layout.leaves)
