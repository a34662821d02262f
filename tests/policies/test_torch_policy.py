import copy
import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text
from torch import nn
from torch.distributions import Categorical, Normal

import headrace
from headrace import HeadraceError, SampleBatch, TorchPolicy

OBS_SPACE = Box(-1, 1, (3,))
OBS = np.random.default_rng(0).normal(size=(8, 3))


class Net(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.logits, self.value = nn.Linear(8, width), nn.Linear(8, 1)

    def forward(self, obs):
        hidden = self.body(obs)
        return self.logits(hidden), self.value(hidden)


class Lambda(nn.Module):
    def __init__(self, forward, initial_state=None):
        super().__init__()
        self.forward = forward
        if initial_state:
            self.initial_state = initial_state


def built(**config):
    return TorchPolicy(OBS_SPACE, Discrete(2), {"module_class": Net, "module_kwargs": {"width": 2}} | config)


def constant(space, logits):
    module = Lambda(lambda obs: torch.tensor(logits).expand(len(obs), -1))
    return TorchPolicy(OBS_SPACE, space, {"seed": 0}, module=module)


def act_and_evaluate(policy, rows, mask=None):
    obs = np.zeros((rows, 3))
    actions, state, extras = policy.compute_actions(obs, (), action_mask=mask)
    columns = {"obs": obs, "actions": actions} | ({} if mask is None else {"action_mask": mask})
    evaluation = policy.evaluate(SampleBatch(columns, unroll_length=1))
    assert state == () and list(extras) == ["action_logp"] and evaluation.values is None
    assert extras["action_logp"].dtype == np.float32 and actions.dtype == policy.action_space.dtype
    np.testing.assert_allclose(evaluation.logp[0], extras["action_logp"], atol=1e-5)
    return actions, extras["action_logp"], evaluation.entropy[0].numpy()


def test_a_policy_made_by_hand_runs_and_stores_its_connectors(tmp_path):
    config = {"module_class": Net, "connectors": [headrace.connectors.FlattenObservations()]}
    policy = TorchPolicy(Discrete(3), Discrete(2), config)
    headrace.save_policies(tmp_path, {"p": policy})
    loaded = headrace.load_policies_from_checkpoint(tmp_path, policy_classes=[Net])["p"]
    expected = policy.compute_actions(np.eye(3)[[2]]).extras["vf_preds"][0]
    for each in (policy, loaded):
        assert headrace.local_policy_inference(each, "env", "agent", 2)[0][2]["vf_preds"] == expected


def test_discrete_actions_follow_the_softmax_and_the_spaces_start():
    reference = Categorical(logits=torch.tensor([0.0, 1.0, 2.0]))
    actions, logp, entropy = act_and_evaluate(constant(Discrete(3, start=-1), [0.0, 1.0, 2.0]), 20_000)
    np.testing.assert_allclose(np.bincount(actions + 1) / 20_000, reference.probs, atol=0.015)
    np.testing.assert_allclose(logp, reference.log_prob(torch.tensor(actions + 1)), atol=1e-5)
    np.testing.assert_allclose(entropy, reference.entropy(), atol=1e-5)


def test_multi_discrete_choices_are_independent():
    first, second = Categorical(logits=torch.tensor([0.0, 1.0])), Categorical(logits=torch.tensor([1.0, 0.0, -1.0]))
    policy = constant(MultiDiscrete([2, 3], start=[0, 5]), [0.0, 1.0, 1.0, 0.0, -1.0])
    actions, logp, entropy = act_and_evaluate(policy, 20_000)
    a, b = torch.tensor(actions - [0, 5]).T
    np.testing.assert_allclose(np.bincount(3 * a + b) / 20_000, first.probs.outer(second.probs).ravel(), atol=0.015)
    np.testing.assert_allclose(logp, first.log_prob(a) + second.log_prob(b), atol=1e-5)
    np.testing.assert_allclose(entropy, first.entropy() + second.entropy(), atol=1e-5)


def test_box_actions_are_normal_and_unclipped():
    reference = Normal(torch.tensor([0.5, -2.0]), torch.tensor([0.0, -1.0]).exp())
    actions, logp, entropy = act_and_evaluate(constant(Box(-1, 1, (2, 1)), [0.5, -2.0, 0.0, -1.0]), 20_000)
    assert actions.shape == (20_000, 2, 1)
    np.testing.assert_allclose(
        [actions.mean(0)[:, 0], actions.std(0)[:, 0]], torch.stack([reference.loc, reference.scale]), atol=0.03
    )
    np.testing.assert_allclose(logp, reference.log_prob(torch.tensor(actions[..., 0])).sum(1), atol=1e-4)
    np.testing.assert_allclose(entropy, reference.entropy().sum(), atol=1e-5)


def test_masked_actions_are_never_chosen_and_have_no_probability():
    mask = np.tile([True, False, True, False, True], (500, 1))
    actions, logp, entropy = act_and_evaluate(constant(MultiDiscrete([3, 2]), [0.0, 9.0, 0.0, 9.0, 0.0]), 500, mask)
    assert set(map(tuple, actions.tolist())) == {(0, 1), (2, 1)}
    np.testing.assert_allclose([-logp, entropy], np.log(2), atol=1e-5)


def test_a_mask_that_allows_nothing_gives_a_uniform_choice():
    mask = np.tile([False, False, True, False], (500, 1))
    actions, logp, entropy = act_and_evaluate(constant(MultiDiscrete([2, 2]), [9.0, 0.0, 0.0, 9.0]), 500, mask)
    assert set(map(tuple, actions.tolist())) == {(0, 0), (1, 0)}
    np.testing.assert_allclose([-logp, entropy], np.log(2), atol=1e-6)


LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("logits", "mask", "possible"),
    [
        ([-np.inf, 1.0, 0.0], None, {1, 2}),
        ([-np.inf, 1.0, 0.0], [1, 0, 1], {2}),
        ([-np.inf, 1.0, 0.0], [0, 0, 0], {0, 1, 2}),
        ([-np.inf, 1.0, 0.0], [1, 0, 0], {0}),
        ([-np.inf] * 3, [0, 0, 0], {0, 1, 2}),
        ([LOWEST] * 3, None, {0, 1, 2}),
        ([LOWEST, 1.0, LOWEST], [1, 0, 1], {0, 2}),
        ([-3e9, -2e9, -4e9], None, {1}),
        ([1e4, 1e4 + 1, 0.0], None, {0, 1}),
    ],
)
def test_acting_and_evaluate_agree_on_extreme_logits(logits, mask, possible):
    actions, _, entropy = act_and_evaluate(constant(Discrete(3), logits), 200, mask and np.tile(mask, (200, 1)))
    assert set(actions.tolist()) == possible and np.isfinite(entropy).all()


