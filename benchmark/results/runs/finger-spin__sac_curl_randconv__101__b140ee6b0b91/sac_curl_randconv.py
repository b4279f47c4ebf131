# /// script
# requires-python = ">=3.12"
# dependencies = ["av==19.2.0", "dm_control==1.0.54", "gymnasium==1.4.0", "imageio==2.39.0",
#     "mujoco==4.2.0", "tensorboard==2.22.0", "torch==2.16.0", "tqdm==4.70.2", "tyro==1.0.17"]
# tool.uv.exclude-dependencies = ["labmaze", "dm-tree"]  # dm_control's suite imports neither
# ///
"""Pixel SAC + CURL (arXiv:2004.04136) + a blended random convolution (after arXiv:1910.05396).

A random kernel K changes colour and texture but not shape, so shape is what the encoder learns.
Training starts as plain CURL (α = 1), then α falls linearly. Acting never uses K.

    blend     z = encoder(α·x + (1 − α)·(K ∗ x)), for a random crop x of the observation
    critic    Q(z, a) fits y = r + γ·(Q̄(z̄′, a′) − T·log π(a′|z̄′)); a bar marks a target network
    InfoNCE   −log softmax(zᵀ W k̄), with the key k̄ from another crop
    actor     T·log π(a|z) − Q(z, a), with a learned temperature T

    uv run sac_curl_randconv.py --alpha-end 0.2
"""

import json
import os
import shlex
import sys
import time
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from importlib import import_module, metadata
from itertools import chain, count, cycle, islice, product
from pathlib import Path
from typing import Any, Literal, NoReturn

import av
import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import scipy.ndimage  # noqa: F401  # dm_control imports it; this way the workers share one copy
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Mode = Literal["train", "color_easy", "color_hard", "video_easy", "video_hard"]


@dataclass
class Args:
    env_id: str = "walker-walk"  # dm_control task, as domain-task
    preset: Literal["laptop", "paper"] = "laptop"  # set of defaults; an explicit flag wins
    seed: int = 1  # seed of all randomness
    total_timesteps: int = 160_000  # agent steps, summed over the environments
    num_envs: int = 8  # parallel environments; one update follows each step of all of them
    device: str = "cuda" if torch.cuda.is_available() else "cpu"  # torch device
    compile: bool = False  # compile the update with torch.compile
    run_dir: Path | None = None  # output directory (default: a new one in runs/)
    resume: bool = False  # start, continue or print the run in --run-dir
    checkpoint_every: int = 100_000  # agent steps between checkpoints, besides one per minute
    track: bool = False  # log to Weights & Biases

    alpha_start: float = 1.0  # weight of the original image in the blend, at the start
    alpha_end: float = 0.2  # that weight at the end; 1 is plain CURL
    alpha_warmup: float = 0.2  # fraction of training spent at --alpha-start
    kernel_scale: float = 0.5  # distance between the random kernel's taps, in pixels
    clean_weight: float = 0.0  # weight of the clean view in the critic's loss
    curl_weight: float = 1.0  # weight of the InfoNCE loss

    learning_rate: float = 5e-3  # learning rate of the networks
    anneal_share: float = 0.4  # final fraction of training with linear learning rate decay
    muon: bool = True  # train the encoder and the critics' middle layer with Muon, not Adam
    temperature: float = 0.02  # initial weight T of the entropy bonus
    temperature_lr: float = 3e-3  # learning rate of log T
    gamma: float = 0.95  # discount per agent step
    n_step: int = 2  # rewards summed before bootstrapping
    log_std_range: tuple[float, float] = (-5, 1)  # bounds of the policy's log standard deviation
    min_weight: float = 0.0  # weight of the twin critics' minimum; the rest is on their mean
    tau: float = 0.1  # update rate of the target critic
    policy_frequency: int = 1  # critic updates per update of the actor and the targets
    batch_size: int = 64  # transitions per update
    buffer_size: int = 30_000  # capacity of the replay buffer, in agent steps
    learning_starts: int = 2000  # agent steps of random actions

    action_repeat: int = 4  # simulator steps per agent step
    previous_action: bool = True  # append the previous action to the encoder's features
    frame_count: int = 2  # frames in an observation
    image_size: int = 32  # side of a frame, in pixels
    crop_size: int = 31  # side of the encoder's input; follows --image-size unless it is given
    fast_render: bool = True  # render without shadows and reflections, and with coarser meshes
    strides: tuple[int, ...] = (2, 2, 1)  # one 3x3 convolution per stride
    hidden_size: int = 128  # width of the actor and the critics
    layer_norm: bool = True  # normalise the encoder's input and the hidden layers

    eval_every: int = 16_000  # agent steps between evaluations
    eval_episodes: int = 8  # episodes per mode
    eval_modes: tuple[Mode, ...] = ("train", "color_hard", "video_easy")  # scenes to evaluate in
    video_dir: Path | None = None  # background clips of the video modes (default: generated)
    capture_video: bool = False  # record the final agent in each mode
    evaluate: Path | None = None  # evaluate this finished run instead of training


