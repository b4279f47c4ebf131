"""Tables as terminal text, Markdown, LaTeX and CSV. In each, a user's name stays text."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pylatexenc.latexencode import unicode_to_latex
from tabulate import tabulate

from ..common import make_printable
from .stats import Estimate

Row = dict[str, Any]


@dataclass
class Table:
    kind: str  # also the name of the CSV file of its records
    title: str
    rows: list[Row] = field(default_factory=list)
    records: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def format_number(value: float, scale: float) -> str:
    return f"{value:z.{0 if scale >= 50 else 2}f}"


def format_mean(values: np.ndarray, scale: float) -> str:
    deviation = f" ± {format_number(values.std(ddof=1), scale)}" if len(values) > 1 else ""
    return format_number(values.mean(), scale) + deviation


def format_estimate(estimate: Estimate, scale: float) -> str:
    bounds = ", ".join(format_number(bound, scale) for bound in estimate[1:3] if bound is not None)
    return f"{format_number(estimate.value, scale)} [{bounds or 'no interval'}]"


def list_columns(rows: list[Row]) -> list[str]:
    """Every key of the rows, in the order of the longest row."""
    return list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))


def format_grid(table: Table, escape: Callable[[str], str], style: str) -> str:
    names = list_columns(table.rows)
    cells = [[escape(row.get(name, "")) for name in names] for row in table.rows]
    return tabulate(cells, [*map(escape, names)], style, disable_numparse=True)


def format_text(table: Table) -> str:
    grid = format_grid(table, make_printable, "simple")
    return "\n".join([make_printable(table.title), grid, *map(make_printable, table.notes)])


def escape_markdown(text: str) -> str:
    # An underscore within a word, as in the modes' names, has no meaning in Markdown.
    return re.sub(r"([\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", make_printable(text))


def format_markdown(table: Table, heading: str = "## {}") -> str:
    title = heading.format(escape_markdown(table.title))
    notes = "\n".join(f"- {escape_markdown(note)}" for note in table.notes)
    return "\n\n".join([title, format_grid(table, escape_markdown, "github"), notes]).rstrip()


def escape_latex(text: str) -> str:
    """The braces keep a leading [ or * from being an argument of the previous line break."""
    latex = unicode_to_latex(
        make_printable(text), unknown_char_policy="unihex", unknown_char_warning=False
    )
    return "{" + latex.replace("|", r"\textbar{}").replace("--", "-{}-") + "}"


def format_latex(table: Table) -> str:
    """A tabular that needs only booktabs, with the table's notes in its last rows."""
    names = list_columns(table.rows)
    rows = [names, *([row.get(name, "") for name in names] for row in table.rows)]
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    alignment = "".join("l" if name in ("task", "method") else "r" for name in names)
    note_format = rf"\multicolumn{{{len(names)}}}{{p{{0.8\linewidth}}}}{{\footnotesize%s}} \\"
    lines = [f"% {make_printable(table.title)}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    lines += [header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join(
        [*lines, *(note_format % escape_latex(n) for n in table.notes), "\\end{tabular}\n"]
    )


def escape_csv(value: Any) -> Any:
    """A spreadsheet would evaluate text that starts like a formula."""
    if not isinstance(value, str):
        return f"{value:.8g}" if isinstance(value, float) else value
    value = make_printable(value)
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def format_csv(records: list[Row]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), list_columns(records))
    writer.writeheader()
    writer.writerows({name: escape_csv(value) for name, value in r.items()} for r in records)
    return text.getvalue().encode("utf-8-sig")  # without the byte order mark, Excel misreads α
