"""Agent steps per second and peak memory of the pixel scripts, beside Stable-Baselines3."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import psutil
import torch

from ..common import require, require_among
from .isolation import import_script, run_isolated

ROW = "{:<24}{:<8}{:>9}{:>9}{:>9}"
UPDATES_PER_SECOND = {"laptop": 30, "paper": 1}  # roughly, on two cores; sets the length of a run


def measure_memory(process: psutil.Process) -> int:
    """Bytes in a process and its descendants. Linux's PSS counts a shared page once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in process, *process.children(recursive=True):
            total += getattr(info := each.memory_full_info(), "pss", info.rss)
    return total


def time_script(path: Path, argv: list[str], updates: int, scale: float) -> tuple[float, float]:
    """Agent steps per second and peak GB of a whole run. Its replay buffer is allocated at once."""
    args = import_script(path).parse_args(argv)
    steps = args.num_envs * (updates + 1)
    settings = f"--learning-starts 0 --total-timesteps {steps} --eval-modes train --eval-episodes 1"
    settings += f" --buffer-size {round(scale * args.buffer_size)} --run-dir run"
    command, peak = [sys.executable, str(path), *argv, *settings.split()], 0
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w+") as log:
        process = psutil.Popen(command, cwd=directory, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, measure_memory(process))
            time.sleep(2)
        log.seek(0)
        require(process.returncode == 0, f"{path.name} failed: {log.read()[-500:]}")
        results = json.loads(Path(directory, "run/results.json").read_bytes())
    return results["agent_steps"] / results["train_seconds"], peak / 1e9


def make_env(path: Path, settings: dict[str, Any]) -> gym.Env:
    module = import_script(path)
    return module.make_env(module.Args(**settings))


def time_sb3(path: Path, argv: list[str], updates: int) -> float:
    """SB3's SAC with the script's environments, encoder, widths, batch and updates per step."""
    from stable_baselines3 import SAC
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    module = import_script(path)
    args = module.parse_args([*argv, "--no-previous-action"])
    args.image_size = getattr(args, "crop_size", args.image_size)  # it has no crop

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space: gym.Space) -> None:
            super().__init__(space, module.FEATURE_SIZE)
            self.encoder = module.Encoder(args.image_size, args)

        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return self.encoder(obs.movedim(1, 3).flatten(3), None)

    policy = {
        "features_extractor_class": Extractor,
        "share_features_extractor": True,  # its fastest setting
        "net_arch": [args.hidden_size] * 2,
    }
    vector_class = SubprocVecEnv if args.num_envs > 1 else DummyVecEnv
    envs = vector_class([partial(make_env, path, vars(args))] * args.num_envs)
    with contextlib.closing(envs):
        model = SAC(
            "MlpPolicy",
            envs,
            buffer_size=10_000,
            learning_starts=0,
            batch_size=args.batch_size,
            target_update_interval=args.policy_frequency,
            policy_kwargs=policy,
            device=args.device,
        ).learn(args.num_envs)
        start = time.perf_counter()
        model.learn(args.num_envs * updates, reset_num_timesteps=False)
        return args.num_envs * updates / (time.perf_counter() - start)


def distribute_flags(flags: str, paths: list[Path]) -> dict[Path, list[str]]:
    """For each script, the arguments in flags that it accepts. One script must accept each."""
    argvs: dict[Path, list[str]] = {path: [] for path in paths}
    if not flags.strip():
        return argvs
    known = {path: {each.name for each in fields(import_script(path).Args)} for path in paths}
    for group in re.split(r"\s+(?=--)", flags.strip()):
        name = re.split("[ =]", group)[0].removeprefix("--").removeprefix("no-").replace("-", "_")
        require_among(name, set().union(*known.values()), "--flags:")
        for path in paths:
            argvs[path] += shlex.split(group) if name in known[path] else []
    return argvs


def print_table(
    paths: list[Path],
    presets: Iterable[str],
    seconds: float,
    replay_scale: float,
    flags: str,
    with_sb3: bool,
) -> None:
    argvs = distribute_flags(flags, paths)
    print(ROW.format("script", "preset", "steps/s", "peak GB", "vs SB3"), flush=True)
    for preset in presets:
        updates, sb3_rate = max(2, round(seconds * UPDATES_PER_SECOND[preset])), 0.0
        if with_sb3:
            argv = ["--preset", preset, *argvs[paths[0]]]
            sb3_rate = run_isolated(time_sb3, paths[0], argv, updates)
            print(ROW.format("Stable-Baselines3 SAC", preset, f"{sb3_rate:.2f}", "", "").rstrip())
        for path in paths:
            argv = ["--preset", preset, *argvs[path]]
            rate, peak = time_script(path, argv, updates, replay_scale)
            figures = f"{rate:.2f}", f"{peak:.2f}", f"{rate / sb3_rate:.1f}x" if with_sb3 else ""
            print(ROW.format(path.stem, preset, *figures).rstrip(), flush=True)
