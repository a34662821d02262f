"""PolicyMap: more policies than fit in memory."""

import hashlib
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from headrace.core.checks import whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, OptionError, OptionTypeError, StorageError
from headrace.core.interfaces import Policy, PolicyFactory
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space
from headrace.policies.building import SessionCreator, create_policy_for_framework
from headrace.policies.calling import close_policy, seed_policy, validate_policy_id
from headrace.policies.cloning import CloneFactory, as_torch_policy, clone_factory, with_arrays
from headrace.policies.spec import Config, PolicySpec, check_storable, merge_configs, spec_of
from headrace.policies.state import live_state, policy_state, restore_policy_state
from headrace.policies.storage.outside_references import has_outside_references
from headrace.policies.storage.spill_file import Block, SpillFile
from headrace.policies.torch.changed_layers import has_changed_layers, layers_lost
from headrace.policies.worker_specs import with_weight_dtypes

_NO_DEFAULT = object()
# A user may hold thousands of policies, so a swap stops checking them once it has found this many that are still held.
_REFERENCE_CHECKS_PER_SWAP = 4


@dataclass(slots=True)
class _Entry:
    recipe: PolicySpec
    """Builds the policy again when it comes back from disk. A recipe that copies has its arrays in `arrays`."""
    spec: PolicySpec
    """The policy's own `policy_spec`, which names a class even where the recipe has a lambda."""
    is_instance: bool
    """Whether it comes back as a copy of itself."""
    restores: int
    """How often it has been given a stored state. Each time it gets another seed."""
    arrays: Block | None = None
    state: Block | None = None
    """None while the policy is in memory."""
    layers_lost: Sequence[str] = ()
    """What `layers_lost` found when the policy last left memory."""


