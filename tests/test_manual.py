"""The manual points only at things that exist, and its report is up to date."""

import re
from importlib.metadata import version

import numpy as np
import pytest
import sac_curl_randconv
from helpers import ROOT, SCRIPTS, call_main, read_results

from benchmark.report import render_page, report

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)(.*?)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_the_reading_path_uses_the_names_in_the_method(script):
    sections = (ROOT / "docs/reading.md").read_text(encoding="utf-8").split("\n#")
    [section] = [text for text in sections if f"`{script.SCRIPT.name}`:" in text.split("\n")[0]]
    code = script.SOURCE.decode().split("@dataclass")[1]
    names = re.findall(r"`([\w.]+)`", section.split("In the code:")[1])
    assert names and {name.split(".")[-1] for name in names} <= set(re.findall(r"\w+", code))


def test_every_install_command_names_the_dm_control_that_is_tested():
    files = [*PAGES, ROOT / "requirements.txt", ROOT / "pyproject.toml", *ROOT.glob(".ci/*")]
    text = " ".join(file.read_text(encoding="utf-8") for file in files)
    assert set(re.findall(r"dm_control==([\d.]+\d)", text)) == {version("dm_control")}


def test_the_stored_report_is_that_of_the_stored_results(tmp_path):
    stored = ROOT / "benchmark/results"
    report([stored], out=tmp_path)
    for name in ("report.md", "leads.csv"):
        assert (tmp_path / name).read_bytes() == (stored / "report" / name).read_bytes()


@pytest.mark.parametrize("name", ["README.md", "docs/results.md"])
def test_tables_are_those_of_the_stored_results(name):
    page = ROOT / name
    assert render_page(page, [ROOT / "benchmark/results"]) == page.read_text(encoding="utf-8")


def test_the_stored_agent_of_the_readme_walks(tmp_path):
    [run_dir] = re.findall(r"--evaluate (\S+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    flags = "--eval-modes", "train", "--run-dir", "out"
    call_main(sac_curl_randconv, "--evaluate", ROOT / run_dir, *flags)
    assert np.mean(read_results(tmp_path / "out")["scores"]["train"]) > 700
