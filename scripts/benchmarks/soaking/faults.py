"""The faults. Each is a generator that yields for as long as it lasts, while the streams are read."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from headrace.testing import CountingEnv

Fault = Iterator[None]


class BreakableEnv(CountingEnv):
    """Goes wrong as a file named after its process says."""

    def __init__(self, folder: Path, step_seconds: float) -> None:
        super().__init__((20, 3, 70), step_seconds)
        self._fuse, self._how = folder / str(os.getpid()), ""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        if terminated and self._fuse.exists():
            self._how = self._fuse.read_text()
            self._fuse.unlink()
            if self._how.startswith("raised"):
                raise RuntimeError("the soak broke this env")
            obs, reward = (obs, float("nan")) if self._how == "gave NaN" else (obs[:2], reward)
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        if self._how.endswith("hung"):
            time.sleep(3600)


def pause(seconds: float) -> Fault:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield


def harm(actors: Callable[[], list], act: Callable[[psutil.Process], None]) -> Fault:
    """Lasts until the victim's process is gone."""
    ref = random.choice(actors()).__ray_call__.remote(lambda _: os.getpid())
    while not ray.wait([ref], timeout=0)[0]:
        yield
    act(process := psutil.Process(ray.get(ref)))
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            yield


def signalled(actors: Callable[[], list], frozen: bool) -> Fault:
    return harm(actors, lambda process: process.send_signal(signal.SIGSTOP if frozen else signal.SIGKILL))


def broken(workers: Callable[[], list], folder: Path, how: str) -> Fault:
    def light(process: psutil.Process) -> None:
        (folder / "fuse").write_text(how)
        os.rename(folder / "fuse", folder / str(process.pid))

    return harm(workers, light)


def outage(disk: Path, seconds: float) -> Fault:
    """`disk` is a link, which leads to no folder meanwhile."""
    aside = disk.with_name(f"{disk.name}-{time.monotonic_ns()}")
    os.symlink(os.devnull, aside)
    target = os.readlink(disk)
    os.replace(aside, disk)
    yield from pause(seconds)
    os.symlink(target, aside)
    os.replace(aside, disk)


class SecondNode:
    def __init__(self, cluster: Any, resources: dict[str, int]) -> None:
        self._cluster, self._resources = cluster, resources
        self._add()

    def _add(self) -> None:
        self._node = self._cluster.add_node(num_cpus=0, resources=self._resources)

    def lost(self, seconds: float) -> Fault:
        raylet = psutil.Process(self._node.all_processes["raylet"][0].process.pid)
        on_it = raylet.children(recursive=True)
        self._cluster.remove_node(self._node, allow_graceful=False)
        for process in on_it:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        yield from pause(seconds)
        self._add()
