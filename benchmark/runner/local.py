"""Local execution: a job starts when its cores, its memory and a share of a GPU are free."""

import os
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import psutil
from joblib import cpu_count

from ..common import require
from .job import Job
from .options import ExecutionOptions
from .progress import show_progress


def list_gpus() -> list[str]:
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.replace(" ", "").split(",")[:count] if visible else [*map(str, range(count))]


def check_machine(options: ExecutionOptions) -> None:
    if not (options.slurm or options.dry_run):
        require(options.threads <= cpu_count(), f"--threads exceeds the {cpu_count()} cores here")
        require(
            not options.gpus or options.gpus <= len(list_gpus()), "--gpus exceeds the GPUs here"
        )


class Scheduler:
    def __init__(self, jobs: list[Job], options: ExecutionOptions) -> None:
        self.cores = cpu_count()  # within this process's affinity and its container's quota
        self.memory = psutil.virtual_memory().available / 1e9
        needs_gpus = options.gpus != 0 and any(job.resources.gpu for job in jobs)
        gpus = list_gpus() if needs_gpus else []
        self.free_gpus = gpus[: options.gpus] * options.runs_per_gpu
        self.has_gpus, self.hides_gpus = bool(gpus), options.gpus == 0
        self.job_limit = options.jobs or self.cores
        self.queued = list(jobs)
        self.running: dict[Future[None], tuple[Job, str]] = {}  # with the GPU that it holds
        self.pool, self.stop_event = ThreadPoolExecutor(self.job_limit), threading.Event()

    def can_start(self, job: Job) -> bool:
        demands = [job.resources, *(other.resources for other, _ in self.running.values())]
        return not self.running or (  # a job that exceeds the machine runs alone
            len(demands) <= self.job_limit
            and sum(demand.cores for demand in demands) <= self.cores
            and sum(demand.memory for demand in demands) <= self.memory
            and bool(self.free_gpus or not (self.has_gpus and job.resources.gpu))
        )

    def poll_jobs(self) -> list[Job]:
        """Start the jobs that fit, wait briefly, and return the queued and the running jobs."""
        for job in list(self.queued):
            if self.can_start(job):
                self.queued.remove(job)
                gpu = self.free_gpus.pop(0) if self.has_gpus and job.resources.gpu else ""
                variables = {"CUDA_VISIBLE_DEVICES": gpu} if gpu or self.hides_gpus else {}
                self.running[self.pool.submit(job.execute, variables, self.stop_event)] = job, gpu
        for future in wait(self.running, 0.5, FIRST_COMPLETED).done:
            future.result()  # raises an error of the harness, such as a full disk
            self.free_gpus += filter(None, [self.running.pop(future)[1]])
        return self.queued + [job for job, _ in self.running.values()]


def run_locally(jobs: list[Job], options: ExecutionOptions) -> None:
    scheduler = Scheduler(jobs, options)
    for number in signal.Signals:  # exit as on Ctrl-C, unless under nohup
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        show_progress(jobs, scheduler.poll_jobs)
    finally:
        scheduler.stop_event.set()
        scheduler.pool.shutdown()
