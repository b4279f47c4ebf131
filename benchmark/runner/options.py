"""The command-line options of run and evaluate."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional, UseAppendAction

from ..common import require

MINIMA = {"jobs": 1, "threads": 1, "cores": 1, "memory": 1, "gpus": 0, "runs_per_gpu": 1, "time": 2}


@dataclass(kw_only=True)
class ExecutionOptions:
    video_dir: Path | None = None  # the clips of the scripts that take them
    dry_run: bool = False  # print the commands of the unfinished runs, and start none
    jobs: int | None = None  # the most runs at one time; by default as many as fit
    threads: int = 1  # compute threads of each run
    cores: int | None = None  # cores reserved for each run; by default its threads and workers
    memory: int | None = None  # GB reserved for each run; by default an estimate
    gpus: int | None = None  # GPUs to share (default all); with --slurm, per run (default 0)
    runs_per_gpu: int = 1  # runs at one time on each local GPU
    slurm: bool = False  # submit the runs to Slurm as job arrays
    partition: str | None = None  # the Slurm partition
    account: str | None = None  # the Slurm account
    time: int = 240  # the time limit of a Slurm job in minutes; a longer run is requeued

    def validate(self, directory: Path) -> None:
        for name, minimum in MINIMA.items():
            value, flag = getattr(self, name), name.replace("_", "-")
            require(value is None or value >= minimum, f"--{flag} must be at least {minimum}")
        for name in ("partition", "account", "time"):
            is_default = getattr(self, name) == getattr(ExecutionOptions, name)
            require(self.slurm or is_default, f"--{name} needs --slurm")
        if self.slurm and not self.dry_run:
            require(shutil.which("sbatch"), "--slurm needs Slurm, and sbatch is not on the PATH")
            special = set(str(directory.absolute())) & set("%\\\n")
            require(not special, f"Slurm does not accept {special} in the path {directory}")


@dataclass
class RunOptions(ExecutionOptions):
    """Run a suite and report on it. Called again, it runs only what has not finished.

    Any other flag, such as --preset paper, goes to each script that has it.
    """

    suite: Positional[str]  # smoke, classic, ablation, generalization, all, or a TOML file
    out: Path = Path("results")  # the directory for the runs and the report
    script: UseAppendAction[list[Path]] = field(default_factory=list)  # a fork to add; repeatable
    sweep: UseAppendAction[list[str]] = field(default_factory=list)  # NAME=A,B,C; repeat for a grid
    methods: list[str] = field(default_factory=list)  # run only these methods
    tasks: list[str] = field(default_factory=list)  # run only these tasks
    seeds: list[int] = field(default_factory=list)  # run these seeds instead of the suite's
    baseline: str | None = None  # the method that the report compares with


@dataclass
class EvaluateOptions(ExecutionOptions):
    """Score the finished runs in a directory again, each with its own copy of its script."""

    directory: Positional[Path]  # the --out of the run command, or any directory of runs
    eval_modes: list[str] = field(default_factory=list)  # the modes to score
    eval_episodes: int | None = None  # episodes in each mode
    device: str | None = None  # the torch device
    tasks: list[str] = field(default_factory=list)  # evaluate only these tasks
