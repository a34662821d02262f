"""The faults. Each is a generator that yields for as long as it lasts, while the streams are read."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from soaking.network import Host

Fault = Iterator[None]


def pause(seconds: float) -> Fault:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield


def _until_gone(pid: int) -> Fault:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            yield


def _living_actors() -> dict[str, dict]:
    return {actor_id: row for actor_id, row in ray._private.state.actors().items() if row["State"] == "ALIVE"}


def pids_of(actors: Callable[[], list]) -> list[int]:
    ids = {actor._actor_id.hex() for actor in actors()}
    return [row["Pid"] for actor_id, row in _living_actors().items() if actor_id in ids]


def pids_of_class(name: str) -> list[int]:
    return [row["Pid"] for row in _living_actors().values() if row["ActorClassName"] == name]


def signalled(find_pids: Callable[[], list[int]], number: signal.Signals) -> Fault:
    """Signals one of the processes, and lasts until it is gone."""
    while not (pids := find_pids()):
        yield from pause(1)
    victim = random.choice(pids)
    os.kill(victim, number)
    yield from _until_gone(victim)


def broken_env(fuse: Path, how: str) -> Fault:
    """Lasts until the process of the env that broke is gone."""
    draft = fuse.with_name("draft")
    draft.write_text(how)
    draft.rename(fuse)
    while fuse.exists():
        yield
    (claimed,) = fuse.parent.glob(f"{fuse.name}.*")
    yield from _until_gone(int(claimed.suffix[1:]))
    claimed.unlink()


def outage(disk: Path, seconds: float) -> Fault:
    """`disk` is a link, which leads to no folder meanwhile."""
    aside = disk.with_name(f"{disk.name}-{time.monotonic_ns()}")
    os.symlink(os.devnull, aside)
    target = os.readlink(disk)
    os.replace(aside, disk)
    yield from pause(seconds)
    os.symlink(target, aside)
    os.replace(aside, disk)


def _is_alive(host: Host) -> bool:
    return any(node["Alive"] for node in ray.nodes() if node["NodeManagerAddress"] == host.ip)


def _until_declared_dead(host: Host) -> Fault:
    while _is_alive(host):
        yield from pause(1)


def partition(host: Host, seconds: float | None) -> Fault:
    """Cuts the host off for so long, or with None until Ray declares it dead. A dead node is then started again."""
    host.cut()
    yield from _until_declared_dead(host) if seconds is None else pause(seconds)
    host.heal()
    # TCP retries ever more slowly, so Ray may give the node up even after its link is back.
    probe = ray.remote(num_cpus=0, resources={f"node:{host.ip}": 0.001}, max_calls=1)(lambda: None).remote()
    while _is_alive(host) and not ray.wait([probe], timeout=0)[0]:
        yield from pause(1)
    if not _is_alive(host):
        host.start_ray()


def power_cut(host: Host) -> Fault:
    host.power_off()
    yield from _until_declared_dead(host)
    host.start_ray()
