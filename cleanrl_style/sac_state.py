# /// script
# requires-python = ">=3.12"
# dependencies = ["av==19.2.0", "gymnasium[classic-control,mujoco]==1.4.0", "imageio==2.39.0",
#     "numpy==2.6.0", "tensorboard==2.22.0", "torch==2.16.0", "tqdm==4.70.2", "tyro==1.0.17"]
# ///
"""Soft actor-critic (arXiv:1812.05905): dqn.py for continuous actions. An actor replaces the max.

    y = r + γ·(minᵢ Q̄ᵢ(s′, a′) − T·log π(a′|s′))·(1 − terminated)    Q̄ is a moving average of Q
    critic loss = Σᵢ (Qᵢ(s, a) − y)²               the min of two critics limits overestimation
    actor loss = T·log π(a|s) − minᵢ Qᵢ(s, a)      the temperature T rewards entropy, to explore
    temperature loss = log T·(entropy − target)    T rises while the entropy is below its target

Usage: python sac_state.py [--capture-video] [--evaluate runs/<run>]
"""

import copy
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
RANGES = {"seed": (0, 2**32), "gamma": (0, 1), "tau": (1e-12, 1), "learning_starts": (0, 1e12)}


@dataclass
class Args:
    env_id: str = "Pendulum-v1"  # Gymnasium id
    seed: int = 1  # seed of all randomness in training
    total_timesteps: int = 20_000  # maximum agent steps, summed over the environments
    num_envs: int = 8  # parallel environments; one update follows each vector step
    learning_rate: float = 3e-3  # learning rate of Adam
    gamma: float = 0.98  # discount per step
    tau: float = 0.02  # update rate of the target critic
    hidden_size: int = 64  # width of the actor and the critics
    batch_size: int = 128  # transitions per update
    buffer_size: int = 1_000_000  # replay capacity, in transitions
    learning_starts: int = 1000  # agent steps before the first update
    eval_every: int = 1000  # agent steps between evaluations
    eval_episodes: int = 20  # episodes per evaluation
    device: str = "cpu"  # torch device
    run_dir: Path | None = None  # output directory (default: runs/<env>__<script>__<seed>__<time>)
    evaluate: Path | None = None  # evaluate this run directory instead of training
    capture_video: bool = False  # record one episode; MuJoCo on Linux needs the libegl1 package
    track: bool = False  # log to Weights & Biases


def make_mlp(input_size: int, output_size: int, width: int) -> nn.Sequential:
    hidden_layers = nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden_layers, nn.Linear(width, output_size))


class Actor(nn.Sequential):
    def forward(self, obs: Tensor, explore: bool = True) -> tuple[Tensor, Tensor]:
        mean, raw_log_std = super().forward(obs).chunk(2, dim=-1)
        normal = distributions.Normal(mean, raw_log_std.clamp(-10, 2).exp(), validate_args=False)
        u = normal.rsample() if explore else mean  # rsample is differentiable: u = μ + σ·noise
        log_jacobian = 2 * (np.log(2) - u - nn.functional.softplus(-2 * u))  # log(1 − tanh²u)
        return u.tanh(), (normal.log_prob(u) - log_jacobian).sum(-1)


class Critic(nn.ModuleList):
    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # the twins' values, (2, B)
        return torch.stack([q(torch.cat([obs, action], -1)).squeeze(-1) for q in self])


class Agent(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.args, self.target_entropy = args, -action_size
        self.actor = Actor(*make_mlp(obs_size, 2 * action_size, args.hidden_size))
        self.critic = Critic(make_mlp(obs_size + action_size, 1, args.hidden_size) for _ in (1, 2))
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.optimizer = optim.Adam(self.parameters(), args.learning_rate, fused=True)

    def select_action(self, obs: np.ndarray, explore: bool) -> np.ndarray:
        return self.actor(Tensor(obs).to(self.args.device), explore)[0].numpy(force=True)

    def update(self, batch: list[np.ndarray]) -> dict[str, float]:
        obs, action, reward, next_obs, terminated = (Tensor(x).to(self.args.device) for x in batch)
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            next_action, log_prob = self.actor(next_obs)
            next_q = self.target_critic(next_obs, next_action).amin(0)
            target = reward + self.args.gamma * (next_q - temperature * log_prob) * (1 - terminated)
        qf_loss = (self.critic(obs, action) - target).square().mean(1).sum()
        action, log_prob = self.actor(obs)
        actor_loss = (temperature * log_prob - self.critic(obs, action).amin(0)).mean()
        temperature_loss = self.log_temperature * (-log_prob.detach().mean() - self.target_entropy)
        self.optimizer.zero_grad()
        actor_loss.backward(inputs=list(self.actor.parameters()))  # not into the critic
        (qf_loss + temperature_loss).backward()
        self.optimizer.step()
        soft_update(self.target_critic, self.critic, self.args.tau)
        return {"losses/qf_loss": qf_loss.item(), "losses/actor_loss": actor_loss.item()}


def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    for target_param, param in zip(target.parameters(), online.parameters(), strict=True):
        target_param.lerp_(param.detach(), tau)


class ReplayBuffer:
    def __init__(self, capacity: int, obs_shape: tuple, action_shape: tuple) -> None:
        self.capacity, self.added_count = capacity, 0
        shapes = obs_shape, action_shape, (), obs_shape, ()  # the columns of a batch
        self.columns = [np.empty((capacity, *shape), np.float32) for shape in shapes]

    def add(self, batch: list[np.ndarray]) -> None:
        indices = (self.added_count + np.arange(len(batch[0]))) % self.capacity  # a ring
        for column, values in zip(self.columns, batch, strict=True):
            column[indices] = values
        self.added_count += len(indices)

    def sample(self, batch_size: int) -> list[np.ndarray]:
        indices = torch.randint(min(self.added_count, self.capacity), (batch_size,)).numpy()
        return [column.take(indices, axis=0) for column in self.columns]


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
    global_step, updates, seconds, solved, losses = 0, 0, 0.0, False, {}
    log: dict[str, list] = {"charts/episodic_return": [], "eval/train": []}
    envs: Any = gym.wrappers.vector.RecordEpisodeStatistics(make_envs(args, args.num_envs), 20)
    obs, _ = envs.reset(seed=int(torch.randint(2**31, ())))
    buffer = ReplayBuffer(args.buffer_size, obs[0].shape, (envs.single_action_space.low.size,))
    while global_step < args.total_timesteps and not solved:
        start_time, valid = time.perf_counter(), ~envs.prev_dones  # step() only resets done envs
        action = agent.select_action(obs, explore=True)
        next_obs, reward, terminated, _truncated, _info = envs.step(action)
        buffer.add([x[valid] for x in (obs, action, reward, next_obs, terminated)])
        global_step += int(valid.sum())
        if valid.any() and global_step >= args.learning_starts:
            losses, updates = agent.update(buffer.sample(args.batch_size)), updates + 1
        obs, seconds = next_obs, seconds + time.perf_counter() - start_time

        if not np.isfinite(sum(losses.values())):
            sys.exit(f"error: the loss is not finite at step {global_step}: {losses}")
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
    if args.learning_starts >= args.total_timesteps:
        sys.exit(f"error: --total-timesteps must exceed --learning-starts, {args.learning_starts}")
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
