"""Distributions of a module's own, nested actions, several values, extras and `forward_sequence`."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import distributions as td
from torch import nn

import headrace
from headrace import HeadraceError, SampleBatch, TorchPolicy
from headrace.core import nest
from scripts.benchmarks.bench_sequence import Transformer
from tests.policies.networks import AutoRegressive, Headed, Squashed

OBS_SPACE = Box(-1, 1, (3,))
OBS = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
TORQUE = Box(-2, 2, (1,))
PAIR = Tuple([Discrete(3), Discrete(3)])
MIXED = Dict([("z", Discrete(3, start=5)), ("a", Tuple([Box(0, 1, (2,)), MultiBinary(2)]))])
CARTPOLE = headrace.env_spaces("CartPole-v1")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def policy_for(space, module, **config):
    return TorchPolicy(OBS_SPACE, space, {"seed": 0} | config, module=module)


def act_and_evaluate(policy, mask=None, obs=OBS):
    actions, _, extras = policy.compute_actions(obs, (), action_mask=mask)
    now = policy.evaluate({"obs": obs, "actions": actions} | ({} if mask is None else {"action_mask": mask}))
    np.testing.assert_allclose(now.logp.detach(), extras["action_logp"], atol=1e-5)
    return actions, now


def mixture(x):
    components = td.Independent(td.Normal(x[:, 2:6].reshape(-1, 2, 2), 1.0), 1)
    return td.MixtureSameFamily(td.Categorical(logits=x[:, :2]), components)


# The action space, what the module returns, and the log-probability by torch's own classes.
HEADS = {
    "categorical": (
        Discrete(3, start=5),
        lambda x: td.Categorical(probs=x[:, :3].softmax(1)),
        lambda x, a: td.Categorical(logits=x[:, :3]).log_prob(a - 5),
    ),
    "categoricals": (
        MultiDiscrete([2, 3]),
        lambda x: (td.Categorical(logits=x[:, :2]), td.Categorical(logits=x[:, 2:5])),
        lambda x, a: (
            td.Categorical(logits=x[:, :2]).log_prob(a[:, 0]) + td.Categorical(logits=x[:, 2:5]).log_prob(a[:, 1])
        ),
    ),
    "log-odds": (
        MultiBinary(3),
        lambda x: x[:, :3],
        lambda x, a: td.Bernoulli(logits=x[:, :3]).log_prob(1.0 * a).sum(1),
    ),
    "normal": (
        Box(-1, 1, (2,)),
        lambda x: (td.Independent(td.Normal(x[:, :2], 0.5), 1), {}),
        lambda x, a: td.Normal(x[:, :2], 0.5).log_prob(a).sum(1),
    ),
    "no axis": (
        Box(0, 1, (1,)),
        lambda x: td.Beta(x[:, 0].exp() + 1, 2),
        lambda x, a: td.Beta(x[:, 0].exp() + 1, 2).log_prob(a[:, 0]),
    ),
    "mixture": (Box(-9, 9, (2,)), mixture, lambda x, a: mixture(x).log_prob(a)),
    "nested logits": (
        MIXED,
        lambda x: {"a": (x[:, 3:7], x[:, 7:9]), "z": x[:, :3]},
        lambda x, a: (
            td.Categorical(logits=x[:, :3]).log_prob(a["z"] - 5)
            + td.Normal(x[:, 3:5], x[:, 5:7].exp()).log_prob(a["a"][0]).sum(1)
            + td.Bernoulli(logits=x[:, 7:9]).log_prob(1.0 * a["a"][1]).sum(1)
        ),
    ),
    "nested distributions": (
        MIXED,
        lambda x: {
            "z": td.Categorical(logits=x[:, :3]),
            "a": (td.Beta(x[:, 3:5].exp() + 1, 2), td.Bernoulli(logits=x[:, 7:9])),
        },
        lambda x, a: (
            td.Categorical(logits=x[:, :3]).log_prob(a["z"] - 5)
            + td.Beta(x[:, 3:5].exp() + 1, 2).log_prob(a["a"][0]).sum(1)
            + td.Bernoulli(logits=x[:, 7:9]).log_prob(1.0 * a["a"][1]).sum(1)
        ),
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_acting_and_evaluate_give_torchs_own_log_probabilities(name):
    space, head, reference = HEADS[name]
    policy = policy_for(space, Headed(head))
    actions, now = act_and_evaluate(policy)
    expected = reference(policy.module.layer(torch.tensor(OBS)), nest.map_leaves(torch.tensor, actions))
    torch.testing.assert_close(now.logp, expected, atol=1e-4, rtol=1e-4)
    assert now.entropy.mean().item() == pytest.approx(-expected.mean().item(), abs=0.25)
    likeliest = headrace.compute_batch_actions(policy, OBS, explore=False)
    assert space.contains(nest.take(likeliest.actions, 0))
    assert likeliest.extras["action_logp"].mean() > expected.mean()


@pytest.mark.parametrize("name", ["nested logits", "nested distributions"])
def test_a_mask_applies_to_each_categorical_part(name):
    one = {"z": np.int8([0, 1, 1]), "a": (np.ones(1, bool), np.int8([1, 2]))}
    actions, _ = act_and_evaluate(policy_for(MIXED, Headed(HEADS[name][1])), nest.stack([one] * len(OBS)))
    assert set(actions["z"]) == {6, 7}
    assert set(map(tuple, actions["a"][1].tolist())) == {(1, 0), (1, 1)}


@pytest.mark.parametrize("use_first", [False, True])
def test_a_categorical_never_gives_a_choice_that_has_no_probability(use_first):
    def head(x):
        distribution = td.Categorical(probs=x.new_tensor([1, 0]).expand(len(x), 2))
        if use_first:
            distribution.entropy()
        return distribution

    policy = policy_for(Discrete(2), Headed(head))
    assert policy.evaluate({"obs": OBS[:1], "actions": np.ones(1, int)}).logp < -1e8


def test_a_bernoulli_never_gives_a_choice_that_has_no_probability():
    policy = policy_for(MultiBinary(2), Headed(lambda x: td.Bernoulli(probs=x.new_tensor([0, 1]).expand(len(x), 2))))
    logp = policy.evaluate({"obs": OBS[:3], "actions": np.int8([[0, 1], [1, 1], [0, 0]])}).logp
    assert logp[0] == 0
    assert (logp[1:] < -1e8).all()


def test_a_squashed_gaussian_has_the_density_of_its_formula():
    policy = policy_for(TORQUE, Squashed(spread=-1.0))
    actions, now = act_and_evaluate(policy)
    mean, log_std = policy.module.layer(torch.tensor(OBS)).chunk(2, -1)
    unit = torch.tensor(actions) / 2
    expected = td.Normal(mean, (log_std.tanh() - 1).exp()).log_prob(unit.atanh()) - (2 * (1 - unit**2)).log()
    torch.testing.assert_close(now.logp, expected[:, 0], atol=1e-3, rtol=1e-3)
    assert now.logits is None
    np.testing.assert_allclose(policy.compute_actions(OBS, explore=False).actions, 2 * mean.tanh().detach(), atol=1e-6)


def test_a_squashed_gaussian_that_saturates_stays_finite():
    policy = policy_for(TORQUE, Squashed(spread=3.0))
    actions, now = act_and_evaluate(policy)
    assert (abs(actions) == 2).sum() > 50
    (now.logp + now.entropy).sum().backward()
    assert policy.module.layer.weight.grad.isfinite().all()


def test_an_own_distribution_follows_the_policys_seed_and_leaves_torchs_generator_alone():
    policy = policy_for(TORQUE, Squashed())
    before = torch.get_rng_state()
    first, second = (policy.compute_actions(OBS).actions for _ in range(2))
    policy.seed(0)
    np.testing.assert_array_equal(policy.compute_actions(OBS).actions, first)
    assert (first != second).all()
    assert torch.equal(torch.get_rng_state(), before)


def test_an_auto_regressive_head_draws_from_its_joint_distribution_and_has_its_entropy():
    policy = policy_for(PAIR, AutoRegressive())
    module = policy.module
    (first, second), now = act_and_evaluate(policy, obs=np.zeros((40_000, 3), np.float32))
    joint = module.first.bias.softmax(0)[:, None] * module.second[0].weight.softmax(1)
    np.testing.assert_allclose(np.bincount(3 * first + second) / 40_000, joint.detach().ravel(), atol=0.01)
    exact = -(joint * joint.log()).sum()
    assert now.entropy.mean().item() == pytest.approx(exact.item(), abs=0.02)
    estimated, expected = (torch.autograd.grad(each, module.first.bias)[0] for each in (now.entropy.mean(), exact))
    assert expected.abs().max() > 0.05
    torch.testing.assert_close(estimated, expected, atol=0.02, rtol=0)


def test_an_own_distribution_gets_the_mask_or_is_refused():
    mask = (np.tile([True, False, True], (len(OBS), 1)), np.tile([False, True, True], (len(OBS), 1)))
    (first, second), _ = act_and_evaluate(policy_for(PAIR, AutoRegressive()), mask)
    assert (set(first), set(second)) == ({0, 2}, {1, 2})
    binomial = policy_for(Discrete(3), Headed(lambda x: td.Binomial(2, logits=x[:, 0])))
    with pytest.raises(HeadraceError, match=r"Binomial cannot take one.*masked\(mask\)"):
        binomial.compute_actions(OBS, action_mask=mask[0])


def test_dropout_inside_a_distribution_is_off_in_acting_and_refused_in_learning():
    act_and_evaluate(policy_for(PAIR, AutoRegressive(0.5), module_mode="eval"))
    with pytest.raises(HeadraceError, match="in training mode than in evaluation mode"):
        act_and_evaluate(policy_for(PAIR, AutoRegressive(0.5)))


@pytest.mark.parametrize(
    ("space", "head", "config", "message"),
    [
        (PAIR, lambda x: {"a": x}, {}, r"the parts \['a'\], but the actions have \[0, 1\]"),
        (MIXED, lambda x: {"z": x, "a": x[:, :8]}, {}, r"logits\['z'\] must be a tensor of shape \[400, 3\]"),
        (Discrete(3), lambda x: td.Categorical(logits=x), {}, "12 choices does not fit"),
        (Box(0, 1, (2,)), lambda x: td.Beta(x.exp(), 2), {}, "A sample of Beta has shape"),
        (TORQUE, lambda x: td.Laplace(x[:, :1], 1), {"emit_logits": True}, "no logits for emit_logits"),
        (Discrete(12), lambda x: (x, None, {"action_logp": x}), {}, "which TorchPolicy writes itself"),
        (Discrete(12), lambda x: (x, None, {"loss": x.mean()}), {}, r"extra 'loss' .* begins with \[400\]"),
    ],
)
def test_an_output_that_does_not_fit_is_named(space, head, config, message):
    with pytest.raises(HeadraceError, match=message):
        policy_for(space, Headed(head), **config).compute_actions(OBS)


def test_several_values_and_extras_become_columns_and_have_gradients():
    module = Headed(lambda x: (x[:, :2], x[:, 2:5], {"guess": {"next": x[:, 5:9]}}), inputs=4)
    policy = TorchPolicy(*CARTPOLE, module=module)
    with headrace.RolloutWorker("CartPole-v1", policy, seed=0) as worker:
        batch = worker.sample()
    batch["new_obs"] = batch.next_obs()
    view = headrace.to_torch(batch.time_major())
    now = policy.evaluate(view)
    torch.testing.assert_close((now.values, now.extras["guess"]), (view["vf_preds"], view["guess"]))
    assert now.extras["guess"]["next"].requires_grad
    assert len(now) == 6
    successors = headrace.next_values(now.values, now.bootstrap_values, now.final_values, view["final_index"])
    torch.testing.assert_close(successors, module.layer(view["new_obs"])[..., 2:5])


# forward_sequence


class Summing(nn.Module):
    """Its state is a decaying sum, which starts at a learnt value. It returns all that a module may."""

    def __init__(self, fault=None):
        super().__init__()
        self.layer, self.start = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.fault, self.sequences = fault, 0

    def initial_state(self, rows):
        return {"sum": self.start.expand(rows, -1)}

    def outputs(self, total):
        return td.Laplace(total[..., :1], 1.0), total[..., 1:3], {"sum": total}, {"last": total[..., 3]}

    def forward(self, obs, state):
        return self.outputs(0.9 * state["sum"] + self.layer(obs))

    def forward_sequence(self, obs, state, firsts):
        self.sequences += 1
        totals = [self.start if self.fault == "state" else state["sum"]]
        for inputs, first in zip(self.layer(obs), firsts, strict=True):
            earlier = totals[-1] if self.fault == "firsts" else torch.where(first[:, None], self.start, totals[-1])
            totals.append(0.9 * earlier + inputs)
        return self.outputs(torch.stack(totals[1:]))


def random_view(seed, padding, steps=9, width=5):
    """Padding may stand anywhere, as in a team's batch, and shows the successor of the row before it."""
    rng = np.random.default_rng(seed)
    valid = rng.random((steps, width)) >= padding
    valid[0, 0] = True
    ends = valid & (rng.random((steps, width)) < 0.25)
    obs, finals = rng.normal(size=(2, steps, width, 4)).astype(np.float32)
    bootstrap = rng.normal(size=(width, 4)).astype(np.float32)
    t = np.ones((steps, width), int)
    for column in range(width):
        real = np.flatnonzero(valid[:, column])
        t[real[1:], column] = ~ends[real[:-1], column]
        t[real[:1], column] = rng.integers(2)
        if len(real) and ends[real[-1], column]:
            bootstrap[column] = finals[real[-1], column]
        following = bootstrap[column]
        for step in reversed(range(steps)):
            following = obs[step, column] = obs[step, column] if valid[step, column] else following
    view = {"obs": obs, "t": t, "valid": valid, "actions": rng.normal(size=(steps, width, 1)).astype(np.float32)}
    view |= {"final_index": ends.nonzero(), "final_obs": finals[ends], "bootstrap_obs": bootstrap}
    return view | {"initial_state": {"sum": rng.normal(size=(width, 4)).astype(np.float32)}}


