"""format_1/ holds a run of commit c0bffc6: its script, its results and a checkpoint."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sac_curl_randconv as script
from helpers import get_exit_message, read_files, read_results

from benchmark.report import report

STORED = Path(__file__).with_name("format_1")
FLAGS = """--env-id cartpole-swingup --action-repeat 100 --total-timesteps 40 --learning-starts 8
--batch-size 8 --buffer-size 30 --eval-episodes 1 --device cpu --hidden-size 4 --image-size 9
--crop-size 8 --strides 6 --eval-every 15000"""


def run_suggested_command(flags, settings):
    """Today's script refuses the run, and prints the command for the run's own copy."""
    before = read_files(Path("run"))
    command = get_exit_message(script, *flags.split()).split("the run's script: python ")[1]
    assert read_files(Path("run")) == before
    return subprocess.check_output(
        [sys.executable, *shlex.split(f"{command} {settings}")], text=True
    )


def test_a_stored_run_gets_its_score_again():
    shutil.copytree(STORED, "run")
    output = run_suggested_command("--evaluate run", "--device cpu")
    [row] = (line.split() for line in output.splitlines() if line.startswith("train"))
    assert [float(row[1])] == pytest.approx(read_results(STORED)["scores"]["train"], rel=0.05)


def test_a_stored_checkpoint_resumes():
    shutil.copytree(STORED, "run", ignore=shutil.ignore_patterns("results.json", "weights.pt"))
    run_suggested_command("--run-dir run --resume", FLAGS)
    before, after = (
        read_results(run_dir)["curves"]["charts/episodic_return"]
        for run_dir in (STORED, Path("run"))
    )
    assert after[:2] == before[:2] and [row[0] for row in after] == [10, 20, 30, 40]


def test_a_stored_result_is_reported(capsys):
    report([STORED], out=Path("report"))
    [score] = read_results(STORED)["scores"]["train"]
    assert f"{score:.0f}" in capsys.readouterr().out
