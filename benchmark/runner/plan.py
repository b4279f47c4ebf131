"""From suites and the command line to jobs, each named by the identity of its run."""

import itertools
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..common import require, require_among, slugify, write_atomically
from ..identity import EVALUATION_SETTINGS, compute_digest, select_training_settings
from ..storage import FORMAT, INDEX_SUFFIX, Entry, Index, read_json
from .job import Evaluation, Job
from .options import RunOptions
from .resources import estimate_resources
from .script import Flag, Script, Values, hash_directory, load_script, map_in_parallel, read_flags
from .suite import (
    Grid,
    Method,
    Section,
    Suite,
    Sweep,
    find_suites,
    get_flag,
    parse_grid,
    read_suite,
)

IndexUpdate = tuple[Index, set[str]]  # the requested runs, and all the suite's method names


class Case(NamedTuple):
    """One method with one value of each swept setting, on one task."""

    suite_path: Path
    method_name: str
    task: str
    script: Script
    settings: Values

    @property
    def arguments(self) -> tuple[str, ...]:
        task = {"env_id": [self.task]} if self.task else {}
        return tuple(self.script.format_arguments(self.settings | task))


def read_suites(options: RunOptions) -> dict[Path, Suite]:
    suites = {path: read_suite(path) for path in find_suites(options.suite)}
    for fork in options.script:
        require(fork.is_file(), f"--script {fork} is not a file")
        suite = next(iter(suites.values()))
        if len(suites) > 1:  # no task or flag applies to them all
            suite = suites.setdefault(Path("forks"), Suite({}, suite.seeds[:1]))
        name = str(fork) if fork.stem in suite.methods else fork.stem
        require(name not in suite.methods, f"--script {fork}: a method has that name already")
        suite.methods[name] = Method(str(fork))
    for name in filter(None, [*options.methods, options.baseline]):
        flag = "--methods" if name in options.methods else "--baseline"
        require_among(name, (known for suite in suites.values() for known in suite.methods), flag)
    return suites


def select_tasks(
    suites: dict[Path, Suite], options: RunOptions
) -> dict[tuple[Path, str], list[str]]:
    """The tasks of each selected method. The empty task is the script's default."""
    listed = {
        (path, name): method.tasks or suite.tasks
        for path, suite in suites.items()
        for name, method in suite.methods.items()
        if name in options.methods or not options.methods
    }
    for task in options.tasks if any(listed.values()) else []:
        require_among(task, itertools.chain(*listed.values()), "--tasks")
    selected = {
        key: [t for t in tasks or options.tasks or [""] if t in options.tasks or not options.tasks]
        for key, tasks in listed.items()
    }
    return {key: list(dict.fromkeys(tasks)) for key, tasks in selected.items() if tasks}


def check_grid(grid: Grid, scripts: Iterable[Script], location: str) -> None:
    known = [get_flag(name) for script in scripts for name in script.flags]
    for name in grid:
        require_among(get_flag(name), known, f"{location}:")


def expand_grids(script: Script, grids: Iterable[Grid]) -> Iterator[Values]:
    """Every combination of the settings that `script` has. A later grid takes precedence."""
    merged: dict[str, list[tuple[str, list[str]]]] = {}
    for name, alternatives in itertools.chain(*(grid.items() for grid in grids)):
        if name in script.flags:
            resolved = [script.resolve_setting(name, values) for values in alternatives]
            merged[resolved[0][0]] = resolved
    return map(dict, itertools.product(*merged.values()))


def list_cases(suites: dict[Path, Suite], options: RunOptions, flags: list[str]) -> Iterator[Case]:
    sweep: Sweep = {
        name: [*values.split(",")] for name, _, values in (s.partition("=") for s in options.sweep)
    }
    require(len(sweep) == len(options.sweep), "--sweep names one setting twice")
    flags = flags + (["--video-dir", str(options.video_dir)] if options.video_dir else [])
    command_line = parse_grid(Section(flags=flags, sweep=sweep), "the command line")
    tasks = select_tasks(suites, options)
    paths = {(path, name): Path(suites[path].methods[name].script) for path, name in tasks}
    scripts = map_in_parallel(load_script, paths.values())
    check_grid(command_line, scripts.values(), "the command line")
    for (path, name), script_path in paths.items():
        suite, script, location = suites[path], scripts[script_path], f"{path}: methods.{name!r}"
        for required in ("seed", "run_dir", *(["env_id"] if any(tasks[path, name]) else [])):
            require(required in script.flags, f"{script_path} has no {get_flag(required)} flag")
        common, own = parse_grid(suite, str(path)), parse_grid(suite.methods[name], location)
        check_grid(own, [script], location)
        if all((path, other) in paths for other in suite.methods):  # else its script may be absent
            check_grid(common, (scripts[paths[path, other]] for other in suite.methods), str(path))
        # A method's own flags take precedence, since they are what its name stands for.
        for settings in expand_grids(script, [common, command_line, own]):
            for setting, values in settings.items():
                script.normalize_value(setting, values)  # rejects bad values before the probes
            yield from (Case(path, name, task, script, settings) for task in tasks[path, name])


