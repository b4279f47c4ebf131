import copy
import functools
import math

import numpy as np
import pytest
import torch
from helpers import make_agent, make_args, record_encoder_inputs, sample_real_batch
from torch import distributions, nn

HALFWAY = torch.tensor(0.5)


@pytest.fixture(scope="module")
def batch(script):
    return sample_real_batch(script, make_args(script, "--batch-size", 6, "--buffer-size", 100))


@pytest.fixture
def agent(script):
    """An agent whose targets differ from its online networks."""
    agent = make_agent(script, 6, make_args(script, "--temperature", 0.1))
    for param in [*agent.target_encoder.parameters(), *agent.target_critics.parameters()]:
        param.data += 0.02 * torch.randn_like(param)
    return agent


def find_changed_modules(agent, call):
    before = copy.deepcopy(agent.state_dict())
    call()
    after = agent.state_dict()
    return {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}


def get_auxiliary_modules(agent):
    """The weights that only the loss of CURL or PAD trains."""
    return {name for name in ("W", "inverse") if hasattr(agent, name)}


def record_losses(script, agent, batch):
    """The metrics of an update, and the arguments of step_optimizers. No weight changes."""
    steps = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.Agent, "step_optimizers", lambda _, *args: steps.append(args))
        patch.setattr(script, "soft_update", lambda *_: None)
        return agent.update(batch, HALFWAY, True), steps


@pytest.mark.parametrize(("low", "high"), [(-5, 1), (-10, 2)])
def test_log_probability_equals_torch_distributions(agent, low, high):
    agent.actor, agent.args.log_std_range = nn.Identity(), (low, high)
    mean, raw_log_std = 0.5 * torch.randn(2, 50, 6, dtype=torch.float64)
    action, log_prob = agent.sample_action(torch.cat([mean, raw_log_std], -1))
    std = torch.tensor(np.interp(raw_log_std.tanh(), [-1, 1], [low, high])).exp()
    squashed = distributions.TransformedDistribution(
        distributions.Normal(mean, std), distributions.TanhTransform()
    )
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(-1))


def test_log_probability_and_its_gradient_are_finite_when_saturated(agent):
    agent.actor = nn.Identity()
    outputs = torch.tensor([[50.0, -50, 50, -50], [-50, 50, 50, -50]], requires_grad=True)
    log_prob = agent.sample_action(outputs)[1]
    log_prob.sum().backward()
    assert log_prob.isfinite().all() and outputs.grad.isfinite().all()


@pytest.mark.parametrize(("min_weight", "reduce"), [(0, torch.mean), (1, torch.amin)])
def test_actor_and_temperature_losses_equal_their_equations(
    script, agent, batch, min_weight, reduce
):
    agent.args.min_weight, samples, sample_action = min_weight, [], agent.sample_action
    agent.sample_action = lambda z: samples.append((z, *sample_action(z))) or samples[-1][1:]
    metrics, [_, (_, loss, _)] = record_losses(script, agent, batch)
    z, action, log_prob = samples[1]
    q = reduce(torch.cat([critic(torch.cat([z, action], 1)) for critic in agent.critics], 1), 1)
    torch.testing.assert_close(metrics["losses/actor_loss"], (0.1 * log_prob - q).mean())
    torch.testing.assert_close(metrics["charts/q"], q.mean())
    torch.testing.assert_close(metrics["charts/entropy"], -log_prob.mean())
    [slope] = torch.autograd.grad(loss, agent.log_temperature)
    torch.testing.assert_close(slope, 0.1 * (-log_prob.mean() + 6))


def test_which_loss_trains_which_weights(script, agent, batch):
    def find_trained_modules(loss):
        names, params = zip(*agent.named_parameters(), strict=True)
        grads = torch.autograd.grad(loss, params, retain_graph=True, allow_unused=True)
        return {n.split(".")[0] for n, grad in zip(names, grads, strict=True) if grad is not None}

    metrics, [critic_step, actor_step] = record_losses(script, agent, batch)
    auxiliary = get_auxiliary_modules(agent)
    assert find_trained_modules(metrics.pop("losses/qf_loss")) == {"encoder", "critics"}
    assert "encoder" not in find_trained_modules(metrics.pop("losses/actor_loss"))
    others = [find_trained_modules(loss) for tag, loss in metrics.items() if "losses/" in tag]
    assert others == [{"encoder", name} for name in auxiliary]

    changed = find_changed_modules(agent, lambda: agent.step_optimizers(*actor_step))
    assert changed == {"actor", "log_temperature"}
    changed = find_changed_modules(agent, lambda: agent.step_optimizers(*critic_step))
    assert changed == {"encoder", "critics", *auxiliary}
    assert all(param.grad is None for param in agent.parameters())


