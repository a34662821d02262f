"""PolicyMap: more policies than fit in memory."""

import hashlib
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from headrace.core.checks import whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, OptionError, OptionTypeError, StorageError
from headrace.core.interfaces import Policy, PolicyFactory
from headrace.core.nest import Nest
from headrace.policies.building import create_policy_for_framework
from headrace.policies.calling import close_policy, seed_policy, validate_policy_id
from headrace.policies.sending import as_cast
from headrace.policies.session_creator import SessionCreator
from headrace.policies.spaces import Space
from headrace.policies.spec import Config, PolicySpec, check_storable, merge_configs, spec_of
from headrace.policies.state import policy_state, restore_policy_state
from headrace.policies.storage.spilling import SpillFolder
from headrace.policies.storage.state_file import read_state

_NO_DEFAULT = object()


@dataclass(slots=True)
class _Entry:
    recipe: PolicySpec
    """What builds the policy again when it comes back from disk."""
    spec: PolicySpec
    """As the policy tells it: that names a class even where the recipe has a lambda."""
    file: Path | None = None
    """None while the policy is in memory."""
    restores: int = 0


class PolicyMap(MutableMapping[str, Any], Closing):
    """Maps ids to policies. It keeps `capacity` of them in memory, and the least recently used on disk.

    A policy that leaves memory is closed, and comes back as a new object. Changes made through an older reference are
    lost, so pin a policy for as long as you use it:

        with league.pinned("main") as policy:
            train(policy)

    `league[id]`, `get`, `values` and `items` bring policies into memory, one at a time. `len`, `in` and `keys` read no
    file. `league[id] = policy` takes over that very object, which needs a `policy_spec` to be built again from.
    `del league[id]` closes a policy, and so does adding another under its id.

    The map is thread-safe. A swap that fails raises and loses nothing: a full disk or a damaged file is a
    `StorageError`. Its files do not outlive it, so use `save_policies` to keep the policies.

    Args:
        worker_index: The worker that owns the map. Its policies get it as `config["worker_index"]`.
        num_workers: How many workers there are. It is only kept, as an attribute.
        capacity: How many policies stay in memory. One more is there during a swap.
        path: Where the map makes its private folder. By default that is the system's temporary folder.
        policy_config: The base config, which is merged at every depth with each policy's own.
        session_creator: Makes a context for each policy that is built, as for `create_policy_for_framework`.
        seed: Makes runs repeatable. Each policy gets its own seed, and a new one each time that it comes back.
    """

    def __init__(
        self,
        worker_index: int = 0,
        num_workers: int = 0,
        capacity: int = 10,
        path: str | os.PathLike[str] | None = None,
        policy_config: Config | None = None,
        session_creator: SessionCreator | None = None,
        seed: int | None = None,
    ) -> None:
        self.worker_index = whole_number("worker_index", worker_index, 0)
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self.capacity = whole_number("capacity", capacity)
        self.policy_config = merge_configs(policy_config)
        self.added_to_copies: set[str] = set()
        """The policies that a WorkerSet has added to its own copy of this map."""
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._session_creator = session_creator
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._resident: OrderedDict[str, Policy] = OrderedDict()
        self._pins: Counter[str] = Counter()
        self._removed_while_pinned: dict[str, dict[int, Policy]] = {}
        self._loads = self._spills = 0
        self._folder = SpillFolder(path)

    @property
    def policy_specs(self) -> dict[str, PolicySpec]:
        """A new dict with the spec of every policy, each with its merged config. It reads no file."""
        with self._lock:
            for policy_id in self._resident:
                self._note_dtypes(policy_id)
            return {policy_id: entry.spec for policy_id, entry in self._entries.items()}

    def stats(self) -> dict[str, int]:
        """How many `policies` there are, `in_memory` and `pinned`, and the `loads` and `spills` of states so far."""
        with self._lock:
            sizes = {"policies": len(self), "in_memory": len(self._resident), "pinned": len(self._pins)}
            return sizes | {"loads": self._loads, "spills": self._spills}

    def create_policy(
        self,
        policy_id: str,
        policy_cls: PolicyFactory | None,
        observation_space: Space,
        action_space: Space,
        config_override: Config | None = None,
        merged_config: Config | None = None,
    ) -> Any:
        """Builds, adds and returns a policy. If building fails, the map stays as it was.

        Args:
            policy_id: Its id. A policy that has this id already is replaced.
            policy_cls: A class or factory, which is called again each time that the policy comes back from disk.
            observation_space: The env's own, before any connectors.
            action_space: The env's own too.
            config_override: Is merged over the base config, at every depth.
            merged_config: Takes the place of the base config for this policy.
        """
        config = merge_configs(self.policy_config if merged_config is None else merged_config, config_override)
        recipe = PolicySpec(policy_cls, observation_space, action_space, config)
        with self._lock:
            with self._building(policy_id, recipe, restores=0) as policy:
                self._make_room(policy_id)
            self._put(policy_id, policy, recipe)
            return policy

    def add_from_state(self, policy_id: str, spec: PolicySpec, state: Nest) -> None:
        """Builds a policy from `spec`, gives it a copy of `state`, and adds it, in the place of any with that id.

        `state` is as from `state_of` or `parse_policy_specs_from_checkpoint`. The spec needs its class and spaces, and
        its config is merged over the base config. If the state does not fit, the map stays as it was.
        """
        if not isinstance(spec, PolicySpec):
            raise OptionTypeError(f"spec must be a PolicySpec, not {spec!r}.")
        recipe = replace(spec, config=merge_configs(self.policy_config, spec.config))
        with self._lock:
            restores = self._entries[policy_id].restores + 1 if policy_id in self else 1
            with self._building(policy_id, recipe, restores) as policy:
                restore_policy_state(policy, state)
                self._make_room(policy_id)
            self._put(policy_id, policy, recipe, restores)

    def state_of(self, policy_id: str) -> Nest:
        """A snapshot of a policy's state. No policy enters or leaves memory for it.

        The state is what `get_state()` gives, or else the weights. With connectors it is
        `{"policy": ..., "connectors": ...}`. An unknown id is a `KeyError`.
        """
        with self._lock:
            file = self._entry(policy_id).file
            if file is None:
                return policy_state(self._resident[policy_id])
            self._loads += 1
            return read_state(file, summed=True)

    def peek(self, policy_id: str) -> Policy | None:
        """The policy if it is in memory, else None. That does not count as using it."""
        with self._lock:
            return self._resident.get(policy_id)

    def __getitem__(self, policy_id: str) -> Any:
        with self._lock:
            if policy_id in self._resident:
                self._resident.move_to_end(policy_id)
                return self._resident[policy_id]
            entry = self._entry(policy_id)
            with self._restoring(policy_id, entry) as policy:
                self._make_room(policy_id)
            self._resident[policy_id] = policy
            _remove_file(entry)
            return policy

    def __setitem__(self, policy_id: str, policy: Policy) -> None:
        check_storable(policy_id, policy)
        spec = spec_of(policy)
        if spec is None or spec.policy_class is None:
            raise OptionError(
                f"Policy {policy_id!r} has no spec, so it could not come back from disk. Add it with create_policy(), "
                "or set its policy_spec to a PolicySpec."
            )
        with self._lock:
            if policy_id in self._resident and self._resident[policy_id] is policy:
                self._resident.move_to_end(policy_id)
                return
            self._make_room(policy_id, incoming=policy)
            self._put(policy_id, policy, spec)

    def __delitem__(self, policy_id: str) -> None:
        with self._lock:
            self._release(policy_id, self._take_out(policy_id))

    def pop(self, policy_id: str, default: object = _NO_DEFAULT) -> Any:
        """Removes a policy and hands it over, not closed. An unknown id gives `default`, or else a `KeyError`."""
        with self._lock:
            if policy_id not in self and default is not _NO_DEFAULT:
                return default
            if (entry := self._entry(policy_id)).file is None:
                return self._take_out(policy_id)
            with self._restoring(policy_id, entry) as policy:
                self._take_out(policy_id)
            return policy

    def popitem(self) -> tuple[str, Any]:
        """Pops the id that was added last, and returns `(id, policy)`. An empty map raises a `KeyError`."""
        with self._lock:
            if not self._entries:
                raise KeyError("The PolicyMap is empty.")
            policy_id = next(reversed(self._entries))
            return policy_id, self.pop(policy_id)

    def setdefault(self, policy_id: str, default: Policy | None = None) -> Any:
        """Returns the policy with this id. If there is none, it first adds `default`, which must then be a policy."""
        with self._lock:
            return super().setdefault(policy_id, default)

    def clear(self) -> None:
        """Deletes every policy, and reads no file. A pinned one is closed at its last `unpin`."""
        # The stack goes on to the others if one policy's close() raises.
        with self._lock, ExitStack() as deletions:
            for policy_id in self._entries:
                deletions.callback(self.__delitem__, policy_id)

    def __contains__(self, policy_id: object) -> bool:
        with self._lock:
            return policy_id in self._entries

    def __iter__(self) -> Iterator[str]:
        with self._lock:
            return iter(list(self._entries))

    def __len__(self) -> int:
        with self._lock:
            return len(self._entries)

    def __repr__(self) -> str:
        return f"PolicyMap({len(self)} policies, capacity={self.capacity})"

    def pin(self, policy_id: str) -> Any:
        """Returns the policy, and keeps it in memory, beyond `capacity` if need be, until as many `unpin` calls."""
        with self._lock:
            policy = self[policy_id]
            self._pins[policy_id] += 1
            return policy

    def unpin(self, policy_id: str) -> None:
        """Undoes one `pin`. After the last, policies beyond `capacity` go to disk.

        An id that is not pinned is an `OptionError`. On a closed map it does nothing.
        """
        with self._lock:
            if self._folder.closed:
                return
            if policy_id not in self._pins:
                raise OptionError(f"Policy {policy_id!r} is not pinned.")
            self._pins[policy_id] -= 1
            if not self._pins[policy_id]:
                del self._pins[policy_id]
                for policy in self._removed_while_pinned.pop(policy_id, {}).values():
                    self._release(policy_id, policy)
                self._make_room()

    @contextmanager
    def pinned(self, policy_id: str) -> Iterator[Any]:
        """A context that gives the policy, and keeps it in memory until the block ends."""
        policy = self.pin(policy_id)
        try:
            yield policy
        finally:
            self.unpin(policy_id)

    def close(self) -> None:
        """Closes every policy in memory, pinned or not, and removes the map's folder. It may be called again.

        The map is then empty, and adding or looking up a policy raises a `ClosedError`.
        """
        with self._lock, ExitStack() as steps:
            steps.callback(self._folder.close)
            held = [*self._resident.values(), *(p for ps in self._removed_while_pinned.values() for p in ps.values())]
            for policy in {id(policy): policy for policy in held}.values():
                steps.callback(close_policy, policy)
            for table in (self._entries, self._resident, self._pins, self._removed_while_pinned):
                table.clear()

    def _check_open(self) -> None:
        if self._folder.closed:
            raise ClosedError("This PolicyMap is closed.")

    def _entry(self, policy_id: str) -> _Entry:
        self._check_open()
        return self._entries[policy_id]

    @contextmanager
    def _building(self, policy_id: str, recipe: PolicySpec, restores: int) -> Iterator[Policy]:
        """Yields a new policy, and closes it if the block fails. Each has its own seed, and another when restored."""
        self._check_open()
        validate_policy_id(policy_id)
        seed = None
        if self._seed is not None:
            occasion = f"{self._seed}/{self.worker_index}/{policy_id}/{restores}"
            seed = int.from_bytes(hashlib.blake2s(occasion.encode(), digest_size=4).digest())
        has_own_seed = (recipe.config or {}).get("seed") is not None
        first_seed = None if has_own_seed else seed
        spaces = recipe.observation_space, recipe.action_space
        policy = create_policy_for_framework(
            policy_id, recipe.policy_class, recipe.config, *spaces, self.worker_index, self._session_creator, first_seed
        )
        with ExitStack() as unless_done:
            unless_done.callback(close_policy, policy)
            if restores and has_own_seed:
                seed_policy(policy, seed)
            yield policy
            unless_done.pop_all()

    @contextmanager
    def _restoring(self, policy_id: str, entry: _Entry) -> Iterator[Policy]:
        assert entry.file is not None
        entry.restores += 1
        try:
            with self._building(policy_id, entry.recipe, entry.restores) as policy:
                self._loads += 1
                restore_policy_state(policy, read_state(entry.file, summed=True), adopt=True)
                yield policy
        except KeyError as error:  # `get()` would take it to mean that there is no such policy.
            raise StorageError(f"Policy {policy_id!r} could not be brought into memory: {error!r}.") from error

    def _make_room(self, for_id: str | None = None, incoming: Policy | None = None) -> None:
        """Spills until `for_id` fits. If a write fails, that policy stays where it is."""
        self._check_open()
        excess = len(self._resident) + (for_id is not None and for_id not in self._resident) - self.capacity
        movable = (other for other in self._resident if other != for_id and other not in self._pins)
        for policy_id in list(islice(movable, max(excess, 0))):
            self._entries[policy_id].file = self._folder.write(policy_id, self._resident[policy_id])
            self._note_dtypes(policy_id)
            self._spills += 1
            if (policy := self._resident.pop(policy_id)) is not incoming:
                self._release(policy_id, policy)

    def _note_dtypes(self, policy_id: str) -> None:
        entry, policy = self._entries[policy_id], self._resident[policy_id]
        entry.recipe, entry.spec = as_cast(entry.recipe, policy), as_cast(entry.spec, policy)

    def _put(self, policy_id: str, policy: Policy, recipe: PolicySpec, restores: int = 0) -> None:
        old_entry, old_policy = self._entries.get(policy_id), self._resident.pop(policy_id, None)
        self._entries[policy_id] = _Entry(recipe, spec_of(policy) or recipe, restores=restores)
        self._resident[policy_id] = policy
        if old_entry is not None:
            _remove_file(old_entry)
            self._release(policy_id, old_policy)

    def _take_out(self, policy_id: str) -> Policy | None:
        _remove_file(self._entry(policy_id))
        del self._entries[policy_id]
        return self._resident.pop(policy_id, None)

    def _release(self, policy_id: str, policy: Policy | None) -> None:
        """Closes a policy that has left the map, once nothing here uses it."""
        if policy is None or not hasattr(policy, "close"):
            return
        if policy_id in self._pins:
            self._removed_while_pinned.setdefault(policy_id, {})[id(policy)] = policy
        elif not any(policy is other for other in self._resident.values()):
            close_policy(policy)


def _remove_file(entry: _Entry) -> None:
    if entry.file is not None:
        entry.file.unlink(missing_ok=True)
        entry.file = None
