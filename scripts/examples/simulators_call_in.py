"""IMPALA on simulators that call in: CartPole clients connect over loopback, leave, and come back.

Each env listens on a port, and is played by whichever client connects to it. It waits in `reset` while it has none, and
the other envs go on. The protocol, a line of JSON each way, is this file's own: Headrace sees only a Gymnasium env.
It has no authentication, so it listens on loopback alone. Here the clients are threads; yours can be any program.
"""

import learner_cli  # isort: skip

import argparse
import json
import random
import socket
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from impala_cartpole import ENV, TARGET_RETURN, impala_loss, make_optimiser, make_policy

import headrace


class Line:
    """One end of a connection."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._reader = connection.makefile()

    def send(self, message: object) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> object:
        line = self._reader.readline()
        if not line.endswith("\n"):
            raise ConnectionError("The other end hung up.")
        return json.loads(line)

    def close(self) -> None:
        with suppress(OSError):  # The other end may be gone already.
            self._connection.shutdown(socket.SHUT_RDWR)  # This wakes a thread that waits in `receive`.
        self._reader.close()
        self._connection.close()


class CalledEnv(gym.Env):
    """Writes its port to a file in `ports`, for the clients to find."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, ports: Path) -> None:
        context = headrace.worker_context()
        self._port_file = ports / f"{context.worker_index}-{context.env_index}"
        self._listener: socket.socket | None = None
        self._client: Line | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        if self._listener is None:  # Not in the constructor: the learner makes one env too, to read its spaces.
            self._listener = socket.create_server(("127.0.0.1", 0))
            self._port_file.write_text(str(self._listener.getsockname()[1]))
        while True:
            self._client = self._client or Line(self._listener.accept()[0])
            try:
                self._client.send({"reset": seed})
                return np.array(self._client.receive(), np.float32), {}
            except ConnectionError:  # The client left between episodes, so nothing is lost. Wait for another.
                self._client.close()
                self._client = None

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict]:
        # If the client vanishes here, this step has no outcome, and to make one up would teach something false.
        # So the ConnectionError is left to Headrace, which drops the step and makes a new env.
        self._client.send({"action": int(action)})
        obs, reward, terminated, truncated = self._client.receive()
        return np.array(obs, np.float32), reward, terminated, truncated, {}

    def close(self) -> None:
        for connection in (self._client, self._listener):
            if connection:
                connection.close()


def visit(port: int, steps: int, says_goodbye: bool) -> None:
    """Plays `steps` steps. With `says_goodbye` it then finishes the episode; otherwise it hangs up at once."""
    line = Line(socket.create_connection(("127.0.0.1", port)))
    with gym.make(ENV) as game:
        try:
            while steps > 0 or says_goodbye:
                order = line.receive()
                if "reset" in order and steps <= 0:
                    return
                if "reset" in order:
                    line.send(game.reset(seed=order["reset"])[0].tolist())
                else:
                    obs, reward, terminated, truncated, _ = game.step(order["action"])
                    line.send([obs.tolist(), reward, terminated, truncated])
                    steps -= 1
        finally:
            line.close()


def come_and_go(port_file: Path, steps: int, visits: list[int], stop: threading.Event) -> None:
    """One client. Every fourth visit ends without a goodbye, as in a crash."""
    count = 0
    while not stop.wait(random.uniform(0.05, 0.5)):
        # The env may not listen yet, or its file may name the port of one that has been replaced.
        with suppress(OSError, ValueError):
            visit(int(port_file.read_text()), steps, says_goodbye=count % 4 != 3)
            count += 1
            visits.append(count)


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)
    policy = make_policy(args.seed)
    optimiser = make_optimiser(policy.module)
    visits, stop = [], threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        headrace.sample_stream(
            env=partial(CalledEnv, Path(folder)),
            policy=policy,
            num_workers=args.num_workers,
            num_envs_per_worker=args.clients,
            env_stepping="processes",
            env_timeout_s=None,  # An env may wait hours for a client.
            rollout_fragment_length=20,
            train_batch_size=640,
            broadcast_interval=1,
            deterministic=args.deterministic,
            seed=args.seed,
        ) as stream,
    ):
        for worker_index in range(1, max(args.num_workers, 1) + 1):
            for env_index in range(args.clients):
                client = (Path(folder) / f"{worker_index}-{env_index}", args.visit_steps, visits, stop)
                threading.Thread(target=come_and_go, args=client, daemon=True).start()
        for batch in stream:
            optimiser.zero_grad()
            impala_loss(policy, headrace.to_torch(batch.time_major())).backward()
            optimiser.step()
            if progress.finished(stream, target_return=TARGET_RETURN):
                break
        stop.set()
    print(f"The clients have left {len(visits)} times.")


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=1_000_000)
    parser.add_argument("--clients", type=int, default=4, help="for each worker")
    parser.add_argument("--visit-steps", type=int, default=2000, help="a client leaves after about so many steps")
    learner_cli.run(parser, train)
