"""The content of the figures: final returns, learning curves and sweeps."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from ..storage import Result
from .comparison import Cell, Comparison, group_by
from .conditions import find_differences
from .drawing import Plot, Series
from .load import format_value
from .stats import estimate_mean

XAxis = Literal["agent-steps", "simulator-steps", "seconds"]
BIN_COUNT = 60


def get_curve(result: Result, name: str, x_axis: XAxis) -> tuple[np.ndarray, np.ndarray]:
    steps, seconds, returns = np.array(result.curves[name]).T
    if x_axis == "simulator-steps" and result.simulator_steps:
        steps = steps * result.simulator_steps / result.agent_steps
    x = seconds if x_axis == "seconds" else steps
    if len(x) <= BIN_COUNT:
        return x, returns
    bins = np.unique(np.digitize(x, np.linspace(x[0], x[-1], BIN_COUNT)), return_inverse=True)[1]
    return np.bincount(bins, x) / np.bincount(bins), np.bincount(bins, returns) / np.bincount(bins)


def average_curves(curves: list[tuple[np.ndarray, np.ndarray]]) -> Series:
    """A run that ends early keeps its last value, so that the mean is always over all seeds."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    if len(grid) > 2 * BIN_COUNT:
        grid = np.linspace(grid[0], grid[-1], 2 * BIN_COUNT)
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    mean, deviation = values.mean(0), values.std(0, ddof=min(1, len(curves) - 1))
    return Series(grid, mean, mean - deviation, mean + deviation)


def summarize_seeds(x: list[float] | list[str], samples: list[np.ndarray]) -> Series:
    mean, low, high = np.array([estimate_mean(sample)[:3] for sample in samples], float).T
    return Series(np.array(x), mean, low, high, samples)


def get_curve_title(name: str) -> str:
    title = name.replace("charts/episodic_return", "Training episodes")
    return title.replace("eval/", "Evaluation: ")


def get_setting(cell: Cell, name: str) -> str:
    return cell.method.variant.get(name) or format_value(cell.results[0].args.get(name, "default"))


def list_sweeps(cells: list[Cell]) -> Iterator[tuple[str, str, list[Cell]]]:
    """Each setting, with a label and the cells that differ in that setting alone."""
    for name, family in group_by(cells, (cell.method.name for cell in cells)).items():
        settings = dict.fromkeys(setting for cell in family for setting in cell.method.variant)
        swept = [s for s in settings if len({get_setting(cell, s) for cell in family}) > 1]
        for setting in (setting for setting in swept if setting != "code"):
            marks = (
                [f"{s.replace('_', '-')}={get_setting(c, s)}" for s in swept if s != setting]
                for c in family
            )
            for label, group in group_by(family, (", ".join([name, *m]) for m in marks)).items():
                if len(group) > 1:
                    yield setting, label, group


def make_plots(comparison: Comparison, task: str, x_axis: XAxis) -> dict[str, Plot]:
    cells = [cell for cell in comparison.tasks[task].values() if cell.results]
    title, columns = f"{comparison.suite}: {task}", comparison.list_columns(task)
    unequal = f" The runs have unequal {', '.join(d)}." if (d := find_differences(cells)) else ""
    seed_note = f"Each seed, and the mean with its 95% interval.{unequal}"
    curve_note = f"Mean and standard deviation over seeds.{unequal}"
    if len({(str(r.video_source), r.video_sha256) for cell in cells for r in cell.results}) > 1:
        curve_note += " The video modes have unequal clips."
    x_label = x_axis.replace("-", " ").replace("seconds", "training seconds")
    plots = {
        "scores": Plot(title, "final return", seed_note, is_horizontal=True),
        "curves": Plot(title, x_label, curve_note),
        "methods": Plot(title, x_label, curve_note),
    }
    modes = {f"eval/{comparison.columns[column].mode}" for column in columns}
    for cell in cells:
        label = cell.method.label
        if len(cell.results) < len(cell.runs):
            label += f" ({len(cell.results)} of {len(cell.runs)} seeds)"
        for column in (column for column in columns if column in cell.scores):
            plots["scores"].add(column, label, summarize_seeds([label], [cell.get_scores(column)]))
        for name in dict.fromkeys(name for result in cell.results for name in result.curves):
            curves = [get_curve(r, name, x_axis) for r in cell.results if r.curves.get(name)]
            if curves and (name in modes or not name.startswith("eval/")):
                plots["curves"].add(get_curve_title(name), label, series := average_curves(curves))
                if len(comparison.tasks) == 1:  # a panel for each method is slow to draw
                    plots["methods"].add(label, get_curve_title(name), series)
    for setting, label, group in list_sweeps(cells):
        plot = plots.setdefault(
            f"sweep-{setting}", Plot(title, setting.replace("_", "-"), seed_note)
        )
        for column in columns:
            samples = {
                get_setting(c, setting): c.get_scores(column) for c in group if column in c.scores
            }
            try:
                ordered = sorted(samples, key=float)
                x: list[float] | list[str] = [float(value) for value in ordered]
            except ValueError:
                x = ordered = list(samples)
            if samples:
                plot.add(column, label, summarize_seeds(x, [samples[value] for value in ordered]))
    return {kind: plot for kind, plot in plots.items() if plot.panels}
