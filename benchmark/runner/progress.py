"""One progress bar for all jobs."""

import sys
from collections.abc import Callable

from tqdm import tqdm

from ..common import make_printable
from .job import Job

BAR_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining{postfix}"


def show_progress(jobs: list[Job], poll_jobs: Callable[[], list[Job]]) -> None:
    """Call `poll_jobs` until it returns no active job, and print each failure as it happens."""
    active, failure_count = jobs, 0
    resumed = sum(job.read_progress() for job in jobs)  # excluded from the rate
    with tqdm(total=len(jobs), initial=resumed, bar_format=BAR_FORMAT, smoothing=0) as bar:
        while active:
            previous, active = active, poll_jobs()
            active_jobs = set(active)
            for job in previous:
                if job not in active_jobs and not job.is_finished():
                    failure_count += 1
                    bar.write(f"failed: {make_printable(job.label)}")
            ended_count = len(jobs) - len(active)
            bar.n = ended_count + sum(job.read_progress() for job in active)
            bar.initial = min(bar.initial, bar.n)
            status = (
                f"{ended_count - failure_count} of {len(jobs)} runs done, {failure_count} failed"
            )
            # A log file keeps every refresh, so it gets one only when the status changes.
            bar.set_postfix_str(status, refresh=sys.stderr.isatty() or status != bar.postfix)