@pytest.mark.parametrize("flag", ["--muon", "--no-muon"])
def test_every_weight_has_one_optimizer(script, flag):
    agent = script.Agent(6, make_args(script, flag))
    stepped = [id(p) for each in agent.optimizers for g in each.param_groups for p in g["params"]]
    trained = [id(p) for name, p in agent.named_parameters() if not name.startswith("target_")]
    assert sorted(stepped) == sorted(trained)
    assert len(agent.optimizers[0].param_groups[0]["params"]) == (6 if flag == "--muon" else 0)


@pytest.mark.parametrize("shape", [(32, 6, 3, 3), (50, 800)])
def test_muon_steps_along_the_orthogonalised_nesterov_momentum(script, shape):
    param = nn.Parameter(torch.zeros(shape, dtype=torch.float64))
    optimizer, momentum = script.Muon([param], {"lr": 0.1}), 0
    for _ in range(3):
        param.grad, before = torch.randn_like(param), param.detach().clone()
        optimizer.step()
        momentum = 0.95 * momentum + param.grad
        u, s, v = torch.linalg.svd((param.grad + 0.95 * momentum).flatten(1), full_matrices=False)
        s /= s.norm()
        for _ in range(4):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        assert s.min() > 0.6 and s.max() < 1.25
        expected = -0.1 * 0.4 * math.sqrt(v.shape[1]) * (u * s) @ v
        torch.testing.assert_close((param - before).flatten(1), expected, atol=1e-5, rtol=0)


def test_the_first_activation_is_the_absolute_value(agent):
    x = torch.tensor([-2.0, 0, 3])
    assert torch.equal(agent.encoder.convs[1](x), x.abs())


def test_the_targets_move_only_with_the_actor(agent, batch):
    agent.args.tau = 0.01
    changed = find_changed_modules(agent, lambda: agent.update(batch, HALFWAY, False))
    assert changed == {"encoder", "critics", *get_auxiliary_modules(agent)}
    before = copy.deepcopy(agent.state_dict())
    changed = find_changed_modules(agent, lambda: agent.update(batch, HALFWAY, True))
    assert {"actor", "log_temperature"} < changed
    after = agent.state_dict()
    for name in (name for name in before if name.startswith("target_")):
        tau, online = 0.05 if "encoder" in name else 0.01, after[name.removeprefix("target_")]
        torch.testing.assert_close(after[name], (1 - tau) * before[name] + tau * online)


def test_acting_sees_the_clean_centre_and_the_previous_action(agent):
    size, previous = agent.args.image_size, np.full((3, 6), 0.25)
    obs = np.random.default_rng(0).integers(256, size=(3, 2, size, size, 3), dtype=np.uint8)
    select = functools.partial(agent.select_action, obs, previous)
    inputs, _ = record_encoder_inputs(agent, lambda: [select(True), select(False)])
    stacked = np.concatenate([obs[:, 0], obs[:, 1]], -1)
    assert len(inputs) == 2 and all(np.array_equal(x, stacked[:, :31, :31]) for x, _ in inputs)
    assert np.array_equal(select(False), select(False))
    assert not np.array_equal(select(True), select(True))
    assert not np.array_equal(select(False), agent.select_action(obs, -previous, False))


def test_updates_on_real_frames_lower_the_encoders_losses(agent, batch):
    batch = (*batch[:4], torch.zeros(6), *batch[5:])
    history = [agent.update(batch, torch.tensor(0), False) for _ in range(80)]
    for tag in (tag for tag in history[0] if tag.startswith("losses/")):
        assert np.mean([metrics[tag].item() for metrics in history[-10:]]) < history[0][tag] / 2


