"""Pixel SAC + CURL + a blended random convolution: control that survives new colours and skies.

An agent trained on one scene leans on that scene's colours. This script adds one thing to CURL:
while learning, the encoder sees each observation x mixed with a randomly filtered copy of it,

    blend(x) = α·x + (1 − α)·(K ∗ x),    K ~ Xavier-normal, 3×3, drawn afresh at every update.

K scrambles colour and texture but keeps shape, so shape is what the encoder learns. Training starts
as plain CURL (α = 1), then α falls linearly. Acting never uses K. With z = encoder(blend(crop(x))),
temperature T, and a bar for a slowly moving copy:

    critic    Σᵢ (Qᵢ(z, a) − y)²,    y = r + γ·(minᵢ Q̄ᵢ(z̄′, a′) − T·log π(a′|z̄′))
    InfoNCE   −log softmax(zᵀ W k̄),  with k̄ from another crop of x, against the batch's other keys
    actor     T·log π(a|z) − minᵢ Qᵢ(z, a)

The default preset is shrunk for a laptop. Its target y sums two rewards before it bootstraps, and
its encoder starts with EdgeFilters, which are ours. --preset paper has neither.

Sources: SAC (arXiv:1812.05905), CURL (arXiv:2004.04136), random convolutions (arXiv:1910.05396),
the test modes of DMC-GB (arXiv:2011.13389). --clean-weight is our extension, after SVEA.

    python sac_curl_randconv.py --alpha-end 0.2
    python sac_curl_randconv.py --env-id cartpole-swingup --run-dir runs/pole --resume
    python sac_curl_randconv.py --evaluate runs/pole --video-dir my_clips --capture-video
"""

import copy
import ctypes
import difflib
import functools
import hashlib
import itertools
import json
import math
import os
import platform
import sys
import time
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import av
import filelock
import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import psutil
import torch
import torch._dynamo  # loads triton, which crashes if it comes after Mesa's OpenGL
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train an agent from pixels, and test it on new scenes."""

    # The run
    env_id: str = "walker-walk"
    """a dm_control suite task, as domain-task"""
    preset: Literal["laptop", "paper"] = "laptop"
    """a set of defaults: laptop learns in minutes on a CPU, paper has the papers' settings"""
    seed: int = 1
    """the seed of all randomness in training"""
    total_timesteps: int = 40_000
    """the length of training, in agent steps"""
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    """the torch device of the networks and the replay"""
    compile: bool = False
    """run the losses through torch.compile, as CUDA graphs on CUDA"""
    run_dir: Path | None = None
    """the run's folder (default: runs/<env>__<script>__<seed>__<time>)"""
    resume: bool = False
    """continue --run-dir from its last checkpoint, or start it if there is none"""
    checkpoint_every: int = 10_000
    """agent steps between checkpoints, taken at the next episode's end"""

    # The blend
    alpha_start: float = 1.0
    """α, the original image's share of the blend, at the start"""
    alpha_end: float = 0.2
    """α at the end; 1 throughout is plain CURL"""
    alpha_warmup: float = 0.2
    """the share of training spent at --alpha-start"""
    clean_weight: float = 0.0
    """w in the critic's loss w·L(clean view) + (1 − w)·L(augmented view)"""

    # CURL
    curl_weight: float = 10.0
    """the weight of InfoNCE beside the critic's loss"""

    # SAC
    learning_rate: float = 1e-3
    """Adam's step size for the networks"""
    anneal_share: float = 0.4
    """the last share of training, over which the learning rate falls to zero"""
    temperature: float = 0.03
    """the first value of T, the weight of the entropy bonus"""
    temperature_lr: float = 1e-3
    """Adam's step size for log T"""
    gamma: float = 0.95
    """the discount per agent step"""
    n_step: int = 2
    """the rewards summed before the target bootstraps"""
    tau: float = 0.05
    """the step of the target critic towards the critic"""
    batch_size: int = 32
    """transitions per update"""
    buffer_size: int = 100_000
    """the frames that the replay holds: one per agent step, and one per reset"""
    learning_starts: int = 1000
    """agent steps of random actions before the first update"""

    # Images and networks
    action_repeat: int = 6
    """simulator steps per agent step; the default follows the task and the preset"""
    image_size: int = 42
    """the side of a rendered frame, in pixels"""
    crop_size: int = 39
    """the side of the crop that the encoder sees"""
    fast_render: bool = True
    """render without shadows and reflections, and with coarser shapes"""
    strides: tuple[int, ...] = (2, 2, 1)
    """one 3×3 convolution of the encoder for each stride"""
    edge_filters: bool = True
    """make the first convolution blind to brightness, contrast and sign"""
    hidden_size: int = 256
    """the width of the actor's and the critics' hidden layers"""
    layer_norm: bool = True
    """normalise those hidden layers"""

    # Evaluation
    eval_every: int = 10_000
    """agent steps between evaluations, taken at the next episode's end"""
    eval_episodes: int = 10
    """episodes per mode"""
    video_dir: Path | None = None
    """a folder of clips for video_easy (default: generated backgrounds)"""
    capture_video: bool = False
    """film the final agent in each mode"""
    evaluate: Path | None = None
    """score this finished run instead of training"""