TASK_FLAGS = {"cartpole": "--action-repeat 8", "finger": "--action-repeat 2"}  # by domain
PAPER_FLAGS = """--total-timesteps 500000 --num-envs 1 --learning-starts 1000 --buffer-size 100000
    --learning-rate 1e-3 --anneal-share 0 --no-muon --temperature 0.1 --temperature-lr 1e-4
    --gamma 0.99 --n-step 1 --log-std-range -10 2 --min-weight 1 --tau 0.01 --policy-frequency 2
    --batch-size 128 --no-previous-action --frame-count 3 --no-fast-render --strides 2 1 1 1
    --hidden-size 1024 --no-layer-norm --image-size 100 --crop-size 84 --kernel-scale 1"""
RUNTIME_FLAGS = "device", "compile", "resume", "checkpoint_every", "track", "capture_video"
FEATURE_SIZE = 50
SCRIPT, SOURCE = Path(__file__), Path(__file__).read_bytes()  # it may be edited while it runs
os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")  # EGL is headless
os.environ.update(LP_NUM_THREADS="0", DISABLE_RENDER_THREAD_OFFLOADING="1")  # one thread per env


def random_crop(obs: Tensor, size: int) -> Tensor:
    """(B, H, W, C) → (B, size, size, C), with one window per sample for all of its frames."""
    windows = obs.unfold(1, size, 1).unfold(2, size, 1).movedim(3, -1)  # (B, top, left, H, W, C)
    top, left = torch.randint(windows.shape[1], (2, len(obs)), device=obs.device)
    return windows[torch.arange(len(obs), device=obs.device), top, left]


def augment(obs: Tensor, alpha: Tensor, args: Args) -> Tensor:
    """The blend α·obs + (1 − α)·(K ∗ obs), for pixels in [0, 255] shaped (B, H, W, 3·frames)."""
    if args.alpha_start == args.alpha_end == 1:
        return obs
    eye = partial(torch.eye, device=obs.device)
    kernels = (2 / 54) ** 0.5 * torch.randn(len(obs), 3, 3, 3, 3, device=obs.device)  # Xavier
    taps = eye(3)[1].lerp(eye(3), args.kernel_scale)  # moves the outer taps towards the centre
    weight = torch.kron(eye(args.frame_count)[..., None, None], taps.T @ kernels @ taps)
    x = (obs - 127.5).permute(1, 2, 0, 3).flatten(2)[None].movedim(3, 1)  # one group per sample
    x = F.conv2d(F.pad(x, [1] * 4, mode="replicate"), weight.flatten(0, 1), groups=len(obs))
    return obs.float().lerp(x[0].unflatten(0, (len(obs), -1)).movedim(1, 3) + 127.5, 1 - alpha)


def make_mlp(input_size: int, output_size: int, args: Args) -> nn.Sequential:
    width, norm = args.hidden_size, nn.LayerNorm if args.layer_norm else nn.Identity
    hidden = [(nn.Linear(size, width), norm(width), nn.ReLU()) for size in (input_size, width)]
    return nn.Sequential(*chain(*hidden), nn.Linear(width, output_size))


class Encoder(nn.Module):
    def __init__(self, size: int, args: Args) -> None:
        super().__init__()
        self.args, self.convs, channels = args, nn.Sequential(), 3 * args.frame_count
        for stride in args.strides:
            self.convs.extend([nn.Conv2d(channels, 32, 3, stride), nn.ReLU(inplace=True)])
            channels, size = 32, (size - 3) // stride + 1
        self.convs[1] = nn.LeakyReLU(-1 if args.layer_norm else 0)  # |x|: an edge has either sign
        self.head = nn.Sequential(nn.Linear(32 * size**2, FEATURE_SIZE), nn.LayerNorm(FEATURE_SIZE))

    def forward(self, obs: Tensor, previous_action: Tensor) -> Tensor:
        x, self.last_input = obs / 255, obs  # TensorBoard shows last_input
        if self.args.layer_norm:
            mean = x.mean(1, keepdim=True).mean(2, keepdim=True)  # of each channel
            x = F.layer_norm(x - mean.repeat(1, 1, x.shape[2], 1), x.shape[1:])  # repeat is faster
        z = self.head(self.convs(x.movedim(3, 1)).movedim(1, 3).flatten(1))  # stays channels-last
        return torch.cat([z, previous_action], -1) if self.args.previous_action else z


