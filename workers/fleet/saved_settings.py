"""Turns `set_attr` values and the wrappers' statistics into JSON for a saved state, and back for a resume."""

from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from headrace.core.errors import OptionError, StorageError
from headrace.policies.storage.encoding import decode_plain, encode_plain, reading
from headrace.workers.envs.access import Setting
from headrace.workers.envs.wrapper_statistics import SAVED_NAME, Moments, Statistics, is_of_each_env

_RESUMED = -1
"""The id of a resumed setting. No Undo has it."""


def to_json(setting: Setting, num_workers: int, envs_per_worker: int) -> dict[str, object]:
    """For a value that cannot be stored, the entry says why. So the save succeeds, and a resume from it refuses."""
    try:
        if not isinstance(setting.value, list | tuple):
            return {"value": encode_plain(setting.value, "Its value")}
        share = setting.values_per_worker
        in_use = islice(cycle(setting.value), share * num_workers)
        values = [encode_plain(value, "Its value") for value in in_use]
        return {"values": values, "one_per_worker": share != envs_per_worker}
    except StorageError as error:
        return {"not_stored": str(error)}


def from_json(name: str, saved: Mapping[str, Any], num_workers: int, envs_per_worker: int) -> Setting:
    """Envs take the values of a list in turn. Raises an OptionError if a value was not stored, or no env gets it."""
    cure = f"To go on, pass resume_without=[{name!r}], and call set_attr again before the first batch."
    with reading(f"The setting {name!r} in resume_from"):
        if "value" in saved:
            return Setting(name, decode_plain(saved["value"]), num_workers, _RESUMED, resumed=True)
        if "not_stored" in saved:
            problem = f"resume_from lacks what set_attr({name!r}) had set. {saved['not_stored']}"
        else:
            values = saved["values"]
            count = num_workers * (1 if saved["one_per_worker"] else envs_per_worker)
            taken = list(islice(cycle(values), count))
            if all(value in taken for value in values[count:]):
                return Setting(name, decode_plain(taken), num_workers, _RESUMED, resumed=True)
            problem = (
                f"resume_from holds a value of set_attr({name!r}) for each of {len(values)} envs, but there are now "
                f"{count}, so no env would get some of them."
            )
    raise OptionError(f"{problem} {cure}")


def statistics_to_json(by_worker: Mapping[int, Statistics]) -> object:
    """By kind of wrapper, the moments of all workers' envs in their order."""
    joined: dict[str, list[tuple[object, ...]]] = {}
    for index in sorted(by_worker):
        for kind, each_env in by_worker[index].items():
            joined.setdefault(kind, []).extend(map(tuple, each_env))
    return encode_plain(joined, SAVED_NAME)


def statistics_from_json(saved: object, num_workers: int, envs_per_worker: int) -> dict[int, Statistics]:
    """By worker index. Envs take the moments in turn, as they do the values of a list."""
    by_worker: dict[int, dict[str, list[Moments]]] = {index: {} for index in range(1, num_workers + 1)}
    with reading(f"The entry {SAVED_NAME!r} in resume_from"):
        for kind, entries in decode_plain(saved).items():
            in_turn = cycle([Moments(*entry) for entry in entries])
            for own in by_worker.values():
                own[kind] = list(islice(in_turn, envs_per_worker if is_of_each_env(kind) else 1))
    return dict(by_worker)
