"""What one run needs of a machine."""

import math
from typing import NamedTuple

from .options import ExecutionOptions
from .suite import Section

WORKERS_PER_CORE = 16  # environment workers mostly wait for the learner
CLASSIC_MEMORY, PIXEL_MEMORY, PAPER_MEMORY = 1, 4, 6  # GB


class Resources(NamedTuple):
    threads: int
    cores: int
    memory: float  # GB
    gpu: bool


def estimate_resources(
    settings: dict[str, str], is_device_given: bool, options: ExecutionOptions, *sections: Section
) -> Resources:
    """`options`, then `sections`, override the estimate."""
    is_pixel = "preset" in settings
    workers = settings.get("num_envs", "") if is_pixel else ""
    cores = options.threads + math.ceil(int(workers) / WORKERS_PER_CORE if workers.isdigit() else 0)
    memory = PAPER_MEMORY if settings.get("preset") == "paper" else PIXEL_MEMORY
    # A pixel script picks its default device where it runs, which may be a node with a GPU.
    gpu = settings.get("device", "cpu") != "cpu" or (is_pixel and not is_device_given)
    resources = Resources(options.threads, cores, memory if is_pixel else CLASSIC_MEMORY, gpu)
    if options.slurm:  # Slurm kills a job that exceeds its request
        resources = resources._replace(memory=max(8, resources.memory))
    for source in reversed([options, *sections]):
        stated = {name: getattr(source, name, None) for name in ("cores", "memory", "gpu")}
        resources = resources._replace(**{k: v for k, v in stated.items() if v is not None})
    return resources
