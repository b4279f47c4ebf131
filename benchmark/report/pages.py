"""Markdown pages in which the report fills the text between two marker comments."""

import re
import shlex
from pathlib import Path

import tyro

from ..common import require
from .comparison import Selection, build_comparisons
from .formats import format_markdown
from .load import load_runs
from .tables import make_tables

BLOCK = re.compile(
    r"(?ms)^<!-- report: (\w+)([^\n]*?) -->$(?:(?!<!-- report:).)*?^<!-- end report -->$"
)


def render_page(page: Path, directories: list[Path]) -> str:
    """The page with current tables. It is up to date if this equals its text."""

    def render_block(match: re.Match[str]) -> str:
        kind, flags = match.groups()
        selection = tyro.cli(Selection, prog=f"{page}: {kind}", args=shlex.split(flags))
        tables = make_tables(build_comparisons(load_runs(directories), selection))
        parts = [format_markdown(t, "**{}**") for t in tables if t.kind == kind and t.rows]
        require(parts, f"{page}: the report has no table for {kind}{flags}")
        return "\n\n".join([f"<!-- report: {kind}{flags} -->", *parts, "<!-- end report -->"])

    text = page.read_text(encoding="utf-8-sig")
    marker_count = len(re.findall(r"(?m)^<!-- report:", text))
    text, block_count = BLOCK.subn(render_block, text)
    require(
        0 < block_count == marker_count,
        f"{page} needs pairs of lines <!-- report: TABLE --> and <!-- end report -->",
    )
    return text
