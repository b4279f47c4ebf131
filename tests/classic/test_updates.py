"""Each update against its equations in NumPy, with gradients by finite differences."""

import copy

import numpy as np
import pytest
import torch
from classic_helpers import a2c, a2c_continuous, dqn, parametrize_scripts, reinforce, sac_state
from scipy import special, stats

DISCRETE_ACTIONS = np.array([0, 1, 1, 0])
BOX_ACTIONS = np.array([[0, 0.3], [-1, 0.2], [0.5, 1], [0.1, 0]])


@pytest.fixture(autouse=True)
def use_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def make_agent(script, **settings):
    """Random weights, and learning rate 0, so that update leaves its gradients to compare."""
    agent = script.Agent(3, 2, script.Args(**settings))
    for param in agent.parameters():
        param.data.normal_(0, 0.3)
    for group in agent.optimizer.param_groups:
        group["lr"] = 0
    return agent


def make_batch(action):
    obs, next_obs = torch.randn(2, 4, 3).numpy()
    return [obs, action, np.array([1, -2, 3, 0.5]), next_obs, np.array([False, True, False, False])]


def apply_mlp(net, x, activation):
    params = [param.detach().numpy() for param in net.parameters()]
    for index in range(0, len(params), 2):
        x = (activation(x) if index else x) @ params[index].T + params[index + 1]
    return x


def relu(x):
    return np.maximum(x, 0)


def estimate_gradient(net, compute_loss):
    derivatives = []
    for param in net.parameters():
        values = param.detach().numpy().reshape(-1)  # shares the parameter's memory
        for index, value in enumerate(values.copy()):
            values[index] = value + 1e-6
            upper_loss = compute_loss()
            values[index] = value - 1e-6
            derivatives.append((upper_loss - compute_loss()) / 2e-6)
            values[index] = value
    return np.array(derivatives)


def get_gradient(net):
    return torch.cat([param.grad.flatten() for param in net.parameters()]).numpy()


def assert_gradient(net, compute_loss):
    np.testing.assert_allclose(get_gradient(net), estimate_gradient(net, compute_loss), atol=1e-6)


def compute_categorical_log_prob(outputs, action):
    return special.log_softmax(outputs, axis=1)[range(4), action]


def compute_gaussian_log_prob(outputs, action):
    z = (action - outputs[:, :2]) / (std := special.expit(outputs[:, 2:]) + 1e-5)
    return (-0.5 * z**2 - np.log(std * np.sqrt(2 * np.pi))).sum(1)


def test_discounted_returns():
    assert reinforce.compute_returns([1.0, 0.0, 4.0, 8.0], 0.5).tolist() == [3, 4, 8, 8]


def test_reinforce_loss_and_gradient():
    agent, obs = make_agent(reinforce), torch.randn(4, 3).numpy()
    returns = np.array([3.0, 4, 8, 8])
    weights = stats.zscore(returns)

    def compute_loss():
        outputs = apply_mlp(agent.actor, obs, relu)
        return -compute_categorical_log_prob(outputs, DISCRETE_ACTIONS) @ weights

    for _ in range(2):  # gradients must not accumulate
        losses = agent.update([obs, DISCRETE_ACTIONS, returns])
        assert losses == {"losses/policy_loss": pytest.approx(compute_loss())}
    assert_gradient(agent, compute_loss)


def test_reinforce_has_zero_loss_on_an_episode_of_one_step():
    batch = [np.ones((1, 3)), np.array([1]), np.array([5.0])]
    assert make_agent(reinforce).update(batch) == {"losses/policy_loss": 0}


@pytest.mark.parametrize("scale", [0.01, 100])  # a gradient norm below and above max_norm
@pytest.mark.parametrize(
    ("script", "compute_log_prob", "action", "weight", "max_norm"),
    [
        (a2c, compute_categorical_log_prob, DISCRETE_ACTIONS, 0.2, 5),
        (a2c_continuous, compute_gaussian_log_prob, BOX_ACTIONS, 0.1, 1),
    ],
    ids=["a2c", "a2c_continuous"],
)
def test_a2c_losses_and_gradients(script, compute_log_prob, action, weight, max_norm, scale):
    agent = make_agent(script, gamma=0.9, reward_scale=scale)
    for param in agent.critic[-2].parameters():
        param.data *= 0.1
    obs, _, reward, next_obs, _ = batch = make_batch(action)
    target = scale * reward + 0.9 * apply_mlp(agent.critic, next_obs, np.tanh)[:, 0] * [1, 0, 1, 1]
    delta = target - apply_mlp(agent.critic, obs, np.tanh)[:, 0]

    def compute_policy_loss():  # delta and target are constants
        outputs = apply_mlp(agent.actor, obs, np.tanh)
        return -weight * np.mean(compute_log_prob(outputs, action) * delta)

    def compute_value_loss():
        return 0.5 * np.mean((target - apply_mlp(agent.critic, obs, np.tanh)[:, 0]) ** 2)

    for _ in range(2):
        losses = agent.update(batch)
    assert losses["losses/policy_loss"] == pytest.approx(compute_policy_loss())
    assert losses["losses/value_loss"] == pytest.approx(compute_value_loss())
    expected = estimate_gradient(agent, lambda: compute_policy_loss() + compute_value_loss())
    norm = np.linalg.norm(expected)
    assert (norm > max_norm) == (scale == 100)
    np.testing.assert_allclose(get_gradient(agent), expected * min(1, max_norm / norm), atol=1e-5)