class PolicyMap(MutableMapping[str, Any], Closing):
    """Maps ids to policies. It keeps `capacity` of them in memory, and the least recently used on disk.

    A policy that leaves memory is closed, and comes back as a new object. One that you still hold, or whose torch
    parameters an optimiser holds, stays the map's policy, and leaves only once you have let go of it.

    `league[id]`, `get`, `values` and `items` bring policies into memory, one at a time. `len`, `in` and `keys` read no
    file. `league[id] = policy` takes over that very object, which needs a `policy_spec` to be built again from.
    `del league[id]` closes a policy, and so does adding another under its id.

    The map is thread-safe. A swap that fails raises and loses nothing: a full disk or a damaged file is a
    `StorageError`. Its file does not outlive it, so use `save_policies` to keep the policies.

    Args:
        worker_index: The worker that owns the map. Its policies get it as `config["worker_index"]`.
        num_workers: How many workers there are. It is only kept, as an attribute.
        capacity: How many policies stay in memory. One more is there during a swap.
        path: The folder for the map's file, which has no name. By default it is the system's temporary folder.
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
        self.added_to_league: set[str] = set()
        """The ids that `add_policy` has added to a league which started from this map. The map itself lacks them."""
        self.is_internal = False
        """True where no user's code gets the policies. The map then need not ask whether one is held or was altered."""
        self.before_spill: Callable[[str], None] = lambda policy_id: None
        """Is called with the id of a policy that is about to leave memory."""
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._session_creator = session_creator
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._resident: OrderedDict[str, Policy] = OrderedDict()
        """The policies that count toward `capacity`, the least recently used first."""
        self._referenced: OrderedDict[str, Policy] = OrderedDict()
        """The policies beyond `capacity` that would be on disk, but that the user held when they were last checked."""
        self._pins: Counter[str] = Counter()
        self._removed_while_pinned: dict[str, dict[int, Policy]] = {}
        self._loads = 0
        self._spills = 0
        self._file = SpillFile(path)

    @property
    def policy_specs(self) -> dict[str, PolicySpec]:
        """A new dict with the spec of every policy, each with its merged config. It reads no file."""
        with self._lock:
            for policy_id, policy in (*self._resident.items(), *self._referenced.items()):
                _note_dtypes(self._entries[policy_id], policy)
            return {policy_id: entry.spec for policy_id, entry in self._entries.items()}

    def stats(self) -> dict[str, int]:
        """How many `policies` there are, `in_memory` and `pinned`, and the `loads` and `spills` of states so far.

        `in_memory` leaves out those beyond `capacity` that stay only because you hold them.
        """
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
                entry = self._new_entry(policy_id, policy, recipe, restores=0)
            self._put(policy_id, policy, entry)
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
                self._reseed(policy_id, policy, recipe, restores)
                self._make_room(policy_id)
                entry = self._new_entry(policy_id, policy, recipe, restores)
            self._put(policy_id, policy, entry)

    def state_of(self, policy_id: str) -> Nest:
        """A snapshot of a policy's state. No policy enters or leaves memory for it.

        The state is what `get_state()` gives, or else the weights. With connectors it is
        `{"policy": ..., "connectors": ...}`. An unknown id is a `KeyError`.
        """
        with self._lock:
            entry = self._entry(policy_id)
            policy = self.peek(policy_id)
            return self._read_state(policy_id, entry) if policy is None else policy_state(policy)

    def recipe_of(self, policy_id: str) -> PolicySpec:
        """What `add_from_state` needs beside the state to make the same policy: for an instance, a copy of it."""
        with self._lock:
            entry = self._entry(policy_id)
            policy = self.peek(policy_id)
            copied = None if policy is None else self._copy_now(entry, policy)
            return copied or self._read_recipe(policy_id, entry)

    def layers_lost(self, policy_id: str) -> Sequence[str]:
        """The hooked or replaced layers of a TorchPolicy, if it would act differently when loaded without them."""
        with self._lock:
            policy = self.peek(policy_id)
            return self._entry(policy_id).layers_lost if policy is None else layers_lost(policy)

    def peek(self, policy_id: str) -> Policy | None:
        """The policy if it is in memory, else None. That does not count as using it."""
        with self._lock:
            return self._resident.get(policy_id, self._referenced.get(policy_id))

    def __getitem__(self, policy_id: str) -> Any:
        with self._lock:
            if policy_id in self._resident:
                self._resident.move_to_end(policy_id)
                return self._resident[policy_id]
            entry = self._entry(policy_id)
            if policy_id in self._referenced:
                self._make_room(policy_id)
                policy = self._referenced.pop(policy_id)
            else:
                with self._restoring(policy_id, entry) as policy:
                    self._make_room(policy_id)
            self._resident[policy_id] = policy
            self._file.free(entry.state)
            entry.state = None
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
            if self.peek(policy_id) is policy:
                self[policy_id]  # Assigning the same policy again counts as a use.
                return
            self._make_room(policy_id)
            # A spill closes the policy, and a copy would have closed resources. Only the constructor reopens them.
            is_instance = not hasattr(policy, "close")
            self._put(policy_id, policy, _Entry(spec, spec, is_instance, restores=0))

    def __delitem__(self, policy_id: str) -> None:
        with self._lock:
            self._release(policy_id, self._take_out(policy_id))

    def pop(self, policy_id: str, default: object = _NO_DEFAULT) -> Any:
        """Removes a policy and hands it over, not closed. An unknown id gives `default`, or else a `KeyError`."""
        with self._lock:
            if policy_id not in self and default is not _NO_DEFAULT:
                return default
            entry = self._entry(policy_id)
            if entry.state is None:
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
            if self._file.closed:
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
        """Closes every policy in memory, pinned or not, and frees the map's file. It may be called again.

        The map is then empty, and adding or looking up a policy raises a `ClosedError`.
        """
        with self._lock, ExitStack() as steps:
            steps.callback(self._file.close)
            tables: list[Mapping[Any, Policy]] = [
                self._resident,
                self._referenced,
                *self._removed_while_pinned.values(),
            ]
            for policy in {id(policy): policy for table in tables for policy in table.values()}.values():
                steps.callback(close_policy, policy)
            for table in (self._entries, self._resident, self._referenced, self._pins, self._removed_while_pinned):
                table.clear()

    def _check_open(self) -> None:
        if self._file.closed:
            raise ClosedError("This PolicyMap is closed.")

    def _entry(self, policy_id: str) -> _Entry:
        self._check_open()
        return self._entries[policy_id]

    def _seed_for(self, policy_id: str, restores: int) -> int | None:
        """Each policy has its own seed, and gets another each time that it is restored."""
        if self._seed is None:
            return None
        occasion = f"{self._seed}/{self.worker_index}/{policy_id}/{restores}"
        return int.from_bytes(hashlib.blake2s(occasion.encode(), digest_size=4).digest())

    def _reseed(self, policy_id: str, policy: Policy, recipe: PolicySpec, restores: int) -> None:
        """A restored state may hold the random generator of the policy that it was taken from."""
        seed_policy(policy, self._seed_for(policy_id, restores), built_from=(recipe.policy_class, recipe.config))

    @contextmanager
    def _building(self, policy_id: str, recipe: PolicySpec, restores: int) -> Iterator[Policy]:
        """Yields a new policy, and closes it if the block fails."""
        self._check_open()
        validate_policy_id(policy_id)
        has_own_seed = (recipe.config or {}).get("seed") is not None
        first_seed = None if has_own_seed else self._seed_for(policy_id, restores)
        spaces = recipe.observation_space, recipe.action_space
        policy = create_policy_for_framework(
            policy_id, recipe.policy_class, recipe.config, *spaces, self.worker_index, self._session_creator, first_seed
        )
        with ExitStack() as unless_done:
            unless_done.callback(close_policy, policy)
            yield policy
            unless_done.pop_all()

    @contextmanager
    def _restoring(self, policy_id: str, entry: _Entry) -> Iterator[Policy]:
        entry.restores += 1
        try:
            with self._building(policy_id, self._read_recipe(policy_id, entry), entry.restores) as policy:
                restore_policy_state(policy, self._read_state(policy_id, entry), adopt=True)
                self._reseed(policy_id, policy, entry.recipe, entry.restores)
                yield policy
        except KeyError as error:  # `get()` would read a KeyError as "no such policy".
            raise StorageError(f"Policy {policy_id!r} could not be brought into memory: {error!r}.") from error

    def _read_state(self, policy_id: str, entry: _Entry) -> Nest:
        assert entry.state is not None
        self._loads += 1
        return self._file.read(entry.state, f"The state of policy {policy_id!r}")

    def _read_recipe(self, policy_id: str, entry: _Entry) -> PolicySpec:
        if entry.arrays is None:
            return entry.recipe
        return with_arrays(entry.recipe, self._file.read(entry.arrays, f"The copy of policy {policy_id!r}"))

    def _keep_recipe(self, policy_id: str, entry: _Entry, recipe: PolicySpec) -> None:
        """A copy's arrays go to disk, since they are as large as the policy."""
        arrays = None
        if isinstance(recipe.policy_class, CloneFactory) and recipe.policy_class.arrays:
            arrays = self._file.write(recipe.policy_class.arrays, f"The copy of policy {policy_id!r}")
        self._file.free(entry.arrays)
        entry.recipe = with_arrays(recipe, ())
        entry.arrays = arrays

    def _copy_now(self, entry: _Entry, policy: Policy) -> PolicySpec | None:
        """A recipe that copies the policy as it is now. None where the entry's recipe gives the same policy."""
        if self.is_internal:
            return None
        if not entry.is_instance and (hasattr(policy, "close") or not has_changed_layers(policy)):
            return None
        with suppress(OptionTypeError):  # A policy that cannot be pickled comes back from the entry's recipe.
            return replace(entry.recipe, policy_class=clone_factory(policy), config=_device_config(policy))
        return None

    def _make_room(self, for_id: str | None = None) -> None:
        """Spills until `for_id` fits. If a write fails, that policy stays where it is."""
        self._check_open()
        self._spill_those_let_go(for_id)
        excess = len(self._resident) - self.capacity
        if for_id is not None and for_id not in self._resident:
            excess += 1
        movable = (other for other in self._resident if other != for_id and other not in self._pins)
        for policy_id in list(islice(movable, max(excess, 0))):
            if not self.is_internal and has_outside_references(self._resident, policy_id):
                self._referenced[policy_id] = self._resident.pop(policy_id)
            else:
                self._spill(self._resident, policy_id)

    def _spill_those_let_go(self, but_id: str | None) -> None:
        still_referenced = 0
        while still_referenced < min(_REFERENCE_CHECKS_PER_SWAP, len(self._referenced)):
            policy_id = next(iter(self._referenced))
            if policy_id == but_id or has_outside_references(self._referenced, policy_id):
                self._referenced.move_to_end(policy_id)
                still_referenced += 1
            else:
                self._spill(self._referenced, policy_id)

    def _spill(self, table: dict[str, Policy], policy_id: str) -> None:
        entry = self._entries[policy_id]
        policy = table[policy_id]
        self.before_spill(policy_id)
        entry.layers_lost = layers_lost(policy)
        copied = self._copy_now(entry, policy)
        if copied:
            self._keep_recipe(policy_id, entry, copied)
            entry.is_instance = True
        elif not self.is_internal and entry.layers_lost and layers_lost(policy, self._read_recipe(policy_id, entry)):
            raise OptionError(
                f"Policy {policy_id!r} cannot leave memory: it cannot be copied, and would be built again without the "
                f"hooks or replaced layers in {entry.layers_lost}. Make that change in its constructor, or pin it."
            )
        _note_dtypes(entry, policy)
        entry.state = self._file.write(live_state(policy), f"The state of policy {policy_id!r}")
        self._spills += 1
        self._release(policy_id, table.pop(policy_id))

    def _new_entry(self, policy_id: str, policy: Policy, recipe: PolicySpec, restores: int) -> _Entry:
        spec = spec_of(policy) or with_arrays(recipe, ())
        entry = _Entry(recipe, spec, isinstance(recipe.policy_class, CloneFactory), restores)
        self._keep_recipe(policy_id, entry, recipe)
        return entry

    def _put(self, policy_id: str, policy: Policy, entry: _Entry) -> None:
        old_policy = self._empty(policy_id) if policy_id in self._entries else None
        self._entries[policy_id] = entry
        self._resident[policy_id] = policy
        self._release(policy_id, old_policy)

    def _take_out(self, policy_id: str) -> Policy | None:
        policy = self._empty(policy_id)
        del self._entries[policy_id]
        return policy

    def _empty(self, policy_id: str) -> Policy | None:
        """Frees what an id has on disk, and takes out what it has in memory."""
        entry = self._entry(policy_id)
        self._file.free(entry.state)
        self._file.free(entry.arrays)
        return self._resident.pop(policy_id, self._referenced.pop(policy_id, None))

    def _release(self, policy_id: str, policy: Policy | None) -> None:
        """Closes a policy that has left the map, once nothing here uses it."""
        if policy is None or not hasattr(policy, "close"):
            return
        if policy_id in self._pins:
            self._removed_while_pinned.setdefault(policy_id, {})[id(policy)] = policy
        elif not any(policy is other for other in (*self._resident.values(), *self._referenced.values())):
            close_policy(policy)


def _note_dtypes(entry: _Entry, policy: Policy) -> None:
    entry.recipe = with_weight_dtypes(entry.recipe, policy)
    entry.spec = with_weight_dtypes(entry.spec, policy)


def _device_config(policy: Policy) -> Config | None:
    """The copy of a TorchPolicy is made on the CPU. This config moves it to the policy's device."""
    found = as_torch_policy(policy)
    devices = {str(weight.device) for weight in found.module.parameters()} if found else set()
    return {"device": devices.pop()} if len(devices) == 1 and devices != {"cpu"} else None
