"""Execution: commands, failures, interrupts, concurrent calls and scheduling."""

import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import archspec.cpu
import psutil
import pytest
from toys import (
    PIXEL_SUITE,
    ROOT,
    SUITE,
    count_starts,
    edit_file,
    get_exit_message,
    list_live_pids,
    read_means,
    read_records,
    read_starts,
    run_command,
    run_suite,
    start_suite,
    wait_until,
    write_file,
    write_suite,
)

from benchmark.runner import local, progress
from benchmark.runner.options import ExecutionOptions, RunOptions
from benchmark.runner.plan import plan_suites
from benchmark.runner.process import run_process
from benchmark.runner.resources import Resources, estimate_resources

ONE = "--methods plain --tasks left"


@pytest.fixture(autouse=True)
def suite(plots):
    write_suite()


def list_commands(capsys, flags=""):
    capsys.readouterr()
    run_suite(f"--dry-run {flags}")
    return [shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines()[:-1]]


def test_a_suite_runs_once_and_is_reported(capsys):
    run_suite()
    scores = {"plain": 101.5, "better": 201.5}
    assert read_means() == {(m, task): scores[m] for m in scores for task in ("left", "right")}
    output = capsys.readouterr()
    assert "202 ± 1" in output.out and "8 of 8 runs done" in output.err
    assert read_records()[0]["machines"].startswith(archspec.cpu.brand_string())
    run_suite()
    assert count_starts() == [1] * 8


@pytest.mark.parametrize(("is_terminal", "refresh_count"), [(True, 20), (False, 1)])
def test_progress_does_not_fill_a_log(capsys, monkeypatch, is_terminal, refresh_count):
    job = Mock(read_progress=lambda: 0.5)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    progress.show_progress([job], iter([[job]] * 20 + [[]]).__next__)
    output = capsys.readouterr().err
    assert output.count("0 of 1 runs done") == refresh_count and "1 of 1 runs done" in output


def test_a_dry_run_lists_the_commands_and_writes_nothing(capsys, tmp_path):
    [[*fixed, run_dir, resume]] = list_commands(capsys, "--methods better --tasks right --seeds 5")
    assert fixed == shlex.split(f"{tmp_path}/toy.py --score 200 --env-id right --seed 5 --run-dir")
    assert Path(run_dir).parent == tmp_path / "out/runs" and resume == "--resume"
    assert not Path("out").exists()


def test_flags_go_to_the_scripts_that_have_them_and_a_methods_own_take_precedence():
    write_suite('flags = "--score 40"\n' + SUITE)
    source = Path("toy.py").read_text().replace('parser.add_argument("--score"', "# (")
    write_file("my forks/plain.py", source.replace("args.score", "500"))
    run_suite("--script 'my forks/plain.py' --score 300 --tasks left --seeds 1")
    expected = {"plain": 301, "better": 201, "my forks/plain.py": 501}
    assert read_means() == {(method, "left"): score for method, score in expected.items()}


def test_without_suite_tasks_a_fork_runs_on_its_default_task():
    write_suite('seeds = [1]\nmethods.a = { script = "toy.py", tasks = ["left", "right"] }')
    run_suite("--script toy.py")
    assert set(read_means()) == {("a", "left"), ("a", "right"), ("toy", "toy-task")}


def test_a_failure_is_shown_and_stops_no_other_run(capsys, monkeypatch):
    monkeypatch.setenv("FAILING_SEED", "1")
    assert "2 of 4 runs failed" in get_exit_message(run_suite, "--tasks left")
    output = capsys.readouterr().out
    assert "--env-id left --seed 1\n     40%|####\n    training diverged\n" in output
    assert "Missing on left: plain, seed 1." in output
    assert read_means() == {("plain", "left"): 102, ("better", "left"): 202}


