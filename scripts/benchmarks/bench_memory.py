"""The learner process's memory over minutes of ready-made Atari fragments, with replay on."""

import argparse
import time

import psutil

import headrace
from headrace.bench import ready_made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--game", default="Seaquest")
    args = parser.parse_args()
    fragments, weights = ready_made.atari_fragment(args.game), ready_made.random_weights(ready_made.ATARI_WEIGHTS)
    with (
        ready_made.ReadyMadeWorkers(fragments, 50, weights, num_workers=2) as workers,
        headrace.SimpleAggregator(workers, replay_proportion=1, replay_buffer_num_slots=200) as stream,
    ):
        stream.next_batch()
        began = time.monotonic()
        print("seconds  fresh steps  replay MB  private MB  resident MB")
        for tenth in range(1, 11):
            while time.monotonic() < began + args.seconds * tenth / 10:
                stream.next_batch()
            stats, memory = stream.stats(), psutil.Process().memory_info()
            print(
                f"{time.monotonic() - began:7.0f} {stats['num_steps_delivered']:12,} "
                f"{stats['replay_bytes'] / 1e6:10.0f} "
                f"{(memory.rss - memory.shared) / 1e6:11.0f} {memory.rss / 1e6:12.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
