"""Modules as people write them."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import headrace
from headrace import HeadraceError, MLPPolicy, PolicySpec, RolloutWorker, TorchPolicy
from headrace.policies import building, cloning, worker_specs

SPACES = gym.make("CartPole-v1").observation_space, Discrete(2)
OBS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.noise = 1.0

    def train(self, mode=True):
        self.noise = float(mode)
        return super().train(mode)

    def forward(self, obs):
        return super().forward(obs) + (torch.randn(obs.shape[0], 2) if self.noise else 0)


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = net()
        self.head = lambda obs: self.body(obs)

    def forward(self, obs):
        return self.head(obs)


class View(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.turned = self.weight.detach().T

    def forward(self, obs):
        return obs @ self.turned


def compiled(module):
    return torch.compile(module, backend="eager")


class CompiledMethod(Closure):
    def __init__(self):
        super().__init__()
        self.forward = compiled(self.forward)


def with_compiled_forward():
    class Decorated(nn.Linear):
        @compiled
        def forward(self, obs):
            return super().forward(obs)

    return Decorated


@pytest.fixture(scope="module", autouse=True)
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


MODULES = {
    "script": lambda: torch.jit.script(net()),
    "trace": lambda: torch.jit.trace(net().eval(), torch.ones(3, 4)),
    "scripted layer": lambda: nn.Sequential(torch.jit.script(net())),
    "compile": lambda: compiled(net()),
    "compiled layer": lambda: nn.Sequential(compiled(net())),
    "compiled method": CompiledMethod,
    "compiled forward": lambda: with_compiled_forward()(4, 2),
    "DataParallel": lambda: nn.DataParallel(net()),
    "DDP": lambda: nn.parallel.DistributedDataParallel(net()),
    "compiled DDP": lambda: compiled(nn.parallel.DistributedDataParallel(net())),
    "own train()": lambda: nn.Sequential(Noisy()),
    "closure": Closure,
    "view": View,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    "float64": lambda: net().double(),
}


def changed(weights):
    rng = np.random.default_rng(0)
    return {name: w * rng.uniform(0.5, 2, w.shape) if w.dtype.kind == "f" else w for name, w in weights.items()}


def ratios(policy, batch):
    view = batch.time_major()
    policy.module.eval()
    return np.exp(policy.evaluate(view).logp.detach().numpy() - view["action_logp"])


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_a_workers_copy_takes_weights_and_acts_as_the_module_does_in_evaluation_mode(make):
    policy = TorchPolicy(*SPACES, module=make())
    assert policy.get_weights().keys() == policy.module.state_dict().keys()
    with RolloutWorker("CartPole-v1", policy, 2, 8, seed=0) as worker:
        policy.set_weights(changed(policy.get_weights()))
        worker.set_weights(policy.get_weights())
        batch = worker.sample()
    modes = [layer.training for layer in policy.module.modules()]
    np.testing.assert_equal(*(policy.compute_actions(OBS, explore=False).extras for _ in range(2)))
    assert [layer.training for layer in policy.module.modules()] == modes
    np.testing.assert_allclose(ratios(policy, batch), 1, atol=1e-5)


@pytest.mark.parametrize("name", ["compiled DDP", "own train()", "closure", "weight norm"])
def test_compiled_acting_gives_the_same(name):
    policy = TorchPolicy(*SPACES, {"compile": True}, module=MODULES[name]())
    sent = worker_specs.for_workers(policy, policy)
    policy.set_weights(changed(policy.get_weights()))
    sent.set_weights(policy.get_weights())
    ours, theirs = (each.compute_actions(OBS, explore=False).extras["action_logp"] for each in (policy, sent))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_torchscript_is_not_compiled_again():
    policy = TorchPolicy(*SPACES, {"compile": True}, module=MODULES["script"]())
    with pytest.raises(HeadraceError, match="cannot be compiled: it holds TorchScript"):
        policy.compiled_factory()


def test_a_module_traced_in_training_mode_is_refused():
    with pytest.raises(HeadraceError, match=r"Call eval\(\) before torch.jit.trace"):
        TorchPolicy(*SPACES, module=torch.jit.trace(net(), torch.randn(3, 4), check_trace=False))


def test_acting_leaves_a_module_with_its_own_train_as_it_was():
    module = Noisy()
    module.frozen = nn.Dropout().eval()
    TorchPolicy(*SPACES, module=module).compute_actions(OBS)
    assert (module.noise, module.training, module.frozen.training) == (1.0, True, False)


def test_a_train_method_that_learns_is_not_called():
    class Agent(nn.Sequential):
        def train(self, batch):
            raise AssertionError

    policy = TorchPolicy(*SPACES, module=Agent(net()))
    np.testing.assert_equal(*(policy.compute_actions(OBS, explore=False).extras for _ in range(2)))


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = nn.GRUCell(4, 2)

    def initial_state(self, rows):
        return torch.zeros(rows, 2)

    def forward(self, obs, state):
        state = self.core(obs, state)
        return state, state[:, 0], state.float()


@pytest.mark.parametrize("wrap", [nn.DataParallel, nn.parallel.DistributedDataParallel, nn.Module.bfloat16])
def test_a_wrapped_or_half_precision_module_may_be_recurrent(wrap):
    policy = TorchPolicy(*SPACES, module=wrap(Memory()))
    with RolloutWorker("CartPole-v1", policy, 2, 30, seed=0) as worker:
        np.testing.assert_allclose(ratios(policy, worker.sample()), 1, atol=1e-5)


def test_weights_load_with_or_without_a_wrappers_prefix():
    plain, wrapped = (TorchPolicy(*SPACES, module=module) for module in (net(), MODULES["compiled DDP"]()))
    for step, (source, target) in enumerate([(plain, wrapped), (wrapped, plain)], 1):
        weights = {name: value + step for name, value in source.get_weights().items()}
        target.set_weights(weights)
        np.testing.assert_equal(list(target.get_weights().values()), list(weights.values()))
    with pytest.raises(ValueError, match="are unknown"):
        plain.set_weights(plain.get_weights() | wrapped.get_weights())


def test_a_module_that_rebinds_a_buffer_takes_weights_and_learns_after_acting():
    class Centred(nn.Linear):
        def forward(self, obs):
            self.scale = self.scale * 1.0 if not self.training else self.scale
            return super().forward(obs) * self.scale

    module = Centred(4, 2)
    module.register_buffer("scale", torch.ones(2))
    policy = TorchPolicy(*SPACES, module=module)
    policy.compute_actions(OBS)
    policy.set_weights(policy.get_weights() | {"scale": np.full(2, 3.0)})
    module(torch.ones(1, 4)).sum().backward()
    assert module.bias.grad.tolist() == [3, 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_module_scores_the_very_actions_that_it_took(dtype):
    module = nn.Linear(3, 2)
    module.load_state_dict({"weight": torch.zeros(2, 3), "bias": torch.tensor([1.5, -3.0])})
    policy = TorchPolicy(Box(-8, 8, (3,)), Box(-2, 2, (1,)), module=module.to(dtype))
    with RolloutWorker("Pendulum-v1", policy, 2, 8, seed=0) as worker:
        np.testing.assert_allclose(ratios(policy, worker.sample()), 1, atol=1e-4)


def test_a_subclass_keeps_its_own_reference_to_the_module_in_a_copy():
    policy = TorchPolicy(*SPACES, module=net())
    policy.net = policy.module
    twin = cloning.clone(policy, 0)
    assert twin.net is twin.module is not policy.module


def test_a_deep_copy_needs_no_pickle_of_the_modules_globals():
    class Guarded(nn.Linear):
        generator = (n for n in range(3))

    assert type(copy.deepcopy(TorchPolicy(*SPACES, module=Guarded(4, 2))).module) is Guarded


def test_a_policy_of_the_users_may_hold_torchscript():
    policy = MLPPolicy(*SPACES)
    policy.net = MODULES["trace"]()
    assert torch.equal(cloning.clone(policy, 0).net(torch.tensor(OBS)), policy.net(torch.tensor(OBS)))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits, self.value = nn.Linear(4, 2), nn.Linear(4, 1)

    def forward(self, obs):
        return self.logits(obs), self.value(obs.to(self.value.weight.dtype))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "make",
    [
        partial(MLPPolicy, *SPACES, {"value_head": True}),
        partial(MLPPolicy, SPACES[0], Box(0, 1)),
        partial(TorchPolicy, *SPACES, {"module_class": TwoHeads}),
        partial(TorchPolicy, SPACES[0], Box(0, 1), {"module_class": TwoHeads}),
    ],
)
def test_nan_in_any_weight_of_a_shipped_policy_raises(make):
    for name in make().get_weights():
        policy = make()
        weights = policy.get_weights()
        weights[name].flat[0] = np.nan
        policy.set_weights(weights)
        with pytest.raises(HeadraceError, match="diverged"):
            policy.compute_actions(OBS, explore=False)


def test_a_bias_of_minus_infinity_still_rules_a_choice_out():
    policy = MLPPolicy(*SPACES)
    policy.set_weights(policy.get_weights() | {"b2": [-np.inf, 0]})
    assert policy.compute_actions(OBS).actions.all()


@pytest.mark.parametrize("cast", [nn.Module.bfloat16, nn.Module.double, lambda module: module.value.half()])
def test_a_policy_that_was_cast_comes_back_so(cast, tmp_path):
    def dtypes(policy):
        return [weight.dtype for weight in policy.module.parameters()]

    with headrace.PolicyMap(capacity=1) as league:
        policy = league.create_policy("a", TorchPolicy, *SPACES, {"module_class": TwoHeads})
        cast(policy.module)
        headrace.save_policies(tmp_path / "map", league)
        headrace.save_policies(tmp_path / "dict", {"a": policy})
        headrace.save_policies(tmp_path / "given", {"a": policy}, specs={"a": policy.policy_spec})
        twins = [
            headrace.load_policies_from_checkpoint(at, policy_classes=[TwoHeads])["a"] for at in tmp_path.iterdir()
        ]
        league["b"] = MLPPolicy(*SPACES)
        for twin in (*twins, league["a"]):
            assert dtypes(twin) == dtypes(policy) != [torch.float32] * 4
            np.testing.assert_equal(twin.get_weights(), policy.get_weights())
        assert dtypes(building.create("a", worker_specs.rebuilding_spec(policy, SPACES))) == dtypes(policy)
        league["a"].module.float()
        league["b"]
        assert dtypes(league["a"]) == [torch.float32] * 4
    with pytest.raises(HeadraceError, match="weight_dtypes maps"):
        building.create("a", PolicySpec(TorchPolicy, *SPACES, {"module_class": TwoHeads, "weight_dtypes": {"a": "b"}}))


@pytest.mark.parametrize("inference", ["local", "central"])
@pytest.mark.slow
def test_a_scripted_layer_under_ddp_reaches_other_processes(ray_cluster, inference):
    module = nn.parallel.DistributedDataParallel(MODULES["scripted layer"]())
    policy = TorchPolicy(*SPACES, module=module)
    with headrace.sample_stream("CartPole-v1", policy, num_workers=1, inference=inference) as stream:
        np.testing.assert_allclose(ratios(policy, stream.next_batch(timeout=120)), 1, atol=1e-5)


@pytest.mark.slow
def test_a_worker_builds_a_class_whose_forward_is_compiled(ray_cluster):
    config = {"module_class": with_compiled_forward(), "module_kwargs": {"in_features": 4, "out_features": 2}}
    with headrace.sample_stream("CartPole-v1", TorchPolicy, num_workers=1, policy_config=config) as stream:
        batch = stream.next_batch(timeout=120)
        np.testing.assert_allclose(ratios(stream.workers.local_worker().policy, batch), 1, atol=1e-5)


def test_check_policy_passes_a_half_precision_module():
    assert headrace.testing.check_policy(TorchPolicy(*SPACES, module=net().bfloat16()), *SPACES) is None
