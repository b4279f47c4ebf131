"""From a directory of finished runs to the jobs that score them again."""

import contextlib
from collections import Counter

from ..common import require, require_among
from ..storage import RESULTS, Result, UnreadableError, is_auxiliary, read_json
from .job import Evaluation, Job
from .options import EvaluateOptions
from .resources import estimate_resources
from .script import Script, hash_directory, load_script, map_in_parallel
from .suite import get_flag


def plan_evaluations(options: EvaluateOptions) -> list[Job]:
    directory, episodes = options.directory.absolute(), options.eval_episodes
    require(episodes is None or episodes > 0, "--eval-episodes must be at least 1")
    given = {"eval_episodes": episodes, "video_dir": options.video_dir}
    settings = {name: [str(value)] for name, value in given.items() if value}
    settings |= {"eval_modes": options.eval_modes} if options.eval_modes else {}
    require(settings, "evaluate needs --eval-modes, --eval-episodes or --video-dir")
    hash_directory.cache_clear()
    results = {}  # by the path of the run's copy of its script
    for path in sorted(directory.rglob(RESULTS)):
        if not is_auxiliary(path.parent):
            with contextlib.suppress(UnreadableError):  # the report names the file
                result = read_json(path, Result)
                results[path.with_name(result.script)] = result
    for task in options.tasks:
        require_among(task, (result.env_id for result in results.values()), "--tasks")
    results = {p: r for p, r in results.items() if r.env_id in options.tasks or not options.tasks}
    copies = {path.read_bytes(): path for path in results if path.is_file()}
    scripts = map_in_parallel(lambda source: load_script(copies[source]), copies)
    jobs, skipped, work_dir = [], Counter[str](), directory / "work"
    device = {"device": options.device} if options.device else {}
    for path, result in results.items():
        script = scripts[path.read_bytes()] if path.is_file() else None
        if not script:
            skipped[f"the run directory has no copy of {path.name}"] += 1
        elif not script.can_evaluate:
            skipped[f"its {path.name} is too old to store new scores, or has no --evaluate"] += 1
        elif absent := sorted(settings.keys() - script.flags.keys()):
            skipped[f"its {path.name} has no {get_flag(absent[0])}"] += 1
        else:
            identity = {name: script.normalize_value(name, v) for name, v in settings.items()}
            own_device = {name: [value] for name, value in device.items() if name in script.flags}
            evaluation = Evaluation(identity, settings | own_device)
            run_settings = {name: str(value) for name, value in result.args.items()} | device
            resources = estimate_resources(run_settings, bool(device), options)
            copy = Script(path, {}, script.flags)
            jobs.append(Job(path.parent.name, copy, path.parent, work_dir, resources, evaluation))
    notes = [
        f"Skipped {count} of {len(results)} runs: {reason}" for reason, count in skipped.items()
    ]
    require(jobs, "\n".join([f"no finished run to evaluate in {directory}", *notes]))
    print(*notes, sep="\n", end="\n" * bool(notes))
    return jobs
