"""Helpers for running suites of toy.py and pixel_toy.py."""

import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmark.__main__ import main

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SUITE = """\
tasks = ["left", "right"]
seeds = [1, 2]
baseline = "plain"

[methods]
plain = { script = "toy.py" }
better = { script = "toy.py", flags = "--score 200" }
"""
PIXEL_SUITE = 'seeds = [1]\nmethods.pixel.script = "pixel_toy.py"\n'


def write_suite(text=SUITE):
    for name in ("toy.py", "pixel_toy.py"):
        shutil.copy(HERE / name, name)
    Path("mine.toml").write_text(text, encoding="utf-8")


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def edit_file(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    write_file(path, text.replace(old, new))


def run_command(line):
    main(shlex.split(line))


def run_suite(flags=""):
    run_command(f"run mine.toml --out out --gpus 0 {flags}")


def get_exit_message(function, *arguments):
    with pytest.raises(SystemExit) as caught:
        function(*arguments)
    return str(caught.value)


def restore_signals():
    """Under nohup or in the background, pytest ignores these, and a child would inherit that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def start_suite(flags):
    """The run command as a separate process."""
    command = [sys.executable, "-m", "benchmark", "run", "mine.toml", "--out", "out", "--gpus", "0"]
    return subprocess.Popen(
        command + shlex.split(flags),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=restore_signals,
    )


def read_starts(out="out"):
    """For each run directory, a record of each time that a toy started training in it."""
    paths = Path(out).glob("runs/*/starts")
    return [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]


def count_starts(out="out"):
    return sorted(map(len, read_starts(out)))


def list_live_pids():
    live = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    return live & {pid for starts in read_starts() for start in starts for pid in start["pids"]}


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def read_records(name="scores", out="out"):
    with Path(out, "report", f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_means(out="out"):
    records = (record for record in read_records(out=out) if record["mode"] == "train")
    return {(record["method"], record["task"]): float(record["mean"]) for record in records}
