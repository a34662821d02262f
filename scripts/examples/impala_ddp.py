"""IMPALA on several learners with DistributedDataParallel: `torchrun --nproc-per-node 2 impala_ddp.py`.

Each rank opens a stream of its own from the same seed. Stops when the ranks' mean return reaches 450 on CartPole.
"""

import learner_cli

# isort: split
import argparse
import os
from contextlib import redirect_stdout
from pathlib import Path

import torch
from impala_cartpole import ENV, TARGET_RETURN, ActorCritic, impala_loss, make_optimiser
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import headrace
from headrace.connectors import NormalizeObservations


def mean_over_ranks(value: float) -> float:
    total = torch.tensor(float(value))
    distributed.all_reduce(total)
    return total.item() / distributed.get_world_size()


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)  # The other cores are the workers'.
    torch.manual_seed(args.seed)
    observations, actions = headrace.env_spaces(ENV)
    sizes = {"inputs": observations.shape[0], "actions": int(actions.n)}
    network, config = ActorCritic(**sizes), {"connectors": [NormalizeObservations()]}
    policy = headrace.TorchPolicy(observations, actions, config, module=DistributedDataParallel(network))
    optimiser = make_optimiser(network)
    with headrace.sample_stream(  # The stream reads its rank from torchrun's variables.
        env=ENV,
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=16,
        rollout_fragment_length=20,
        train_batch_size=320,
        broadcast_interval=1,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            stream.workers.sync_connectors()
            optimiser.zero_grad()
            impala_loss(policy, headrace.to_torch(batch.time_major())).backward()
            optimiser.step()
            # All ranks must leave the loop together, or the others would wait for this one's gradients.
            out_of_steps = mean_over_ranks(progress.finished(stream)) > 0
            if out_of_steps or mean_over_ranks(stream.stats()["episode_return_mean"]) >= TARGET_RETURN:
                break
    if args.save:  # The spec builds the plain network, so that the checkpoint opens without torchrun.
        config |= {"module_class": ActorCritic, "module_kwargs": sizes}
        spec = headrace.PolicySpec(headrace.TorchPolicy, observations, actions, config)
        headrace.save_policies(args.save / f"rank-{distributed.get_rank()}", {"main": policy}, specs={"main": spec})


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=1_000_000)
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each rank's policy below this folder")
    if "RANK" not in os.environ:
        parser.parse_args()
        parser.error("start it with torchrun: torchrun --nproc-per-node 2 impala_ddp.py")
    distributed.init_process_group("gloo")
    if distributed.get_rank():  # One rank's progress, curve and log are enough.
        args = parser.parse_args()
        with redirect_stdout(None):
            train(args, learner_cli.Progress(args.max_steps, None))
    else:
        learner_cli.run(parser, train)
    distributed.destroy_process_group()