def test_acting_and_evaluate_agree_on_a_deviation_below_the_actions_precision():
    actions, _, _ = act_and_evaluate(constant(Box(-9, 9, (1,)), [8.0, -20.0]), 50)
    assert (actions == 8).all()


def test_logits_of_minus_infinity_leave_gradients_finite():
    layer = nn.Linear(3, 3)
    forbidden = torch.tensor([[0, 0, -torch.inf], [-torch.inf] * 3] * 4)
    policy = TorchPolicy(OBS_SPACE, Discrete(3), module=Lambda(lambda obs: layer(obs) + forbidden))
    now = policy.evaluate(SampleBatch({"obs": OBS, "actions": np.zeros(8, int)}, unroll_length=1))
    (now.logp + 10 * now.entropy).sum().backward()
    assert layer.weight.grad.isfinite().all() and layer.weight.grad.any()


@pytest.mark.parametrize("mask", [None, [1, 0, 1, 0, 0]])
def test_a_torch_policy_draws_as_an_mlp_policy_with_the_same_logits(mask):
    space, logits = MultiDiscrete([3, 2]), [0.5, 1.0, -1.0, 2.0, 0.0]
    mlp = headrace.MLPPolicy(OBS_SPACE, space, {"hidden_sizes": (), "seed": 0})
    mlp.set_weights({"w0": np.zeros((3, 5)), "b0": logits})
    mask = mask and np.tile(mask, (8, 1))
    ours, theirs = (policy.compute_actions(OBS, (), action_mask=mask) for policy in (constant(space, logits), mlp))
    np.testing.assert_equal(tuple(ours), tuple(theirs))