PRESETS: dict[str, dict[str, Any]] = {
    "laptop": {},
    "paper": {
        "total_timesteps": 500_000,
        "anneal_share": 0.0,
        "temperature": 0.1,
        "temperature_lr": 1e-4,
        "curl_weight": 1.0,
        "gamma": 0.99,
        "n_step": 1,
        "tau": 0.01,
        "batch_size": 128,
        "image_size": 100,
        "crop_size": 84,
        "fast_render": False,
        "strides": (2, 1, 1, 1),
        "edge_filters": False,
        "hidden_size": 1024,
        "layer_norm": False,
    },
}
ACTION_REPEATS = {  # by preset and domain; 4 for any other
    "laptop": {"cartpole": 8, "walker": 6},
    "paper": {"cartpole": 8, "finger": 2},
}
STACK = 3  # frames in an observation, which is (3·STACK, H, W) uint8, oldest frame first
FEATURES = 50
ENCODER_TAU = 0.05


def random_crop(obs: Tensor, size: int) -> Tensor:
    """Cut one random window from each sample, the same in all of its frames."""
    windows = obs.unfold(2, size, 1).unfold(3, size, 1)  # a view: (B, C, top, left, size, size)
    top, left = torch.randint(windows.shape[2], (2, len(obs)), device=obs.device)
    return windows[torch.arange(len(obs), device=obs.device), :, top, left]


def center_crop(obs: Tensor, size: int) -> Tensor:
    start = (obs.shape[-1] - size) // 2
    return obs[..., start : start + size, start : start + size]


def convolve(obs: Tensor, kernels: Tensor) -> Tensor:
    """Filter each sample's frames with its own kernel. kernels is (3·B, 3, 3, 3)."""
    # Frames go along the batch axis and samples along the channels, one group for each kernel.
    frames = obs.unflatten(1, (STACK, 3)).transpose(0, 1).flatten(1, 2)  # (STACK, 3·B, H, W)
    frames = F.pad(frames.contiguous(memory_format=torch.channels_last), [1] * 4, mode="replicate")
    frames = F.conv2d(frames, kernels, groups=len(obs))
    return frames.unflatten(1, (len(obs), 3)).transpose(0, 1).flatten(1, 2)


def blend(obs: Tensor, alpha: float) -> Tensor:
    """α·obs + (1 − α)·(K ∗ obs), with a fresh K for each sample, shared by its frames."""
    if alpha == 1:
        return obs
    xavier_std = math.sqrt(2 / (27 + 27))  # fan-in and fan-out are 3 colours × 3 × 3
    random = xavier_std * torch.randn(3 * len(obs), 3, 3, 3, device=obs.device)
    identity = nn.init.dirac_(torch.empty(3, 3, 3, 3, device=obs.device)).repeat(len(obs), 1, 1, 1)
    kernels = alpha * identity + (1 - alpha) * random  # the blend is linear: one filter does it
    return convolve(obs - 127.5, kernels) + 127.5  # K leaves mid-grey as it is


def alpha_at(step: int, args: Args) -> float:
    """α holds its start value through the warm-up, then moves linearly to its end value."""
    progress = (step / args.total_timesteps - args.alpha_warmup) / (1 - args.alpha_warmup)
    return args.alpha_start + max(progress, 0) * (args.alpha_end - args.alpha_start)


def learning_rate_at(step: int, args: Args) -> float:
    left = 1 - step / args.total_timesteps
    return args.learning_rate * (left / args.anneal_share if left < args.anneal_share else 1)


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    width, norm = args.hidden_size, nn.LayerNorm if args.layer_norm else nn.Identity
    first = nn.Linear(inputs, width), norm(width), nn.ReLU()
    second = nn.Linear(width, width), norm(width), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Linear(width, outputs))


