"""Execution as Slurm job arrays. A task that is preempted or times out is requeued."""

import contextlib
import itertools
import math
import re
import subprocess
import threading
import time
from dataclasses import dataclass

import submitit
from submitit.core.utils import FailedJobError

from ..common import exit_with_error, lock_directory
from .job import Job
from .options import ExecutionOptions
from .progress import show_progress

MAX_TIMEOUTS = 50  # ends a run whose checkpoints are further apart than the time limit
POLL_SECONDS = 5


@dataclass
class Task(submitit.helpers.Checkpointable):
    """submitit requeues only a Checkpointable. The script keeps its own checkpoint."""

    job: Job

    def __call__(self) -> None:
        self.job.execute({}, threading.Event())


def query_slurm(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def list_queued_ids() -> set[str]:
    """The user's pending and running array tasks. Unlike sacct, squeue needs no accounting."""
    return set(
        query_slurm("squeue", "--me", "--all", "--array", "--noheader", "--format=%i").split()
    )


def read_slurm_id(job: Job) -> str:
    return path.read_text() if (path := job.get_work_file("slurm-id")).exists() else ""


def submit_jobs(jobs: list[Job], options: ExecutionOptions) -> None:
    """Submit the jobs that are not queued yet, in arrays of equal resources."""
    queued_ids, config = list_queued_ids(), query_slurm("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    array_size = max(1, min(map(int, limits)))  # MaxArraySize=0 disables arrays
    jobs = [job for job in jobs if read_slurm_id(job) not in queued_ids]
    dependency = None
    for resources in dict.fromkeys(job.resources for job in jobs):
        for array in itertools.batched((j for j in jobs if j.resources == resources), array_size):
            executor = submitit.SlurmExecutor(jobs[0].work_dir / "slurm", MAX_TIMEOUTS)
            executor.update_parameters(
                job_name="onefile-rl",
                partition=options.partition,
                account=options.account,
                time=options.time,
                cpus_per_task=resources.cores,
                mem=f"{math.ceil(resources.memory)}G",
                gres=f"gpu:{options.gpus}" if options.gpus and resources.gpu else None,
                array_parallelism=options.jobs or len(array),
                dependency=dependency,
                signal_delay_s=30,
                stderr_to_stdout=True,
                additional_parameters={"requeue": True},  # a cluster may disable it by default
            )
            tasks = executor.submit_array([Task(job) for job in array])
            for job, task in zip(array, tasks, strict=True):
                job.get_work_file("slurm-id").write_text(task.job_id)
            if options.jobs:  # Slurm throttles each array separately, so they run in sequence
                dependency = f"afterany:{tasks[0].job_id.partition('_')[0]}"


def run_on_slurm(jobs: list[Job], options: ExecutionOptions) -> None:
    active = jobs

    def poll_jobs(delay: float = POLL_SECONDS) -> list[Job]:
        nonlocal active
        time.sleep(delay)
        with contextlib.suppress(subprocess.CalledProcessError):  # a busy controller times out
            queued_ids = list_queued_ids()
            active = [job for job in active if read_slurm_id(job) in queued_ids]
        return active

    try:
        with lock_directory(jobs[0].work_dir.parent):
            submit_jobs(jobs, options)
        show_progress(jobs, poll_jobs)
    except subprocess.CalledProcessError as error:
        exit_with_error(f"Slurm does not respond: {error.stderr.strip()}")
    except FailedJobError as error:
        exit_with_error(f"Slurm rejected an array; any earlier one stays queued: {error}".strip())
    except KeyboardInterrupt:
        if ids := [read_slurm_id(job) for job in poll_jobs(delay=0)]:
            subprocess.run(["scancel", *ids], check=False)
        raise
