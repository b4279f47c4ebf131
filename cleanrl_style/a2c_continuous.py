# /// script
# requires-python = ">=3.12"
# dependencies = ["av==19.2.0", "gymnasium[classic-control,mujoco]==1.4.0", "imageio==2.39.0",
#     "numpy==2.6.0", "tensorboard==2.22.0", "torch==2.16.0", "tqdm==4.70.2", "tyro==1.0.17"]
# ///
"""a2c.py for continuous actions: the policy is π(a|s) = Normal(μ(s), σ(s)), with a learned σ.

    δ = r + γ·V(s′)·(1 − terminated) − V(s)    the advantage: how much better a was than V expected
    loss = −0.1·log π(a|s)·δ + 0.5·δ²          no gradient through the first δ, nor through V(s′)

Usage: python a2c_continuous.py [--capture-video] [--evaluate runs/<run>]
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
RANGES = {"seed": (0, 2**32), "gamma": (0, 1), "momentum": (0, 0.999)}  # others must be positive


@dataclass
class Args:
    env_id: str = "InvertedPendulum-v5"  # Gymnasium id
    seed: int = 1  # seed of all randomness in training
    total_timesteps: int = 500_000  # maximum agent steps, summed over the environments
    num_envs: int = 16  # parallel environments; one update follows each vector step
    learning_rate: float = 1e-3  # learning rate of Adam
    critic_lr: float = 2e-2  # the critic's own learning rate
    momentum: float = 0.5  # Adam's beta1
    gamma: float = 0.97  # discount per step
    reward_scale: float = 0.1  # factor on rewards in the loss; reported returns are unscaled
    eval_every: int = 2000  # agent steps between evaluations
    eval_episodes: int = 20  # episodes per evaluation
    device: str = "cpu"  # torch device
    run_dir: Path | None = None  # output directory (default: runs/<env>__<script>__<seed>__<time>)
    evaluate: Path | None = None  # evaluate this run directory instead of training
    capture_video: bool = False  # record one episode; MuJoCo on Linux needs the libegl1 package
    track: bool = False  # log to Weights & Biases


class Agent(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.args, output_size = args, 2 * action_size  # μ and σ
        self.actor = nn.Sequential(nn.Linear(obs_size, 24), nn.Tanh(), nn.Linear(24, output_size))
        hidden_layers = nn.Linear(obs_size, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh()
        self.critic = nn.Sequential(*hidden_layers, nn.Linear(24, 1), nn.Flatten(0))
        for param in (*self.actor[-1].parameters(), *self.critic[-2].parameters()):
            nn.init.uniform_(param, -1e-3, 1e-3)  # the outputs start near 0
        betas = args.momentum, 0.999
        self.optimizer = optim.Adam(self.actor.parameters(), args.learning_rate, betas, fused=True)
        self.optimizer.add_param_group({"params": self.critic.parameters(), "lr": args.critic_lr})

    def get_policy(self, obs: Tensor) -> distributions.Normal:
        mean, raw_std = self.actor(obs).chunk(2, dim=-1)
        return distributions.Normal(mean, raw_std.sigmoid() + 1e-5, validate_args=False)

    def select_action(self, obs: np.ndarray, explore: bool) -> np.ndarray:
        policy = self.get_policy(Tensor(obs).to(self.args.device))
        return (policy.sample() if explore else policy.mode).numpy(force=True)

    def update(self, batch: list[np.ndarray]) -> dict[str, float]:
        obs, action, reward, next_obs, terminated = (Tensor(x).to(self.args.device) for x in batch)
        next_value = self.critic(next_obs).detach() * (1 - terminated)  # truncation bootstraps
        delta = self.args.reward_scale * reward + self.args.gamma * next_value - self.critic(obs)
        policy_loss = -0.1 * (self.get_policy(obs).log_prob(action).sum(1) * delta.detach()).mean()
        value_loss = 0.5 * delta.square().mean()
        self.optimizer.zero_grad()
        (policy_loss + value_loss).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1, error_if_nonfinite=True, foreach=True)
        self.optimizer.step()
        return {"losses/policy_loss": policy_loss.item(), "losses/value_loss": value_loss.item()}


def make_envs(args: Args, num_envs: int, **options: Any) -> Any:
    env: Any = gym.make(args.env_id)
    if not (isinstance(box := env.action_space, gym.spaces.Box) and box.dtype.kind == "f"):
        sys.exit(f"error: --env-id must have floating-point Box actions, not {box}")
    low = np.where(box.bounded_below, box.low, np.minimum(box.high - 2, -1))
    span = np.where(box.bounded_above, box.high, np.maximum(low + 2, 1)) - low
    options["max_episode_steps"] = env.spec.max_episode_steps or 1000
    return gym.wrappers.vector.TransformAction(  # maps [−1, 1] to [low, low + span], then clips
        gym.wrappers.vector.FlattenObservation(gym.make_vec(args.env_id, num_envs, **options)),
        lambda x: (low + span * (x.reshape(-1, *box.shape) + 1) / 2).clip(box.low, box.high),
    )


def evaluate(agent: Agent, envs: gym.vector.VectorEnv, seed: int) -> np.ndarray:
    obs, _ = envs.reset(seed=seed)
    returns, done = np.zeros(envs.num_envs), np.zeros(envs.num_envs, bool)
    while not done.all():  # only the first episode of each environment counts
        obs, reward, terminated, truncated, _ = envs.step(agent.select_action(obs, explore=False))
        returns, done = returns + reward * ~done, done | terminated | truncated
    return returns


def train(args: Args, agent: Agent, eval_envs: Any, writer: SummaryWriter, bar: tqdm) -> dict:
    global_step, updates, seconds, solved = 0, 0, 0.0, False
    log: dict[str, list] = {"charts/episodic_return": [], "eval/train": []}
    envs: Any = gym.wrappers.vector.RecordEpisodeStatistics(make_envs(args, args.num_envs), 20)
    obs, _ = envs.reset(seed=int(torch.randint(2**31, ())))
    while global_step < args.total_timesteps and not solved:
        start_time, valid = time.perf_counter(), ~envs.prev_dones  # step() only resets done envs
        action = agent.select_action(obs, explore=True)
        next_obs, reward, terminated, _truncated, _info = envs.step(action)
        if valid.any():
            losses = agent.update([x[valid] for x in (obs, action, reward, next_obs, terminated)])
            global_step, updates = global_step + int(valid.sum()), updates + 1
        obs, seconds = next_obs, seconds + time.perf_counter() - start_time

        scalars = [("charts/episodic_return", x) for x in envs.episode_returns[envs.prev_dones]]
        if global_step // args.eval_every > len(log["eval/train"]):
            returns = evaluate(agent, eval_envs, seed=global_step)
            solved = returns.min() >= (eval_envs.spec.reward_threshold or np.inf)
            scalars += [("eval/train", returns.mean()), ("charts/SPS", global_step / seconds)]
            scalars += losses.items()
            stats = {"episode": envs.episode_count, "average": np.mean(envs.return_queue or np.nan)}
            bar.set_postfix(stats, eval_return=returns.mean(), loss=sum(losses.values()))
        for tag, value in scalars:
            writer.add_scalar(tag, value, global_step)
            log.setdefault(tag, []).append([global_step, seconds, value])
        bar.update(int(valid.sum()))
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
    eval_envs = make_envs(args, args.eval_episodes)
    obs_size = gym.spaces.flatdim(eval_envs.single_observation_space)
    agent = Agent(obs_size, gym.spaces.flatdim(eval_envs.single_action_space), args).to(args.device)
    name = f"{eval_envs.spec.id}__{SCRIPT.stem}__{args.seed}__{time.time_ns()}".replace("/", "-")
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
            results = train(args, agent, eval_envs, writer, tqdm(total=args.total_timesteps))
    torch.save({"format": 1, "agent": agent.state_dict()}, run_dir / "weights.pt")
    returns = evaluate(agent, eval_envs, seed=0)
    results |= {"format": 1, "script": SCRIPT.name, "script_sha256": sha256(SOURCE).hexdigest()}
    results |= {"env_id": args.env_id, "seed": args.seed, "scores": {"train": returns.tolist()}}
    results["args"] = {k: v for k, v in vars(args).items() if type(v) in (str, int, float)}
    results["versions"] = {module.__name__: module.__version__ for module in (torch, np, gym)}
    results["versions"]["python"] = sys.version.split()[0]
    (run_dir / "results.tmp").write_text(json.dumps(results))
    (run_dir / "results.tmp").replace(run_dir / "results.json")
    if args.capture_video:
        os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")
        envs = make_envs(args, 1, render_mode="rgb_array_list", vectorization_mode="sync")
        evaluate(agent, envs, seed=0)
        (path := run_dir / "videos/train.mp4").parent.mkdir()
        fps, scale = envs.metadata.get("render_fps") or 25, [("scale", "-2:480")]  # an even width
        iio.imwrite(path, envs.render()[0], codec="libx264", fps=fps, filter_sequence=scale)
    outcome = "solved" if results["agent_steps"] < args.total_timesteps else "stopped"
    print(f"{run_dir}: {outcome} at step {results['agent_steps']}, return {returns.mean():.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
