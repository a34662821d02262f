"""Saves and loads policies, without pickle and without Ray."""

import math
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from headrace.core import nest
from headrace.core.errors import OptionError, OptionTypeError, StorageError
from headrace.core.files import as_private_as
from headrace.core.interfaces import Policy
from headrace.core.manifest import MANIFEST
from headrace.core.nest import Nest
from headrace.policies import devices
from headrace.policies.building import create
from headrace.policies.calling import close_policy
from headrace.policies.spec import Config, PolicySpec, check_storable, listed_connectors, spec_of, without_device
from headrace.policies.state import live_state, restore_policy_state
from headrace.policies.storage import manifest
from headrace.policies.storage.class_names import ClassList, KnownClasses, is_nameable, name_of
from headrace.policies.storage.config_encoding import decode_config, encode_config
from headrace.policies.storage.encoding import reading
from headrace.policies.storage.policy_map import PolicyMap
from headrace.policies.storage.state_file import read_state, write_state
from headrace.policies.torch.changed_layers import layers_lost
from headrace.policies.torch.compiling.compiled_policy import CompiledFactory
from headrace.policies.worker_specs import with_weight_dtypes

_Result = TypeVar("_Result")
_Parsed = tuple[dict[str, Any], dict[str, PolicySpec], dict[str, Nest]]
_READ_ATTEMPTS = 10


def save_policies(
    path: str | os.PathLike[str], policies: Mapping[str, Policy], *, specs: Mapping[str, PolicySpec] | None = None
) -> None:
    """Writes policies to a checkpoint: each one's spec, and its `get_state()` or weights, with its connectors' state.

    A checkpoint that is there stays whole until the new one is, and other files in the folder are left alone.

    Args:
        path: A local folder, which is made if need be.
        policies: Policies by id. A `PolicyMap` is saved one policy at a time, and none is evicted.
        specs: Specs by id, for policies that have no `policy_spec` with a class, or in the place of theirs.

    Raises:
        OptionError: If a policy has no spec from which it could be built again, or `policies` is a `PolicyMap`
            that lacks what `add_policy` has added to the league that started from it, or a module has a hook or a
            layer that its spec would not give it. The last two are raised after the writing.
        StorageError: If a config or state holds what only pickle could store, or the folder cannot be written.
    """
    stored = stored_specs(policies, specs or {})
    if not isinstance(policies, PolicyMap):
        write_checkpoint(path, stored, lambda policy_id: live_state(policies[policy_id]))
        check_layers(policies, specs or {})
        return
    write_checkpoint(path, stored, policies.state_of, policies.policy_config)
    check_layers(policies, specs or {})
    if missing := sorted(policies.added_to_league - stored.keys()):
        # This is raised after the writing, so that a long run does not lose the policies that the map does have.
        raise OptionError(
            f"The checkpoint was written, but lacks {len(missing)} policies, such as {missing[0]!r}: add_policy() adds "
            "to the workers' league, not to the PolicyMap that they started from. Save the league with "
            "workers.save_policies(path), or pass dict(policy_map) to save the map's own policies alone."
        )


def check_layers(policies: Mapping[str, Policy], given: Mapping[str, PolicySpec]) -> None:
    """Raises if a saved policy has hooks or layers that its spec lacks. It loads none of a PolicyMap's policies.

    Call it after the checkpoint is written, so that the error loses no weights.
    """
    for policy_id in policies:
        if isinstance(policies, PolicyMap):
            lost = () if policy_id in given else policies.layers_lost(policy_id)
        else:
            lost = layers_lost(policies[policy_id], given.get(policy_id))
        if lost:
            raise OptionError(
                f"The checkpoint was written, but policy {policy_id!r} would come back as another policy: a hook or a "
                f"replaced layer is code, which no checkpoint holds, and it has such in {list(lost)}. Make that "
                "change in the constructor of its module_class, or of a subclass of TorchPolicy."
            )


