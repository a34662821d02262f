"""What both kinds of inference server do with a batch of requests: one forward pass for each policy."""

import os
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from headrace.core import nest
from headrace.core.batch.dtypes import holds
from headrace.core.errors import BatchError, HeadraceError
from headrace.core.nest import Array, Nest, Structure
from headrace.core.spaces.infos import batch_infos
from headrace.policies.calling import PolicyCaller
from headrace.policies.storage.checkpoint import save_policies
from headrace.workers.collect.acting import check_rows
from headrace.workers.inference.batcher import Job
from headrace.workers.inference.messages import flatten_parts
from headrace.workers.inference.served_policies import MemberId, ServedPolicies

_COUNTS = ("num_requests", "num_rows", "num_forward_passes", "num_errors", "batch_size_max")
_PHASES = ("check_s", "queue_s", "weights_s", "forward_s")
_RESERVED_EXTRAS = frozenset({"actions", "state", "policy_id", "weights_version"})


@dataclass(slots=True)
class Output:
    """One query's rows of the policy's `(actions, state, extras)`, flattened."""

    version: int
    num_rows: int
    structure: Structure
    leaves: list[Array]


@dataclass(eq=False, slots=True)
class Query:
    """The rows of one request that one policy plays."""

    member: MemberId
    explore: bool
    row_type: Hashable
    """Only queries with the same policy, `explore` and row type share a pass."""
    count: int
    obs: Nest
    state: Nest
    mask: Nest
    infos: Sequence[Mapping[str, Nest]] | None
    restarted: Array | None = None
    """True for the rows that open an episode, and so get the initial state.

    A stream's queries have None, since its workers reset the state themselves.
    """
    result: Output | Exception | None = None

    def output(self) -> Output:
        """Raises the error that the query met in its pass."""
        if isinstance(self.result, Exception):
            raise self.result
        assert self.result is not None
        return self.result


class ForwardPasses:
    """Runs the batches of a Batcher on the served policies, and keeps the server's statistics."""

    def __init__(self, policies: ServedPolicies) -> None:
        self.policies = policies
        self.lock = threading.Lock()
        """Hold it to use `policies`."""
        self.first_timestep = 0
        """A policy's `timestep` is this plus the rows that the server has computed."""
        self._stats: dict[str, float] = dict.fromkeys(_COUNTS + _PHASES, 0)
        self._counting = threading.Lock()
        """Guards `count`, which any thread may call. Only the batcher's thread writes the other statistics."""

    def run(self, jobs: list[Job[list[Query]]]) -> None:
        now = time.monotonic()
        self._stats["num_requests"] += len(jobs)
        groups: dict[Hashable, list[Query]] = {}
        for job in jobs:
            self._stats["queue_s"] += now - job.queued_at
            for query in job.request:
                groups.setdefault((query.member, query.explore, query.row_type), []).append(query)
        with self.lock:
            for queries in groups.values():
                self._run_or_isolate(queries)

    def _run_or_isolate(self, queries: list[Query]) -> None:
        """If their pass fails, each query gets a pass of its own, so that only the one at fault fails."""
        try:
            self._run_pass(queries)
        except Exception as error:
            if len(queries) > 1:
                for query in queries:
                    self._run_or_isolate([query])
                return
            (query,) = queries
            if isinstance(error, HeadraceError):
                query.result = error
            else:
                query.result = BatchError(f"Policy {query.member.policy_id!r} failed on this request: {error!r}")
                query.result.__cause__ = error

    def _run_pass(self, queries: list[Query]) -> None:
        stats = self._stats
        began_at = time.monotonic()
        caller, version = self.policies.activate(queries[0].member)
        loaded_at = time.monotonic()
        stats["weights_s"] += loaded_at - began_at
        timestep = self.first_timestep + int(stats["num_rows"])
        rows = _forward(queries, caller, version, timestep)
        stats["forward_s"] += time.monotonic() - loaded_at
        stats["num_forward_passes"] += 1
        stats["num_rows"] += rows
        stats["batch_size_max"] = max(stats["batch_size_max"], rows)

    def count(self, name: str, amount: float = 1) -> None:
        with self._counting:
            self._stats[name] += amount

    @contextmanager
    def counting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.count("num_errors")
            raise

    def stats(self) -> dict[str, float]:
        stats = self._stats.copy()
        stats["batch_size_mean"] = stats["num_rows"] / max(stats["num_forward_passes"], 1)
        stats["num_weight_loads"] = self.policies.num_loads
        return stats

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        with self.lock:
            self.policies.build_all()
            save_policies(model_dir, self.policies)