class Muon(torch.optim.Optimizer):  # orthogonalised momentum; torch's own accepts no convolutions
    def step(self, closure: Any = None) -> Any:
        for param in self.param_groups[0]["params"]:
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
            direction = param.grad.lerp(momentum.lerp_(param.grad, 0.05), 0.95)  # Nesterov
            x = direction.flatten(1) / (direction.norm() + 1e-7)
            for _ in range(4):  # the Newton–Schulz iteration moves all singular values towards 1
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            param.data -= 0.4 * max(x.shape) ** 0.5 * self.param_groups[0]["lr"] * x.view_as(param)


class Agent(nn.Module):
    def __init__(self, action_size: int, args: Args) -> None:
        super().__init__()
        self.args, self.action_size = args, action_size
        z_size = FEATURE_SIZE + action_size * args.previous_action
        self.encoder = encoder = Encoder(args.crop_size, args)
        self.actor = make_mlp(z_size, 2 * action_size, args)
        self.critics = nn.ModuleList(make_mlp(z_size + action_size, 1, args) for _ in range(2))
        for weight in (param for param in self.parameters() if param.dim() > 1):
            nn.init.orthogonal_(weight)
        self.target_encoder, self.target_critics = deepcopy([self.encoder, self.critics])
        self.W = nn.Parameter(0.05 * torch.eye(FEATURE_SIZE))
        self.log_temperature = nn.Parameter(torch.tensor(args.temperature).log())
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        adam = partial(torch.optim.Adam, lr=args.learning_rate, fused=True)
        layers = [*encoder.convs[::2], encoder.head[0], *(q[3] for q in list[Any](self.critics))]
        muon = Muon([{"params": [layer.weight for layer in layers if args.muon]}], adam.keywords)
        params = [*encoder.parameters(), *self.critics.parameters(), self.W]
        others = [param for param in params if param not in set(muon.param_groups[0]["params"])]
        temperature = adam([self.log_temperature], lr=args.temperature_lr, betas=(0.5, 0.999))
        self.optimizers = [muon, adam(others), adam(self.actor.parameters()), temperature]

    def sample_action(self, z: Tensor, explore: bool = True) -> tuple[Tensor, Tensor]:
        """An action from a tanh-squashed Gaussian, and its log-probability."""
        (mean, raw_log_std), (low, high) = self.actor(z).chunk(2, -1), self.args.log_std_range
        std = (low + (high - low) * (raw_log_std.tanh() + 1) / 2).exp()
        gaussian = torch.distributions.Normal(mean, std, validate_args=False)
        u = gaussian.rsample() if explore else mean
        log_jacobian = 2 * (np.log(2) - u - F.softplus(-2 * u))  # log(1 − tanh²u)
        return u.tanh(), (gaussian.log_prob(u) - log_jacobian).sum(-1)

    @torch.no_grad()
    def select_action(self, obs: np.ndarray, previous: np.ndarray, explore: bool) -> np.ndarray:
        x, action = (torch.tensor(a, device=self.args.device).float() for a in (obs, previous))
        start, size = (self.args.image_size - self.args.crop_size) // 2, self.args.crop_size
        x = x.movedim(1, 3).flatten(3)[:, start : start + size, start : start + size]
        return self.sample_action(self.encoder(x, action), explore)[0].cpu().numpy()

    def compute_q(self, critics: Any, z: Tensor, action: Tensor) -> Tensor:
        q1, q2 = (critic(torch.cat([z, action], -1))[:, 0] for critic in critics)
        return torch.lerp((q1 + q2) / 2, torch.minimum(q1, q2), self.args.min_weight)

    def compute_qf_loss(self, z: Tensor, action: Tensor, y: Tensor) -> Any:
        return sum(F.mse_loss(q(torch.cat([z, action], -1))[:, 0], y) for q in self.critics)

    def update(self, batch: tuple[Tensor, ...], progress: Tensor, update_actor: bool) -> Any:
        obs, previous_action, action, reward, discount, next_obs, last_action = batch
        args, temperature = self.args, self.log_temperature.detach().exp()
        crop = partial(random_crop, size=args.crop_size)
        with torch.no_grad():
            next_z = self.target_encoder(crop(next_obs), last_action)
            next_action, log_prob = self.sample_action(next_z)
            next_q = self.compute_q(self.target_critics, next_z, next_action)
            y = reward + discount * (next_q - temperature * log_prob)
            key = self.target_encoder(crop(obs), previous_action)[:, :FEATURE_SIZE]
        obs, ramp = crop(obs), (progress - args.alpha_warmup) / (1 - args.alpha_warmup)
        alpha = args.alpha_start + ramp.clamp(0, 1) * (args.alpha_end - args.alpha_start)
        z = self.encoder(augment(obs, alpha, args), previous_action)
        qf_loss = self.compute_qf_loss(z, action, y)
        logits = z[:, :FEATURE_SIZE] @ self.W @ key.T  # each query's own key is on the diagonal
        curl_loss = -args.curl_weight * logits.log_softmax(1).diagonal().mean()
        if args.clean_weight:
            z = self.encoder(obs, previous_action)
            qf_loss = qf_loss.lerp(self.compute_qf_loss(z, action, y), args.clean_weight)
        self.step_optimizers(self.optimizers[:2], qf_loss + curl_loss, progress)
        metrics = {"losses/qf_loss": qf_loss, "losses/curl_loss": curl_loss, "charts/alpha": alpha}
        if update_actor:
            action, log_prob = self.sample_action(z.detach())
            q, entropy = self.compute_q(self.critics, z.detach(), action).mean(), -log_prob.mean()
            actor_loss = -q - temperature * entropy
            temperature_loss = self.log_temperature.exp() * (entropy.detach() + self.action_size)
            self.step_optimizers(self.optimizers[2:], actor_loss + temperature_loss, progress)
            soft_update(self.target_critics, self.critics, args.tau)
            soft_update(self.target_encoder, self.encoder, 0.05)
            metrics |= {"losses/actor_loss": actor_loss, "charts/q": q, "charts/entropy": entropy}
        return metrics | {"charts/temperature": temperature}

    @torch.compiler.disable  # also imports triton, which crashes if it is loaded after OpenGL
    def step_optimizers(self, optimizers: list[Any], loss: Tensor, progress: Tensor) -> None:
        loss.backward(inputs=[p for each in optimizers for p in each.param_groups[0]["params"]])
        decay = min(1, float((1 - progress) / self.args.anneal_share))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = decay * optimizer.defaults["lr"]
            optimizer.step()
            optimizer.zero_grad()