def step_by_step(module):
    class Stepping(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = copy.deepcopy(module)
            self.forward, self.initial_state = self.inner.forward, self.inner.initial_state

    return Stepping()


def results_and_gradients(module, view, burn_in):
    now = TorchPolicy(CARTPOLE[0], TORQUE, module=module).evaluate(view, burn_in=burn_in)
    valid = torch.tensor(view["valid"])
    rows = [now.logp[valid], now.entropy[valid], now.values[valid], now.extras["last"][valid]]
    successors = headrace.next_values(now.values, now.bootstrap_values, now.final_values, view["final_index"])
    gradients = torch.autograd.grad(
        sum(each.square().sum() for each in rows), module.parameters(), materialize_grads=True
    )
    return rows, successors[valid], now.bootstrap_values[valid.any(0)], gradients


@pytest.mark.parametrize("burn_in", [0, 3])
@pytest.mark.parametrize("padding", [0, 0.3, 0.8])
def test_one_call_of_forward_sequence_gives_what_stepping_gives(padding, burn_in):
    for seed in range(8):
        module, view = Summing(), random_view(seed, padding)
        expected = results_and_gradients(step_by_step(module), view, burn_in)
        torch.testing.assert_close(results_and_gradients(module, view, burn_in), expected, atol=1e-3, rtol=1e-4)
        assert module.sequences == 1


def test_a_final_observation_that_is_not_finite_spoils_only_its_own_value():
    policy = TorchPolicy(*CARTPOLE, module=Transformer())
    view = random_view(0, 0) | {"actions": np.zeros((9, 5), int), "initial_state": policy.get_initial_state(5)}
    expected = policy.evaluate(view)
    view["final_obs"][0] = np.nan
    now = policy.evaluate(view)
    torch.testing.assert_close((now.values, now.final_values[1:]), (expected.values, expected.final_values[1:]))
    assert now.final_values[0].isnan()


@pytest.mark.parametrize("fault", ["state", "firsts"])
def test_a_forward_sequence_that_differs_from_forward_is_refused_as_soon_as_a_batch_can_show_it(fault):
    policy = TorchPolicy(CARTPOLE[0], TORQUE, module=Summing(fault))
    columns = {"obs": OBS[:12, [0, 1, 2, 0]], "actions": OBS[:12, :1], "t": np.tile(np.arange(4), 3)}
    for _ in range(2):
        policy.evaluate(SampleBatch(columns, lengths=[4, 4, 4]))
    with pytest.raises(HeadraceError, match="forward_sequence gives other outputs than forward"):
        policy.evaluate(random_view(0, 0))


@pytest.mark.parametrize("batch_mode", ["unrolls", "episodes"])
def test_a_transformer_with_a_cache_learns_from_what_it_computed_as_it_acted(batch_mode):
    policy = TorchPolicy(*CARTPOLE, module=Transformer(window=4))
    options = {"num_workers": 0, "num_envs_per_worker": 4, "train_batch_size": 100, "rollout_fragment_length": 25}
    with headrace.sample_stream("CartPole-v1", policy, batch_mode=batch_mode, seed=0, **options) as stream:
        views = [headrace.to_torch(stream.next_batch().padded()) for _ in range(2)]
    for view in views:
        now, valid = policy.evaluate(view), view["valid"]
        torch.testing.assert_close(
            (now.logp[valid], now.values[valid]), (view["action_logp"][valid], view["vf_preds"][valid])
        )
        stepped = TorchPolicy(*CARTPOLE, module=step_by_step(policy.module)).evaluate(view)
        torch.testing.assert_close(now[4:], stepped[4:])


def test_forward_sequence_runs_inside_ddp_so_that_its_gradients_are_averaged():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapper, reduced = nn.parallel.DistributedDataParallel(Transformer()), []

        def note(state, bucket):
            reduced.append(bucket.index())
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

        wrapper.register_comm_hook(None, note)
        policy = TorchPolicy(*CARTPOLE, module=wrapper)
        view = random_view(0, 0) | {"actions": np.zeros((9, 5), int), "initial_state": policy.get_initial_state(5)}
        now = policy.evaluate(view)
        (now.logp + now.values).sum().backward()
        assert reduced
        assert "forward" not in vars(wrapper.module)
    finally:
        torch.distributed.destroy_process_group()
