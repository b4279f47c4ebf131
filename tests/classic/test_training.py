"""The training loop, and the environments that it accepts."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from classic_helpers import (
    CLASSIC,
    CONTINUOUS,
    ENV_ID,
    CounterEnv,
    a2c,
    a2c_continuous,
    dqn,
    get_short_flags,
    parametrize_scripts,
    register_env,
    reinforce,
    sac_state,
)
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import call_main, get_exit_message, read_results

VECTORIZED = [a2c, a2c_continuous, dqn, sac_state]


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def record(self, argument):
        calls.append(argument)
        return method(self, argument)

    monkeypatch.setattr(owner, name, record)
    return calls


def collect_transitions(script, monkeypatch, flags):
    """(obs[0], reward, next_obs[0], terminated) of each transition that the loop learns from."""
    has_buffer = hasattr(script, "ReplayBuffer")
    owner, name = (script.ReplayBuffer, "add") if has_buffer else (script.Agent, "update")
    batches = record_calls(monkeypatch, owner, name)
    call_main(script, *flags)
    obs, _, reward, next_obs, terminated = map(np.concatenate, zip(*batches, strict=True))
    return list(zip(obs[:, 0], reward, next_obs[:, 0], terminated, strict=True))


@parametrize_scripts(VECTORIZED)
@pytest.mark.parametrize("terminates", [False, True])
def test_no_transition_crosses_a_reset_and_a_time_limit_is_not_terminal(
    script, terminates, monkeypatch, tmp_path
):
    flags = register_env(
        script, **({"final_step": 3, "max_episode_steps": 9} if terminates else {})
    )
    transitions = collect_transitions(script, monkeypatch, flags)
    assert set(transitions) == {(0, 1, 1, False), (1, 2, 2, False), (2, 3, 3, terminates)}
    results = read_results(tmp_path / "run")
    assert results["agent_steps"] == len(transitions) == 60
    assert results["updates"] == (11 if hasattr(script, "ReplayBuffer") else 30)
    assert results["scores"] == {"train": [6, 6]}
    assert [row[2] for row in results["curves"]["charts/episodic_return"]] == 20 * [6]


@parametrize_scripts([a2c, dqn])
def test_the_autoreset_step_of_the_native_vector_cartpole_is_excluded(
    script, monkeypatch, tmp_path
):
    flags = [*get_short_flags(script), "--total-timesteps", 300, "--run-dir", "run"]
    transitions = collect_transitions(script, monkeypatch, [*flags, "--eval-every", 999])
    assert all(reward == 1 for _, reward, _, _ in transitions)  # it is 0 in an autoreset step
    episodes = read_results(tmp_path / "run")["curves"]["charts/episodic_return"]
    assert len(episodes) == sum(row[3] for row in transitions) > 0


@pytest.mark.parametrize("settings", [{}, {"final_step": 3, "max_episode_steps": 9}])
def test_reinforce_updates_once_per_episode_on_its_returns(settings, monkeypatch, tmp_path):
    batches = record_calls(monkeypatch, reinforce.Agent, "update")
    call_main(reinforce, *register_env(reinforce, **settings), "--gamma", 0.5)
    assert len(batches) == read_results(tmp_path / "run")["updates"] == 20
    for obs, action, returns in batches:
        assert obs.tolist() == [[0], [1], [2]] and set(action) <= {0, 1}
        assert returns.tolist() == [2.75, 3.5, 3]


def test_dqn_copies_the_target_network_when_an_episode_ends(monkeypatch):
    is_synchronized, select_action = [], dqn.Agent.select_action

    def record(agent, obs, explore):
        if explore:
            is_synchronized.append(torch.equal(agent.q[-1].bias, agent.target_q[-1].bias))
        return select_action(agent, obs, explore)

    monkeypatch.setattr(dqn.Agent, "select_action", record)
    call_main(dqn, *register_env(dqn), "--learning-starts", 0)
    assert is_synchronized[:8] == 2 * [True, False, False, True]  # 3 steps, then an autoreset


@parametrize_scripts(CLASSIC)
@pytest.mark.parametrize(("threshold", "outcome"), [(6, "solved"), (6.1, "stopped")])
def test_the_output_says_why_and_when_training_ended(script, threshold, outcome, tmp_path, capsys):
    call_main(script, *register_env(script, threshold=threshold))
    step = read_results(tmp_path / "run")["agent_steps"]
    assert step in ((26, 27) if outcome == "solved" else (60,))
    output = capsys.readouterr()
    assert output.out.splitlines()[-1] == f"run: {outcome} at step {step}, return 6.0"
    assert "average=6, eval_return=6, loss=" in output.err


@parametrize_scripts(CLASSIC)
def test_every_episode_must_reach_the_threshold(script, tmp_path, monkeypatch):
    returns = iter([[9, 5], [6, 6], [1, 2]])
    monkeypatch.setattr(script, "evaluate", lambda *_, **__: np.float64(next(returns)))
    call_main(script, *register_env(script, threshold=5.5), "--total-timesteps", 999)
    results = read_results(tmp_path / "run")
    assert [row[2] for row in results["curves"]["eval/train"]] == [7, 6]
    assert results["scores"] == {"train": [1, 2]}


def test_evaluation_counts_only_the_first_episode_of_each_environment():
    envs = gym.vector.SyncVectorEnv(
        [lambda steps=steps: CounterEnv(Discrete(2), final_step=steps) for steps in (1, 4)]
    )
    assert a2c.evaluate(a2c.Agent(1, 2, a2c.Args()), envs, seed=0).tolist() == [1, 10]


@parametrize_scripts(CLASSIC)
@pytest.mark.filterwarnings("ignore:.*NaN")
def test_a_non_finite_loss_stops_the_run_without_results(script, tmp_path):
    class NanEnv(CounterEnv):
        def compute_reward(self, action):
            return np.nan

    with pytest.raises((SystemExit, RuntimeError), match=r"not finite|non-finite"):
        call_main(script, *register_env(script, NanEnv))
    assert not (tmp_path / "run/results.json").exists()


@parametrize_scripts([reinforce, a2c, a2c_continuous])  # one for each version of make_envs
class TestEnvironments:
    @pytest.mark.parametrize(
        "space",
        [
            Discrete(3, start=-1),
            MultiDiscrete([2, 3]),
            Box(-np.inf, np.inf, (2, 3), np.float64),
            Box(-np.inf, np.inf, (2,), np.float64),
            Tuple([Discrete(2), Box(0, 1, (2,))]),
            Dict({"position": Box(0, 1, (2,)), "index": Discrete(4)}),
        ],
        ids=str,
    )
    def test_observations_are_flattened(self, script, space, tmp_path):
        call_main(script, *register_env(script, observation_space=space))
        weights = torch.load(tmp_path / "run/weights.pt")["agent"]
        assert weights["actor.0.weight"].shape[1] == gym.spaces.flatdim(space)

    def test_a_task_without_a_time_limit_gets_1000_steps(self, script, tmp_path):
        flags = register_env(script, max_episode_steps=None)
        call_main(script, *flags, "--eval-every", 9999, "--eval-episodes", 1)
        assert read_results(tmp_path / "run")["scores"]["train"] == [sum(range(1001))]

    def test_an_id_may_name_a_module(self, script, tmp_path):
        register_env(script)
        call_main(script, *get_short_flags(script), "--env-id", f"classic_helpers:{ENV_ID}")
        [run_dir] = (tmp_path / "runs").iterdir()
        assert run_dir.name.startswith(f"tests-Counter-v0__{script.__name__}__1__")
        assert read_results(run_dir)["env_id"] == f"classic_helpers:{ENV_ID}"


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(15, 25, (1,)), [15, 15, 20, 22.5, 25]),
        (Box(-2, 2, (2, 3), np.float64), [-2, -2, 0, 1, 2]),
        (Box(-np.inf, np.inf, (1,)), [-3, -1, 0, 0.5, 3]),
        (Box(5, np.inf, (1,)), [5, 5, 6, 6.5, 9]),
        (Box(-np.inf, -5, (1,)), [-9, -7, -6, -5.5, -5]),
    ],
    ids=str,
)
@parametrize_scripts(CONTINUOUS)
@pytest.mark.filterwarnings("ignore:.*Box action space")
def test_actions_are_rescaled_to_the_space(script, space, expected):
    class EchoEnv(CounterEnv):
        def compute_reward(self, action):
            return action.mean()

    envs = script.make_envs(script.parse_args(register_env(script, EchoEnv, action_space=space)), 5)
    envs.reset(seed=0)
    action = np.float32([[-3], [-1], [0], [0.5], [3]]).repeat(gym.spaces.flatdim(space), axis=1)
    assert envs.step(action)[1].tolist() == expected


@parametrize_scripts(CLASSIC)
@pytest.mark.filterwarnings("ignore:.*Box action space")
def test_other_action_spaces_are_rejected(script, tmp_path):
    other = Discrete(2) if script in CONTINUOUS else Box(-1, 1, (1,))
    for space in (other, Box(0, 5, (2,), np.int64), MultiDiscrete([2, 2])):
        assert str(space) in get_exit_message(script, *register_env(script, action_space=space))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@parametrize_scripts(CONTINUOUS)
@pytest.mark.filterwarnings("ignore:.*Box action space")
def test_the_best_action_of_an_offset_box_is_learned(script, tmp_path):
    class TargetEnv(CounterEnv):
        def compute_reward(self, action):
            return 1 - abs(action[0] - 22.5) / 10

    spaces = {"action_space": Box(15, 25, (1,)), "observation_space": Box(-1, 1, (3,))}
    register_env(script, TargetEnv, max_episode_steps=10, **spaces)
    call_main(script, "--env-id", ENV_ID, "--total-timesteps", 8000, "--run-dir", "run")
    returns = read_results(tmp_path / "run")["scores"]["train"]
    assert np.mean(returns) > 8.5  # the lower bound gives 2.5, and the centre 7.5


@pytest.mark.slow
@parametrize_scripts(CLASSIC)
def test_the_default_task_is_solved(script, tmp_path):
    call_main(script, "--run-dir", "run")
    results = read_results(tmp_path / "run")
    threshold = gym.spec(results["env_id"]).reward_threshold  # Pendulum-v1 has none
    assert np.mean(results["scores"]["train"]) >= (threshold or -200)
    assert (results["agent_steps"] < results["args"]["total_timesteps"]) == bool(threshold)
