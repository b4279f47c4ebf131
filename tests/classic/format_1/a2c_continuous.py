"""Advantage actor-critic for continuous actions: the same rule, with a Gaussian policy.

a2c.py picks one of a few actions. Here the actor gives a mean μ and a spread σ for each number in
the action, and learns σ like anything else, so it explores less as it grows sure:

    π(a|s) = Normal(μ(s), σ(s)),    σ = sigmoid(output) + 1e-5
    δ = r + γ·V(s′)·(1 − terminated) − V(s)
    loss = 0.1·(−log π(a|s)·δ) + 0.5·δ²,    with no gradient through the first δ, nor through V(s′)

Source: the book code rlcode/reinforcement-learning-kr-v2, which runs it on a CartPole of its own.
We depart from it as a2c.py does, and take log π of the action as drawn, before it is clipped to
the environment's bounds. The second command has the source's setting.

    python a2c_continuous.py --capture-video
    python a2c_continuous.py --num-envs 1 --learning-rate 1e-3 --critic-lr 1e-3 --momentum 0.9 \\
        --gamma 0.99
    python a2c_continuous.py --evaluate runs/<folder>
"""

import hashlib
import json
import math
import os
import platform
import re
import statistics
import sys
import time
import zipfile
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import torch
import torch._dynamo  # loads triton, which crashes if it comes after Mesa's OpenGL
import tyro
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.distributions import Independent, Normal
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train an agent on a Gymnasium task until it is solved, and score it."""

    # The run
    env_id: str = "InvertedPendulum-v5"
    """a Gymnasium id"""
    seed: int = 1
    """the seed of all randomness in training"""
    total_timesteps: int = 500_000
    """the most agent steps to train for, summed over the environments"""
    device: str = "cpu"
    """the torch device of the networks"""
    run_dir: Path | None = None
    """the run's folder (default: runs/<env>__<script>__<seed>__<time>)"""

    # Learning
    num_envs: int = 16
    """environments that step together"""
    learning_rate: float = 2e-3
    """Adam's step size"""
    critic_lr: float = 2e-2
    """the critic's own step size; an actor that outruns its critic learns from noise"""
    momentum: float = 0.5
    """Adam's β₁"""
    gamma: float = 0.97
    """the discount per step"""
    reward_scale: float = 0.1
    """the factor on rewards while learning; scores are never scaled"""

    # Evaluation
    eval_every: int = 2000
    """agent steps between checks of whether the task is solved"""
    eval_episodes: int = 20
    """episodes in each check, and in the final score"""
    capture_video: bool = False
    """film an episode of the final agent"""
    evaluate: Path | None = None
    """score this finished run instead of training"""


