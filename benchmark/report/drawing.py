"""Figures as PNG and PDF."""

import io
import math
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from ..common import make_printable

# Okabe and Ito's palette for colour-blind readers, without the yellow, which is faint on white.
COLORS = [matplotlib.color_sequences["okabe_ito"][index] for index in (5, 1, 3, 6, 2, 7, 0)]
LINE_STYLES, MARKERS = ("-", "--", ":", "-."), "osD^"
CHARACTER_WIDTH = 0.075  # inches


class Series(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    samples: list[np.ndarray] | None = None  # the seeds at each x; None for a learning curve


@dataclass
class Plot:
    title: str
    x_label: str
    note: str
    is_horizontal: bool = False  # one row for each label, instead of a legend
    panels: dict[str, dict[str, Series]] = field(default_factory=dict)  # by title, then by label

    def add(self, panel: str, label: str, series: Series) -> None:
        self.panels.setdefault(make_printable(panel), {})[make_printable(label)] = series


def draw_series(axes: Axes, series: Series, index: int, is_horizontal: bool) -> Line2D:
    x, mean, low, high, samples = series
    color, cycle = COLORS[index % len(COLORS)], index // len(COLORS) % len(MARKERS)
    marker = MARKERS[cycle] if samples or len(x) == 1 else ""
    if samples is None:
        axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x[-1] >= 1000 else "{x:g}")
    elif is_horizontal:
        rows = index + np.linspace(0.15, 0.35, len(samples[0]))  # equal seeds do not overlap
        axes.plot(samples[0], rows, ".", color=color, alpha=0.7, markersize=5)
        axes.plot([*low, *high], [index, index], color=color)
        x, mean = mean, np.array([index])
    else:
        seeds = np.repeat(x, [len(sample) for sample in samples]), np.concatenate(samples)
        axes.plot(*seeds, ".", color=color, alpha=0.5, markersize=5)
        axes.errorbar(x, mean, high - mean, linestyle="", color=color, capsize=3, linewidth=1)
        if x.dtype.kind == "f" and x[0] > 0 and x[-1] / x[0] >= 30:
            axes.set_xscale("log")
    return axes.plot(x, mean, color=color, linestyle=LINE_STYLES[cycle], marker=marker)[0]


@matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42})
def draw_plot(plot: Plot) -> dict[str, bytes]:
    """The file contents by format. Margins are fixed, since automatic layout doubles the time."""
    labels = list(dict.fromkeys(label for panel in plot.panels.values() for label in panel))
    row_count = math.ceil(len(plot.panels) / 4)
    column_count = math.ceil(len(plot.panels) / row_count)
    label_width = CHARACTER_WIDTH * max(map(len, labels))
    left = 0.3 + label_width if plot.is_horizontal else 0.75
    width = max(left + 3 * column_count + 0.2, 5, label_width + 1)
    legend_columns = max(1, min(len(labels), int(width / (0.65 + label_width))))
    legend_height = 0 if plot.is_horizontal else 0.1 + 0.2 * math.ceil(len(labels) / legend_columns)
    note = textwrap.wrap(plot.note, int(width / 0.065))
    top, bottom = 0.7 + 0.15 * len(note), 0.55 + legend_height
    panel_height = 0.3 + 0.3 * len(labels) if plot.is_horizontal else 2
    height = top + bottom + row_count * (panel_height + 0.7) - 0.7
    figure = Figure((width, height))
    margins = left / width, bottom / height, 1 - 0.2 / width, 1 - top / height
    figure.subplots_adjust(*margins, wspace=0.08, hspace=0.7 / panel_height)
    figure.suptitle(make_printable(plot.title), y=1 - 0.08 / height)
    figure.text(0.5, 1 - 0.3 / height, "\n".join(note), ha="center", va="top", size=8, color="0.3")
    handles, first = {}, None
    for index, (title, panel) in enumerate(plot.panels.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1, sharex=first, sharey=first)
        first = first or axes
        for label, series in panel.items():
            handles[label] = draw_series(axes, series, labels.index(label), plot.is_horizontal)
        axes.set_title(textwrap.fill(title, 42), y=1, fontsize=9)
        axes.set_xlabel(plot.x_label)
        axes.tick_params(labelleft=index % column_count == 0)
        axes.grid(alpha=0.3)
        if plot.is_horizontal:
            axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.4, -0.5))
        elif index % column_count == 0:
            axes.set_ylabel("return")
    if not plot.is_horizontal:
        figure.legend(
            handles.values(), handles, loc="lower center", ncols=legend_columns, frameon=False
        )
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
