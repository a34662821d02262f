"""`evaluate`, `next_values`, `vtrace` and `gae` on sequences of any length."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import headrace
from headrace import BatchError, SampleBatch, TorchPolicy

SPACES = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32), gym.spaces.Discrete(4, start=1)
# The first `t`, the rows and the end of each sequence. The longest and some others stop in mid-episode.
SEQUENCES = [
    (0, 4, "terminateds"),
    (0, 1, "truncateds"),
    (3, 2, None),
    (0, 7, None),
    (2, 5, "truncateds"),
    (0, 1, None),
]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)

    def forward(self, obs):
        output = self.layer(obs)
        return output[:, :4], output[:, 4]


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = nn.GRUCell(3, 5)

    def initial_state(self, batch_size):
        return torch.full((batch_size, 5), 0.5)

    def forward(self, obs, state):
        state = self.core(obs, state)
        return state[:, :4], state[:, 4], state


def played(policy, sequences=SEQUENCES):
    """A batch that the policy acted in one step at a time, and the value of each row's successor."""
    rng = np.random.default_rng(0)
    batches, successor_values = [], []
    for eps_id, (first_t, length, end) in enumerate(sequences):
        obs = rng.normal(size=(first_t + length + 1, 3)).astype(np.float32)
        states, outputs = [policy.get_initial_state(1)], []
        for seen in obs:
            outputs.append(policy.compute_actions(seen[None], states[-1]))
            states.append(outputs[-1].state)
        own = outputs[first_t:-1]
        columns = {name: np.concatenate([output.extras[name] for output in own]) for name in own[0].extras}
        columns |= {"obs": obs[first_t:-1], "actions": np.concatenate([output.actions for output in own])}
        columns |= {"rewards": rng.normal(size=length), "t": first_t + np.arange(length), "eps_id": [eps_id] * length}
        columns |= {name: (np.arange(length) == length - 1) & (name == end) for name in ("terminateds", "truncateds")}
        parts = {"bootstrap_obs": obs[-1:], "final_obs": obs[-1:] if end else obs[:0], "initial_state": states[first_t]}
        batches.append(SampleBatch(columns, lengths=[length], **parts))
        successor_values += [output.extras["vf_preds"][0] for output in outputs[first_t + 1 :]]
    return SampleBatch.concat_samples(batches), np.array(successor_values)


def real_rows(array, view):
    return torch.as_tensor(array).detach().numpy().T[np.asarray(view["valid"]).T]


def policy_of(module_class):
    return TorchPolicy(*SPACES, {"module_class": module_class, "seed": 0})


@pytest.mark.parametrize("module_class", [Plain, Memory])
def test_a_batch_and_its_padded_view_evaluate_to_what_acting_gave(module_class):
    policy = policy_of(module_class)
    batch, successor_values = played(policy)
    in_order = policy.evaluate(batch)
    assert in_order.logp.detach().numpy() == pytest.approx(batch["action_logp"], abs=1e-5)
    assert in_order.values.detach().numpy() == pytest.approx(batch["vf_preds"], abs=1e-5)
    assert in_order.logits.shape == (batch.count, 4) and in_order.logp.requires_grad

    view = headrace.to_torch(batch.padded())
    now = policy.evaluate(view)
    assert real_rows(now.logp, view) == pytest.approx(batch["action_logp"], abs=1e-5)
    assert real_rows(now.entropy, view) == pytest.approx(in_order.entropy.detach().numpy(), abs=1e-5)
    later = now.bootstrap_values, now.final_values, view["final_index"]
    assert real_rows(headrace.next_values(now.values, *later), view) == pytest.approx(successor_values, abs=1e-5)
    from_stored = headrace.next_values(view["vf_preds"], *later, valid=view["valid"])
    assert real_rows(from_stored, view) == pytest.approx(successor_values, abs=1e-5)


def targets(policy, view):
    now = policy.evaluate(view)
    steps = {name: view[name] for name in ("rewards", "terminateds", "truncateds")}
    steps["next_values"] = headrace.next_values(now.values, now.bootstrap_values, now.final_values, view["final_index"])
    steps |= {"values": now.values, "valid": view.get("valid"), "gamma": 0.9}
    return [*headrace.gae(**steps), *headrace.vtrace(behaviour_logp=view["action_logp"], target_logp=now.logp, **steps)]


@pytest.mark.parametrize("module_class", [Plain, Memory])
def test_targets_of_a_padded_batch_are_those_of_each_sequence_alone(module_class):
    batch, _ = played(policy_of(module_class))
    learner = TorchPolicy(*SPACES, {"module_class": module_class, "seed": 1})
    view = batch.padded()
    together = targets(learner, view)
    for index, (_, length, _) in enumerate(SEQUENCES):
        one = batch.select([index])
        unroll = SampleBatch.from_parts(one.parts, length, length)
        for ours, alone in zip(together, targets(learner, unroll.time_major()), strict=True):
            assert ours[:length, index].numpy() == pytest.approx(alone[:, 0].numpy(), abs=1e-5)
    assert not together[1][~view["valid"]].any() and not together[3][~view["valid"]].any()


def test_whole_episodes_need_no_stored_state_but_pieces_do():
    policy = policy_of(Memory)
    batch, _ = played(policy)
    bare = SampleBatch(dict(batch), lengths=np.diff(batch.offsets))
    whole = bare.select([0, 1, 3])
    assert policy.evaluate(whole).logp.detach().numpy() == pytest.approx(whole["action_logp"], abs=1e-5)
    with pytest.raises(BatchError, match="initial_state"):
        policy.evaluate(bare)


@pytest.mark.parametrize("module_class", [Plain, Memory])
def test_burn_in_counts_from_the_start_of_each_sequence(module_class):
    policy = policy_of(module_class)
    batch, _ = played(policy)
    logp = policy.evaluate(batch, burn_in=2).logp
    is_burn_in = np.concatenate([np.arange(length) < 2 for _, length, _ in SEQUENCES])
    for rows, has_gradient in ((is_burn_in, False), (~is_burn_in, True)):
        gradients = torch.autograd.grad(logp[rows].sum(), list(policy.module.parameters()), retain_graph=True)
        assert any(gradient.any() for gradient in gradients) == has_gradient


def test_successors_may_come_as_new_obs_or_for_whole_episodes_as_final_obs():
    policy = policy_of(Plain)
    batch, _ = played(policy)
    recorded = SampleBatch({**batch, "new_obs": batch.next_obs()}, lengths=np.diff(batch.offsets))
    torch.testing.assert_close(targets(policy, recorded.padded()), targets(policy, batch.padded()))
    ended = batch.select([0, 1, 4])
    bare = SampleBatch(dict(ended), lengths=np.diff(ended.offsets), final_obs=ended.final_obs)
    torch.testing.assert_close(targets(policy, bare.padded()), targets(policy, ended.padded()))
