"""The speed command. Only this package imports the scripts."""

import importlib.util
from typing import Literal

from ..common import SCRIPTS, require, require_among
from . import classic, pixel


def speed(
    scripts: tuple[str, ...] = (),
    presets: tuple[Literal["laptop", "paper"], ...] = ("laptop", "paper"),
    seconds: float = 15,
    replay_scale: float = 1,
    flags: str = "",
    seeds: int = 10,
) -> None:
    """Time the scripts beside Stable-Baselines3.

    Pixel scripts: agent steps per second and peak memory. a2c, dqn and sac_state: time to solve.

    Args:
        scripts: the scripts to measure, such as sac_rad dqn (default: all)
        presets: the presets of the pixel scripts to measure
        seconds: about how long each pixel script trains, on two cores
        replay_scale: the size of the replay buffer, as a multiple of the default
        flags: flags for the pixel scripts that have them, such as --flags="--alpha-end 1"
        seeds: the number of seeds, from 101 up, for the time to solve
    """
    require(0 < seconds <= 3600, "--seconds goes up to 3600")
    require(0.001 <= replay_scale <= 1000, "--replay-scale goes from 0.001 to 1000")
    require(1 <= seeds <= 1000, "--seeds goes from 1 to 1000")
    pixel_names = sorted({path.stem for path in SCRIPTS.glob("sac*.py")} - classic.ZOO.keys())
    known = [*pixel_names, *classic.ZOO]
    names = [name.removesuffix(".py") for name in scripts] or known
    for name in names:
        require_among(name, known, "--scripts")
    with_sb3 = bool(importlib.util.find_spec("stable_baselines3"))

    if paths := [SCRIPTS / f"{name}.py" for name in names if name in pixel_names]:
        pixel.print_table(paths, presets, seconds, replay_scale, flags, with_sb3)
    if paths := [SCRIPTS / f"{name}.py" for name in names if name in classic.ZOO]:
        classic.print_table(paths, range(101, 101 + seeds), with_sb3)
    if not with_sb3:
        print("pip install stable-baselines3 to compare with Stable-Baselines3")
