"""Asks a policy about all envs of a vector env, and writes what it saw and answered to a rollout buffer."""

from time import perf_counter

from numpy import ndarray

from headrace.core import nest
from headrace.core.interfaces import Policy
from headrace.core.nest import Array, Nest
from headrace.core.process.stages import ENV_STEP, PACKING, POLICY, running_clock
from headrace.policies.calling import PolicyCaller
from headrace.policies.pipeline import Pipeline
from headrace.policies.policy_spaces import Spaces
from headrace.workers.collect.acting import Act, acting
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.interfaces import ActingMode
from headrace.workers.collect.vector.rollout_buffer import RolloutBuffer


class VectorPolicy:
    """The policy's half of a vector collector's step loop. It keeps the recurrent state of each env.

    ```python
    policy.reset()
    policy.begin(mode)
    for tick in range(ticks):
        actions = policy.act(rollout, tick, obs, mask, info)
        ...  # Step the env, and `restart` the envs that begin an episode.
    policy.pause(rollout, ticks, mask)
    ```
    """

    def __init__(
        self, policy: Policy, spaces: Spaces, counters: WorkerCounters, num_envs: int, keep_env_obs: bool
    ) -> None:
        self.pipeline = Pipeline(policy, spaces)
        self.keeps_env_obs = keep_env_obs and self.pipeline.connectors is not None
        """Whether the rows need the env's observations beside those that the policy sees."""
        self._caller = PolicyCaller(policy)
        self.wants_info = self._caller.wants_info
        self._counters = counters
        self._width = num_envs
        space = self.pipeline.action_space
        self._usual_actions = space.dtype, (num_envs, *(space.shape or ()))
        self._act: Act = self._caller.act
        self._explore = True
        self.state: Nest = ()
        self.is_recurrent = False

    def reset(self) -> None:
        self.state = self._caller.initial_state(self._width)
        self.is_recurrent = bool(nest.leaves(self.state))

    def restart(self, flags: Array) -> None:
        """Gives the flagged envs of a recurrent policy their initial state."""
        # The initial state may be random, and its row i may be meant for env i. So get a new one for all envs.
        self.state = nest.where(flags, self._caller.initial_state(self._width), self.state)

    def begin(self, mode: ActingMode) -> None:
        """Call it once for each of the collector's orders."""
        self._act = acting(self._caller, mode, self.pipeline.action_space, self._counters.next_seed)
        self._explore = mode.explore

    def act(self, rollout: RolloutBuffer, tick: int, obs: Nest, mask: Nest, info: Nest) -> Nest:
        """Returns a copy of the actions, in the form of their space. From then on the clock times the env's step."""
        if self.is_recurrent or mask is not None:
            self._note_inputs(rollout, tick, mask)
        counters = self._counters
        stage_log = running_clock().log
        stage_log.extend((POLICY, perf_counter()))
        actions, self.state, extras = self._act(obs, self.state, self._explore, mask, counters.timestep, info)
        stage_log.extend((ENV_STEP, perf_counter()))
        counters.timestep += self._width
        dtype, shape = self._usual_actions
        if type(actions) is ndarray and actions.dtype is dtype and actions.shape == shape:
            actions = actions.copy()
        else:
            actions = self.pipeline.conform_actions(actions, (self._width,))
        rollout.note_outputs(tick, actions, extras)
        return actions

    def pause(self, rollout: RolloutBuffer, next_tick: int, mask: Nest) -> None:
        """Call it after a run of steps.

        The next tick's mask is the last row's `new_action_mask`. Its state gives a first fragment of one step the dtype
        of those that follow.
        """
        stage_log = running_clock().log
        stage_log.extend((PACKING, perf_counter()))
        self._note_inputs(rollout, next_tick, mask)

    def _note_inputs(self, rollout: RolloutBuffer, tick: int, mask: Nest) -> None:
        if self.is_recurrent:
            rollout.buffers["state"].rows[tick] = self.state
        if mask is not None:
            rollout.buffers["action_mask"].rows[tick] = mask
