"""The greatest sizes that Headrace accepts.

Each is far above real use. They turn a slip, such as a zero too many, into an error before any memory is spent on it.
"""

ACTORS = 10_000
"""Workers, aggregation actors or inference servers."""
ENVS_PER_WORKER = 250_000
ENVS = 10_000_000
"""Over all the workers of a stream."""
REQUESTS_IN_FLIGHT = 10_000
"""At one worker."""
FRAGMENTS_PER_REQUEST = 10_000
QUEUED_BATCHES = 10_000
STEPS = 100_000_000
"""In a fragment, a request, a train batch or a draw from a replay buffer."""
BYTES = 64 * 2**30
"""In any of those, uncompressed."""
EPISODE_STEPS = 1_000_000
"""In one episode that is delivered whole, over all its agents."""
HELD_BYTES = 4 * 2**30
"""Of the episodes and groups that one worker holds until they are whole."""
GROUP_SIZE = 100_000
EPISODES = 1_000_000
"""In one evaluation, or one call of a worker's `sample`."""