def test_masks_leave_gradients_finite():
    policy = TorchPolicy(OBS_SPACE, Discrete(2), module=nn.Linear(3, 2))
    mask = np.array([[True, False], [False, False], [True, True], [False, True]] * 2)
    now = policy.evaluate(SampleBatch({"obs": OBS, "actions": np.zeros(8, int), "action_mask": mask}, unroll_length=4))
    (now.logp + 10 * now.entropy).sum().backward()
    assert policy.module.weight.grad.isfinite().all() and policy.module.weight.grad.any()


def test_without_exploration_the_likeliest_allowed_action_is_taken():
    policy = constant(Discrete(3), [0.0, 0.2, 0.1])
    assert set(policy.compute_actions(OBS, (), explore=False).actions) == {1}
    assert set(policy.compute_actions(OBS, (), explore=False, action_mask=np.tile([1, 0, 1], (8, 1))).actions) == {2}
    assert set(constant(Box(-1, 1, ()), [0.25, 0.0]).compute_actions(OBS, (), explore=False).actions) == {0.25}


def test_nested_observations_arrive_as_tensors_that_the_module_may_overwrite():
    def forward(obs):
        assert (obs["x"].dtype, obs["image"].dtype) == (torch.float32, torch.uint8)
        return obs["x"][:, :2] + obs["image"].zero_()

    space = Dict(x=OBS_SPACE, image=Box(0, 255, (2,), np.uint8))
    obs = {"x": OBS, "image": np.ones((8, 2), np.uint8)}
    policy = TorchPolicy(space, Discrete(2), {"emit_logits": True}, module=Lambda(forward))
    np.testing.assert_allclose(policy.compute_actions(obs, ()).extras["logits"], OBS[:, :2], rtol=1e-6)
    assert obs["image"].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_extras_are_float32_in_any_precision(dtype):
    policy = built(emit_logits=True)
    policy.module.to(dtype)
    policy.set_weights(policy.get_weights())
    extras = policy.compute_actions(OBS, ()).extras
    assert {name: x.shape for name, x in extras.items()} == {"action_logp": (8,), "vf_preds": (8,), "logits": (8, 2)}
    assert all(x.dtype == np.float32 for x in extras.values())


