"""What a broadcast of large bfloat16 weights, some of them tied, costs the learner.

For a policy whose `get_weights` is `state_dict()`, and for a `TorchPolicy`, it prints the time of
`broadcast_new_weights()` against that of a plain copy into memory that is in use already, and the bytes that a worker
is sent against those of the weights. The times of the first broadcasts are shown apart.

    python scripts/benchmarks/bench_broadcast.py
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import headrace
from headrace.core.codec.blobs import Draft

WIDTH = 1024
WARM_UP = 4


class Net(nn.Module):
    """A fifth of its weights is an embedding, to which its output layer is tied. It acts with its head alone."""

    def __init__(self, megabytes: float) -> None:
        super().__init__()
        rows = int(megabytes * 1e6 / 2 / WIDTH)
        layers = rows * 4 // 5 // WIDTH
        self.embedding = nn.Parameter(torch.ones(rows - layers * WIDTH, WIDTH, dtype=torch.bfloat16))
        self.output = self.embedding
        self.layers = nn.ParameterList(torch.ones(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(layers))
        self.head = nn.Linear(4, 2, dtype=torch.bfloat16)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.head(obs)


class StateDictPolicy:
    def __init__(self, observation_space, action_space, config) -> None:
        self.module = Net(**config["module_kwargs"])

    def compute_actions(self, obs, state, *, explore=True, action_mask=None):
        return self.module(torch.tensor(obs, dtype=torch.bfloat16)).argmax(1).numpy(), (), {}

    def get_weights(self):
        return self.module.state_dict()

    def set_weights(self, weights) -> None:
        self.module.load_state_dict(weights)


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def bytes_sent(stream) -> int:
    """The size of the parts that one more broadcast writes, which is what each worker copies."""
    sizes = []
    write = Draft.write

    def counting(draft: Draft, memory: np.ndarray):
        sizes.append(memory.nbytes)
        return write(draft, memory)

    Draft.write = counting
    try:
        stream.broadcast_new_weights()
    finally:
        Draft.write = write
    return sum(sizes)


def measure(name: str, policy: type, arguments: argparse.Namespace) -> None:
    config = {"module_class": Net, "module_kwargs": {"megabytes": arguments.megabytes}}
    options = {"num_workers": arguments.num_workers, "transport": arguments.transport, "broadcast_interval": 10**9}
    with headrace.sample_stream("CartPole-v1", policy, policy_config=config, train_batch_size=50, **options) as stream:
        module = stream.workers.local_worker().policy.module
        nbytes = sum(parameter.nbytes for parameter in module.parameters())
        source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
        copies, broadcasts = [], []
        for _ in range(WARM_UP + arguments.repeats):
            stream.next_batch()
            time.sleep(0.5)  # The worker takes the last weights, and then waits, so that it competes with neither.
            copies.append(seconds(lambda: np.copyto(target, source)))
            broadcasts.append(seconds(stream.broadcast_new_weights))
        sent = bytes_sent(stream)
    copy, broadcast = statistics.median(copies[WARM_UP:]), statistics.median(broadcasts[WARM_UP:])
    first = ", ".join(f"{each / copy:.1f}" for each in broadcasts[:WARM_UP])
    print(
        f"{name:12}  {nbytes / 1e6:.0f} MB  time {broadcast / copy:.2f} of a plain copy "
        f"({broadcast * 1e3:.1f} ms against {copy * 1e3:.1f})  bytes {sent / nbytes:.3f}  first broadcasts: {first}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=250)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--num-workers", type=int, default=1)
    parser.add_argument("--transport", choices=["auto", "ray"], default="auto")
    arguments = parser.parse_args()
    measure("state_dict()", StateDictPolicy, arguments)
    measure("TorchPolicy", headrace.TorchPolicy, arguments)


if __name__ == "__main__":
    main()