class Step(NamedTuple):
    """Transitions, as floats. Termination ends the future; a time limit only truncates."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    truncated: Tensor


def head(outputs: int) -> nn.Linear:
    """A last layer whose outputs start near zero."""
    layer = nn.Linear(24, outputs)
    nn.init.uniform_(layer.weight, -1e-3, 1e-3)
    nn.init.zeros_(layer.bias)
    return layer


class Agent(nn.Module):
    def __init__(self, inputs: int, actions: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.actor = nn.Sequential(nn.Linear(inputs, 24), nn.Tanh(), head(2 * actions))
        self.critic = nn.Sequential(
            nn.Linear(inputs, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), head(1)
        )
        self.to(args.device)
        groups = [
            {"params": self.actor.parameters(), "lr": args.learning_rate},
            {"params": self.critic.parameters(), "lr": args.critic_lr},
        ]
        self.optimizer = torch.optim.Adam(groups, betas=(args.momentum, 0.999), fused=True)

    def policy(self, obs: Tensor) -> Independent:
        mean, spread = self.actor(obs).chunk(2, dim=1)
        normal = Normal(mean, spread.sigmoid() + 1e-5, validate_args=False)
        return Independent(normal, 1, validate_args=False)  # log π sums over the action's numbers

    @torch.no_grad()
    def act(self, obs: Tensor, explore: bool) -> Tensor:
        policy = self.policy(obs)
        return policy.sample() if explore else policy.mode

    def update(self, step: Step) -> dict[str, Tensor]:
        """Learn from one step of each environment. Returns the losses."""
        with torch.no_grad():
            future = self.critic(step.next_obs).squeeze(1) * (1 - step.terminated)
            target = self.args.reward_scale * step.reward + self.args.gamma * future
        delta = target - self.critic(step.obs).squeeze(1)
        policy_loss = -0.1 * (self.policy(step.obs).log_prob(step.action) * delta.detach()).mean()
        value_loss = 0.5 * delta.square().mean()
        self.optimizer.zero_grad()
        (policy_loss + value_loss).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1, foreach=True)
        self.optimizer.step()
        return {"policy_loss": policy_loss, "value_loss": value_loss}


# The method ends here. Below: the environment, evaluation, the loop and the run folder.

FORMAT = 1  # of the files in a run folder
SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()  # now: the file may be edited while it trains
PATHS = {"run_dir", "evaluate"}
RANGES = {
    "seed": (0, 2**32 - 1),
    "total_timesteps": (1, math.inf),
    "num_envs": (1, 4096),
    "learning_rate": (1e-12, 1),
    "critic_lr": (1e-12, 1),
    "momentum": (0, 0.999),
    "gamma": (0, 1),
    "reward_scale": (1e-6, 1000),
    "eval_every": (1, math.inf),
    "eval_episodes": (1, 1000),
}


def stop(message: str) -> SystemExit:
    return SystemExit(f"error: {message}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise stop(message)


def adapt_actions(envs: VectorEnv) -> VectorEnv:
    """The agent's actions are flat and unbounded."""
    space: Any = envs.single_action_space
    require(isinstance(space, gym.spaces.Box), f"--env-id needs Box actions, not {space}")
    return gym.wrappers.vector.TransformAction(
        envs, lambda action: action.reshape(-1, *space.shape).clip(space.low, space.high)
    )


def make_envs(args: Args, count: int, **options: Any) -> VectorEnv:
    """Environments whose observations are vectors. Each resets in the step after its episode."""
    try:
        spec = gym.make_vec(args.env_id, **options).spec  # also imports the module of module:id
        assert spec
        options["max_episode_steps"] = spec.max_episode_steps or 1000
        envs = gym.make_vec(args.env_id, count, **options)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise stop(f"--env-id {args.env_id}: {str(error).splitlines()[0]}") from error
    space = envs.single_observation_space
    require(space.is_np_flattenable, f"--env-id needs observations of a fixed size, not {space}")
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1):
        envs = gym.wrappers.vector.FlattenObservation(envs)
    return adapt_actions(envs)


def tensor(array: np.ndarray, args: Args) -> Tensor:
    return torch.tensor(array, dtype=torch.float32, device=args.device)


def evaluate(agent: Agent, envs: VectorEnv, seed: int, film: Any = None) -> np.ndarray:
    """The return of each environment's first episode, without exploration."""
    obs, _ = envs.reset(seed=seed)
    scores, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        if film:
            [frame] = np.asarray(envs.render())
            film.write_frame(frame[frame.shape[0] % 2 :, frame.shape[1] % 2 :])  # even sides
        action = agent.act(tensor(obs, agent.args), explore=False)
        obs, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
        scores += reward * playing
        playing &= ~(terminated | truncated)
    return scores


def make_camera(args: Args) -> VectorEnv:
    if sys.platform == "linux":  # MuJoCo reads this on import; its default, GLFW, needs a screen
        os.environ.setdefault("MUJOCO_GL", "egl")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a screen too
    try:
        camera = make_envs(args, 1, render_mode="rgb_array")
        camera.reset(seed=0)
        require(np.asarray(camera.render()).ndim == 4, "--capture-video: the task draws nothing")
    except Exception as error:  # each renderer fails with types of its own
        advice = "MuJoCo on Debian or Ubuntu needs: apt install libegl1 libgl1 libgl1-mesa-dri"
        raise stop(f"--capture-video cannot render ({error!r}). {advice}") from error
    return camera


