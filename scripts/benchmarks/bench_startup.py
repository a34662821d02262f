"""Times a program from the start of its process to its first batch, under each of several Pythons in turn.

    python scripts/benchmarks/bench_startup.py OLD_VENV/bin/python NEW_VENV/bin/python

Each Python needs Headrace. The first is the baseline. An untimed first round fills a bytecode cache for all of them.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

POLICIES = {
    "numpy": "policy = headrace.MLPPolicy",
    "compiled": """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3))

    def forward(self, obs):
        out = self.layers(obs)
        return out[:, :2], out[:, 2]

policy = headrace.TorchPolicy(*headrace.env_spaces("CartPole-v1"), {"compile": True}, module=Net())
""",
}
PROGRAM = """
import time
import gymnasium
import headrace

def slow_env():
    time.sleep({env_seconds})
    return gymnasium.make("CartPole-v1")

{policy}
with headrace.sample_stream(slow_env if {env_seconds} else "CartPole-v1", policy, num_workers=2) as stream:
    stream.next_batch()
    print("first batch", flush=True)
"""


def seconds_to_first_batch(python: str, folder: Path) -> float:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    variables.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    began = time.perf_counter()
    with subprocess.Popen([python, "program.py"], cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as run:
        arrived = any(line == "first batch\n" for line in run.stdout)
        seconds = time.perf_counter() - began
        run.communicate()
    if run.returncode or not arrived:
        sys.exit(f"The program failed under {python}.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--policy", choices=POLICIES, default="numpy")
    parser.add_argument("--env-seconds", type=float, default=0, help="how long the env's constructor sleeps")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "program.py").write_text(PROGRAM.format(policy=POLICIES[args.policy], env_seconds=args.env_seconds))
        rounds = [[seconds_to_first_batch(python, folder) for python in args.pythons] for _ in range(1 + args.rounds)]
    timed = list(zip(*rounds[1:], strict=True))
    for python, seconds in zip(args.pythons, timed, strict=True):
        median = statistics.median(seconds)
        each = " ".join(f"{one:.2f}" for one in seconds)
        print(f"{python}: median {median:.2f} s, {median / statistics.median(timed[0]):.2f} of the first ({each})")


if __name__ == "__main__":
    main()