def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    for target_param, param in zip(target.parameters(), online.parameters(), strict=True):
        target_param.data.lerp_(param.data, tau)


class ReplayBuffer(nn.Module):  # a ring of steps: an action, and the reward and frame that followed
    def __init__(self, action_size: int, args: Args) -> None:
        super().__init__()
        self.args, self.position = args, nn.Buffer(torch.tensor(0))
        zeros = partial(torch.zeros, args.buffer_size, device=args.device)
        self.frame = nn.Buffer(zeros(args.image_size, args.image_size, 3, dtype=torch.uint8))
        self.action, self.reward = nn.Buffer(zeros(action_size)), nn.Buffer(zeros())
        self.terminated, self.age = nn.Buffer(zeros()), nn.Buffer(zeros(dtype=torch.int64))

    def add(self, obs: np.ndarray, **columns: np.ndarray) -> None:
        """age counts the steps since the reset. A step of age 0 is never sampled."""
        rows = (self.position + torch.arange(len(obs) * (1 + obs.shape[1]))) % len(self.age)
        for name, value in (columns | {"frame": obs[:, -1]}).items():
            getattr(self, name)[rows[: len(obs)]] = torch.tensor(value).to(getattr(self, name))
        self.age[rows[len(obs) :]] = 0  # the oldest steps have lost the frames before them
        self.position.add_(len(obs))

    def sample(self) -> tuple[Tensor, ...]:
        first = torch.multinomial(self.age.sign().float(), self.args.batch_size, replacement=True)

        def read(column: Tensor, offset: Any) -> Tensor:
            return column.index_select(0, (first + offset * self.args.num_envs) % len(column))

        def read_state(offset: Any) -> tuple[Tensor, Tensor]:
            lags = [(read(self.age, 0) + offset).clamp(max=i) for i in range(self.args.frame_count)]
            planes = chain(*(read(self.frame, offset - lag).unbind(3) for lag in reversed(lags)))
            return torch.stack([*planes], 3), read(self.action, offset)

        reward, length = read(self.reward, 0), torch.ones_like(first)
        for i in range(1, self.args.n_step):  # up to n steps, within the episode
            length += (length == i) & (read(self.age, i) > 0)
            reward += (length > i) * self.args.gamma**i * read(self.reward, i)
        discount = self.args.gamma**length * (1 - read(self.terminated, length - 1))
        return *read_state(-1), read(self.action, 0), reward, discount, *read_state(length - 1)