@pytest.mark.parametrize(("script", "output_size"), [(a2c, 2), (a2c_continuous, 4)])
def test_a2c_has_the_networks_of_its_source_and_two_learning_rates(script, output_size):
    agent = script.Agent(3, 2, script.Args(learning_rate=0.1, critic_lr=0.2, momentum=0.3))
    shapes = [tuple(param.shape) for param in agent.parameters()][::2]
    assert shapes == [(24, 3), (output_size, 24), (24, 3), (24, 24), (1, 24)]
    for head in (agent.actor[-1], agent.critic[-2]):
        assert 5e-4 < head.weight.abs().max() <= 1e-3 and head.bias.abs().max() <= 1e-3
    groups = [(g["lr"], g["betas"][0], set(g["params"])) for g in agent.optimizer.param_groups]
    actor_params, critic_params = set(agent.actor.parameters()), set(agent.critic.parameters())
    assert groups == [(0.1, 0.3, actor_params), (0.2, 0.3, critic_params)]


def test_dqn_loss_and_gradient():
    agent = make_agent(dqn, gamma=0.9, reward_scale=0.5)
    obs, action, reward, next_obs, _ = batch = make_batch(DISCRETE_ACTIONS)
    target = 0.5 * reward + 0.9 * apply_mlp(agent.target_q, next_obs, relu).max(1) * [1, 0, 1, 1]

    def compute_loss():
        return np.mean((apply_mlp(agent.q, obs, relu)[range(4), action] - target) ** 2)

    for _ in range(2):
        assert agent.update(batch) == {"losses/td_loss": pytest.approx(compute_loss())}
    assert_gradient(agent.q, compute_loss)
    assert all(param.grad is None for param in agent.target_q.parameters())


def test_dqn_decays_epsilon_at_each_update():
    agent, epsilons = make_agent(dqn, epsilon_decay=0.5, end_e=0.1), []
    for _ in range(6):
        epsilons.append(agent.epsilon)
        agent.update(make_batch(DISCRETE_ACTIONS))
    assert epsilons == [1, 0.5, 0.25, 0.125, 0.1, 0.1]


def test_dqn_explores_with_probability_epsilon():
    agent, obs = dqn.Agent(3, 4, dqn.Args()), np.ones((20_000, 3))
    agent.epsilon = 0.4
    [greedy_action] = np.unique(agent.select_action(obs, explore=False))
    assert greedy_action == apply_mlp(agent.q, obs[0], relu).argmax()
    frequencies = np.bincount(agent.select_action(obs, explore=True)) / len(obs)
    assert frequencies == pytest.approx(0.1 + 0.6 * np.eye(4)[greedy_action], abs=0.01)


@parametrize_scripts([dqn, sac_state])
def test_the_replay_buffer_equals_a_list_of_the_latest_transitions(script):
    buffer, added_count = script.ReplayBuffer(7, (3,), ()), 0
    for row_count in (3, 0, 3, 3, 1, 9, 2):
        ids = np.arange(added_count, added_count := added_count + row_count)
        obs = ids[:, None].repeat(3, axis=1)
        buffer.add([obs, ids % 2, ids, obs + 1, ids % 3 == 0])
        obs, action, reward, next_obs, terminated = buffer.sample(500)
        assert set(reward) == set(range(added_count)[-7:])
        assert (obs == reward[:, None]).all() and (next_obs == obs + 1).all()
        assert (action == reward % 2).all() and (terminated == (reward % 3 == 0)).all()


