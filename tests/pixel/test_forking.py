"""The recipes of docs/forking.md, carried out as written, but with tiny runs."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sac_curl_randconv
from helpers import ROOT, TINY, have_equal_weights, read_results, run_script

from benchmark import __main__ as command

pytestmark = pytest.mark.slow


def read_block(heading, language, index=0):
    section = (ROOT / "docs/forking.md").read_text(encoding="utf-8").split(f"## {heading}")[1]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)[index]


def apply_recipe(script, heading):
    source = script.SOURCE.decode()
    for hunk in read_block(heading, "diff").split("\n\n"):
        lines = hunk.splitlines()
        old, new = ("\n".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def test_change_the_augmentation_and_sweep_its_flag():
    source = apply_recipe(sac_curl_randconv, "Change the augmentation")
    Path("my_fork.py").write_text(source, "utf-8")
    lines = read_block("Sweep its flag", "sh").splitlines()
    *runs, report = (shlex.split(line.removeprefix("python -m benchmark")) for line in lines)
    for run in runs:
        command.main([*run, "--seeds", "101", *TINY[2:], "--eval-modes", "train"])
    command.main(report)
    assert not have_equal_weights(*Path("mine/runs").glob("*my_fork*"))
    table = Path("mine/report/ablation__summary.tex").read_text(encoding="utf-8")
    assert "noise-std=10" in table and "noise-std=20" in table and "falling" in table
    assert list(Path("mine/report").glob("*sweep-noise*.pdf"))

    shutil.copytree(ROOT / "benchmark/results", "benchmark/results")
    line = read_block("Sweep its flag", "sh", index=1)
    command.main(shlex.split(line.removeprefix("python -m benchmark")))
    table = Path("compared/ablation__summary.tex").read_text(encoding="utf-8")
    assert "noise-std=10" in table and "CURL" in table


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "InvertedPendulum-v5"])
def test_use_another_environment(tmp_path, env_id):
    source = apply_recipe(sac_curl_randconv, "Use another environment")
    flags = *TINY, "--env-id", env_id, "--run-dir", "run"
    process = run_script(sac_curl_randconv, tmp_path, *flags, source=source)
    assert process.returncode == 0, process.stderr
    results = read_results(tmp_path / "run")
    assert list(results["scores"]) == ["train"] and results["updates"] >= 25


@pytest.mark.plumbing
def test_load_a_trained_agent(script, finished_run):
    shutil.copytree(finished_run[0], "runs/mine")
    shutil.copy(script.SCRIPT, "my_fork.py")
    code = read_block("Load a trained agent", "python").replace("seed=0", "seed=1000")
    episode_return = float(subprocess.check_output([sys.executable, "-c", code]))
    [expected] = read_results(finished_run[0])["scores"]["train"]
    assert (episode_return == pytest.approx(expected, rel=1e-4)) != hasattr(script, "Adapter")