def make_env(args: Args) -> gym.Env:
    env: gym.Env = DMControlEnv(args)  # or any with (image_size, image_size, 3) uint8 observations
    env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return gym.wrappers.FrameStackObservation(env, args.frame_count)


class DMControlEnv(gym.Env):  # the options of reset choose the mode and its clips
    def __init__(self, args: Args) -> None:
        try:
            from dm_control import mujoco, suite
            from OpenGL import GL
        except (ImportError, AttributeError) as error:
            sys.exit(f"error: {error}. OpenGL needs: apt install libegl1 libgl1 libgl1-mesa-dri")
        require(tuple(args.env_id.split("-")) in suite.ALL_TASKS, f"unknown --env-id {args.env_id}")
        self.args, self.mode, self.env = args, "train", suite.load(*args.env_id.split("-"))
        self.env._step_limit, model = 1000, self.env.physics.model.ptr  # lqr has no time limit
        if args.fast_render:
            model.vis.quality.numslices = model.vis.quality.numstacks = 8
            model.vis.quality.shadowsize = model.light_castshadow[:] = model.mat_reflectance[:] = 0
        camera_id = 2 if "quadruped" in args.env_id else 0
        self.get_camera = cache(lambda size: mujoco.Camera(self.env.physics, size, size, camera_id))
        with self.env.physics.contexts.gl.make_current() as gl:
            self.metadata = {"renderer": gl.call(GL.glGetString, GL.GL_RENDERER).decode()}
        self.textures = {name: model.texture(name).data.copy() for name in ("grid", "skybox")}
        bounds = np.where(model.actuator_ctrllimited, model.actuator_ctrlrange.T, [[-1], [1]])
        self.action_space = gym.spaces.Box(*bounds.astype(np.float32))
        self.observation_space = gym.spaces.Box(0, 255, (*[args.image_size] * 2, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.env.task.random.seed(self.np_random.integers(2**32))
        self.env.reset()
        if options or self.mode != "train":
            self.set_mode(**options or {"mode": "train", "clips": {}})
        self.frame = self.render(self.args.image_size)
        return self.frame, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        steps: list[Any] = []
        try:
            while len(steps) < self.args.action_repeat and not (steps and steps[-1].last()):
                steps.append(self.env.step(action))
        except RuntimeError:  # PhysicsError
            return self.frame, 0, False, True, {"diverged_episodes": 1}
        self.frame, terminated = self.render(self.args.image_size), steps[-1].discount == 0
        reward, truncated = sum(step.reward for step in steps), steps[-1].last() and not terminated
        return self.frame, reward, terminated, truncated, {"simulator_steps": len(steps)}

    def render(self, size: int = 256) -> Any:
        frame = self.get_camera(size).render().copy()
        if self.mode.startswith("video"):  # the sky is white, and black when it is switched off
            foreground = self.get_camera(size).render(render_flag_overrides={"skybox": False})
            video = torch.from_numpy(next(self.video).copy()).permute(2, 0, 1)[None]
            video = F.interpolate(video, size, mode="bilinear")[0].permute(1, 2, 0) / 255
            frame = np.uint8((foreground + (frame - foreground) * video.numpy()).round())
        return frame

    def set_mode(self, mode: str, clips: dict[str, list[Path]]) -> None:
        self.mode, physics, level = mode, self.env.physics, np.arange(256)[:, None]
        clip = [*clips.values()][self.np_random_seed % 1000 % len(clips)] if clips else None
        self.video = read_frames(cycle(clip)) if clip else generate_frames(self.np_random)
        std = {"train": 0, "color_easy": 0.1, "color_hard": 0.2, "video_easy": 0, "video_hard": 0}
        default = np.array([[0.1, 0.2, 0.3], [0.7, 0.5, 0.3], [0.4, 0.6, 0.8]])
        floor, body, sky = self.np_random.normal(default, std[mode]).clip(0, 1)
        physics.named.model.mat_rgba["self", :3] = body
        physics.named.model.mat_rgba["grid", 3] = mode != "video_hard"  # hides the floor
        sky = level * sky / default[2] + 255 * mode.startswith("video")
        for name, palette in ("grid", level + 255 * (floor - default[0])), ("skybox", sky):
            texture, upload = physics.model.texture(name), import_module("mujoco").mjr_uploadTexture
            texture.data[:] = np.uint8(palette.round().clip(0, 255))[self.textures[name], range(3)]
            with physics.contexts.gl.make_current() as gl:
                gl.call(upload, physics.model.ptr, physics.contexts.mujoco.ptr, texture.id)


def generate_frames(rng: np.random.Generator) -> Any:  # a pan across coloured fractal noise
    grids = (torch.tensor(rng.normal(0, n**-0.35, (1, 3, n, n))) for n in (2, 4, 8, 16, 32, 64))
    noise = np.sum([F.interpolate(grid, 256, mode="bilinear")[0].numpy() for grid in grids], 0)
    colors = rng.uniform(0.1, 0.4) * rng.normal([[1], [0], [0]], 0.3, (3, 3))  # mostly luminance
    image = np.uint8(255 * (rng.uniform(0.05, 0.6, 3) + noise.T @ colors).clip(0, 1))
    return (np.roll(image, shift, axis=1) for shift in count())


def read_frames(paths: Any) -> Any:
    for path in paths:
        with av.open(path) as container:  # FFmpeg's tty format would play a text file
            for frame in container.decode(video=0) if container.format.name != "tty" else ():
                yield np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)


def find_clips(directory: Path, max_count: int, min_length: int = 2) -> dict[str, list[Path]]:
    """Name → files of a clip, which is a video or a directory of JPEG or PNG frames."""
    clips: dict[str, list[Path]] = {}
    for path in sorted([directory, *directory.rglob("[!.]*")]):
        images = sorted(path.glob("[!.]*.[jpJP][pnPN]*[gG]"), key=lambda p: (len(p.name), p))
        frames = islice(read_frames(images or filter(Path.is_file, [path])), 1001)
        try:
            if len(clips) < max_count and sum(1 for _ in frames) >= min_length:
                clips[path.relative_to(directory).as_posix()] = images or [path]
        except (av.FFmpegError, IndexError):
            print(f"Skipped undecodable {str(path)!a}")
    require(clips, f"{directory} holds no readable clip or image")
    return clips


def evaluate(agent: Agent, envs: Any, clips: Any, video_dir: Path | None = None) -> dict[str, Any]:
    """Mode → episode returns. Runs with equal seeds get equal states, colours and clips."""
    args, scores = agent.args, dict[str, Any]()
    for mode, index in product(args.eval_modes, range(0, args.eval_episodes, envs.num_envs)):
        train_obs, frames = envs.reset(seed=1000 * args.seed + index)[0], list[Any]()
        obs, _ = envs.reset(seed=1000 * args.seed + index, options={"mode": mode, "clips": clips})
        if mode != "train" and np.array_equal(obs, train_obs):
            tqdm.write(f"No score for {mode}: it changes no pixel of {args.env_id}")
            continue
        action, returns, done = np.zeros(envs.action_space.shape), 0, np.zeros(len(obs), bool)
        while not done.all():
            action = agent.select_action(obs, action, explore=False)
            obs, reward, terminated, truncated, _ = envs.step(action)
            returns, done = returns + reward * ~done, done | terminated | truncated
            frames += envs.render() if video_dir else []
        scores[mode] = [*scores.get(mode, []), *np.array(returns).tolist()][: args.eval_episodes]
        if video_dir:
            video_dir.mkdir(exist_ok=True)
            iio.imwrite(video_dir / f"{mode}.mp4", frames, plugin="pyav", codec="libx264", fps=25)
    return scores


def train(agent: Agent, envs: Any, clips: Any, run_dir: Path) -> dict[str, Any]:
    args, buffer = agent.args, ReplayBuffer(agent.action_size, agent.args)
    update = torch.compile(agent.update) if args.compile else agent.update
    components: Any = [agent, buffer, *agent.optimizers]
    log: Any = {"agent_steps": 0, "updates": 0, "train_seconds": 0, "curves": {}}
    if (checkpoint := run_dir / "checkpoint.pt").exists():
        log, *states = torch.load(checkpoint, args.device)
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)
    step, saved_at, metrics = log["agent_steps"], time.time(), dict[str, Any]()
    print(f"Starting at step {step}. To watch: tensorboard --logdir {run_dir}", flush=True)
    writer = SummaryWriter(run_dir, purge_step=step + 1)
    writer.add_text("hyperparameters", str(args))
    progress_bar = tqdm(total=args.total_timesteps, initial=step, unit="step", ascii=True)

    # Each round starts from a seeded reset, so a checkpoint needs no simulator or RNG state.
    while step < args.total_timesteps:
        first_step, start_time, returns, age = step, time.perf_counter(), 0, np.zeros(args.num_envs)
        seed = int(np.random.SeedSequence([args.seed, step]).generate_state(1)[0])
        torch.manual_seed(seed)
        (obs, _), action = envs.reset(seed=seed), np.zeros(envs.action_space.shape)
        done = finished = np.zeros(args.num_envs, bool)
        buffer.add(obs, action=action, age=age)
        while not finished.all() and step < args.total_timesteps:
            action = agent.select_action(obs, action, explore=True)
            if step <= args.learning_starts:
                action = 2 * torch.rand(action.shape).numpy() - 1
            envs.step_async(action)  # the simulators run during the update
            if step > args.learning_starts:
                log["updates"] += 1
                batch, progress = buffer.sample(), torch.tensor(step / args.total_timesteps)
                metrics |= update(batch, progress, log["updates"] % args.policy_frequency == 0)
            obs, reward, terminated, truncated, info = envs.step_wait()
            action[done], age = 0, (age + 1) * ~done  # an environment that was done has only reset
            buffer.add(obs, action=action, reward=reward, terminated=terminated, age=age)
            for name in sorted(info.keys() & {"simulator_steps", "diverged_episodes"}):
                log[name] = log.get(name, 0) + int(sum(info[name]))
            step, done = step + int(sum(~done)), terminated | truncated
            returns, finished = returns + reward * ~finished, finished | done
            progress_bar.update(step - progress_bar.n)
        finite = all(param.isfinite().all() for param in agent.parameters())
        require(finite, "training diverged to NaN or infinity; try a lower --learning-rate")
        log["train_seconds"] += time.perf_counter() - start_time
        log["agent_steps"] = step

        images = agent.encoder.last_input[:16, ..., -3:].clamp(0, 255).byte()
        writer.add_images("encoder_input", images, step, dataformats="NHWC")
        curves = {"charts/episodic_return": np.mean(returns)} if finished.all() else {}
        if step >= args.total_timesteps or step % args.eval_every < step - first_step:
            log["scores"] = evaluate(agent, envs, clips)
            curves |= {f"eval/{mode}": np.mean(row) for mode, row in log["scores"].items()}
        for tag, value in curves.items():
            log["curves"].setdefault(tag, []).append([step, log["train_seconds"], float(value)])
        for tag, value in (metrics | curves | {"charts/SPS": step / log["train_seconds"]}).items():
            writer.add_scalar(tag, value, step)
        progress_bar.set_postfix(episodic_return=round(np.mean(returns)))
        writer.flush()
        if time.time() > saved_at + 60 or step % args.checkpoint_every < step - first_step:
            save(checkpoint, [log, *(component.state_dict() for component in components)])
            saved_at = time.time()
    return log


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


