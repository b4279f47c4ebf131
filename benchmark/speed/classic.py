"""Training time until a classic script solves its task, beside Stable-Baselines3."""

import contextlib
import io
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from .isolation import import_script, run_isolated

ROW = "{:<24}{:<14}{:>8}{:>10}{:>10}{:>10}{:>10}"


class Baseline(NamedTuple):
    """A Stable-Baselines3 configuration for a script's default task."""

    algorithm: str
    env_id: str
    target_return: float  # the mean evaluation return that counts as solved
    num_envs: int
    total_timesteps: int
    settings: dict[str, Any]


# From hyperparams/ in DLR-RM/rl-baselines3-zoo.
DQN_SETTINGS = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
ZOO = {
    "a2c": Baseline("A2C", "CartPole-v1", 475, 8, 500_000, {"ent_coef": 0.0}),
    "dqn": Baseline("DQN", "CartPole-v1", 475, 1, 50_000, DQN_SETTINGS),
    "sac_state": Baseline("SAC", "Pendulum-v1", -200, 1, 20_000, {"learning_rate": 1e-3}),
}


class Cost(NamedTuple):
    """Training until the target return. Both are infinite for a run that never reached it."""

    steps: float = math.inf
    seconds: float = math.inf


class AgentAdapter(NamedTuple):
    """A Stable-Baselines3 model, as the agent that a script's evaluate expects."""

    model: Any

    def select_action(self, obs: np.ndarray, explore: bool) -> np.ndarray:
        action, _ = self.model.predict(obs, deterministic=not explore)
        if isinstance(self.model.action_space, gym.spaces.Box):
            return self.model.policy.scale_action(action)  # make_envs expects [-1, 1]
        return action


def find_cost(curve: Iterable[Sequence[float]], target_return: float) -> Cost:
    """The first row of (steps, seconds, mean return) that reaches target_return."""
    return next((Cost(*row[:2]) for row in curve if row[2] >= target_return), Cost())


def time_script(path: Path, seed: int) -> Cost:
    with (
        tempfile.TemporaryDirectory() as run_dir,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        import_script(path).main(["--seed", str(seed), "--run-dir", run_dir])
        results = json.loads(Path(run_dir, "results.json").read_text())
    return find_cost(results["curves"]["eval/train"], ZOO[path.stem].target_return)


def time_sb3(path: Path, seed: int) -> Cost:
    """Evaluation is the script's: the same interval, function and seeding rule."""
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env

    script, baseline = import_script(path), ZOO[path.stem]
    args = script.parse_args([])
    torch.set_num_threads(1)
    envs = make_vec_env(baseline.env_id, baseline.num_envs, seed)
    algorithm = getattr(stable_baselines3, baseline.algorithm)
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **baseline.settings)
    agent, eval_envs = AgentAdapter(model), script.make_envs(args, args.eval_episodes)
    curve: list[tuple[float, float, float]] = []
    start_time = time.perf_counter()

    def should_continue(*_: object) -> bool:
        nonlocal start_time
        if model.num_timesteps // args.eval_every <= len(curve):
            return True
        train_seconds = time.perf_counter() - start_time
        mean_return = script.evaluate(agent, eval_envs, seed=model.num_timesteps).mean()
        curve.append((model.num_timesteps, train_seconds, mean_return))
        start_time = time.perf_counter() - train_seconds  # excludes the evaluation
        return mean_return < baseline.target_return

    model.learn(baseline.total_timesteps, callback=should_continue)
    return find_cost(curve, baseline.target_return)


def time_to_solve(path: Path, seeds: range, with_sb3: bool) -> list[Sequence[Cost]]:
    """The script's costs, then the baseline's. They alternate, so load changes affect both."""
    timers = (time_script, time_sb3) if with_sb3 else (time_script,)
    return list(zip(*([timer(path, seed) for timer in timers] for seed in seeds), strict=True))


def print_rows(name: str, costs: list[Sequence[Cost]]) -> None:
    baseline = ZOO[name]
    medians = [Cost(*map(statistics.median, zip(*runs, strict=True))) for runs in costs]
    speedup = f"{medians[1].seconds / medians[0].seconds:.1f}x" if len(costs) > 1 else ""
    labels = (name, speedup), (f"Stable-Baselines3 {baseline.algorithm}", "")
    for (label, ratio), runs, median in zip(labels, costs, medians, strict=False):
        solved = f"{sum(math.isfinite(run.seconds) for run in runs)} of {len(runs)}"
        figures = f"{median.seconds:.2f}", f"{median.steps:,.0f}", solved, ratio
        row = ROW.format(label, baseline.env_id, baseline.target_return, *figures)
        print(row.rstrip(), flush=True)


def print_table(paths: list[Path], seeds: range, with_sb3: bool) -> None:
    print("\nMedian training until an evaluation reaches the target return; threads: 1")
    print(ROW.format("script", "task", "target", "seconds", "steps", "solved", "speedup"))
    for path in paths:
        print_rows(path.stem, run_isolated(time_to_solve, path, seeds, with_sb3))
