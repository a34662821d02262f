"""What is measured, and who takes part."""

from collections.abc import Mapping
from dataclasses import dataclass, field

NUM_WORKERS = 2
# Headrace's defaults, which are also those that RLlib's IMPALA users know.
FRAGMENT_LENGTH = 50
BROADCAST_INTERVAL = 5
REQUESTS_IN_FLIGHT = 2

RATE, SECONDS, SHARE = "steps/s", "s", "of the raw bytes"
UNEVEN, SPREAD, CHEAP_AGENTS = "Uneven-v0", "SimpleSpread-v0", "CheapAgents-v0"
AGENTS_AN_ENV = {SPREAD: 3, CHEAP_AGENTS: 64}

Options = Mapping[str, object]


@dataclass(frozen=True)
class Contestant:
    label: str
    entry: str
    """`module:name` under `comparison.contestants`. It is called with the workload and `options`."""
    peer: str | None = None
    """The environment that it runs in, if not Headrace's."""
    options: Options = field(default_factory=dict)


_COMPILED = {"compiled": True}
# A contestant is frozen while the others run, which to its envs looks like one very long step.
_PATIENT = {"env_timeout_s": 3600}

CONTESTANTS = {
    "headrace": Contestant("Headrace", "ours:Stream"),
    "headrace_compiled": Contestant("Headrace, compiled", "ours:Stream", options=_COMPILED),
    "headrace_ray": Contestant("Headrace, over Ray calls", "ours:Stream", options={"transport": "ray"}),
    "headrace_users_ray": Contestant("Headrace, user's Ray and actors", "ours:Stream", options={"users_ray": True}),
    "headrace_10": Contestant("Headrace, 10 a request", "ours:Stream", options={"fragments_per_request": 10}),
    "headrace_threads": Contestant("Headrace, threads", "ours:Stream", options={"env_stepping": "threads"} | _PATIENT),
    "headrace_processes": Contestant(
        "Headrace, processes", "ours:Stream", options={"env_stepping": "processes"} | _PATIENT
    ),
    "headrace_numpy": Contestant("Headrace, NumPy MLP", "ours:numpy_policy"),
    "headrace_stacks": Contestant("Headrace", "stacks:Stacks"),
    "classic": Contestant("Classic loop", "classic:ClassicLoop", "rllib"),
    "rllib": Contestant("RLlib", "with_rllib:EnvRunners", "rllib"),
    "rllib_compiled": Contestant("RLlib, compiled", "with_rllib:EnvRunners", "rllib", _COMPILED),
    "torchrl": Contestant("TorchRL", "with_torchrl:collector", "torchrl"),
    "torchrl_compiled": Contestant("TorchRL, compiled", "with_torchrl:collector", "torchrl", _COMPILED),
    "pufferlib": Contestant("PufferLib, async", "with_pufferlib:EnvPool", "pufferlib"),
    "pufferlib_compiled": Contestant("PufferLib, async, compiled", "with_pufferlib:EnvPool", "pufferlib", _COMPILED),
    "pufferlib_lockstep": Contestant(
        "PufferLib, lockstep", "with_pufferlib:EnvPool", "pufferlib", {"per_step": NUM_WORKERS}
    ),
    "limit": Contestant("No-transport limit", "limit:Limit"),
    "limit_eager": Contestant("No-transport limit, eager", "limit:Limit"),
    "limit_alone": Contestant("Each env alone, summed", "limit:OwnRates"),
    "ray": Contestant("Ray's start-up alone", "bare_ray:BareRay"),
}


def is_ours(contestant: str) -> bool:
    return contestant.startswith("headrace")


@dataclass(frozen=True)
class Workload:
    title: str
    contestants: tuple[str, ...]
    num_envs: int
    env: str = "CartPole-v1"
    policy: str | None = None
    """One of "lean", "numpy" and "torch". None where fragments are ready-made or actions random."""
    ready_made: bool = False
    unit: str = RATE
    stretch: float = 1.0
    """Lengthens the runs where batches are so rare that a short run would hold only a few."""
    on_request: tuple[str, ...] = ()
    """Contestants that run only when they are named."""
    warm_up_s: float = 0.4
    """Before each run. It is longer than it takes to drain what was prefetched, as nothing is done with batches."""
    candidates: Mapping[str, tuple[Options, ...]] = field(default_factory=dict, hash=False)
    """Settings to try, by contestant. The best depend on the machine, so each gets a trial, and the fastest is kept."""

    @property
    def num_agents(self) -> int:
        """In one env."""
        return AGENTS_AN_ENV.get(self.env, 1)

    def slots(self, workers: int = NUM_WORKERS) -> int:
        """The agents that one worker steps. However many workers a contestant takes, they share the same envs."""
        return NUM_WORKERS * self.num_envs // workers * self.num_agents

    @property
    def train_batch_size(self) -> int:
        """One fragment a worker, so that a run holds whole rounds. Lone unrolls get the default size instead."""
        return 500 if self.num_envs == 1 else NUM_WORKERS * self.slots() * FRAGMENT_LENGTH


