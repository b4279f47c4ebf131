# /// script
# requires-python = ">=3.12"
# dependencies = ["av==19.2.0", "gymnasium[classic-control,mujoco]==1.4.0", "imageio==2.39.0",
#     "numpy==2.6.0", "tensorboard==2.22.0", "torch==2.16.0", "tqdm==4.70.2", "tyro==1.0.17"]
# ///
"""REINFORCE: run an episode, then make each action likelier in proportion to its return.

    Gₜ = rₜ + γ·Gₜ₊₁              the return after step t, standardised over the episode
    loss = −Σₜ log π(aₜ|sₜ)·Gₜ    so an action with a below-average return becomes less likely

Usage: python reinforce.py [--capture-video] [--evaluate runs/<run>]
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import torch
import tyro
from torch import Tensor, distributions, nn, optim
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()
RANGES = {"seed": (0, 2**32), "gamma": (0, 1)}  # other numbers must be positive


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # Gymnasium id
    seed: int = 1  # seed of all randomness in training
    total_timesteps: int = 500_000  # maximum agent steps, summed over the environments
    learning_rate: float = 5e-3  # learning rate of Adam
    gamma: float = 0.99  # discount per step
    eval_every: int = 2000  # agent steps between evaluations
    eval_episodes: int = 20  # episodes per evaluation
    device: str = "cpu"  # torch device
    run_dir: Path | None = None  # output directory (default: runs/<env>__<script>__<seed>__<time>)
    evaluate: Path | None = None  # evaluate this run directory instead of training
    capture_video: bool = False  # record one episode; MuJoCo on Linux needs the libegl1 package
    track: bool = False  # log to Weights & Biases


def compute_returns(rewards: list[float], gamma: float) -> np.ndarray:
    returns = np.array(rewards)
    for t in reversed(range(len(rewards) - 1)):
        returns[t] += gamma * returns[t + 1]
    return returns


class Agent(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.args = args
        hidden_layers = nn.Linear(obs_size, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU()
        self.actor = nn.Sequential(*hidden_layers, nn.Linear(24, action_size))
        self.optimizer = optim.Adam(self.actor.parameters(), args.learning_rate, fused=True)

    def get_policy(self, obs: Tensor) -> distributions.Categorical:
        return distributions.Categorical(logits=self.actor(obs), validate_args=False)

    def select_action(self, obs: np.ndarray, explore: bool) -> np.ndarray:
        inputs = Tensor(obs).to(self.args.device)
        action = self.get_policy(inputs).sample() if explore else self.actor(inputs).argmax(-1)
        return action.numpy(force=True)

    def update(self, batch: list[np.ndarray]) -> dict[str, float]:
        obs, action, returns = (Tensor(x).to(self.args.device) for x in batch)
        returns = (returns - returns.mean()) / (returns.std(correction=0) + 1e-8)
        policy_loss = -(self.get_policy(obs).log_prob(action) * returns).sum()
        self.optimizer.zero_grad()
        policy_loss.backward()
        self.optimizer.step()
        return {"losses/policy_loss": policy_loss.item()}


def make_env(args: Args, **options: Any) -> Any:
    env: Any = gym.make(args.env_id, **options)
    if not isinstance(space := env.action_space, gym.spaces.Discrete):
        sys.exit(f"error: --env-id must have Discrete actions, not {space}")
    env = gym.wrappers.TimeLimit(env, env.spec.max_episode_steps or 1000)
    env = gym.wrappers.FlattenObservation(env)
    return gym.wrappers.TransformAction(env, lambda action: action + space.start, None)


def run_episode(agent: Agent, env: gym.Env, seed: int, explore: bool) -> dict[str, list]:
    episode: dict[str, list] = {"obs": [], "action": [], "reward": []}
    obs, _ = env.reset(seed=seed)
    while True:
        action = agent.select_action(obs, explore)
        episode["obs"].append(obs)
        episode["action"].append(action)
        obs, reward, terminated, truncated, _ = env.step(action)
        episode["reward"].append(float(reward))
        if terminated or truncated:
            return episode


def evaluate(agent: Agent, env: gym.Env, seed: int) -> np.ndarray:
    seeds = range(seed, seed + agent.args.eval_episodes)
    return np.array([sum(run_episode(agent, env, x, explore=False)["reward"]) for x in seeds])


def train(args: Args, agent: Agent, env: Any, writer: SummaryWriter, bar: tqdm) -> dict:
    global_step, updates, seconds, solved = 0, 0, 0.0, False
    log: dict[str, list] = {"charts/episodic_return": [], "eval/train": []}
    while global_step < args.total_timesteps and not solved:
        start_time = time.perf_counter()
        episode = run_episode(agent, env, seed=int(torch.randint(2**31, ())), explore=True)
        returns = compute_returns(episode["reward"], args.gamma)
        losses = agent.update([np.array(episode["obs"]), np.array(episode["action"]), returns])
        global_step, updates = global_step + len(episode["reward"]), updates + 1
        seconds += time.perf_counter() - start_time

        if not np.isfinite(sum(losses.values())):
            sys.exit(f"error: the loss is not finite at step {global_step}: {losses}")
        scalars = [("charts/episodic_return", sum(episode["reward"]))]
        if global_step // args.eval_every > len(log["eval/train"]):
            returns = evaluate(agent, env, seed=global_step)
            solved = returns.min() >= (env.spec.reward_threshold or np.inf)
            scalars += [("eval/train", returns.mean()), ("charts/SPS", global_step / seconds)]
            scalars += losses.items()
            recent_returns = [row[2] for row in log["charts/episodic_return"][-20:]]
            stats = {"episode": updates, "average": np.mean(recent_returns or np.nan)}
            bar.set_postfix(stats, eval_return=returns.mean(), loss=sum(losses.values()))
        for tag, value in scalars:
            writer.add_scalar(tag, value, global_step)
            log.setdefault(tag, []).append([global_step, seconds, value])
        bar.update(len(episode["reward"]))
    return {"agent_steps": global_step, "updates": updates, "train_seconds": seconds, "curves": log}


def parse_args(argv: list[str]) -> Args:
    args = tyro.cli(Args, args=argv)
    if args.evaluate:  # the run's settings become the defaults
        stored = json.loads((args.evaluate / "results.json").read_text())
        if (script := args.evaluate / stored["script"]).read_bytes() != SOURCE:
            sys.exit(f"error: another script's run; use python {script} --evaluate {args.evaluate}")
        args = tyro.cli(Args, args=argv, default=Args(**stored["args"] | {"device": "cpu"}))
    for name, value in vars(args).items():
        low, high = RANGES.get(name, (1e-12, 1e12))
        if type(value) in (int, float) and not low <= value <= high:
            sys.exit(f"error: --{name.replace('_', '-')} must be in [{low}, {high:g}], not {value}")
    return args


def main(argv: list[str]) -> None:
    args = parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down networks this small
    torch.manual_seed(args.seed)
    env = make_env(args)
    obs_size = gym.spaces.flatdim(env.observation_space)
    agent = Agent(obs_size, gym.spaces.flatdim(env.action_space), args).to(args.device)
    name = f"{env.spec.id}__{SCRIPT.stem}__{args.seed}__{time.time_ns()}".replace("/", "-")
    run_dir = args.run_dir or Path(tempfile.mkdtemp() if args.evaluate else "runs", name)
    if any(run_dir.glob("*")):
        sys.exit(f"error: {run_dir} is not empty; change --run-dir")
    if args.track:
        import wandb

        wandb.init(sync_tensorboard=True, config=vars(args), name=run_dir.name)
    with SummaryWriter(run_dir) as writer:
        (run_dir / SCRIPT.name).write_bytes(SOURCE)
        if args.evaluate:
            agent.load_state_dict(torch.load(args.evaluate / "weights.pt", args.device)["agent"])
            results = json.loads((args.evaluate / "results.json").read_text())
        else:
            results = train(args, agent, env, writer, tqdm(total=args.total_timesteps))
    torch.save({"format": 1, "agent": agent.state_dict()}, run_dir / "weights.pt")
    returns = evaluate(agent, env, seed=0)
    results |= {"format": 1, "script": SCRIPT.name, "script_sha256": sha256(SOURCE).hexdigest()}
    results |= {"env_id": args.env_id, "seed": args.seed, "scores": {"train": returns.tolist()}}
    results["args"] = {k: v for k, v in vars(args).items() if type(v) in (str, int, float)}
    results["versions"] = {module.__name__: module.__version__ for module in (torch, np, gym)}
    results["versions"]["python"] = sys.version.split()[0]
    (run_dir / "results.tmp").write_text(json.dumps(results))
    (run_dir / "results.tmp").replace(run_dir / "results.json")
    if args.capture_video:
        os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")
        env = make_env(args, render_mode="rgb_array_list")
        run_episode(agent, env, seed=0, explore=False)
        (path := run_dir / "videos/train.mp4").parent.mkdir()
        fps, scale = env.metadata.get("render_fps") or 25, [("scale", "-2:480")]  # an even width
        iio.imwrite(path, env.render(), codec="libx264", fps=fps, filter_sequence=scale)
    outcome = "solved" if results["agent_steps"] < args.total_timesteps else "stopped"
    print(f"{run_dir}: {outcome} at step {results['agent_steps']}, return {returns.mean():.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
