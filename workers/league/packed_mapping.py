"""A mapping function on its way to another process.

Its strategies' lists travel beside its pickle, so that a worker is sent only the members that it lacks.
"""

import io
import pickle
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from headrace.core.errors import OptionTypeError
from headrace.policies.strategy import ReportingList
from headrace.workers.league.function_contents import FunctionContents, MappingPickler
from headrace.workers.league.policy_mapping import PolicyMapping


class ListTail(NamedTuple):
    """The items of a `ReportingList` from `start` on. The receiver has the earlier ones."""

    start: int
    items: list[object]


class PackedMapping(NamedTuple):
    pickled: bytes
    """The function, and the values that it reads from modules."""
    lists: dict[int, ListTail]
    """By token."""
    awaited: frozenset[str]

    @classmethod
    def of(cls, mapping: PolicyMapping, contents: FunctionContents, sent: Mapping[int, int]) -> "PackedMapping":
        """`sent` is the `list_lengths()` of the mapping that the receiver has."""
        file = io.BytesIO()
        pickler = MappingPickler(file, protocol=4)  # With protocol 5, a read-only array would stay read-only.
        try:
            # One pickle for all three, so that the objects which they share stay shared.
            pickler.dump((mapping.mapping_fn, contents.module_values, contents.generators))
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            raise OptionTypeError(f"policy_mapping_fn cannot be pickled for the workers: {error}") from error
        lists = {}
        for token, items in pickler.lists.items():
            start = sent.get(token, 0)
            lists[token] = ListTail(start, items[start:])
        return cls(file.getvalue(), lists, mapping.awaited)

    def list_lengths(self) -> dict[int, int]:
        return {token: tail.start + len(tail.items) for token, tail in self.lists.items()}

    def completed_from(self, earlier: "PackedMapping | None") -> "PackedMapping":
        """This mapping with whole lists. It takes over the whole lists of `earlier`, which must not be used again."""
        lists = {}
        for token, tail in self.lists.items():
            items = []
            if tail.start:
                assert earlier is not None
                items = earlier.lists[token].items
                assert len(items) >= tail.start
            items[tail.start :] = tail.items
            lists[token] = ListTail(0, items)
        return self._replace(lists=lists)

    def unpack(self, seeds: np.random.Generator) -> PolicyMapping:
        """Needs whole lists. It overwrites globals of this process's modules, so call it only in a worker's process."""
        lists = {token: ReportingList(tail.items) for token, tail in self.lists.items()}
        mapping_fn, module_values, generators = _MappingUnpickler(self.pickled, lists).load()
        for module_value in module_values:
            module_value.install()
        for generator in generators:  # With the learner's seed, all workers would pair their agents alike.
            seed = int(seeds.integers(2**32))
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed)
        return PolicyMapping(mapping_fn, self.awaited)


class _MappingUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, lists: Mapping[int, ReportingList]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._lists = lists

    def persistent_load(self, token: int) -> ReportingList:
        return self._lists[token]