_READY_MADE = ("headrace", "headrace_ray", "headrace_users_ray")


def _atari(game: str) -> Workload:
    return Workload(f"Ready-made {game} fragments", (*_READY_MADE, "classic"), 8, game, ready_made=True)


def _lean(num_envs: int) -> Workload:
    title = f"Live CartPole, lean policy, {num_envs} envs a worker"
    return Workload(title, ("headrace", "headrace_ray", "limit"), num_envs, policy="lean")


def _numpy(num_envs: int) -> Workload:
    title = f"Live CartPole, NumPy MLP, {num_envs} envs a worker"
    return Workload(title, ("headrace", "limit"), num_envs, policy="numpy", on_request=("headrace_ray", "headrace_10"))


_PEERS = ("torchrl", "rllib", "pufferlib")
_COMPILED_PEERS = tuple(f"{peer}_compiled" for peer in _PEERS)
_BATCHED_ON_THREADS = {"batched": True, "env_backend": "threading", "min_batch_size": 16}


def _uneven(total: int, **candidates: tuple[Options, ...]) -> Workload:
    return Workload(
        f"{total} uneven envs, two torch MLPs",
        ("headrace_threads", "headrace_processes", *_PEERS, "limit_alone"),
        num_envs=total // NUM_WORKERS,
        env=UNEVEN,
        policy="torch",
        stretch=3,
        on_request=("headrace",),
        # Every step and reset that was under way ends during a freeze, so the envs need time to spread out again.
        warm_up_s=1.5,
        candidates=candidates,
    )


def _multi_agent(title: str, env: str, num_envs: int) -> Workload:
    return Workload(
        f"{title}, two torch MLPs, {num_envs} envs a worker",
        ("headrace", *_PEERS, "limit_eager"),
        num_envs=num_envs,
        env=env,
        policy="torch",
        on_request=("headrace_compiled", "headrace_ray"),
        candidates={"pufferlib": ({"per_step": 1}, {"per_step": 2})},
    )


WORKLOADS = {
    "fragments-pong": _atari("Pong"),
    "fragments-breakout": _atari("Breakout"),
    "fragments-seaquest": _atari("Seaquest"),
    "fragments-qbert": _atari("Qbert"),
    "fragments-50-rows": Workload(
        "Ready-made 50-row fragments", (*_READY_MADE, "classic"), 1, ready_made=True, on_request=("headrace_10",)
    ),
    "cartpole-lean-16": _lean(16),
    "cartpole-lean-256": _lean(256),
    "cartpole-numpy-16": _numpy(16),
    "cartpole-numpy-256": _numpy(256),
    "cartpole-torch": Workload(
        "Live CartPole, two torch MLPs, 16 envs a worker",
        ("headrace", "headrace_compiled", *_PEERS, *_COMPILED_PEERS, "limit_eager"),
        num_envs=16,
        policy="torch",
        on_request=("headrace_ray", "pufferlib_lockstep"),
    ),
    "pong": Workload(
        "Live Pong, tiny torch policy, 8 envs a worker",
        ("headrace", *_PEERS, "limit_eager"),
        num_envs=8,
        env="ALE/Pong-v5",
        policy="torch",
        stretch=2,
        on_request=("headrace_compiled", "headrace_ray", *_COMPILED_PEERS, "pufferlib_lockstep"),
    ),
    "uneven-16": _uneven(
        16,
        rllib=({"workers": 16},),
        torchrl=({"workers": 16}, _BATCHED_ON_THREADS),
        pufferlib=tuple({"workers": 16, "per_step": 1, "niceness": niceness} for niceness in (0, 19)),
    ),
    "uneven-64": _uneven(
        64,
        # Each runner takes over 300 MB, so one for each env would not fit beside the other contestants.
        rllib=({"workers": 32, "vectorize": "async"},),
        torchrl=({"workers": 64}, {"workers": 32}, _BATCHED_ON_THREADS),
        pufferlib=tuple({"workers": 64, "per_step": per_step, "niceness": 19} for per_step in (1, 2, 4)),
    ),
    "spread": _multi_agent("MPE's simple_spread", SPREAD, 8),
    "agents-64": _multi_agent("64 cheap agents", CHEAP_AGENTS, 4),
    "stacked-frames": Workload(
        "Stacks of 4 noisy 256x256x3 frames", ("headrace_stacks",), num_envs=2, env="noise", unit=SHARE, stretch=0.25
    ),
    "start-up": Workload(
        "Process start to first batch, CartPole, two torch MLPs",
        ("headrace", "headrace_compiled", "headrace_numpy", *_PEERS, "ray"),
        num_envs=16,
        policy="torch",
        unit=SECONDS,
    ),
}