def capture_video(agent: Agent, camera: VectorEnv, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with iio.imopen(folder / "train.mp4", "w", plugin="pyav") as film:
        film.init_video_stream("libx264", fps=round(camera.metadata.get("render_fps", 25)))
        evaluate(agent, camera, seed=0, film=film)
    camera.close()
    print(f"Videos: {folder}")


class Log:
    """The progress bar, TensorBoard, and the counts and curves of results.json."""

    def __init__(self, writer: SummaryWriter, bar: tqdm) -> None:
        self.writer, self.bar = writer, bar
        self.steps = self.updates = 0
        self.losses: dict[str, Tensor] = {}
        self.curves: dict[str, list[list[float]]] = {"charts/episodic_return": [], "eval/train": []}
        self.started = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def record(self, name: str, values: list[float]) -> None:
        self.writer.add_scalar(name, sum(values) / len(values), self.steps)
        self.curves[name] += [[self.steps, round(self.seconds(), 4), value] for value in values]

    def step(self, count: int, losses: dict[str, Tensor], finished: list[float]) -> None:
        self.steps += count
        self.updates += bool(losses)
        self.losses |= losses
        loss = sum(value.item() for value in self.losses.values())
        require(math.isfinite(loss), "training diverged: try a lower --learning-rate")
        if finished:
            self.record("charts/episodic_return", finished)
            episodes = self.curves["charts/episodic_return"]
            average = statistics.fmean(score for _, _, score in episodes[-20:])
            status = f"episode={len(episodes)}, {average=:.1f}, {loss=:.3g}"
            self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(count)

    def check(self, agent: Agent, envs: VectorEnv, seed: int) -> bool:
        """Evaluate, off the clock. A pass beats the threshold by a standard deviation."""
        paused = time.perf_counter()
        scores = evaluate(agent, envs, seed)
        self.started += time.perf_counter() - paused
        self.record("eval/train", [float(scores.mean())])
        self.writer.add_scalar("charts/SPS", self.steps / self.seconds(), self.steps)
        for name, loss in self.losses.items():
            self.writer.add_scalar(f"losses/{name}", loss.item(), self.steps)
        threshold = envs.spec and envs.spec.reward_threshold
        return threshold is not None and scores.mean() - scores.std() >= threshold


def train(agent: Agent, envs: VectorEnv, tests: VectorEnv, log: Log) -> None:
    """Act and learn, until the task is solved or the steps are spent."""
    args, seeds = agent.args, np.random.default_rng(agent.args.seed)
    obs, _ = envs.reset(seed=int(seeds.integers(2**31)))
    scores, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while log.steps < args.total_timesteps:
        action = agent.act(tensor(obs, args), explore=True).cpu().numpy()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        # An environment that was not playing has only been reset, which is no transition.
        columns = (obs, action, reward, next_obs, terminated, truncated)
        step = Step(*(tensor(column[playing], args) for column in columns))
        losses = agent.update(step) if playing.any() else {}

        before, over, scores = log.steps, terminated | truncated, scores + reward
        log.step(len(step.obs), losses, finished=scores[over].tolist())
        obs, playing, scores[over] = next_obs, ~over, 0
        due = log.steps // args.eval_every > before // args.eval_every
        if due and all(log.check(agent, tests, int(seeds.integers(2**31))) for _ in range(3)):
            return  # three checks in a row, since one can pass by luck


def run_training(agent: Agent, tests: VectorEnv, camera: VectorEnv | None) -> np.ndarray:
    """Train, fill the run folder, and return the final scores."""
    args, envs = agent.args, make_envs(agent.args, agent.args.num_envs)
    name = f"{args.env_id}__{SCRIPT.stem}__{args.seed}__{time.time_ns() // 1000}"
    folder = args.run_dir or Path("runs", re.sub("[/:]", "-", name))
    folder.mkdir(parents=True, exist_ok=True)
    require(not any(folder.iterdir()), f"{folder} already holds files: change --run-dir")
    with (folder / SCRIPT.name).open("xb") as file:  # fails if another process came first
        file.write(SOURCE)
    print(f"Run folder: {folder}", flush=True)
    with SummaryWriter(folder) as writer, tqdm(total=args.total_timesteps, unit="step") as bar:
        train(agent, envs, tests, log := Log(writer, bar))
        seconds = log.seconds()
    scores = evaluate(agent, tests, seed=0)
    with (folder / "weights.pt").open("wb") as file:
        torch.save({"format": FORMAT, "agent": agent.state_dict()}, file)
    if camera:
        capture_video(agent, camera, folder / "videos")
    packages = ("torch", "numpy", "gymnasium")
    results = {
        "format": FORMAT,
        "script": SCRIPT.name,
        "script_sha256": hashlib.sha256(SOURCE).hexdigest(),
        "env_id": args.env_id,
        "seed": args.seed,
        "args": {name: value for name, value in asdict(args).items() if name not in PATHS},
        "agent_steps": log.steps,
        "updates": log.updates,
        "train_seconds": seconds,
        "scores": {"train": scores.tolist()},
        "curves": log.curves,
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }
    (folder / "results.json.partial").write_text(json.dumps(results))
    (folder / "results.json.partial").replace(folder / "results.json")  # whole or not at all
    return scores


def run_evaluation(
    agent: Agent, folder: Path, tests: VectorEnv, camera: VectorEnv | None
) -> np.ndarray:
    path = folder / "weights.pt"
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            require(archive.testzip() is None, f"{path} is damaged (wrong checksum)")
        agent.load_state_dict(torch.load(path, map_location="cpu", weights_only=True)["agent"])
    except Exception as error:  # damage surfaces as almost any type
        raise stop(f"{path} is damaged, missing or from another script") from error
    if camera:  # beside the run, which stays as it is
        capture_video(agent, camera, Path("videos", f"{folder.resolve().name}__{int(time.time())}"))
    return evaluate(agent, tests, seed=0)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_args(argv: list[str]) -> Args:
    """With --evaluate, the settings are those of the run."""
    args = tyro.cli(Args, args=argv)
    if args.evaluate:
        path = args.evaluate / "results.json"
        require(path.exists(), f"{args.evaluate} holds no finished run")
        try:
            results = json.loads(path.read_bytes())
            require(results["format"] == FORMAT, f"{path} was written by a newer script")
            stored = Args(**results["args"] | {"device": args.device, "capture_video": False})
        except (KeyError, TypeError, ValueError) as error:
            raise stop(f"{path} is damaged or from another script") from error
        args = tyro.cli(Args, args=argv, default=stored)
        require(args.env_id == stored.env_id, f"that run was trained with --env-id {stored.env_id}")
    return args


def check_args(args: Args) -> None:
    for name, (low, high) in RANGES.items():
        value = getattr(args, name)
        require(low <= value <= high, f"{flag(name)} must be from {low} to {high}, not {value}")
    try:
        torch.ones(1, device=args.device).item()
    except Exception as error:  # each back end has its own type
        raise stop(f"--device {args.device} is not available on this machine") from error


def main(argv: list[str]) -> None:
    args = parse_args(argv)
    check_args(args)
    torch.set_num_threads(1)  # more only slow networks this small
    torch.manual_seed(args.seed)
    camera = make_camera(args) if args.capture_video else None
    tests = make_envs(args, args.eval_episodes)
    spaces = tests.single_observation_space, tests.single_action_space
    agent = Agent(gym.spaces.flatdim(spaces[0]), gym.spaces.flatdim(spaces[1]), args)
    try:
        if args.evaluate:
            scores = run_evaluation(agent, args.evaluate, tests, camera)
        else:
            scores = run_training(agent, tests, camera)
    except OSError as error:
        raise stop(str(error)) from error
    except KeyboardInterrupt:
        raise stop("interrupted") from None
    spread = f"from {scores.min():.1f} to {scores.max():.1f}"
    print(f"Score over {len(scores)} episodes: {scores.mean():.1f} ({spread})")


if __name__ == "__main__":
    main(sys.argv[1:])