def test_acting_uses_evaluation_mode_and_restores_each_layers_own():
    policy = built()
    policy.module.value.eval()
    before = policy.get_weights()
    first, second = (policy.compute_actions(OBS, ()).extras["vf_preds"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_equal(policy.get_weights(), before)
    assert policy.module.body[2].training and not policy.module.value.training


def test_an_optimiser_step_does_not_change_weights_already_taken():
    module = nn.Linear(3, 2)
    policy = TorchPolicy(OBS_SPACE, Discrete(2), module=module)
    snapshot, bias = policy.get_weights(), module.bias.tolist()
    module(torch.ones(1, 3)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    assert snapshot["bias"].tolist() == bias
    np.testing.assert_allclose(policy.get_weights()["bias"], np.subtract(bias, 1), atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_read_only_weights_are_copied_in_buffers_included():
    source, target = built(seed=1), built(seed=2)
    source.module(torch.ones(4, 3))
    weights = source.get_weights()
    for array in weights.values():
        array.flags.writeable = False
    target.set_weights(weights)
    np.testing.assert_equal(target.get_weights(), weights)
    assert not np.shares_memory(target.module.value.bias.detach().numpy(), weights["value.bias"])


@pytest.mark.parametrize("name", ["value.bias", "extra"])
def test_weights_that_do_not_fit_are_named_and_change_nothing(name):
    policy = built(seed=1)
    with pytest.raises(HeadraceError, match=name):
        policy.set_weights(built(seed=2).get_weights() | {name: np.zeros(5)})
    np.testing.assert_equal(policy.get_weights(), built(seed=1).get_weights())


def test_a_seed_fixes_weights_and_actions_without_touching_torchs_generator():
    before = torch.get_rng_state()
    first, second, other = built(seed=1), built(seed=1), built(seed=2)
    np.testing.assert_equal(first.get_weights(), second.get_weights())
    assert (first.get_weights()["value.bias"] != other.get_weights()["value.bias"]).all()
    obs = np.zeros((100, 3))
    np.testing.assert_array_equal(first.compute_actions(obs, ()).actions, second.compute_actions(obs, ()).actions)
    second.seed(7)
    assert (first.compute_actions(obs, ()).actions != second.compute_actions(obs, ()).actions).any()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda policy: pickle.loads(cloudpickle.dumps(policy))])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_copy_is_independent_and_on_the_cpu(duplicate, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    module = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
    policy = TorchPolicy(OBS_SPACE, Discrete(2), {"device": device}, module=module)
    module(torch.ones(1, 3, device=device)).sum().backward()
    twin = duplicate(policy)
    assert all(p.is_cpu and p.grad is None and p.requires_grad for p in twin.module.parameters())
    expected = policy.compute_actions(OBS, (), explore=False).extras["action_logp"]
    policy.set_weights({name: array + 1 for name, array in policy.get_weights().items()} | {"0.bias": np.arange(2)})
    np.testing.assert_allclose(twin.compute_actions(OBS, (), explore=False).extras["action_logp"], expected, atol=1e-5)


def test_a_built_policy_is_stored_without_its_device(tmp_path):
    policy = built(device="cpu", policy_id="ignored")
    assert "device" not in policy.policy_spec.config
    headrace.save_policies(tmp_path / "saved", {"main": policy})
    loaded = headrace.load_policies_from_checkpoint(tmp_path / "saved", policy_classes=[Net])["main"]
    np.testing.assert_equal(loaded.get_weights(), policy.get_weights())


def no_state(rows):
    return torch.zeros(rows, 1)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(3, 5), r"Linear's logits must be a tensor of shape \[8, 2\].*\[8, 5\]"),
        (Lambda(lambda obs: {"logits": obs}), "logits must be a tensor.*not a dict"),
        (Lambda(lambda obs: (obs[:, :2], obs[None])), r"value must be a tensor of shape \[8\]"),
        (Lambda(lambda obs: (obs[:, :2], None, obs)), "needs a method initial_state"),
        (Lambda(lambda obs, state: (obs[:, :2], state), no_state), r"must return \(logits, value, state\)"),
        (Lambda(lambda obs, state: (obs[:, :2], None, state[None]), no_state), "first axis is the batch of 8"),
        (Lambda(None, lambda rows: torch.zeros(1, rows, 4)), "initial_state must be tensors"),
        (Lambda(lambda obs: obs[:, :2] * torch.nan), "diverged"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_module_that_breaks_the_contract_is_told_how(module, message):
    policy = TorchPolicy(OBS_SPACE, Discrete(2), module=module)
    with pytest.raises(HeadraceError, match=message):
        policy.compute_actions(OBS, policy.get_initial_state(8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TorchPolicy(OBS_SPACE, Discrete(2)), "exactly one of"),
        (lambda: TorchPolicy(OBS_SPACE, Discrete(2), Net()), "module="),
        (lambda: TorchPolicy(OBS_SPACE, Discrete(2), module=Net), "an instance"),
        (lambda: TorchPolicy(OBS_SPACE, Dict(a=Text(2)), module=Net()), "action_space"),
        (lambda: built(module_class=dict), "module_class"),
        (lambda: built(module_kwargs={"depth": 2}), "module_kwargs.*depth"),
        (lambda: built(device="cuda:99"), "cuda:99"),
        (lambda: built(seed=-1), "seed"),
        (lambda: built().set_weights(built().get_weights() | {"value.bias": [[1], []]}), "'value.bias' is not an"),
        (lambda: built().set_weights(built().get_weights() | {"value.bias": ["1"]}), "'value.bias' is not an"),
        (lambda: built().compute_actions(OBS, (), action_mask=np.ones(2, bool)), r"action_mask has shape \[2\]"),
        (lambda: constant(Box(0, 1), [0.0, 0.0]).compute_actions(OBS, (), action_mask=OBS), "is a Box"),
        (lambda: built().evaluate({"obs": OBS}), "time_major"),
        (lambda: built().evaluate(SampleBatch({"obs": OBS}, unroll_length=2)), "needs 'actions'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(HeadraceError, match=message):
        call()


def test_the_config_can_stop_a_wrapped_module_from_exploring():
    policy = TorchPolicy(Box(-1, 1, (2,)), Discrete(50), {"explore": False}, module=nn.Linear(2, 50))
    obs = np.zeros((10, 2), np.float32)
    best = policy.module.bias.argmax().item()
    assert headrace.compute_batch_actions(policy, obs).actions.tolist() == [best] * 10
    assert [headrace.local_policy_inference(policy, 0, 0, row)[0].actions for row in obs] == [best] * 10
