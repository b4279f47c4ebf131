"""The report command."""

import re
from pathlib import Path
from urllib.parse import quote

import tyro
from joblib import Parallel, delayed

from ..common import lock_directory, make_printable, require, slugify, write_atomically
from .comparison import Selection, build_comparisons
from .drawing import draw_plot
from .formats import escape_markdown, format_csv, format_latex, format_markdown, format_text
from .load import load_runs
from .pages import render_page
from .plots import XAxis, make_plots
from .tables import make_tables

NO_SELECTION = Selection()
REPORT_FILES = re.compile(
    r"(scores|leads|stopping|aggregates|published)\.csv|.+__summary(-\d+)?\.tex"
    r"|.+__.+__(scores|curves|methods|sweep-\w+)(-?\d+)?\.(png|pdf)"
)


def add_file(files: dict[str, bytes], parts: list[str], suffix: str, content: bytes) -> str:
    """Returns the file's name, which is distinct even on a case-insensitive file system."""
    stem = "__".join(map(slugify, parts))
    is_taken = f"{stem}.{suffix}".lower() in map(str.lower, files)
    files[name := f"{stem}{f'-{len(files)}' * is_taken}.{suffix}"] = content
    return name


def report(
    directories: tyro.conf.Positional[list[Path]],
    selection: Selection = NO_SELECTION,
    out: Path | None = None,
    x_axis: XAxis = "agent-steps",
    pages: tuple[Path, ...] = (),
) -> None:
    """Print a summary of the finished runs, and write tables and figures.

    Args:
        directories: the --out of the run command, or any directory of runs; several are merged
        out: the directory to write to; by default report/ in the first directory
        x_axis: the horizontal axis of the learning curves
        pages: Markdown files whose marked tables are to be updated
    """
    require(directories, "name the directory to report on")
    for directory in directories:
        require(directory.is_dir(), f"{directory} is not a directory")
    page_texts = {page: render_page(page, directories) for page in pages}
    loader = load_runs(directories)
    comparisons = build_comparisons(loader, selection)
    tables, notes = make_tables(comparisons), list(dict.fromkeys(loader.notes))
    summaries = [table for table in tables if table.kind == "summary"]
    print("", *map(format_text, summaries), *map(make_printable, notes), sep="\n\n", flush=True)

    files: dict[str, bytes] = {}
    for comparison, summary in zip(comparisons, summaries, strict=True):
        add_file(files, [comparison.suite, "summary"], "tex", format_latex(summary).encode())
    for kind in dict.fromkeys(table.kind for table in tables if table.records):
        files[f"{kind}.csv"] = format_csv([r for t in tables if t.kind == kind for r in t.records])
    plots = {
        (comparison.suite, task, kind): plot
        for comparison in comparisons
        for task in comparison.tasks
        for kind, plot in make_plots(comparison, task, x_axis).items()
    }
    worker_count = -1 if len(plots) > 20 else 1  # starting workers takes as long as several plots
    figures = Parallel(worker_count)(delayed(draw_plot)(plot) for plot in plots.values())
    parts = ["# Results", *map(escape_markdown, notes)]
    parts += [*(format_markdown(table) for table in tables if table.rows), "## Figures"]
    for key, contents in zip(plots, figures, strict=True):
        names = {suffix: add_file(files, [*key], suffix, data) for suffix, data in contents.items()}
        parts.append(f"![{escape_markdown(', '.join(key))}]({quote(names['png'])})")
    files["report.md"] = "\n\n".join(parts).encode() + b"\n"

    out = out or directories[0] / "report"
    with lock_directory(out):
        for path in out.iterdir():
            if REPORT_FILES.fullmatch(path.name) and path.name not in files:
                path.unlink()
        for name, content in files.items():
            write_atomically(out / name, content)
    for page, text in page_texts.items():
        write_atomically(page, text.encode())
    print(f"\nAll tables and figures: {out / 'report.md'}")