def test_when_every_run_fails_the_command_fails(capsys, monkeypatch):
    monkeypatch.setenv("FAILING_SEED", "1")
    assert "1 of 1 runs failed" in get_exit_message(run_suite, f"{ONE} --seeds 1")
    assert "training diverged" in capsys.readouterr().out


def test_a_damaged_result_is_set_aside_and_run_again():
    run_suite(f"{ONE} --seeds 1")
    [result] = Path("out").glob("runs/*/results.json")
    result.write_text("{")
    run_suite(f"{ONE} --seeds 1")
    assert [p.read_text() for p in Path("out").glob("work/*broken*/results.json")] == ["{"]
    assert read_means() == {("plain", "left"): 101}


@pytest.mark.parametrize(("number", "resumable"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_an_interrupt_leaves_no_process_and_the_next_call_resumes(number, resumable):
    if not resumable:
        edit_file("toy.py", 'parser.add_argument("--resume"', "# (")
    flags = f"{ONE} --wait-for go --jobs 1"
    process = start_suite(flags)
    wait_until(lambda: count_starts() == [1])
    process.send_signal(number)
    assert "error: interrupted" in process.communicate(timeout=60)[0] and process.returncode == 1
    wait_until(lambda: not list_live_pids())
    Path("go").touch()
    run_suite(flags)
    assert count_starts() == ([1, 2] if resumable else [1, 1])
    assert read_means() == {("plain", "left"): 101.5}


@pytest.mark.slow
def test_two_calls_on_one_directory_run_each_run_once():
    calls = [start_suite(f"--wait-for go --seeds {seeds}") for seeds in ("1 2", "1 2 3")]
    for call in calls:
        assert "to run" in call.stdout.readline()
    write_file("toy.py", "edited while runs are queued")
    Path("go").touch()
    for call in calls:
        output = call.communicate(timeout=120)[0]
        assert call.returncode == 0, output
    run_command("report out")
    assert count_starts() == [1] * 12 and {record["seeds"] for record in read_records()} == {"3"}


def test_special_characters_in_names_and_paths_stay_text():
    name, label, out = '=SUM(1) | "α" <b>$x_$', "it's a | $(touch injected)", "my 'out' | =1"
    write_suite(
        f"seeds = [1]\ntasks = ['a/b c']\n[methods.'{name}']\n"
        f'script = "toy.py"\nflags = ["--label", "{label}"]'
    )
    run_suite(shlex.join(["--out", out]))
    assert read_means(out) == {(f"'{name}", "a/b c"): 101} and not Path("injected").exists()
    assert label in next(Path(out).glob("runs/*/results.json")).read_text()
    assert r'| =SUM(1) \| "α" \<b\>\$x\_\$ |' in Path(out, "report/report.md").read_text()


CPU, GPU = Resources(1, 1, 1, False), Resources(1, 2, 4, True)


@pytest.mark.parametrize(
    ("demands", "gpus", "options", "expected"),
    [
        ([CPU] * 20, ["3"], {"jobs": 8}, [None] * 8),
        ([CPU] * 20, [], {}, [None] * 16),
        ([GPU] * 20, [], {}, [None] * 8),  # 2 cores each
        ([GPU._replace(memory=14)] * 9, [], {}, [None] * 2),
        ([CPU._replace(memory=99), CPU], [], {}, [None]),
        ([GPU] * 3 + [CPU] * 2, ["3", "5"], {}, ["3", "5", None, None]),
        ([GPU] * 9, ["3", "5"], {"runs_per_gpu": 2}, ["3", "5", "3", "5"]),
        ([GPU] * 9, ["3", "5"], {"gpus": 1, "runs_per_gpu": 2}, ["3", "3"]),
        ([GPU] * 9, ["3", "5"], {"gpus": 0, "jobs": 3}, [""] * 3),
    ],
)
def test_jobs_start_when_their_resources_are_free(monkeypatch, demands, gpus, options, expected):
    monkeypatch.setattr(local, "cpu_count", lambda: 16)
    monkeypatch.setattr(local, "list_gpus", lambda: gpus)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: Mock(available=32e9))
    jobs = [Mock(resources=demand) for demand in demands]
    scheduler = local.Scheduler(jobs, ExecutionOptions(**options))
    scheduler.poll_jobs()
    scheduler.pool.shutdown()
    variables = [job.execute.call_args.args[0] for job in jobs if job.execute.called]
    assert [own.get("CUDA_VISIBLE_DEVICES") for own in variables] == expected


def test_a_gpu_is_passed_on_when_its_run_ends(monkeypatch):
    monkeypatch.setattr(local, "cpu_count", lambda: 16)
    monkeypatch.setattr(local, "list_gpus", lambda: ["4", "7"])
    write_suite("gpu = true\n" + SUITE)
    claim = "gpu = Path(os.environ['CUDA_VISIBLE_DEVICES']); gpu.mkdir(); time.sleep(0.1)"
    edit_file("toy.py", "results = {", f"{claim}; gpu.rmdir()\nresults = {{")
    run_suite("--gpus 2 --threads 3")  # two runs on one GPU would fail in mkdir
    envs = [start["env"] for [start] in read_starts()]
    assert {e["CUDA_VISIBLE_DEVICES"] + e["OMP_NUM_THREADS"] for e in envs} == {"43", "73"}


def test_resources_follow_the_settings_unless_they_are_stated():
    write_suite(
        f"{PIXEL_SUITE}methods.toy.script = 'toy.py'\n"
        "methods.paper = { script = 'pixel_toy.py', flags = '--preset paper --device cpu' }\n"
        "methods.stated = { script = 'toy.py', flags = '--score 1', cores = 4, memory = 0.5 }"
    )
    _, jobs = plan_suites(RunOptions("mine.toml"), [])
    expected = [GPU, CPU, Resources(1, 2, 6, False), Resources(1, 4, 0.5, False)]
    assert [job.resources for job in jobs] == expected
    classic = {"num_envs": "128", "device": "cuda"}
    assert estimate_resources(classic, True, ExecutionOptions(memory=5)) == (1, 1, 5, True)
    assert estimate_resources({}, False, ExecutionOptions(slurm=True)).memory == 8


WINDOWS = """
import os, signal, subprocess, sys
sys.modules["fcntl"] = None
del os.killpg, signal.SIGKILL, signal.SIGHUP
import filelock
filelock.lock_descriptor = lambda descriptor, blocking: True  # on Windows it calls LockFileEx
class Popen(subprocess.Popen):
    kill = subprocess.Popen.terminate
    def __init__(self, *args, **kwargs):
        assert not kwargs.get("pass_fds"), "pass_fds not supported on Windows."
        super().__init__(*args, **kwargs)
subprocess.Popen = Popen
from benchmark.__main__ import main
main(["run", "mine.toml", "--out", "out", "--seeds", "1", "--tasks", "left"])
"""


def test_run_needs_no_posix_interface_and_no_utf8_terminal():
    write_suite(SUITE.replace("better", '"α"'))
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "cp1252"}
    process = subprocess.run([sys.executable, "-W", "ignore", "-c", WINDOWS], env=env)
    assert process.returncode == 0 and read_means()["α", "left"] == 201


def test_without_process_groups_an_interrupt_kills_the_descendants(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    command = [
        sys.executable,
        "toy.py",
        "--seed",
        "1",
        "--run-dir",
        "out/runs/a",
        "--wait-for",
        "x",
    ]
    stop_event = threading.Event()
    with Path("log").open("w") as log:
        thread = threading.Thread(target=run_process, args=(command, None, log, 0, stop_event))
        thread.start()
        try:
            wait_until(lambda: len(list_live_pids()) == 2)
        finally:
            stop_event.set()
            thread.join()
    wait_until(lambda: not list_live_pids())
