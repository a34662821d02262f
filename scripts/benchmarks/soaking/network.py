"""A Ray cluster of several hosts on one Linux machine, each in a network namespace, with links that can be cut.

A program that is run through `isolated` is the first host, and has no route off the machine. The hosts share the
filesystem and the process ids, but no socket. When the program ends, the kernel ends all that it has started.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

HEAD_IP = "10.99.0.1"
ADDRESS = f"{HEAD_IP}:6379"
_INSIDE = "HEADRACE_ISOLATED"

# Ray's own command line, but with no dashboard process, and with the host's address known instead of looked up.
_RAY = """
import sys
from unittest.mock import patch
from ray.scripts.scripts import main
from headrace.cluster.ray_internals import without_network

ip = sys.argv.pop(1)
with (
    without_network(),
    patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    patch("ray._private.services.node_ip_address_from_perspective", lambda address=None: ip),
):
    main()
"""


def isolated(*command: str | Path) -> list[str | Path]:
    """The command line that runs `command` in new namespaces."""
    user = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *user, "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The shell stays as process 1, which has to collect the orphans that end.
    return [*unshare, "env", f"{_INSIDE}=1", "sh", "-c", '"$@"; exit', "sh", *command]


def is_isolated() -> bool:
    return _INSIDE in os.environ


def why_unavailable() -> str | None:
    """None if this machine lets this user make such a cluster."""
    missing = [tool for tool in ("unshare", "nsenter", "ip", "mount", "hostname") if not shutil.which(tool)]
    if missing:
        return f"Network namespaces need {', '.join(missing)}, from util-linux and iproute2."
    trial = "ip link add name lan type bridge && ip link add name one type veth peer name other"
    trial += " && mount --bind /etc/hosts /etc/hosts"
    done = subprocess.run(isolated("sh", "-c", trial), capture_output=True, text=True, timeout=60)
    return f"Network namespaces cannot be made here: {done.stderr.strip()}" if done.returncode else None


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")


class Head:
    """Makes this process's host the head node, by the recipe in the manual. `folder` must have a short path."""

    def __init__(self, folder: Path, resources: Mapping[str, float], **system_config: int) -> None:
        if not is_isolated():
            raise RuntimeError("This would change the machine's own network. Run the program through isolated().")
        self.folder = folder
        self._num_hosts = 1
        names = [f"10.99.0.{number} host{number}" for number in range(1, 10)]
        for name, lines in (("hosts", ["127.0.0.1 localhost", *names]), ("resolv.conf", ["nameserver 127.0.0.1"])):
            (folder / name).write_text("\n".join(lines) + "\n")
            _run("mount", "--bind", folder / name, f"/etc/{name}")
        _run("hostname", "host1")
        _run("ip", "link", "set", "lo", "up")
        _run("ip", "link", "add", "name", "lan", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        _run("ip", "address", "add", f"{HEAD_IP}/24", "dev", "lan")

        for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
            os.environ.pop(name, None)
        (folder / "host1").mkdir()
        os.environ.update(HOME=str(folder / "host1"), RAY_TMPDIR=str(folder), RAY_AUTH_MODE="token")
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        _run(sys.executable, "-c", _RAY, HEAD_IP, "get-auth-token", "--generate")
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--system-config={json.dumps(system_config)}"]
        _run(*_ray_start(HEAD_IP, 0, resources), *head)

    def add_host(self, num_cpus: int, resources: Mapping[str, float], own_disk: Path | None = None) -> "Host":
        """Returns a host that has joined the cluster. It does not share the folder `own_disk` with the others."""
        self._num_hosts += 1
        return Host(self.folder, self._num_hosts, num_cpus, resources, own_disk)


def _ray_start(ip: str, num_cpus: int, resources: Mapping[str, float]) -> list[str]:
    sizes = [f"--num-cpus={num_cpus}", f"--resources={json.dumps(resources)}", f"--object-store-memory={100 << 20}"]
    return [sys.executable, "-c", _RAY, ip, "start", f"--node-ip-address={ip}", *sizes]


class Host:
    """A further host, with a home folder of its own that holds a copy of the cluster's token."""

    def __init__(
        self, folder: Path, number: int, num_cpus: int, resources: Mapping[str, float], own_disk: Path | None
    ) -> None:
        self.name = f"host{number}"
        self.ip = f"10.99.0.{number}"
        self._home = folder / self.name
        self._start = [*_ray_start(self.ip, num_cpus, resources), f"--address={ADDRESS}"]
        if own_disk:
            mount = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
            self._start = ["unshare", "--mount", "sh", "-c", mount, str(own_disk), *self._start]
        shutil.copytree(folder / "host1/.ray", self._home / ".ray")

        # A namespace lasts as long as a process is in it.
        keep = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {self.name}; echo; exec sleep 1000000"]
        self._keeper = subprocess.Popen(keep, stdout=subprocess.PIPE)
        self._keeper.stdout.readline()
        peer = ["peer", "name", "eth0", "netns", str(self._keeper.pid)]
        _run("ip", "link", "add", "name", self.name, "up", "type", "veth", *peer)
        self.heal()
        self._run("sh", "-c", f"ip link set lo up && ip address add {self.ip}/24 dev eth0 && ip link set eth0 up")
        self.start_ray()

    def _run(self, *command: str) -> None:
        _run("nsenter", f"--target={self._keeper.pid}", "--net", "--uts", "env", f"HOME={self._home}", *command)

    def start_ray(self) -> None:
        self._run(*self._start)

    def cut(self) -> None:
        """From now on its packets are dropped, and neither side is told."""
        _run("ip", "link", "set", self.name, "nomaster")

    def heal(self) -> None:
        _run("ip", "link", "set", self.name, "master", "lan")

    def power_off(self) -> None:
        """Kills every process on the host."""
        while running := self._processes():
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)

    def _processes(self) -> list[psutil.Process]:
        namespace = os.readlink(f"/proc/{self._keeper.pid}/ns/net")
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):  # It has ended.
                if process.pid != self._keeper.pid and os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                    found.append(process)
        return found
