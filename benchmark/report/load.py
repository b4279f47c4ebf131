"""From directories on disk to runs, finished or not."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..identity import compute_digest, normalize_code, select_training_settings
from ..storage import (
    EVALUATIONS,
    INDEX_SUFFIX,
    MACHINE,
    RESULTS,
    Entry,
    Header,
    Index,
    Result,
    Settings,
    UnreadableError,
    is_auxiliary,
    read_json,
)

LOOSE_SUITE = "runs"  # of the runs that no index lists


@dataclass
class Run:
    suite: str
    entry: Entry
    directory: Path
    rank: int  # of its directory on the command line
    results: list[Result]  # its own, then those of later evaluations; empty if unfinished

    @property
    def machine(self) -> str:
        path, device = self.directory / MACHINE, self.results[0].args.get("device", "cpu")
        processor = path.read_text("utf-8-sig", "replace") if path.exists() else "not recorded"
        return f"{processor.strip()}, on {device}"


@dataclass
class Loader:
    runs: list[Run] = field(default_factory=list)
    baselines: dict[str, str | None] = field(default_factory=dict)  # by suite
    notes: list[str] = field(default_factory=list)

    def read_file[Stored: Header](self, path: Path, kind: type[Stored]) -> Stored | None:
        try:
            return read_json(path, kind) if path.exists() else None
        except UnreadableError as error:
            self.notes.append(f"Skipped: {error}")
            return None

    def read_results(self, run_dir: Path) -> list[Result]:
        paths = [run_dir / RESULTS, *sorted(run_dir.glob(f"{EVALUATIONS}/*/{RESULTS}"))]
        results = [self.read_file(path, Result) for path in paths]
        return [result for result in results if result and results[0]]

    def load_index(self, path: Path, rank: int) -> None:
        if not (index := self.read_file(path, Index)):
            return
        self.baselines[index.suite] = self.baselines.get(index.suite) or index.baseline
        run_dirs = ((entry, path.parent / "runs" / entry.folder) for entry in index.entries)
        runs = [Run(index.suite, e, d, rank, self.read_results(d)) for e, d in run_dirs]
        default_tasks = {
            r.entry.version: r.results[0].env_id for r in runs if r.results and not r.entry.task
        }
        for entry in index.entries:
            entry.task = entry.task or default_tasks.get(entry.version, "default task")
            entry.variant = entry.variant or {"code": entry.version}  # release 0.1.0 stored none
        self.runs += runs

    def load_loose_run(self, run_dir: Path, rank: int) -> Iterator[Run]:
        """Its method is its script. An unfinished run has only settings.json and the script."""
        results, scripts = self.read_results(run_dir), sorted(run_dir.glob("*.py"))
        stored: Settings | None
        if results:
            stored = result = results[0]
            script, sha256 = result.script, result.script_sha256
            task, seed = result.env_id, result.seed
        elif (stored := self.read_file(run_dir / "settings.json", Settings)) and scripts:
            script, sha256 = scripts[0].name, hashlib.sha256(scripts[0].read_bytes()).hexdigest()
            task, seed = stored.args.get("env_id", "default task"), stored.args.get("seed", 0)
        else:
            return
        inputs = {"video_dir": stored.video_source, "overlay_dir": stored.overlay_sha256}
        training = select_training_settings(stored.args | {k: v for k, v in inputs.items() if v})
        variant = {"code": sha256} | {name: format_value(value) for name, value in training.items()}
        entry = Entry(script.removesuffix(".py"), "", task, seed, run_dir.name, variant)
        yield Run(LOOSE_SUITE, entry, run_dir, rank, results)


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(format_value, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def identify_loose_runs(runs: list[Run]) -> None:
    """Ignore comments in the code, and drop from each variant the settings that follow the task."""
    copies = {
        r.entry.variant["code"]: p
        for r in runs
        if (p := r.directory / f"{r.entry.method}.py").exists()
    }
    code = {sha: compute_digest(normalize_code(path.read_bytes())) for sha, path in copies.items()}
    values, methods = defaultdict(set), defaultdict(set)  # by setting and task
    for entry in (run.entry for run in runs):
        entry.variant["code"] = code.get(entry.variant["code"], entry.variant["code"])
        entry.version = compute_digest(entry.variant)
        for name, value in entry.variant.items():
            values[name, entry.task].add(value)
            methods[name, entry.task].add(entry.method)
    # A setting follows the task if on each task several scripts agree on one value.
    own_settings = {"code"} | {
        name
        for (name, task), distinct in values.items()
        if len(distinct) > 1 or (len(methods[name, task]) < 2 and name != "action_repeat")
    }
    for run in runs:
        run.entry.variant = {n: v for n, v in run.entry.variant.items() if n in own_settings}


def load_runs(directories: list[Path]) -> Loader:
    loader, loose_runs = Loader(), list[Run]()
    candidates: dict[Path, tuple[Path, int]] = {}  # by resolved path, so that each is read once
    for rank, directory in enumerate(directories):
        indexes = sorted(directory.glob(f"*{INDEX_SUFFIX}"))
        scope = "runs/*" if indexes else "**"
        paths = indexes or sorted(directory.rglob(f"*{INDEX_SUFFIX}"))
        for name in (RESULTS, "settings.json"):
            paths += sorted(path.parent for path in directory.glob(f"{scope}/{name}"))
        for path in paths:
            candidates.setdefault(path.resolve(), (path, rank))
    for path, rank in candidates.values():
        if path.is_file():
            loader.load_index(path, rank)
    listed = {run.directory.resolve() for run in loader.runs}
    for resolved, (path, rank) in candidates.items():
        if path.is_dir() and resolved not in listed and not is_auxiliary(path):
            loose_runs += loader.load_loose_run(path, rank)
    identify_loose_runs(loose_runs)
    loader.runs += loose_runs
    return loader