def save(path: Path, content: Any) -> None:
    write = torch.save if path.suffix == ".pt" else lambda x, file: file.write_text(json.dumps(x))
    write(content, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def reject_run(run_dir: Path, reason: str) -> NoReturn:
    script = max(map(str, run_dir.glob("*.py")), key=os.path.getsize, default="SCRIPT")
    sys.exit(f"error: {reason}. Use the run's script: python {shlex.join([script, *sys.argv[1:]])}")


def load_agent(run_dir: Path, device: str = "cpu") -> Agent:
    """The trained agent of a finished run. Its settings are in agent.args."""
    stored = torch.load(Path(run_dir, "weights.pt"), device)
    try:
        settings = {k: v for k, v in stored["args"].items() if k not in RUNTIME_FLAGS}
        agent = Agent(stored["action_size"], Args(**settings, device=device))
        agent.load_state_dict(stored["agent"])
    except (KeyError, TypeError, RuntimeError):
        reject_run(Path(run_dir), "state_dict mismatch")
    return agent


def parse_args(argv: list[str]) -> Args:
    """An explicit flag wins over the preset, or over the settings of the run to evaluate."""
    args = tyro.cli(Args, args=[word for word in argv if word not in ("-h", "--help")])
    flags = TASK_FLAGS.get(args.env_id.split("-")[0], "").split()
    default = tyro.cli(Args, args=flags + (PAPER_FLAGS.split() if args.preset == "paper" else []))
    default = load_agent(args.evaluate).args if args.evaluate else default
    args = tyro.cli(Args, args=argv, default=default)
    if not any(word.startswith("--crop") for word in argv):
        args.crop_size = args.image_size * default.crop_size // default.image_size
    for low, high, names in [
        (0, 1, "anneal_share temperature_lr gamma min_weight tau"),
        (1e-12, 1, "learning_rate temperature"),
        (0, 2**32, "seed learning_starts curl_weight"),
        (1, 2**32, "checkpoint_every eval_every batch_size hidden_size policy_frequency"),
        (1, 1000, "num_envs n_step action_repeat frame_count image_size eval_episodes"),
        (args.learning_starts + 2 * args.num_envs, 2**32, "total_timesteps"),
        (args.num_envs * (args.frame_count + 3), 2**32, "buffer_size"),
        (1, args.image_size, "crop_size"),
        (0, 1, "alpha_start alpha_end alpha_warmup kernel_scale clean_weight"),
    ]:
        for name in names.split():
            flag, value = "--" + name.replace("_", "-"), getattr(args, name)
            require(low <= value <= high, f"{flag} must be from {low} to {high}, not {value}")
    return args


def main(argv: list[str]) -> None:
    args = parse_args(argv)
    name = f"{args.env_id}__{SCRIPT.stem}__{args.seed}__{time.time_ns() // 1000}"
    run_dir = args.run_dir or Path("evaluations" if args.evaluate else "runs", name)
    settings = {k: v for k, v in vars(args).items() if not isinstance(v, Path | None)}
    run = {"format": 1, "script": SCRIPT.name, "script_sha256": sha256(SOURCE).hexdigest()}
    packages = "torch", "numpy", "gymnasium", "dm_control", "mujoco"
    versions = {"python": sys.version.split()[0]} | {p: metadata.version(p) for p in packages}
    run |= {"env_id": args.env_id, "seed": args.seed, "args": settings, "versions": versions}
    exists = any(path.suffix in (".py", ".pt", ".json") for path in run_dir.glob("*"))
    require(args.run_dir or not args.resume, "--resume needs --run-dir")
    require(not exists or (args.resume and not args.evaluate), f"{run_dir} already holds a run")
    if exists or args.evaluate:
        stored = json.loads(((args.evaluate or run_dir) / "settings.json").read_bytes())
        if exists and stored.get("script_sha256") != run["script_sha256"]:
            reject_run(run_dir, "the code differs")
        for key, value in stored["args"].items():
            exempt = key.startswith(("eval", *RUNTIME_FLAGS))
            require(exempt or np.array_equal(value, settings[key]), f"the run has {key}={value}")

    torch.manual_seed(args.seed)
    torch.set_num_threads(max(1, torch.get_num_threads() + 1 - args.num_envs))  # the spare cores
    torch.empty(8_000_000)  # after this is freed, glibc reuses smaller blocks without page faults
    clips = find_clips(args.video_dir, args.eval_episodes) if args.video_dir else {}
    digest = sha256(b"".join(map(Path.read_bytes, chain(*clips.values())))).hexdigest()
    video = {"video_source": list(clips) or "generated", "video_sha256": digest if clips else None}
    context = "forkserver" if sys.platform == "linux" else None  # OpenGL does not survive a fork
    envs = gym.vector.AsyncVectorEnv([partial(make_env, args)] * args.num_envs, context=context)
    print(f"{args.env_id} on {args.device}, rendered by {envs.metadata.get('renderer')}")
    agent = Agent(size := gym.spaces.flatdim(envs.single_action_space), args)
    run_dir.mkdir(parents=True, exist_ok=True)
    if not args.evaluate and not (run_dir / "results.json").exists():
        save(run_dir / "settings.json", run)
        (run_dir / SCRIPT.name).write_bytes(SOURCE)
        if args.track:
            import_module("wandb").init(name=run_dir.name, config=settings, sync_tensorboard=True)
        log = train(agent, envs, clips, run_dir)
        save(run_dir / "weights.pt", run | {"agent": agent.state_dict(), "action_size": size})
        save(run_dir / "results.json", run | log | video)
    (run_dir / "checkpoint.pt").unlink(missing_ok=True)
    agent.load_state_dict(load_agent(args.evaluate or run_dir).state_dict())
    results = json.loads(((args.evaluate or run_dir) / "results.json").read_bytes())
    if args.evaluate:
        results |= video | {"args": settings, "scores": evaluate(agent, envs, clips)}
        save(run_dir / "results.json", results)
    for mode, returns in results["scores"].items():
        print(f"{mode:<12}{np.mean(returns):>6.0f} over {len(returns)} episodes")
    print("backgrounds:", results["video_source"])
    if args.capture_video:
        args.eval_episodes = 1
        evaluate(agent, gym.vector.SyncVectorEnv(envs.env_fns[:1]), clips, run_dir / "videos")


if __name__ == "__main__":
    main(sys.argv[1:])
