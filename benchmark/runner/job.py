"""One job: it trains a run, or scores a trained one. It is the same locally and on Slurm."""

import contextlib
import os
import re
import shlex
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import archspec.cpu
import filelock

from ..common import make_printable, write_atomically
from ..identity import compute_digest, normalize_code
from ..storage import EVALUATIONS, MACHINE, RESULTS, Result, UnreadableError, read_json
from .process import run_process
from .resources import Resources
from .script import Script, Values

THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS")


def has_results(directory: Path) -> bool:
    with contextlib.suppress(UnreadableError):
        return bool(read_json(directory / RESULTS, Result))
    return False


class Evaluation(NamedTuple):
    identity: dict[str, str]  # the normalized evaluation settings
    settings: Values  # to pass with --evaluate


@dataclass(eq=False)
class Job:
    label: str
    script: Script
    run_dir: Path
    work_dir: Path
    resources: Resources
    evaluation: Evaluation
    training_arguments: list[str] | None = None  # None for a run that is only evaluated

    @property
    def evaluation_dir(self) -> Path:
        return self.run_dir / EVALUATIONS / compute_digest(self.evaluation.identity)

    @property
    def marker(self) -> Path:
        """Exists if the run's own results.json has this job's evaluation settings."""
        return self.run_dir / f"evaluation-{self.evaluation_dir.name}"

    @property
    def snapshot_dir(self) -> Path:
        """Holds the copy that is run, so that editing the script cannot change a queued run."""
        return self.work_dir / compute_digest({n: c.hex() for n, c in self.script.files.items()})

    def get_work_file(self, suffix: str) -> Path:
        unique = compute_digest(os.path.relpath(self.evaluation_dir, self.work_dir))
        return self.work_dir / f"{self.run_dir.name}.{unique[:6]}.{suffix}"

    def is_trained(self) -> bool:
        return self.training_arguments is None or has_results(self.run_dir)

    def is_scored(self) -> bool:
        """A run without any marker was copied into place, and is taken as it is."""
        if self.marker.exists() or has_results(self.evaluation_dir):
            return True
        return self.training_arguments is not None and not any(self.run_dir.glob("evaluation-*"))

    def is_finished(self) -> bool:
        return self.is_trained() and (self.is_scored() or not self.script.can_evaluate)

    def write_snapshot(self) -> None:
        self.work_dir.mkdir(exist_ok=True)
        self.script.copy_to(self.snapshot_dir)

    def find_script_copy(self) -> Path:
        """Prefer the run's own copy: a script refuses to resume after a comment was edited."""
        if self.training_arguments is None:
            return self.script.path
        code = normalize_code(self.script.files[name := self.script.path.name])
        copies = (p for p in self.run_dir.glob("*.py") if normalize_code(p.read_bytes()) == code)
        return next(copies, self.snapshot_dir / name)

    def build_command(self, script_path: Path) -> list[str]:
        if self.is_trained():
            arguments = self.script.format_arguments(self.evaluation.settings)
            paths = {"evaluate": [str(self.run_dir)], "run_dir": [str(self.evaluation_dir)]}
        else:
            arguments = self.training_arguments or []
            paths = {"run_dir": [str(self.run_dir)]}
            paths |= {"resume": ["True"]} if "resume" in self.script.flags else {}
        return [sys.executable, str(script_path), *arguments, *self.script.format_arguments(paths)]

    def execute(self, variables: dict[str, str], stop_event: threading.Event) -> None:
        """Run the script until it exits or `stop_event` is set, once the run's lock is free."""
        with (self.work_dir / f"{self.run_dir.name}.lock").open("a") as lock:
            while not filelock.lock_descriptor(lock.fileno(), blocking=False):
                if stop_event.wait(0.5):
                    return
            if stop_event.is_set() or self.is_finished():
                return
            is_training = not self.is_trained()
            target = self.run_dir if is_training else self.evaluation_dir
            can_resume = is_training and "resume" in self.script.flags
            if target.exists() and ((target / RESULTS).exists() or not can_resume):
                target.rename(self.get_work_file(f"broken-{time.time_ns()}"))
            imports = [self.snapshot_dir, self.script.path.parent, os.environ.get("PYTHONPATH")]
            env = os.environ | variables | dict.fromkeys(THREAD_LIMITS, str(self.resources.threads))
            env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, imports)))
            env |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
            command = self.build_command(self.find_script_copy())
            with self.get_work_file("log").open("a", encoding="utf-8") as log:
                print("\n$", shlex.join(command), file=log, flush=True)
                status = run_process(command, env, log, lock.fileno(), stop_event)
                print(f"\nexit status {status}", file=log)
                if status == 0 and not has_results(target):
                    hint = (
                        "" if is_training else " (the scripts of release 0.1.0 only print scores)"
                    )
                    print(f"the script wrote no readable {RESULTS}{hint}", file=log)
            if is_training and self.is_trained():
                self.record_run()

    def record_run(self) -> None:
        """Add the machine, and the code that a later evaluation needs, to the run directory."""
        processor = f"{archspec.cpu.brand_string()} ({archspec.cpu.host().name})"
        machine = f"{processor}, --threads {self.resources.threads}\n"
        write_atomically(self.run_dir / MACHINE, machine.encode())
        self.script.copy_to(self.run_dir)
        self.marker.touch()

    def read_output(self) -> str:
        """The end of what the latest attempt printed."""
        with contextlib.suppress(FileNotFoundError), self.get_work_file("log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
            return re.split(r"\n\$ .*\n", log.read().decode(errors="replace"))[-1]
        return ""

    def describe_failure(self) -> str:
        lines = (line.rstrip("\r").split("\r")[-1] for line in self.read_output().split("\n"))
        last_lines = [make_printable(line).rstrip() for line in lines if line.strip()][-10:]
        log = self.get_work_file("log") if last_lines else self.work_dir
        return "\n    ".join(
            [f"\nFailed: {make_printable(self.label)}", *last_lines, f"(see {log})"]
        )

    def read_progress(self) -> float:
        """The fraction done, from the script's own progress bar if it shows one."""
        return min(int(["0", *re.findall(r"(\d+)%\|", self.read_output())][-1]) / 100, 0.99)
