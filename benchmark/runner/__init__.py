"""The run and evaluate commands."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from ..common import lock_directory
from .evaluation import plan_evaluations
from .job import Job
from .local import check_machine, run_locally
from .options import EvaluateOptions, ExecutionOptions, RunOptions
from .plan import plan_suites, update_index
from .slurm import run_on_slurm


@dataclass
class Outcome:
    directory: Path
    job_count: int
    has_results: bool = False
    failures: list[str] = field(default_factory=list)


def execute_jobs(jobs: list[Job], options: ExecutionOptions, directory: Path) -> Outcome:
    pending = [job for job in jobs if not job.is_finished()]
    status = f"{len(pending)} to run, {len(jobs) - len(pending)} finished, in {directory}"
    if options.dry_run:
        commands = (shlex.join(job.build_command(job.script.path)) for job in pending)
        print(*commands, f"# {status}", sep="\n")
        return Outcome(directory, len(jobs))
    with lock_directory(directory):
        for job in pending:
            job.write_snapshot()
    for name in sorted({j.script.path.name for j in jobs if j.is_finished() and not j.is_scored()}):
        print(f"{name} has no --evaluate, so its runs keep their earlier evaluation settings")
    print(status, flush=True)
    if pending:
        (run_on_slurm if options.slurm else run_locally)(pending, options)
    failures = [job.describe_failure() for job in pending if not job.is_finished()]
    return Outcome(directory, len(jobs), any(job.is_trained() for job in jobs), failures)


def run_suite(options: RunOptions, script_flags: list[str]) -> Outcome:
    options.validate(options.out)
    check_machine(options)
    indexes, jobs = plan_suites(options, script_flags)
    if not options.dry_run:
        with lock_directory(options.out):
            for index, method_names in indexes:
                update_index(options.out, index, method_names)
    return execute_jobs(jobs, options, options.out)


def evaluate_runs(options: EvaluateOptions) -> Outcome:
    options.validate(options.directory)
    check_machine(options)
    return execute_jobs(plan_evaluations(options), options, options.directory)
