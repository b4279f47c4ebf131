import a2c
import a2c_continuous
import dqn
import gymnasium as gym
import numpy as np
import pytest
import reinforce
import sac_state
from gymnasium.spaces import Box, Discrete

CLASSIC = [reinforce, a2c, a2c_continuous, dqn, sac_state]
CONTINUOUS = [a2c_continuous, sac_state]
ENV_ID = "tests/Counter-v0"


def parametrize_scripts(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def get_short_flags(script):
    """60 agent steps, with updates and two periodic evaluations."""
    settings = {"total_timesteps": 60, "eval_every": 25, "eval_episodes": 2, "num_envs": 2}
    settings |= {"learning_starts": 40, "batch_size": 8}
    names = settings.keys() & vars(script.Args()).keys()
    return [f"--{name.replace('_', '-')}={settings[name]}" for name in sorted(names)]


class CounterEnv(gym.Env):
    """The observation is the step count, and so is the reward. Actions must be in the space."""

    def __init__(self, action_space, observation_space=None, final_step=None, render_mode=None):
        self.action_space, self.final_step, self.render_mode = action_space, final_step, render_mode
        self.observation_space = observation_space or Box(0, 1000, (1,))
        self.samples_observations = observation_space is not None

    def observe(self):
        if self.samples_observations:
            return self.observation_space.sample()
        return np.float32([self.step_count])

    def compute_reward(self, action):
        return self.step_count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.step_count = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.step_count += 1
        terminated = self.step_count == self.final_step
        return self.observe(), self.compute_reward(action), terminated, False, {}

    def render(self):
        return np.full((33, 47, 3), 50 * self.step_count, np.uint8)  # H.264 rejects odd sides


CounterEnv.metadata = {"render_modes": ["rgb_array"], "render_fps": None}


def register_env(script, env_class=CounterEnv, max_episode_steps=3, threshold=None, **kwargs):
    """Register ENV_ID, and return the flags of a short run on it, which writes to ./run."""
    default_space = Box(-0.1, 0.2, (2, 3)) if script in CONTINUOUS else Discrete(2, start=5)
    gym.registry.pop(ENV_ID, None)
    gym.register(
        ENV_ID,
        env_class,
        reward_threshold=threshold,
        max_episode_steps=max_episode_steps,
        kwargs={"action_space": default_space} | kwargs,
    )
    return ["--env-id", ENV_ID, "--run-dir", "run", *get_short_flags(script)]
