"""From runs to comparisons: for each suite, task and method, the scores of each seed."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..common import require, require_among
from ..identity import compute_digest
from ..storage import Result
from .load import Loader, Run


@dataclass(frozen=True)
class Selection:
    """Which runs to report, and their baseline."""

    baseline: str | None = None  # the method to compare the others with; by default the suite's
    suites: tuple[str, ...] = ()  # report only these suites
    methods: tuple[str, ...] = ()  # report only these methods, and the baseline
    tasks: tuple[str, ...] = ()  # report only these tasks
    modes: tuple[str, ...] = ()  # report only these evaluation modes


class ScoreSet(NamedTuple):
    mode: str
    clips: str  # empty for a mode that plays no video
    episode_count: int


@dataclass
class Method:
    label: str
    name: str  # in the suite file; the methods of a sweep share it
    variant: dict[str, str]
    runs: list[Run]


@dataclass
class Cell:
    """The runs of one method on one task."""

    method: Method
    runs: dict[int, Run] = field(default_factory=dict)  # by seed, finished or not
    scores: dict[str, dict[int, float]] = field(default_factory=dict)  # column → seed → mean return
    episode_counts: dict[str, set[int]] = field(default_factory=dict)  # by column

    @property
    def results(self) -> list[Result]:
        return [run.results[0] for run in self.runs.values() if run.results]

    def get_scores(self, column: str) -> np.ndarray:
        """One mean for each seed: the episodes of one agent are not independent samples."""
        return np.array(list(self.scores.get(column, {}).values()))


@dataclass
class Comparison:
    suite: str
    baseline: str | None
    tasks: dict[str, dict[str, Cell]] = field(default_factory=dict)  # task → method label → cell
    columns: dict[str, ScoreSet] = field(default_factory=dict)
    clip_names: dict[str, str] = field(default_factory=dict)

    def list_columns(self, task: str) -> list[str]:
        cells = self.tasks[task].values()
        return [column for column in self.columns if any(column in cell.scores for cell in cells)]


def group_by[Item, Key](items: Iterable[Item], keys: Iterable[Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item, key in zip(items, keys, strict=True):
        groups.setdefault(key, []).append(item)
    return groups


def split_variants(name: str, runs: list[Run]) -> list[Method]:
    """One method for each variant of code and flags, the current variant first."""
    keys = [(compute_digest(run.entry.variant), run.entry.task) for run in runs]
    for group in group_by(runs, keys).values():
        if len({run.entry.version for run in group}) > 1:  # the script's defaults are not constant
            for entry in (run.entry for run in group):
                entry.variant = entry.variant | {"defaults": entry.version[:6]}
    groups = list(group_by(runs, (compute_digest(run.entry.variant) for run in runs)).values())
    groups.sort(key=lambda group: min((run.rank, -run.entry.call) for run in group))
    identities = [{(run.entry.task, run.entry.version) for run in group} for group in groups]
    methods = []
    for index, own in enumerate(identities):
        # Flags that restate defaults give the same runs as another variant, and no second row.
        if own not in identities[:index] and not any(own < other for other in identities):
            own_runs = [run for run in runs if (run.entry.task, run.entry.version) in own]
            methods.append(Method(name, name, groups[index][0].entry.variant, own_runs))
    for method in methods:
        marks = [
            f"{key.replace('_', '-')}={value}"
            for key, value in method.variant.items()
            if key != "code" and any(other.variant.get(key) != value for other in methods)
        ]
        if (code := method.variant["code"]) != methods[0].variant["code"]:
            marks.insert(0, f"code={code[:6]}")
        marks[4:] = [compute_digest(marks)[:6]] * (len(marks) > 4)  # keeps labels short
        method.label += f" ({', '.join(marks)})" if marks else ""
    return methods


def get_score_sets(results: list[Result], clip_names: dict[str, str]) -> dict[ScoreSet, float]:
    """The mean return of each distinct evaluation. The clips' names are added to `clip_names`."""
    means: dict[ScoreSet, float] = {}
    for result in results:
        clips = source = result.video_source or ""
        if isinstance(source, list):
            clips = f"clips {(result.video_sha256 or compute_digest(source))[:6]}"
            clip_names[clips] = ", ".join(source)
        for mode, returns in result.scores.items():
            key = ScoreSet(mode, str(clips) if "video" in mode else "", len(returns))
            means.setdefault(key, sum(returns) / len(returns))
    return means