def _forward(queries: Sequence[Query], caller: PolicyCaller, version: int, timestep: int) -> int:
    """Gives each query its result, and returns the number of rows."""
    if queries[0].restarted is not None:
        example = caller.initial_state(1)
        checked = [replace(query, state=_checked_state(query, caller, example)) for query in queries]
        joined = _joined(checked)
    else:
        joined = _joined(queries)
    total = joined.count
    info = batch_infos(joined.infos or [{}] * total) if caller.wants_info else None
    actions, state, extras = caller.act(joined.obs, joined.state, joined.explore, joined.mask, timestep, info)
    if not _RESERVED_EXTRAS.isdisjoint(extras.keys()):
        taken = sorted(_RESERVED_EXTRAS.intersection(extras))
        raise BatchError(f"The policy's extras hold {taken}, but the server writes those. Rename them.")
    leaves, structure = flatten_parts((actions, state, extras))
    for leaf in leaves:
        if type(leaf) is not ndarray or leaf.shape[:1] != (total,) or leaf.dtype.hasobject:
            leaves = check_rows("the policy's output", leaves, total)
            break
    start = 0
    for query in queries:
        stop = start + query.count
        # Copies, since the policy may write to its arrays again in the next pass.
        own_rows = [leaf[start:stop].copy() for leaf in leaves]
        query.result = Output(version, query.count, structure, own_rows)
        start = stop
    return total


def _joined(queries: Sequence[Query]) -> Query:
    """One query with the rows of all."""
    first = queries[0]
    if len(queries) == 1:
        return first
    count = sum([query.count for query in queries])
    obs = nest.concatenate([query.obs for query in queries])
    is_stateless = type(first.state) is tuple and not first.state
    state = () if is_stateless else nest.concatenate([query.state for query in queries])
    mask = None if first.mask is None else nest.concatenate([query.mask for query in queries])
    infos: list[Mapping[str, Nest]] | None = None
    if any(query.infos for query in queries):
        infos = []
        for query in queries:
            infos += query.infos or [{}] * query.count
    return Query(first.member, first.explore, first.row_type, count, obs, state, mask, infos)


def _checked_state(query: Query, caller: PolicyCaller, example: Nest) -> Nest:
    """A frame's state, nested and typed as `example`, which is one row of initial state."""
    if query.state is None:
        return caller.initial_state(query.count)
    leaves = nest.leaves(query.state)
    example_leaves, structure = nest.flatten(example)
    shapes = [leaf.shape[1:] for leaf in leaves]
    wanted = [np.shape(leaf)[1:] for leaf in example_leaves]
    if shapes != wanted:
        raise BatchError(f"'state' has rows of shapes {shapes}, but policy {query.member.policy_id!r} keeps {wanted}.")
    state = nest.map_leaves(_with_dtype_of, example, nest.unflatten(structure, leaves))
    if query.restarted is not None and query.restarted.any():
        return nest.where(query.restarted, caller.initial_state(query.count), state)
    return state


def _with_dtype_of(example: Array, leaf: Array) -> Array:
    """A copy in the example's dtype, if that holds the values.

    Otherwise one caller's float64 state would widen the state of all who share its pass.
    """
    dtype = np.asarray(example).dtype
    return leaf.astype(dtype if holds(dtype, leaf) else leaf.dtype)