def init_weights(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


class EdgeFilters(nn.Conv2d):
    """A first layer that reports how strong edges and their motion are, and little else.

    K changes brightness, contrast and sign at random. A large encoder learns in time to ignore
    that; a small one with minutes to learn needs it built in.
    """

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight - self.weight.mean((2, 3), keepdim=True)  # flat colour gives zero
        # The same as filtering (x₀ − x₁, x₁ − x₂, x₂) in place of the frames, but cheaper.
        weight = weight - F.pad(weight[:, :-3], (0, 0, 0, 0, 3, 0))
        return F.group_norm(F.conv2d(x, weight, stride=self.stride), 1).abs()


class Encoder(nn.Module):
    """Pixels in [0, 255] → the features z that all other networks read."""

    def __init__(self, size: int, args: Args) -> None:
        super().__init__()
        self.convs = nn.Sequential()
        channels, side = 3 * STACK, size
        for stride in args.strides:
            if args.edge_filters and not self.convs:
                self.convs.append(EdgeFilters(channels, 32, 3, stride, bias=False))
            else:
                self.convs.extend([nn.Conv2d(channels, 32, 3, stride), nn.ReLU(inplace=True)])
            channels, side = 32, (side - 3) // stride + 1
        require(side > 0, f"{size} pixels are too few for --strides {args.strides}")
        self.head = nn.Sequential(nn.Linear(32 * side**2, FEATURES), nn.LayerNorm(FEATURES))

    def forward(self, obs: Tensor) -> Tensor:
        x = self.convs(obs.contiguous(memory_format=torch.channels_last) / 255)
        return self.head(x.permute(0, 2, 3, 1).flatten(1))  # in memory order, so without a copy


class Actor(nn.Module):
    """π(a|z): a Gaussian, squashed by tanh into [−1, 1]."""

    def __init__(self, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(FEATURES, 2 * action_size, args)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """A sampled action and its log-probability."""
        mean, spread = self.net(z).chunk(2, dim=-1)
        log_std = -4 + 6 * spread.tanh()  # in [−10, 2]
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        log_gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 − tanh²u), always finite
        return u.tanh(), (log_gaussian - log_slope).sum(-1)

    def mode(self, z: Tensor) -> Tensor:
        return self.net(z).chunk(2, dim=-1)[0].tanh()


class Critic(nn.Module):
    """Twin action values Q₁(z, a) and Q₂(z, a), as (2, B)."""

    def __init__(self, action_size: int, args: Args) -> None:
        super().__init__()
        self.twins = nn.ModuleList(mlp(FEATURES + action_size, 1, args) for _ in range(2))

    def forward(self, z: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([z, action], dim=-1)
        return torch.stack([q(x).squeeze(-1) for q in self.twins])


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor  # Σ γⁱ·rᵢ over the n steps, or fewer at an episode's end
    discount: Tensor  # γⁿ, or 0 if the episode terminated; a time limit is not a termination
    next_obs: Tensor  # n steps after obs


class Agent(nn.Module):
    def __init__(self, action_size: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.target_entropy = -action_size
        self.encoder = Encoder(args.crop_size, args)
        self.actor = Actor(action_size, args)
        self.critic = Critic(action_size, args)
        self.apply(init_weights)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.W = nn.Parameter(0.05 * torch.eye(FEATURES))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(args.temperature)))
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        adam = functools.partial(torch.optim.Adam, lr=args.learning_rate, fused=True)
        self.optimizers = {
            "critic": adam([*self.encoder.parameters(), *self.critic.parameters(), self.W]),
            "actor": adam(self.actor.parameters()),
        }
        self.optimizers["actor"].add_param_group(
            {"params": [self.log_temperature], "lr": args.temperature_lr, "betas": (0.5, 0.999)}
        )
        if args.compile:
            compiled = functools.partial(torch.compile, fullgraph=True, mode="reduce-overhead")
            for name in ("critic_losses", "actor_losses"):
                setattr(self, name, compiled(getattr(self, name)))

    @torch.no_grad()
    def act(self, obs: np.ndarray, explore: bool) -> np.ndarray:
        pixels = torch.as_tensor(obs, device=self.args.device)[None]
        pixels = center_crop(pixels, self.args.crop_size)
        z = self.encoder(pixels)
        action = (self.actor(z)[0] if explore else self.actor.mode(z))[0].cpu().numpy()
        require(np.isfinite(action).all(), DIVERGED)
        return action

    def update(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """One step of learning. Returns the losses, left on the device."""
        torch.compiler.cudagraph_mark_step_begin()  # for --compile: the last step's memory is free
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate_at(step, self.args)
        crop = functools.partial(random_crop, size=self.args.crop_size)
        key_view = crop(batch.obs)
        batch = batch._replace(obs=crop(batch.obs), next_obs=crop(batch.next_obs))
        blended = blend(batch.obs.float(), alpha_at(step, self.args))

        losses, z = self.critic_losses(batch, blended, key_view)
        descend(self.optimizers["critic"], losses)
        if step % 2 == 0:
            actor_losses = self.actor_losses(z)
            descend(self.optimizers["actor"], actor_losses)
            losses |= actor_losses
            soft_update(self.target_critic, self.critic, self.args.tau)
            soft_update(self.target_encoder, self.encoder, ENCODER_TAU)
        return {name: loss.detach().clone() for name, loss in losses.items()}

    def critic_losses(
        self, batch: Batch, blended: Tensor, key_view: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """What trains the critic and the encoder, and the features that the actor learns from."""
        with torch.no_grad():  # the target and the key come from clean views
            next_z = self.target_encoder(batch.next_obs)
            next_action, log_prob = self.actor(next_z)
            next_q = self.target_critic(next_z, next_action).amin(0)
            next_value = next_q - self.log_temperature.exp() * log_prob
            y = batch.reward + batch.discount * next_value
            key = self.target_encoder(key_view)

        def td_loss(z: Tensor) -> Tensor:
            return (self.critic(z, batch.action) - y).square().sum(0).mean()

        z = self.encoder(blended)
        logits = z @ self.W @ key.T  # (B, B): each query's own key is on the diagonal
        curl_loss = -self.args.curl_weight * logits.log_softmax(1).diagonal().mean()
        qf_loss = td_loss(z)
        if w := self.args.clean_weight:
            z = self.encoder(batch.obs)
            qf_loss = w * td_loss(z) + (1 - w) * qf_loss
        return {"qf_loss": qf_loss, "curl_loss": curl_loss}, z.detach()

    def actor_losses(self, z: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.actor(z)
        temperature = self.log_temperature.exp()
        q = self.critic(z, action).amin(0)
        entropy = -log_prob.mean().detach()
        return {
            "actor_loss": (temperature.detach() * log_prob - q).mean(),
            "temperature_loss": temperature * (entropy - self.target_entropy),
        }


def descend(optimizer: torch.optim.Optimizer, losses: dict[str, Tensor]) -> None:
    """One step on the sum of the losses. Only the optimiser's own weights get a gradient."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    torch.stack(list(losses.values())).sum().backward(inputs=weights)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.lerp_(fast, tau)


# The method ends here. Below: the replay, the environment, evaluation, run folders, the loop.


class Replay:
    """A ring that stores each frame once, and rebuilds stacks and n-step returns on sampling.

    Frames and transitions are numbered from the start of the run; number i is in row i % size.
    """

    def __init__(self, action_size: int, args: Args) -> None:
        self.args, self.size = args, args.buffer_size
        self.frames = self.transitions = self.episode_start = 0
        frame_shape = (3, args.image_size, args.image_size)
        needed = self.size * (math.prod(frame_shape) + 4 * action_size + 32) / 1e9
        free = psutil.virtual_memory().available / 1e9
        if torch.device(args.device).type == "cuda":
            free = torch.cuda.mem_get_info(args.device)[0] / 1e9
        require(needed < free, f"--buffer-size needs {needed:.1f} GB, but {free:.1f} GB are free")
        column = functools.partial(torch.empty, self.size, device=args.device)
        self.data = {
            # By frame, each with the step that led to it:
            "frame": column(*frame_shape, dtype=torch.uint8),
            "action": column(action_size),
            "reward": column(),
            "alive": column(),
            "episode_start": column(dtype=torch.int64),  # the first frame of its episode
            "transitions": column(dtype=torch.int64),  # how many there were by then
            # By transition:
            "start": column(dtype=torch.int64),  # the frame that it starts from
        }

    def begin_episode(self, obs: np.ndarray) -> None:
        self.episode_start = self.frames
        self.store(obs, action=0.0, reward=0.0, alive=1.0)

    def add(self, action: np.ndarray, reward: float, terminated: bool, obs: np.ndarray) -> None:
        self.data["start"][self.transitions % self.size] = self.frames - 1
        self.transitions += 1
        self.store(obs, action=action, reward=reward, alive=1.0 - terminated)

    def store(self, obs: np.ndarray, **row: Any) -> None:
        row.update(frame=obs[-3:], episode_start=self.episode_start, transitions=self.transitions)
        for name, value in row.items():
            self.data[name][self.frames % self.size] = torch.as_tensor(value)
        self.frames += 1

    def read(self, name: str, numbers: Tensor) -> Tensor:
        rows = self.data[name].index_select(0, numbers.flatten() % self.size)
        return rows.unflatten(0, numbers.shape)

    def sample(self) -> Batch:
        args = self.args
        # Draw evenly among the transitions whose stack has not been overwritten.
        oldest_frame = self.frames - self.size + STACK - 1 if self.frames > self.size else 0
        oldest = self.data["transitions"][oldest_frame % self.size]
        draw = torch.randint(2**62, (args.batch_size,), device=args.device)
        start = self.read("start", oldest + draw % (self.transitions - oldest))
        first = self.read("episode_start", start)[:, None]

        offsets = torch.arange(args.n_step, device=args.device)
        ahead = start[:, None] + 1 + offsets  # (B, n)
        inside = (ahead < self.frames) & (self.read("episode_start", ahead) == first)
        reward = (self.read("reward", ahead).where(inside, 0) * args.gamma**offsets).sum(1)
        end = start + inside.sum(1)
        discount = args.gamma ** (end - start) * self.read("alive", end)

        def stack(last: Tensor) -> Tensor:
            numbers = last[:, None] + torch.arange(1 - STACK, 1, device=args.device)
            return self.read("frame", numbers.maximum(first)).flatten(1, 2)

        return Batch(
            obs=stack(start),
            action=self.read("action", start + 1),
            reward=reward,
            discount=discount,
            next_obs=stack(end),
        )

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"counts": (self.frames, self.transitions)}
        for name, column in self.data.items():
            filled = column[: self.transitions if name == "start" else self.frames]
            state[name] = torch.from_numpy(filled.cpu().numpy())  # else all of column is saved
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames, self.transitions = state["counts"]
        for name, column in self.data.items():
            column[: len(state[name])] = state[name]


if sys.platform == "linux":  # MuJoCo reads this on import, and its default, GLFW, needs a screen
    os.environ.setdefault("MUJOCO_GL", "egl")

MODES = ("train", "color_hard", "video_easy")
EPISODE_LENGTH = 1000  # in simulator steps
FILM_SIZE = 256
CLIP_SUFFIXES = ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv"


def make_env(args: Args, mode: str, clips: list[Path]) -> gym.Env:
    """To bring your own environment, replace the first line.

    It needs (image_size, image_size, 3) uint8 observations and actions in [−1, 1].
    """
    env: gym.Env = ControlEnv(args, mode, clips)
    env = gym.wrappers.FrameStackObservation(env, STACK)
    space = gym.spaces.Box(0, 255, (3 * STACK, args.image_size, args.image_size), np.uint8)
    return gym.wrappers.TransformObservation(
        env, lambda frames: np.asarray(frames).transpose(0, 3, 1, 2).reshape(space.shape), space
    )


class ControlEnv(gym.Env):
    """A dm_control task, seen through its camera in one of the MODES."""

    def __init__(self, args: Args, mode: str, clips: list[Path]) -> None:
        self.args, self.mode, self.clips = args, mode, clips
        try:
            from dm_control import mujoco, suite
            from OpenGL import GL

            tasks = [f"{domain}-{task}" for domain, task in suite.ALL_TASKS]
            close = ", ".join(difflib.get_close_matches(args.env_id.lower(), tasks, cutoff=0))
            require(args.env_id in tasks, f"unknown --env-id {args.env_id!r}; closest: {close}")
            domain, task = args.env_id.split("-")
            self.task = suite.load(domain, task, {"random": 0})
            self.physics, model = self.task.physics, self.task.physics.model
            if args.fast_render:
                quality = model.vis.quality
                quality.numslices, quality.numstacks, quality.numquads = 8, 4, 1
                quality.shadowsize = model.light_castshadow[:] = model.mat_reflectance[:] = 0
            sizes, camera = (args.image_size, FILM_SIZE), 2 if domain == "quadruped" else 0
            model.vis.global_.offwidth = model.vis.global_.offheight = max(sizes)
            self.cameras = {size: mujoco.Camera(self.physics, size, size, camera) for size in sizes}
            with self.physics.contexts.gl.make_current() as gl:
                self.metadata = {"renderer": gl.call(GL.glGetString, GL.GL_RENDERER).decode()}
        except ModuleNotFoundError as error:
            raise stop(
                f"{error}. After the requirements, run: pip install --no-deps dm_control==1.0.54"
            ) from error
        except Exception as error:  # each OpenGL back end fails with types of its own
            raise stop(
                f"cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({error!r}). "
                "On Debian or Ubuntu: apt install libegl1 libgl1 libgl1-mesa-dri"
            ) from error
        self.original_textures = model.tex_data.copy()

        spec = self.task.action_spec()
        limited = model.actuator_ctrllimited.astype(bool)
        self.low, self.high = np.where(limited, [spec.minimum, spec.maximum], [[-1], [1]])
        self.action_space = gym.spaces.Box(-1, 1, spec.shape)
        self.observation_space = gym.spaces.Box(0, 255, (*[args.image_size] * 2, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.task.task.random.seed(self.np_random.integers(2**32))
        self.task.reset()
        self.simulator_steps = self.agent_steps = 0
        self.clip = seed if seed is not None else int(self.np_random.integers(2**32))
        if self.mode == "color_hard":
            self.recolor()
        return self.draw(self.args.image_size), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        control = self.low + (action + 1) / 2 * (self.high - self.low)
        reward, before = 0.0, self.simulator_steps
        for _ in range(self.args.action_repeat):
            result = self.task.step(control)
            reward += float(result.reward)
            self.simulator_steps += 1
            if over := result.last() or self.simulator_steps == EPISODE_LENGTH:
                break
        self.agent_steps += 1
        terminated = bool(result.discount == 0)
        info = {"simulator_steps": self.simulator_steps - before}
        return self.draw(self.args.image_size), reward, terminated, over and not terminated, info

    def render(self) -> Any:
        return self.draw(FILM_SIZE)

    def draw(self, size: int) -> np.ndarray:
        frame = self.cameras[size].render().copy()
        if self.mode == "video_easy":
            sky = self.cameras[size].render(segmentation=True)[..., 0] == -1
            length = EPISODE_LENGTH // self.args.action_repeat + 2
            if self.clips:
                video = read_clip(self.clips[self.clip % len(self.clips)], size, length)
            else:
                video = generate_clip(self.clip, size, length)
            frame[sky] = video[self.agent_steps % len(video)][sky]
        return frame

    def recolor(self) -> None:
        """color_hard: Gaussian noise on the colours of the floor, the body and the sky."""
        from mujoco import mjr_uploadTexture

        usual = np.array([[0.1, 0.2, 0.3], [0.7, 0.5, 0.3], [0.4, 0.6, 0.8]])
        floor, body, sky = self.np_random.normal(usual, 0.2).clip(0, 1)
        model, level = self.physics.model, np.arange(256)[:, None]
        model.mat_rgba[model.name2id("self", "material"), :3] = body
        palettes = {  # (256, 3): the new value of each old one, per channel
            "grid": level + 255 * (floor - usual[0]),
            "skybox": np.where(level == 255, 255, level * sky / usual[2]),  # stars stay white
        }
        for index in range(model.ntex):
            if (palette := palettes.get(model.id2name(index, "texture"))) is not None:
                start = model.tex_adr[index]
                end = start + 3 * model.tex_width[index] * model.tex_height[index]
                for channel, table in enumerate(palette.T.round().clip(0, 255).astype(np.uint8)):
                    texels = slice(start + channel, end, 3)
                    model.tex_data[texels] = table.take(self.original_textures[texels])
                with self.physics.contexts.gl.make_current() as gl:
                    gl.call(mjr_uploadTexture, model.ptr, self.physics.contexts.mujoco.ptr, index)


@functools.lru_cache(maxsize=2)
def generate_clip(seed: int, size: int, length: int) -> np.ndarray:
    """Slowly changing fractal noise in random colours, as (length, size, size, 3) uint8."""
    rng = np.random.default_rng(seed)
    noise = torch.zeros(3, length, size, size)
    for cells in (2, 4, 8, 16):  # wider than tall, as in a landscape
        grid = torch.from_numpy(rng.normal(size=(1, 3, 4, 2 * cells, cells)) / cells**0.5).float()
        noise += F.interpolate(grid, noise.shape[1:], mode="trilinear", align_corners=True)[0]
    contrast = rng.uniform(0.03, 0.45)  # this sets the difficulty, to about that of DMC-GB's clips
    colors = contrast * rng.normal([[1], [0], [0]], 0.3, (3, 3))  # mostly light and shade
    video = rng.uniform(0.05, 0.5, 3) + noise.permute(1, 2, 3, 0).numpy() @ colors
    return (255 * video.clip(0, 1)).astype(np.uint8)


@functools.lru_cache(maxsize=16)
def read_clip(path: Path, size: int, length: int) -> np.ndarray:
    """A clip's first frames, as (at most length, size, size, 3) uint8."""
    with av.open(path) as file:
        frames = itertools.islice(file.decode(video=0), length)
        small = (frame.reformat(size, size, "rgb24", interpolation="AREA") for frame in frames)
        return np.stack([frame.to_ndarray() for frame in small])


def find_clips(args: Args) -> list[Path]:
    if args.video_dir is None:
        return []
    require(args.video_dir.is_dir(), f"--video-dir {args.video_dir} is not a folder")
    clips: list[Path] = []
    unreadable = []
    for path in sorted(args.video_dir.iterdir()):
        if path.suffix.lower() in CLIP_SUFFIXES.split() and len(clips) < args.eval_episodes:
            try:  # now, rather than at the first evaluation
                read_clip(path, args.image_size, EPISODE_LENGTH // args.action_repeat + 2)
                clips.append(path)
            except (av.FFmpegError, IndexError, ValueError):  # damaged, no picture, no frames
                unreadable.append(path.name)
    require(clips, f"--video-dir {args.video_dir} holds no readable clip ({CLIP_SUFFIXES})")
    if unreadable:
        print("Passed over as unreadable:", ", ".join(unreadable))
    return clips


def play(agent: Agent, env: gym.Env, seed: int, film: list[Any] | None = None) -> float:
    """The return of one episode with the most likely actions."""
    obs, _ = env.reset(seed=seed)
    score, over = 0.0, False
    while not over:
        action = agent.act(obs, explore=False)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        obs, score, over = next_obs, score + float(reward), terminated or truncated
        if film is not None:
            film.append(env.render())
    return score


def evaluate(agent: Agent, envs: dict[str, gym.Env]) -> dict[str, list[float]]:
    """Episode i has seed i, so every run meets the same starts, colours and clips."""
    episodes = range(agent.args.eval_episodes)
    return {
        mode: [play(agent, env, seed) for seed in tqdm(episodes, mode, leave=False, disable=None)]
        for mode, env in envs.items()
    }


def capture_videos(agent: Agent, envs: dict[str, gym.Env], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for mode, env in envs.items():
        film: list[Any] = []
        play(agent, env, seed=0, film=film)
        iio.imwrite(folder / f"{mode}.mp4", film, plugin="pyav", codec="libx264", fps=25)
    print(f"Videos: {folder}")


def blend_picture(obs: np.ndarray, alpha: float) -> Tensor:
    """One frame as original, convolved and blended, side by side and with one kernel."""
    original = torch.as_tensor(obs)[None].float()
    convolved = blend(original, 0)
    picture = torch.cat([original, convolved, convolved.lerp(original, alpha)], dim=-1)
    return F.interpolate(picture[:, -3:], scale_factor=4)[0].clamp(0, 255).byte()


def print_scores(scores: dict[str, list[float]], video_source: str | list[str]) -> None:
    print(f"{'mode':<12}{'mean':>8}{'min':>8}{'max':>8}{'episodes':>10}")
    for mode, row in scores.items():
        print(f"{mode:<12}{np.mean(row):>8.0f}{min(row):>8.0f}{max(row):>8.0f}{len(row):>10}")
    if "video_easy" in scores:
        print(f"video_easy backgrounds: {video_source}")


FORMAT = 1  # of the files in a run folder
SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()  # now: the file may be edited while it trains
DIVERGED = "training diverged: a loss or an action is NaN or infinite. Try a lower --learning-rate"
PATHS = {"run_dir", "video_dir", "evaluate"}
MAY_CHANGE = {"device", "compile", "resume", "checkpoint_every", "capture_video"}  # within a run
SCORING = {"eval_episodes"}  # may change as well with --evaluate


def stop(message: str) -> SystemExit:
    return SystemExit(f"error: {message}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise stop(message)


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Whatever happens meanwhile, path holds either the old file or the whole new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        raise stop(f"cannot write {path}: {error.__context__ or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, content: dict[str, Any]) -> None:
    content = {"format": FORMAT, **content}
    if path.suffix == ".json":
        write_atomically(path, lambda file: file.write(json.dumps(content).encode()))
    else:
        write_atomically(path, lambda file: torch.save(content, file))


def load(path: Path, into: dict[str, Any] | None = None) -> dict[str, Any]:
    """Read a saved file, and hand each part named in `into` its state."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
                require(archive.testzip() is None, f"{path} is damaged (wrong checksum)")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        require(content["format"] == FORMAT, f"{path} was written by a newer script")
    except Exception as error:  # damage surfaces as almost any type
        raise stop(f"{path} is damaged or missing ({type(error).__name__})") from error
    for name, part in (into or {}).items():
        try:
            part.load_state_dict(content[name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise stop(f"{path} does not fit this script; try the copy in its folder") from error
    return content


def describe(args: Args, clips: list[Path]) -> dict[str, Any]:
    """What identifies a run, as it reads back from JSON."""
    settings = {name: value for name, value in asdict(args).items() if name not in PATHS}
    video_source = [clip.name for clip in clips] or "generated"
    return json.loads(json.dumps({"args": settings, "video_source": video_source}))


def require_same_settings(args: Args, folder: Path, free: set[str]) -> None:
    stored = load(folder / "settings.json")["args"]
    clashes = [
        f"{flag(name)} {stored[name]}, not {value}"
        for name, value in describe(args, [])["args"].items()
        if name not in free and value != stored.get(name, value)
    ]
    require(not clashes, f"{folder} was trained with {'; '.join(clashes)}")


def claim_folder(args: Args, folder: Path, clips: list[Path]) -> None:
    """Start a run in the folder, or check that it is the run that --resume means."""
    run = describe(args, clips)
    if (folder / "settings.json").exists():
        require(args.resume, f"{folder} already holds a run: add --resume, or change --run-dir")
        require_same_settings(args, folder, MAY_CHANGE)
        source = load(folder / "settings.json")["video_source"]
        require(source == run["video_source"], f"--video-dir differs: {folder} used {source}")
    else:
        for name in ("checkpoint.pt", "weights.pt", "results.json", SCRIPT.name):
            require(not (folder / name).exists(), f"--run-dir {folder} already holds {name}")
        save(folder / "settings.json", run)


class Training:
    """All that a run needs to go on, and so all that a checkpoint holds."""

    def __init__(self, action_size: int, args: Args) -> None:
        self.agent, self.replay = Agent(action_size, args), Replay(action_size, args)
        self.step = self.simulator_steps = 0
        self.seconds = 0.0
        self.curves: dict[str, list[list[float]]] = {}

    def parts(self) -> dict[str, Any]:
        return {"agent": self.agent, "replay": self.replay, **self.agent.optimizers}

    def save(self, path: Path) -> None:
        states = {name: part.state_dict() for name, part in self.parts().items()}
        progress = (self.step, self.simulator_steps, self.seconds, self.curves)
        save(path, {**states, "progress": progress})

    def load(self, path: Path) -> None:
        checkpoint = load(path, into=self.parts())
        self.step, self.simulator_steps, self.seconds, self.curves = checkpoint["progress"]
        for optimizer in self.agent.optimizers.values():  # let go of the memory-mapped file
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    def record(self, writer: SummaryWriter, name: str, value: float) -> None:
        writer.add_scalar(name, value, self.step)
        self.curves.setdefault(name, []).append([self.step, round(self.seconds, 2), value])


def train_episode(run: Training, env: gym.Env, writer: SummaryWriter, bar: tqdm) -> None:
    """Act and learn for one episode."""
    agent, replay, args = run.agent, run.replay, run.agent.args
    # Each episode has a seed of its own. So a checkpoint needs no random state, and whatever
    # happens between episodes (evaluation, a restart) cannot change the training.
    seed = int(np.random.SeedSequence([args.seed, run.step]).generate_state(1)[0])
    torch.manual_seed(seed)
    env.action_space.seed(seed)
    obs, _ = env.reset(seed=seed)
    replay.begin_episode(obs)
    score, over, started = 0.0, False, time.perf_counter()
    losses: dict[str, Tensor] = {}
    while not over and run.step < args.total_timesteps:
        run.step += 1
        learning = run.step > args.learning_starts
        action = agent.act(obs, explore=True) if learning else env.action_space.sample()
        obs, reward, terminated, truncated, info = env.step(action)
        replay.add(action, float(reward), terminated, obs)
        if learning:
            losses |= agent.update(replay.sample(), run.step)
        score, over = score + float(reward), terminated or truncated
        run.simulator_steps += info.get("simulator_steps", 1)
        bar.update()
    require(all(loss.isfinite() for loss in losses.values()), DIVERGED)
    run.seconds += time.perf_counter() - started

    for name, loss in losses.items():
        writer.add_scalar(f"losses/{name}", loss, run.step)
    writer.add_scalar("charts/temperature", agent.log_temperature.detach().exp(), run.step)
    writer.add_scalar("charts/alpha", alpha_at(run.step, args), run.step)
    writer.add_scalar("charts/SPS", run.step / run.seconds, run.step)
    if over:
        run.record(writer, "charts/episodic_return", score)
        status = f"return={score:.0f}"
        status += f", α={alpha_at(run.step, args):.2f}"
        bar.set_postfix_str(status, refresh=False)


def train(run: Training, env: gym.Env, tests: dict[str, gym.Env], folder: Path) -> dict[str, Any]:
    """Train to the end, and return the final scores."""
    args = run.agent.args
    with (
        SummaryWriter(folder, purge_step=run.step + 1) as writer,  # hides steps to be redone
        tqdm(total=args.total_timesteps, initial=run.step, unit="step", smoothing=0.05) as bar,
    ):
        while True:
            before = run.step
            train_episode(run, env, writer, bar)
            finished = run.step == args.total_timesteps
            if finished or run.step // args.eval_every > before // args.eval_every:
                scores = evaluate(run.agent, tests)
                for mode, returns in scores.items():
                    run.record(writer, f"eval/{mode}", float(np.mean(returns)))
                picture = blend_picture(env.reset(seed=0)[0], alpha_at(run.step, args))
                writer.add_image("original_convolved_blended", picture, run.step)
            if finished:
                return scores
            if run.step // args.checkpoint_every > before // args.checkpoint_every:
                writer.flush()
                run.save(folder / "checkpoint.pt")


def summarize(run: Training, scores: dict[str, Any], clips: list[Path]) -> dict[str, Any]:
    args = run.agent.args
    packages = ("torch", "numpy", "gymnasium", "dm_control", "mujoco")
    return {
        "script": SCRIPT.name,
        "script_sha256": hashlib.sha256(SOURCE).hexdigest(),
        "env_id": args.env_id,
        "seed": args.seed,
        **describe(args, clips),
        "agent_steps": run.step,
        "simulator_steps": run.simulator_steps,
        "updates": run.step - args.learning_starts,
        "train_seconds": run.seconds,
        "scores": scores,
        "curves": run.curves,
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }


def run_training(args: Args, env: gym.Env, tests: dict[str, gym.Env], clips: list[Path]) -> None:
    run = Training(gym.spaces.flatdim(env.action_space), args)
    name = f"{args.env_id}__{SCRIPT.stem}__{args.seed}__{time.time_ns() // 1000}"
    folder = args.run_dir or Path("runs", name)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock", timeout=0):
        claim_folder(args, folder, clips)
        print(f"Run folder: {folder}", flush=True)
        if not (folder / "results.json").exists():
            if (folder / "checkpoint.pt").exists():
                run.load(folder / "checkpoint.pt")
            write_atomically(folder / SCRIPT.name, lambda file: file.write(SOURCE))
            scores = train(run, env, tests, folder)
            save(folder / "weights.pt", {"agent": run.agent.state_dict()})
            if args.capture_video:
                capture_videos(run.agent, tests, folder / "videos")
            save(folder / "results.json", summarize(run, scores, clips))
        results = load(folder / "results.json")
        (folder / "checkpoint.pt").unlink(missing_ok=True)
    print_scores(results["scores"], results["video_source"])


def run_evaluation(args: Args, folder: Path, tests: dict[str, gym.Env], clips: list[Path]) -> None:
    require_same_settings(args, folder, MAY_CHANGE | SCORING)
    agent = Agent(gym.spaces.flatdim(tests["train"].action_space), args)
    load(folder / "weights.pt", into={"agent": agent})
    if args.capture_video:  # beside the run, which stays as it is
        capture_videos(agent, tests, Path("videos", f"{folder.resolve().name}__{int(time.time())}"))
    print_scores(evaluate(agent, tests), describe(args, clips)["video_source"])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_args(argv: list[str]) -> Args:
    """Flags win over the defaults, which come from the preset or from the run to evaluate."""
    args = tyro.cli(Args, args=argv)
    action_repeat = ACTION_REPEATS[args.preset].get(args.env_id.split("-")[0], 4)
    defaults: dict[str, Any] = PRESETS[args.preset] | {"action_repeat": action_repeat}
    if args.evaluate:
        require((args.evaluate / "weights.pt").exists(), f"{args.evaluate} holds no finished run")
        stored = load(args.evaluate / "settings.json")["args"]
        defaults = {name: stored[name] for name in stored.keys() & asdict(args).keys() - MAY_CHANGE}
        defaults["strides"] = tuple(defaults["strides"])
    return tyro.cli(Args, args=argv, default=Args(**defaults))


def ranges(args: Args) -> dict[str, tuple[float, float]]:
    return {
        "seed": (0, 2**32 - 1),
        "alpha_start alpha_end clean_weight": (0, 1),
        "alpha_warmup": (0, 0.999),
        "curl_weight": (0, 1000),
        "learning_rate temperature": (1e-12, 1),
        "anneal_share temperature_lr gamma tau": (0, 1),
        "total_timesteps checkpoint_every eval_every eval_episodes": (1, math.inf),
        "learning_starts": (0, args.total_timesteps - 1),
        "n_step action_repeat": (1, EPISODE_LENGTH),
        "batch_size hidden_size": (2, 8192),
        "buffer_size": (max(args.batch_size, 2 * STACK), math.inf),
        "image_size": (8, 512),
        "crop_size": (8, args.image_size),
    }


def check_args(args: Args) -> None:
    for names, (low, high) in ranges(args).items():
        for name in names.split():
            value = getattr(args, name)
            require(low <= value <= high, f"{flag(name)} must be from {low} to {high}, not {value}")
    require(min(args.strides, default=0) > 0, "--strides takes one or more positive numbers")
    require(args.run_dir or not args.resume, "--resume needs the --run-dir to continue")
    try:
        torch.ones(1, device=args.device).item()
    except Exception as error:  # each back end has its own type
        raise stop(f"--device {args.device} is not available on this machine") from error
    if args.compile:
        try:
            torch.compile(torch.neg)(torch.ones(1, device=args.device))
        except RuntimeError as error:
            raise stop(f"--compile does not work here: {str(error).splitlines()[0]}") from error


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. By default, every update pages in new ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD


def main(argv: list[str]) -> None:
    args = parse_args(argv)
    check_args(args)
    keep_freed_memory()
    torch.manual_seed(args.seed)
    clips = find_clips(args)
    tests = {mode: make_env(args, mode, clips) for mode in MODES}
    renderer = tests["train"].metadata.get("renderer", "the environment's own")
    print(f"{args.env_id}: preset {args.preset}, device {args.device}, renderer {renderer}")
    try:
        if args.evaluate:
            run_evaluation(args, args.evaluate, tests, clips)
        else:
            run_training(args, make_env(args, "train", clips), tests, clips)
    except filelock.Timeout as error:
        raise stop(f"another process is training in {Path(error.lock_file).parent}") from error
    except OSError as error:
        raise stop(str(error)) from error
    except KeyboardInterrupt:
        raise stop("interrupted. To go on training, add --resume and the --run-dir") from None


if __name__ == "__main__":
    main(sys.argv[1:])