def add_run(cell: Cell, run: Run, notes: list[str]) -> None:
    kept = cell.runs.setdefault(run.entry.seed, run)
    if not kept.results:
        cell.runs[run.entry.seed] = run
    elif run.results and run.directory != kept.directory:
        trainings = [(r.results[0].train_seconds, r.results[0].curves) for r in (kept, run)]
        new_sets = get_score_sets(run.results, {}).keys() - get_score_sets(kept.results, {}).keys()
        if trainings[0] == trainings[1] and new_sets:
            kept.results = kept.results + run.results  # written by a script's --evaluate
        else:
            notes.append(f"Skipped: {run.directory} duplicates {kept.directory}")


def fill_scores(comparison: Comparison, modes: tuple[str, ...]) -> None:
    """A mode has a column for each set of clips, and for each episode count of one run."""
    scored = [
        (cell, seed, get_score_sets(run.results, comparison.clip_names))
        for cells in comparison.tasks.values()
        for cell in cells.values()
        for seed, run in cell.runs.items()
    ]
    clips, repeated = defaultdict(set), set()
    for *_, means in scored:
        repeated |= {a[:2] for a, b in itertools.combinations(means, 2) if a[:2] == b[:2]}
        for key in means:
            clips[key.mode].add(key.clips)
    for cell, seed, means in scored:
        for key, mean in means.items():
            if key.mode in modes or not modes:
                marks = [key.clips or "unknown clips"] * (len(clips[key.mode]) > 1)
                marks += [f"{key.episode_count} episodes"] * (key[:2] in repeated)
                column = f"{key.mode} ({', '.join(marks)})" if marks else key.mode
                comparison.columns.setdefault(column, key)
                cell.scores.setdefault(column, {})[seed] = mean
                cell.episode_counts.setdefault(column, set()).add(key.episode_count)


def find_method(methods: list[Method], name: str | None) -> Method | None:
    """By label, or else the current variant of that name."""
    matches = [m for m in methods if m.label == name] + [m for m in methods if m.name == name]
    return next(iter(matches), None)


def build_comparisons(loader: Loader, selection: Selection) -> list[Comparison]:
    runs = loader.runs
    require(any(run.results for run in runs), "\n".join(["no finished run", *loader.notes]))
    suites: dict[str, list[Method]] = {}
    for (suite, name), group in group_by(runs, ((r.suite, r.entry.method) for r in runs)).items():
        suites.setdefault(suite, []).extend(split_variants(name, group))
    all_methods = list(itertools.chain(*suites.values()))
    names = [name for method in all_methods for name in (method.label, method.name)]
    for flag, given, known in (
        ("--baseline", filter(None, [selection.baseline]), names),
        ("--suites", selection.suites, list(suites)),
        ("--methods", selection.methods, names),
        ("--tasks", selection.tasks, [run.entry.task for run in runs]),
        ("--modes", selection.modes, [m for run in runs for r in run.results for m in r.scores]),
    ):
        for name in given:
            require_among(name, known, flag)
    comparisons = []
    for suite, methods in suites.items():
        selected = [m for m in methods if {m.label, m.name} & set(selection.methods or [m.name])]
        tasks = [run.entry.task for method in selected for run in method.runs]
        tasks = [task for task in dict.fromkeys(tasks) if task in (selection.tasks or [task])]
        # --baseline may name a method of another suite that has a task in common with this one.
        others = [m for m in all_methods if any(run.entry.task in tasks for run in m.runs)]
        baseline = (
            find_method(methods, selection.baseline)
            or find_method(others, selection.baseline)
            or find_method(methods, loader.baselines.get(suite))
        )
        if baseline and not any(method is baseline for method in selected):
            selected.insert(0, baseline)
        labels = [method.label for method in selected]
        require(len(set(labels)) == len(labels), f"two methods of {suite} have one name: {labels}")
        comparison = Comparison(suite, baseline.label if baseline else None)
        for task, method in itertools.product(tasks, selected):
            for run in (run for run in method.runs if run.entry.task == task):
                cells = comparison.tasks.setdefault(task, {})
                add_run(cells.setdefault(method.label, Cell(method)), run, loader.notes)
        fill_scores(comparison, selection.modes)
        has_modes = comparison.columns or not selection.modes
        if tasks and has_modes and suite in (selection.suites or [suite]):
            comparisons.append(comparison)
    require(comparisons, "no run matches all of --suites, --methods, --tasks and --modes")
    return comparisons