def write_checkpoint(
    path: str | os.PathLike[str],
    specs: Mapping[str, object],
    state_of: Callable[[str], Nest],
    base_config: Config | None = None,
) -> None:
    """`specs` are from `stored_specs`. Only one state is in memory at a time."""
    folder = manifest.as_folder(path)
    entries = {policy_id: {"spec": spec} for policy_id, spec in specs.items()}
    config = encode_config(devices.as_names(base_config or {}), "policy_config")
    try:
        if (folder / MANIFEST).exists() and not manifest.is_checkpoint(folder):
            raise StorageError(f"{folder} has a {MANIFEST} that is not a checkpoint's. Choose another folder.")
        is_new = not folder.is_dir()
        folder.mkdir(parents=True, exist_ok=True)
        replaced = [folder / name for name in (MANIFEST, *manifest.files_named(folder))]
        ours: set[str] = set()
        earlier: set[str] = set()
        try:
            for policy_id, entry in entries.items():
                name = f"policy-{uuid.uuid4().hex}.safetensors"
                ours.add(name)
                with as_private_as(folder / name, replaced):
                    entry |= _write_policy(folder / name, policy_id, state_of(policy_id))
            earlier = manifest.files_named(folder)
            manifest.write(folder, config, entries)
        finally:
            # Ask the manifest on disk which files are in use. After an interruption it may be the old or the new.
            for name in (ours | earlier) - manifest.files_named(folder):
                (folder / name).unlink(missing_ok=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
    except OSError as error:
        raise StorageError(f"The checkpoint could not be written to {folder}: {error}") from error


def stored_specs(policies: Mapping[str, Policy], given: Mapping[str, PolicySpec]) -> dict[str, object]:
    """Each policy's spec as a checkpoint holds it. Raises for one that could not be built again."""
    for name, value in (("policies", policies), ("specs", given)):
        if not isinstance(value, Mapping):
            raise OptionTypeError(f"{name} must be a mapping from policy ids, not {type(value).__name__}.")
    if strays := [policy_id for policy_id in given if policy_id not in policies]:
        raise OptionError(f"specs names {strays}, but policies does not.")
    if isinstance(policies, PolicyMap):
        own: Mapping[str, PolicySpec | None] = policies.policy_specs
    else:
        for policy_id, policy in policies.items():
            check_storable(policy_id, policy, given.get(policy_id))
        own = {key: _as_cast(spec_of(policy), policy) for key, policy in policies.items()}
        given = {key: _as_cast(spec, policies[key]) for key, spec in given.items()}
    return {policy_id: _serialized(policy_id, given.get(policy_id, spec), spec) for policy_id, spec in own.items()}


def _as_cast(spec: Any, policy: Policy) -> Any:
    """Adds the dtypes that the policy was cast to. What is not a spec is left for `_serialized` to refuse."""
    return with_weight_dtypes(spec, policy) if isinstance(spec, PolicySpec) else spec


def _serialized(policy_id: str, spec: PolicySpec | None, own: PolicySpec | None) -> object:
    advice = f"Pass specs={{{policy_id!r}: PolicySpec(policy_class, observation_space, action_space, config)}}."
    if not isinstance(spec, PolicySpec):
        raise OptionError(f"Policy {policy_id!r} has no spec, so it could not be built again. {advice}")
    if isinstance(spec.policy_class, CompiledFactory):
        if not spec.policy_class.stored_spec:
            raise OptionError(
                f"Policy {policy_id!r} is compiled, and could not be built again from what this process has of it. "
                "Save the learner's own policy, with save_policies()."
            )
        return spec.policy_class.stored_spec
    policy_class = spec.policy_class
    if not is_nameable(policy_class):
        raise OptionError(f"The spec of policy {policy_id!r} needs a class, not {spec.policy_class!r}. {advice}")
    if connectors := listed_connectors(own):
        spec = replace(spec, config={"connectors": connectors, **(spec.config or {})})
    if name_of(policy_class) == "headrace.TorchPolicy":
        spec = without_device(spec)
    if spec.config:
        spec = replace(spec, config=devices.as_names(spec.config))
    try:
        return spec.serialize()
    except StorageError as error:
        raise StorageError(f"The spec of policy {policy_id!r}: {error}") from error


def _write_policy(file: Path, policy_id: str, state: Nest) -> dict[str, object]:
    write_state(file, state, f"The state of policy {policy_id!r}")
    with file.open("rb+") as written:
        os.fsync(written.fileno())
    if isinstance(state, Mapping) and set(state) == {"policy", "connectors"}:
        state = state["policy"]
    parameters = sum(math.prod(leaf.shape) for leaf in nest.leaves(state) if hasattr(leaf, "shape"))
    return {"file": file.name, "bytes": file.stat().st_size, "crc32": manifest.checksum(file), "parameters": parameters}


def _read(path: str | os.PathLike[str], read: Callable[[Path, dict[str, Any]], _Result]) -> _Result:
    """Calls `read` with the folder and its manifest, and again if a save replaces the checkpoint meanwhile."""
    folder = manifest.as_folder(path)
    try:
        for _ in range(_READ_ATTEMPTS):
            contents = manifest.read(folder)
            try:
                return read(folder, contents)
            except (StorageError, FileNotFoundError):
                if manifest.read(folder) == contents:
                    raise
    except OSError as error:
        raise StorageError(f"The checkpoint at {folder} could not be read: {error}") from error
    raise StorageError(f"The checkpoint at {folder} was replaced {_READ_ATTEMPTS} times while it was being read.")


def _spec_here(stored: Mapping[str, Any], known: KnownClasses) -> PolicySpec:
    """A stored spec, with devices that this process has."""
    spec = PolicySpec.deserialize(stored, known)
    return replace(spec, config=devices.for_this_process(spec.config)) if spec.config else spec


def load_policies_from_checkpoint(
    path: str | os.PathLike[str], policy_ids: Iterable[str] | None = None, *, policy_classes: ClassList = ()
) -> dict[str, Any]:
    """Builds and restores the policies of a checkpoint, and returns them by id.

    Act on an env's observations with `compute_batch_actions` or `local_policy_inference`. A policy's own
    `compute_actions` does not run its connectors.

    Args:
        path: The folder that `save_policies` wrote.
        policy_ids: Those to load. None loads all.
        policy_classes: The classes of your own that they need: policies, connectors, and any in a config. A name in a
            checkpoint is never imported. For a class that has moved, give a dict from its stored name to the class.

    Raises:
        OptionError: If the checkpoint lacks one of `policy_ids`.
        StorageError: If it is missing, damaged or of a newer format, or names a class that was not given.
    """
    if isinstance(policy_ids, str):
        raise OptionTypeError(f"policy_ids must be a list of ids, such as [{policy_ids!r}].")
    known = KnownClasses(policy_classes)
    wanted = None if policy_ids is None else list(dict.fromkeys(policy_ids))

    def load(folder: Path, contents: dict[str, Any]) -> dict[str, Policy]:
        stored = contents["policies"]
        if missing := [policy_id for policy_id in wanted or () if policy_id not in stored]:
            raise OptionError(f"policy_ids names {missing}, but {folder} holds {list(stored)}.")
        with reading(folder):
            ids = stored if wanted is None else wanted
            specs = {policy_id: _spec_here(stored[policy_id]["spec"], known) for policy_id in ids}
        policies = {}
        with ExitStack() as unless_loaded:
            for policy_id, spec in specs.items():
                with reading(folder):
                    file = manifest.checked_file(folder, stored[policy_id])
                # Without a checksum, an error may come from a damaged spec. With one, it is the policy's own error.
                with nullcontext() if contents["verified"] else reading(f"Policy {policy_id!r} in {folder}"):
                    policy = create(policy_id, spec)
                    policies[policy_id] = policy
                    unless_loaded.callback(close_policy, policy)
                    restore_policy_state(policy, read_state(file), adopt=True)
            unless_loaded.pop_all()
        return policies

    return _read(path, load)


def parse_policy_specs_from_checkpoint(path: str | os.PathLike[str], *, policy_classes: ClassList = ()) -> _Parsed:
    """Reads a checkpoint, and builds no policy.

    Args:
        path: The folder that `save_policies` wrote.
        policy_classes: As for `load_policies_from_checkpoint`. A class that is neither Headrace's nor among these is
            given as a placeholder, with its `name`.

    Returns:
        `(config, specs, states)`. `config` is a saved `PolicyMap`'s base config, else `{}`. The other two are dicts by
            policy id, of what `PolicyMap.add_from_state` takes.

    Raises:
        StorageError: If the checkpoint is missing, damaged or of a newer format.
    """
    known = KnownClasses(policy_classes, strict=False)

    def parse(folder: Path, contents: dict[str, Any]) -> _Parsed:
        stored = contents["policies"].items()
        with reading(folder):
            specs = {policy_id: _spec_here(entry["spec"], known) for policy_id, entry in stored}
            states = {
                policy_id: read_state(manifest.checked_file(folder, entry), quiet=True) for policy_id, entry in stored
            }
            return devices.for_this_process(decode_config(contents["config"], known)), specs, states

    return _read(path, parse)


def describe_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """`format_version`, `bytes` and `policies`: for each id its `class`, `parameters` and `bytes`. Loads nothing."""

    def describe(folder: Path, contents: dict[str, Any]) -> dict[str, Any]:
        with reading(folder):
            policies = {
                policy_id: {
                    "class": entry["spec"]["policy_class"]["$class"],
                    "parameters": entry["parameters"],
                    "bytes": manifest.checked_file(folder, entry, contents=False).stat().st_size,
                }
                for policy_id, entry in contents["policies"].items()
            }
        size = (folder / MANIFEST).stat().st_size + sum(policy["bytes"] for policy in policies.values())
        return {"format_version": contents["format_version"], "bytes": size, "policies": policies}

    return _read(path, describe)