def plan_case(
    case: Case, flags: dict[str, Flag], suite: Suite, options: RunOptions, run_dirs: dict[str, Path]
) -> Iterator[tuple[Entry, Job]]:
    """`flags` has the script's defaults for this case, and `run_dirs` the known runs by hash."""
    script, name, out = case.script, case.method_name, options.out.absolute()
    defaults = {n: flags.get(n, flag).default for n, flag in script.flags.items()}
    values = defaults | case.settings
    settings = {n: script.normalize_value(n, value) for n, value in values.items()}
    training = select_training_settings(settings)
    variant = {n: training[n] for n in case.settings if n in training}
    # One default may follow another flag, as the crop size follows the image size, without --help
    # showing it. So beside a changed flag, a flag that restates its default is not dropped.
    given = sorted(variant.keys() - {"preset"})
    is_changed = any(variant[n] != script.normalize_value(n, defaults[n]) for n in given)
    version = compute_digest([script.code_digest, training, given if is_changed else []])
    variant["code"] = script.code_digest
    names = sorted(EVALUATION_SETTINGS & (settings.keys() - training.keys()))
    device = {"device": values["device"]} if "device" in case.settings else {}
    explicit = {n: values[n] for n in names if settings[n] not in ("", "None")}
    evaluation = Evaluation({n: settings[n] for n in names}, explicit | device)
    resources = estimate_resources(settings, bool(device), options, suite.methods[name], suite)
    task = case.task or " ".join(values.get("env_id", []))
    for seed in dict.fromkeys(options.seeds or suite.seeds):
        run_id = compute_digest([version, task, seed])
        parts = slugify(task or "default"), slugify(script.path.stem), str(seed), run_id
        run_dir = run_dirs.setdefault(run_id, out / "runs" / "__".join(parts))
        arguments = [*case.arguments, "--seed", str(seed)]
        label = f"{name}: {shlex.join(arguments)}"
        job = Job(label, script, run_dir, out / "work", resources, evaluation, arguments)
        yield Entry(name, version, task, seed, run_dir.name, variant), job


def plan_suites(
    options: RunOptions, script_flags: list[str]
) -> tuple[list[IndexUpdate], list[Job]]:
    require(all(0 <= seed < 2**32 for seed in options.seeds), "--seeds must be in [0, 2^32)")
    hash_directory.cache_clear()
    suites = read_suites(options)
    cases = list(list_cases(suites, options, script_flags))
    commands = ((case.script.path, case.arguments) for case in cases if case.arguments)
    probes = map_in_parallel(lambda command: read_flags(command[0], *command[1]), commands)
    run_dirs = {path.name.split("__")[-1]: path for path in options.out.absolute().glob("runs/*")}
    updates, jobs = [], dict[Path, Job]()
    for path, suite in suites.items():
        planned: list[tuple[Entry, Job]] = []
        for case in (case for case in cases if case.suite_path == path):
            flags = probes.get((case.script.path, case.arguments), {})
            planned += plan_case(case, flags, suite, options, run_dirs)
        baseline = options.baseline if options.baseline in suite.methods else suite.baseline
        index = Index(FORMAT, path.stem, baseline, [entry for entry, _ in planned])
        updates += [(index, set(suite.methods))] if planned else []
        # Seed by seed, so that the methods can be compared before all runs have finished.
        jobs |= {job.evaluation_dir: job for _, job in sorted(planned, key=lambda p: p[0].seed)}
    return updates, list(jobs.values())


def update_index(directory: Path, index: Index, method_names: set[str]) -> None:
    """Add the runs of this call to those of earlier calls. No run is ever removed."""
    path = directory / f"{index.suite}{INDEX_SUFFIX}"
    earlier = read_json(path, Index).entries if path.exists() else []
    names = {compute_digest(entry.variant): entry.method for entry in index.entries}
    for entry in earlier:
        if entry.method not in method_names:  # it was renamed, if another has its code and flags
            entry.method = names.get(compute_digest(entry.variant), entry.method)
    call = 1 + max((entry.call for entry in earlier), default=0)
    merged = earlier + [msgspec.structs.replace(entry, call=call) for entry in index.entries]
    distinct = {(e.method, e.folder, compute_digest(e.variant)): e for e in merged}
    index.entries = list(distinct.values())
    write_atomically(path, msgspec.json.format(msgspec.json.encode(index), indent=1) + b"\n")
