# /// script
# requires-python = ">=3.12"
# dependencies = ["av==19.2.0", "gymnasium[classic-control,mujoco]==1.4.0", "imageio==2.39.0",
#     "numpy==2.6.0", "tensorboard==2.22.0", "torch==2.16.0", "tqdm==4.70.2", "tyro==1.0.17"]
# ///
"""Deep Q-learning: learn the value of each action from replayed transitions, and take the best.

Q(s, a) assumes the best actions after a, whichever policy collected the transition. So a replay
buffer can supply the batches. The agent explores by acting at random with probability ε.

    y = r + γ·maxₐ′ Q̄(s′, a′)·(1 − terminated)    Q̄ is a copy of Q, renewed when an episode ends
    loss = (Q(s, a) − y)²

Source: Mnih et al., doi:10.1038/nature14236.

Usage: python dqn.py [--capture-video] [--evaluate runs/<run>]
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
from torch import Tensor, nn, optim
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()
RANGES = {  # other numbers must be positive
    "seed": (0, 2**32),
    "gamma": (0, 1),
    "learning_starts": (0, 1e12),
    "epsilon_decay": (0, 1),
    "end_e": (0, 1),
}


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # Gymnasium id
    seed: int = 1  # seed of all randomness in training
    total_timesteps: int = 500_000  # maximum agent steps, summed over the environments
    num_envs: int = 32  # parallel environments; one update follows each vector step
    learning_rate: float = 1e-2  # learning rate of Adam
    gamma: float = 0.99  # discount per step
    reward_scale: float = 0.1  # factor on rewards in the loss; reported returns are unscaled
    batch_size: int = 256  # transitions per update
    buffer_size: int = 50_000  # replay capacity, in transitions
    learning_starts: int = 1000  # agent steps before the first update
    epsilon_decay: float = 0.995  # factor on epsilon at each update; epsilon starts at 1
    end_e: float = 0.01  # minimum epsilon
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
        self.args, self.epsilon = args, 1.0
        hidden_layers = nn.Linear(obs_size, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU()
        self.q = nn.Sequential(*hidden_layers, nn.Linear(24, action_size))
        for param in self.q[-1].parameters():
            nn.init.uniform_(param, -1e-3, 1e-3)  # the outputs start near 0
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    @torch.no_grad()
    def select_action(self, obs: np.ndarray, explore: bool) -> np.ndarray:
        q_values = self.q(Tensor(obs).to(self.args.device)).cpu()
        action = q_values.argmax(1)
        if explore:
            random_action = torch.randint_like(action, q_values.shape[1])
            action = torch.where(torch.rand(len(obs)) < self.epsilon, random_action, action)
        return action.numpy()

    def update(self, batch: list[np.ndarray]) -> dict[str, float]:
        obs, action, reward, next_obs, terminated = (Tensor(x).to(self.args.device) for x in batch)
        next_value = self.target_q(next_obs).amax(1) * (1 - terminated)  # truncation bootstraps
        target = self.args.reward_scale * reward + self.args.gamma * next_value
        q_value = self.q(obs).gather(1, action.long()[:, None]).squeeze(1)
        td_loss = nn.functional.mse_loss(q_value, target)
        self.optimizer.zero_grad()
        td_loss.backward()
        self.optimizer.step()
        self.epsilon = max(self.epsilon * self.args.epsilon_decay, self.args.end_e)
        return {"losses/td_loss": td_loss.item()}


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
    if not isinstance(space := env.action_space, gym.spaces.Discrete):
        sys.exit(f"error: --env-id must have Discrete actions, not {space}")
    options["max_episode_steps"] = env.spec.max_episode_steps or 1000
    envs = gym.make_vec(args.env_id, num_envs, **options)
    if not isinstance(env.observation_space, gym.spaces.Box) or env.observation_space.low.ndim != 1:
        envs = gym.wrappers.vector.FlattenObservation(envs)
    return gym.wrappers.vector.TransformAction(envs, lambda action: action + space.start)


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
    buffer = ReplayBuffer(args.buffer_size, obs[0].shape, ())
    while global_step < args.total_timesteps and not solved:
        start_time, valid = time.perf_counter(), ~envs.prev_dones  # step() only resets done envs
        action = agent.select_action(obs, explore=True)
        next_obs, reward, terminated, _truncated, _info = envs.step(action)
        buffer.add([x[valid] for x in (obs, action, reward, next_obs, terminated)])
        global_step += int(valid.sum())
        if valid.any() and global_step >= args.learning_starts:
            losses, updates = agent.update(buffer.sample(args.batch_size)), updates + 1
            if envs.prev_dones.any():
                agent.target_q.load_state_dict(agent.q.state_dict())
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
