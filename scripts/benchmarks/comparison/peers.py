"""A virtual environment for each peer."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from headrace import HeadraceError

NAMES = ("rllib", "torchrl", "pufferlib")
TORCH = "torch==2.13.0"
_INSTALL_TIMEOUT_S = 1800


def _installs() -> dict[str, list[list[str]]]:
    """Arguments of `pip install`, in order. Ray and the envs match Headrace's wherever the peer allows it."""
    ray, gymnasium, ale = (f"=={version(name)}" for name in ("ray", "gymnasium", "ale-py"))
    pettingzoo = [f"{name}=={version(name)}" for name in ("pettingzoo", "mpe2")]
    return {
        # RLlib pins its own Gymnasium. Its Ray is started by Headrace, whose import needs lazy_loader.
        "rllib": [[TORCH, f"ray[rllib]{ray}", f"ale-py{ale}", "lazy_loader", *pettingzoo]],
        "torchrl": [[TORCH, "torchrl==0.15.0", f"gymnasium{gymnasium}", f"ale-py{ale}", *pettingzoo]],
        # 2.0.2 is the last release with a wheel, and pufferlib-core 3 pins another torch. Its own pins would bring a
        # Gymnasium without the vector envs that the others use, so it gets just what `pufferlib.vector` imports.
        "pufferlib": [
            [TORCH, "numpy<2", "psutil", "gym==0.23.0", f"gymnasium{gymnasium}", f"ale-py{ale}", *pettingzoo],
            ["--no-deps", "--only-binary=:all:", "pufferlib==2.0.2"],
        ],
    }


def python_of(peer: str, folder: Path) -> Path:
    """Makes the peer's environment, unless it is there and up to date."""
    home = folder.absolute() / peer
    python, stamp = home / "bin" / "python", home / "installed.json"
    installs = [[TORCH], *_installs()[peer]]
    if stamp.exists() and stamp.read_text() == json.dumps(installs):
        return python
    print(f"Installing {peer} in {home}", file=sys.stderr)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    for command in ([sys.executable, "-m", "venv", str(home)], *(pip + arguments for arguments in installs)):
        done = subprocess.run(command, capture_output=True, text=True, timeout=_INSTALL_TIMEOUT_S)
        if done.returncode:
            raise HeadraceError(
                f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}\nTo go on, leave it out with --without {peer}."
            )
    stamp.write_text(json.dumps(installs))
    return python
