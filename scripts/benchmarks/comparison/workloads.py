"""What is measured, who takes part, and what Headrace is to reach."""

from dataclasses import dataclass
from typing import NamedTuple

NUM_WORKERS = 2
# Headrace's defaults, which are also those that RLlib's IMPALA users know.
FRAGMENT_LENGTH = 50
BROADCAST_INTERVAL = 5
REQUESTS_IN_FLIGHT = 2

RATE, SECONDS, SHARE = "steps/s", "s", "of the raw bytes"


class Contestant(NamedTuple):
    label: str
    entry: str
    """`module:name` under `comparison.contestants`."""
    peer: str | None = None
    """The environment that it runs in, if not Headrace's."""


CONTESTANTS = {
    "headrace": Contestant("Headrace", "ours:Stream"),
    "headrace_10": Contestant("Headrace, 10 a request", "ours:ten_a_request"),
    "headrace_numpy": Contestant("Headrace, NumPy MLP", "ours:numpy_policy"),
    "headrace_stacks": Contestant("Headrace", "stacks:Stacks"),
    "limit": Contestant("No-transport limit", "limit:Limit"),
    "ray": Contestant("Ray's start-up alone", "bare_ray:BareRay"),
    "classic": Contestant("Classic loop", "classic:ClassicLoop", "rllib"),
    "rllib": Contestant("RLlib", "with_rllib:EnvRunners", "rllib"),
    "torchrl": Contestant("TorchRL", "with_torchrl:Collector", "torchrl"),
    "pufferlib": Contestant("PufferLib, async", "with_pufferlib:EnvPool", "pufferlib"),
    "pufferlib_lockstep": Contestant("PufferLib, lockstep", "with_pufferlib:lockstep", "pufferlib"),
}


class Goal(NamedTuple):
    """`contestant` reaches `target` times the rate of `against`. In seconds, it takes at most `target` longer."""

    contestant: str
    against: str | None
    target: float
    level: str = "goal"


@dataclass(frozen=True)
class Workload:
    title: str
    contestants: tuple[str, ...]
    goals: tuple[Goal, ...]
    num_envs: int
    env: str = "CartPole-v1"
    policy: str | None = None
    """Either "numpy" or "torch". None where fragments are ready-made or actions random."""
    ready_made: bool = False
    unit: str = RATE
    stretch: float = 1.0
    """Lengthens the runs where batches are so rare that a short run would hold only a few."""

    @property
    def train_batch_size(self) -> int:
        """One fragment a worker, so that a run holds whole rounds. Lone unrolls get the default size instead."""
        return 500 if self.num_envs == 1 else NUM_WORKERS * self.num_envs * FRAGMENT_LENGTH


def _atari(game: str) -> Workload:
    goals = Goal("headrace", "classic", 4, "minimum"), Goal("headrace", "classic", 10)
    return Workload(f"Ready-made {game} fragments", ("headrace", "classic"), goals, 8, game, ready_made=True)


_PEERS = ("torchrl", "rllib", "pufferlib", "pufferlib_lockstep")

WORKLOADS = {
    "fragments-pong": _atari("Pong"),
    "fragments-breakout": _atari("Breakout"),
    "fragments-seaquest": _atari("Seaquest"),
    "fragments-50-rows": Workload(
        "Ready-made 50-row fragments",
        ("headrace", "headrace_10", "classic"),
        (Goal("headrace", "classic", 2, "minimum"), Goal("headrace_10", "classic", 10)),
        num_envs=1,
        ready_made=True,
    ),
    "cartpole-numpy-16": Workload(
        "Live CartPole, NumPy MLP, 16 envs a worker",
        ("headrace", "headrace_10", "limit"),
        (Goal("headrace", "limit", 0.6, "minimum"), Goal("headrace", "limit", 0.8)),
        num_envs=16,
        policy="numpy",
    ),
    "cartpole-numpy-256": Workload(
        "Live CartPole, NumPy MLP, 256 envs a worker",
        ("headrace", "limit"),
        (Goal("headrace", "limit", 0.9),),
        num_envs=256,
        policy="numpy",
    ),
    "cartpole-torch": Workload(
        "Live CartPole, torch MLP, 16 envs a worker",
        ("headrace", *_PEERS, "limit"),
        (Goal("headrace", "torchrl", 2.5), Goal("headrace", "rllib", 5)),
        num_envs=16,
        policy="torch",
    ),
    "pong": Workload(
        "Live Pong, tiny torch policy, 8 envs a worker",
        ("headrace", *_PEERS, "limit"),
        (Goal("headrace", "limit", 0.95), *(Goal("headrace", peer, 1) for peer in _PEERS)),
        num_envs=8,
        env="ALE/Pong-v5",
        policy="torch",
        stretch=2,
    ),
    "stacked-frames": Workload(
        "Stacks of 4 noisy 256x256x3 frames",
        ("headrace_stacks",),
        (Goal("headrace_stacks", None, 0.3),),
        num_envs=2,
        env="noise",
        unit=SHARE,
        stretch=0.25,
    ),
    "start-up": Workload(
        "Process start to first batch, CartPole, torch MLP",
        ("headrace", "headrace_numpy", "torchrl", "rllib", "pufferlib", "ray"),
        (Goal("headrace_numpy", "ray", 2),),
        num_envs=16,
        policy="torch",
        unit=SECONDS,
    ),
}
