import importlib
import math

import gymnasium as gym
import pytest
import sac_state
from stable_baselines3 import SAC

from benchmark.speed import classic, speed
from benchmark.speed.classic import Cost


def test_the_cost_is_that_of_the_first_evaluation_at_the_target():
    assert classic.find_cost([(10, 1, 474), (20, 2, 475), (30, 3, 500)], 475) == (20, 2)
    assert classic.find_cost([(10, 1, 474)], 475) == (math.inf, math.inf)


def test_an_unsolved_run_counts_as_the_slowest(capsys):
    classic.print_rows("a2c", [[Cost(10, 1), Cost(30, 2), Cost()], 3 * [Cost(5, 9)]])
    script_row, sb3_row = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert script_row == "a2c CartPole-v1 475 2.00 30 2 of 3 4.5x"
    assert sb3_row == "Stable-Baselines3 A2C CartPole-v1 475 9.00 5 3 of 3"


def test_the_baseline_gets_the_return_that_it_would_get_without_the_adapter():
    model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, seed=0, device="cpu")
    env, expected = gym.make("Pendulum-v1"), 0
    obs, _ = env.reset(seed=7)
    for _ in range(200):
        obs, reward, *_ = env.step(model.predict(obs, deterministic=True)[0])
        expected += reward
    envs = sac_state.make_envs(sac_state.Args(), 1)
    returns = sac_state.evaluate(classic.AgentAdapter(model), envs, seed=7)
    assert returns == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize("name", classic.ZOO)
def test_a_baseline_has_the_default_task_of_its_script(name):
    assert classic.ZOO[name].env_id == importlib.import_module(name).Args.env_id


@pytest.mark.slow
def test_the_table_has_a_row_for_the_script_and_its_baseline(capsys):
    speed(("a2c",), seeds=1)
    *_, script_row, sb3_row = capsys.readouterr().out.splitlines()
    assert script_row.startswith("a2c ") and " 1 of 1 " in script_row
    assert sb3_row.startswith("Stable-Baselines3 A2C ") and sb3_row.endswith(" 1 of 1")


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"replay_scale": 0}, "--replay-scale"),
        ({"seeds": 0}, "--seeds"),
        ({"scripts": ("sac_rat",)}, "--scripts"),
    ],
)
def test_invalid_flags_are_rejected(options, flag):
    with pytest.raises(SystemExit, match=flag):
        speed(**options)