def test_sac_losses_and_gradients():
    agent = make_agent(sac_state, gamma=0.9, tau=0, hidden_size=8)
    obs, action, reward, next_obs, _ = batch = make_batch(BOX_ACTIONS)
    temperature = agent.log_temperature.exp().item()
    torch.manual_seed(1)
    next_noise, noise = (torch.randn(4, 2).numpy() for _ in range(2))

    def sample_action(obs, noise):
        mean, log_std = np.split(apply_mlp(agent.actor, obs, relu), 2, axis=1)
        action = np.tanh(mean + np.exp(log_std) * noise)
        log_gaussian = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi)
        return action, (log_gaussian - np.log(1 - action**2)).sum(1)

    def compute_q(twins, obs, action):
        return np.array([apply_mlp(q, np.hstack([obs, action]), relu)[:, 0] for q in twins])

    next_action, next_log_prob = sample_action(next_obs, next_noise)
    next_q = compute_q(agent.target_critic, next_obs, next_action).min(0)
    target = reward + 0.9 * (next_q - temperature * next_log_prob) * [1, 0, 1, 1]

    def compute_qf_loss():
        return ((compute_q(agent.critic, obs, action) - target) ** 2).mean(1).sum()

    def compute_actor_loss():
        new_action, log_prob = sample_action(obs, noise)
        return np.mean(temperature * log_prob - compute_q(agent.critic, obs, new_action).min(0))

    for _ in range(2):
        torch.manual_seed(1)
        losses = agent.update(batch)
    assert losses["losses/qf_loss"] == pytest.approx(compute_qf_loss())
    assert losses["losses/actor_loss"] == pytest.approx(compute_actor_loss())
    assert_gradient(agent.critic, compute_qf_loss)  # and nothing from the actor's loss
    assert_gradient(agent.actor, compute_actor_loss)
    entropy, target_entropy = -sample_action(obs, noise)[1].mean(), -2
    assert agent.log_temperature.grad.item() == pytest.approx(entropy - target_entropy)
    assert all(param.grad is None for param in agent.target_critic.parameters())


def test_sac_steps_every_online_parameter_and_averages_the_target():
    agent = sac_state.Agent(3, 2, sac_state.Args(tau=0.25))
    assert not torch.equal(agent.critic[0][0].weight, agent.critic[1][0].weight)
    before = copy.deepcopy(agent.state_dict())
    agent.update(make_batch(BOX_ACTIONS))
    after = agent.state_dict()
    for name, value in after.items():
        assert not torch.equal(value, before[name]), name
        if name.startswith("target_"):
            expected = 0.75 * before[name] + 0.25 * after[name.removeprefix("target_")]
            torch.testing.assert_close(value, expected)


@pytest.mark.parametrize("mean", [-50.0, 0.3, 50.0])
def test_the_sac_log_prob_equals_that_of_torch_even_when_tanh_saturates(mean):
    actor = sac_state.Actor()  # without layers, its input is (mean, raw_log_std)
    torch.manual_seed(1)
    action, log_prob = actor(torch.tensor([[mean, -0.5]]).repeat(9, 1))
    normal = torch.distributions.Normal(torch.full((9, 1), mean), np.exp(-0.5))
    tanh = torch.distributions.TanhTransform(cache_size=1)
    policy = torch.distributions.TransformedDistribution(normal, tanh)
    torch.manual_seed(1)
    expected_action = policy.rsample()
    torch.testing.assert_close(action, expected_action)
    torch.testing.assert_close(log_prob, policy.log_prob(expected_action).sum(1))
    assert log_prob.isfinite().all()


@parametrize_scripts([reinforce, a2c, a2c_continuous, sac_state])
def test_a_policy_is_sampled_in_training_and_not_in_evaluation(script):
    settings = {"hidden_size": 8} if script is sac_state else {}
    agent, obs = make_agent(script, **settings), np.ones((20_000, 3))
    outputs = apply_mlp(agent.actor, obs[0], relu if script in (reinforce, sac_state) else np.tanh)
    sampled, greedy = (
        agent.select_action(obs, explore=True),
        agent.select_action(obs, explore=False),
    )
    if script is sac_state:
        np.testing.assert_allclose(greedy - np.tanh(outputs[:2]), 0, atol=1e-9)
        assert np.arctanh(sampled).std(0) == pytest.approx(np.exp(outputs[2:]), rel=0.02)
    elif script is a2c_continuous:
        np.testing.assert_allclose(greedy - outputs[:2], 0, atol=1e-9)
        assert sampled.std(0) == pytest.approx(special.expit(outputs[2:]), abs=0.02)
    else:
        assert (greedy == outputs.argmax()).all()
        assert sampled.mean() == pytest.approx(special.softmax(outputs)[1], abs=0.01)