@pytest.mark.parametrize(
    ("anneal_share", "progress", "decay"),
    [(0.4, 0, 1), (0.4, 0.6, 1), (0.4, 0.9, 0.25), (0, 0.999, 1)],
)
def test_learning_rates_decay_over_the_anneal_share(agent, batch, anneal_share, progress, decay):
    args, agent.args.anneal_share = agent.args, anneal_share
    for _ in range(2):
        agent.update(batch, torch.tensor(progress), True)
    rates = [optimizer.param_groups[0]["lr"] for optimizer in agent.optimizers]
    expected = decay * np.array([*3 * [args.learning_rate], args.temperature_lr])
    assert rates == pytest.approx(expected)


def test_losses_and_gradients_never_read_a_value_on_the_host(script, batch, monkeypatch):
    """The meta device holds no values, so it raises wherever a GPU would have to synchronise."""
    agent = make_agent(script, 6, make_args(script, "--device", "meta"))
    monkeypatch.setattr(script.Agent, "step_optimizers", lambda *args: args[2].backward())
    agent.update([column.to("meta") for column in batch], HALFWAY, True)
    assert all(p.grad.is_meta for name, p in agent.named_parameters() if "target_" not in name)


def test_paper_preset_has_the_papers_settings(script):
    args = make_args(script, "--preset", "paper", "--buffer-size", 200, "--batch-size", 4)
    agent, batch = make_agent(script, 6, args), sample_real_batch(script, args)
    side, is_simgrl = 100 if hasattr(args, "crop_size") else 84, hasattr(args, "drift")
    assert batch[0].shape == (4, side, side, 9)
    convs = [(c.out_channels, c.kernel_size, c.stride) for c in agent.encoder.convs[::2]]
    assert convs == [(16 if is_simgrl else 32, (3, 3), (2, 2))] + 3 * [(32, (3, 3), (1, 1))]
    assert agent.encoder.head[0].weight.shape == (50, 32 * 35 * 35)
    shapes = [param.shape for param in agent.actor.parameters()][::2]
    assert shapes == [(1024, 50), (1024, 1024), (12, 1024)]
    assert agent.log_temperature.item() == pytest.approx(math.log(0.1))
    metrics = agent.update(batch, torch.tensor(0.9), True)
    assert all(value.isfinite() for value in metrics.values())
    muon, *adams = (optimizer.param_groups[0] for optimizer in agent.optimizers)
    assert not muon["params"]
    assert [(g["lr"], g["betas"][0]) for g in adams] == [(1e-3, 0.9), (1e-3, 0.9), (1e-4, 0.5)]
    if not is_simgrl:
        x = torch.rand(2, 84, 84, 9)
        expected = agent.encoder.head(agent.encoder.convs(x.movedim(3, 1)).movedim(1, 3).flatten(1))
        torch.testing.assert_close(
            agent.encoder(255 * x, batch[1][:2]), expected, atol=1e-4, rtol=0
        )

    expected = {"batch_size": 128, "gamma": 0.99, "n_step": 1, "tau": 0.01, "num_envs": 1}
    expected |= {"total_timesteps": 500_000, "buffer_size": 100_000, "learning_starts": 1000}
    expected |= {"anneal_share": 0, "fast_render": False, "min_weight": 1, "policy_frequency": 2}
    expected |= {"log_std_range": (-10, 2)} | {
        "sac_drq": {"shift": 4, "target_views": 2, "critic_views": 2},
        "sac_svea": {"shift": 4, "clean_weight": 0.5, "kernel_scale": 1},
        "sac_simgrl": {"shift": 4, "clean_weight": 0.5, "drift": 6},
        "sac_pad": {"inverse_weight": 1, "adapt_lr": 1e-3},
        "sac_curl": {"curl_weight": 1},
        "sac_curl_randconv": {"curl_weight": 1, "alpha_start": 1, "alpha_end": 0.2}
        | {"clean_weight": 0, "kernel_scale": 1},
    }.get(script.__name__, {})
    for env_id, repeat in {"finger-spin": 2, "cartpole-swingup": 8, "walker-walk": 4}.items():
        args = make_args(script, "--preset", "paper", "--env-id", env_id)
        assert (expected | {"action_repeat": repeat}).items() <= vars(args).items()
        assert args.image_size == side
