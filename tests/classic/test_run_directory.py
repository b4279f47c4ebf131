"""Flags, the run directory, --evaluate, --capture-video and --track."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import pytest
import torch
from classic_helpers import (
    CLASSIC,
    CounterEnv,
    a2c,
    a2c_continuous,
    dqn,
    get_short_flags,
    parametrize_scripts,
    register_env,
    reinforce,
    sac_state,
)
from helpers import call_main, get_exit_message, read_files, read_results, run_script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FORMAT_1_RUN = Path(__file__).parent / "format_1"  # written by release 0.1.0
each_main = parametrize_scripts([reinforce, a2c])  # the other scripts have a2c.py's main


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))


@pytest.fixture(scope="module", params=CLASSIC, ids=lambda script: script.__name__)
def finished_run(request, tmp_path_factory):
    script, run_dir = request.param, tmp_path_factory.mktemp("finished")
    call_main(script, *get_short_flags(script), "--run-dir", run_dir)
    return script, run_dir


def have_equal_weights(*run_dirs):
    first, second = (torch.load(run_dir / "weights.pt")["agent"] for run_dir in run_dirs)
    return all(torch.equal(first[name], second[name]) for name in first)


def test_the_run_directory_has_format_1(finished_run):
    script, run_dir = finished_run
    results, stored = read_results(run_dir), read_results(FORMAT_1_RUN)
    assert results.keys() == stored.keys()
    assert results["versions"].keys() == stored["versions"].keys()
    assert (run_dir / results["script"]).read_bytes() == script.SOURCE
    assert results["script_sha256"] == hashlib.sha256(script.SOURCE).hexdigest()
    assert (results["format"], results["env_id"], results["seed"]) == (1, script.Args.env_id, 1)
    assert results["updates"] > 0 and results["train_seconds"] > 0
    assert results["args"]["total_timesteps"] == 60 and "run_dir" not in results["args"]
    first_step, second_step = (row[0] for row in results["curves"]["eval/train"])
    assert 25 <= first_step < 50 <= second_step

    events = EventAccumulator(str(run_dir)).Reload()
    assert "charts/SPS" in results["curves"] and "losses/" in " ".join(results["curves"])
    for tag, rows in results["curves"].items():
        scalars = [(event.step, event.value) for event in events.Scalars(tag)] if rows else []
        assert scalars == [(step, pytest.approx(value)) for step, _, value in rows]


def test_the_weights_depend_on_the_seed_and_not_on_evaluation(finished_run, tmp_path):
    script, run_dir = finished_run
    call_main(script, *get_short_flags(script), "--run-dir", "same", "--eval-every", 9999)
    call_main(script, *get_short_flags(script), "--run-dir", "other", "--eval-every=99", "--seed=2")
    assert have_equal_weights(tmp_path / "same", run_dir)
    assert not have_equal_weights(tmp_path / "other", run_dir)


def test_evaluate_repeats_the_scores_and_does_not_change_the_run(
    finished_run, tmp_path, monkeypatch, capsys
):
    script, run_dir = finished_run
    files, results = read_files(run_dir), read_results(run_dir)
    call_main(script, "--evaluate", run_dir, "--run-dir", "same")
    assert read_results(tmp_path / "same") == results
    call_main(script, "--evaluate", run_dir, "--run-dir", "more", "--eval-episodes", 3)
    more = read_results(tmp_path / "more")
    assert len(more["scores"]["train"]) == more["args"]["eval_episodes"] == 3
    monkeypatch.chdir(run_dir)
    call_main(script, "--evaluate", ".")
    assert capsys.readouterr().out.endswith(f"return {np.mean(results['scores']['train']):.1f}\n")
    assert read_files(run_dir) == files


def test_a_run_is_never_overwritten(finished_run):
    script, run_dir = finished_run
    files = read_files(run_dir)
    assert "not empty" in get_exit_message(script, "--run-dir", run_dir)
    assert "not empty" in get_exit_message(script, "--evaluate", run_dir, "--run-dir", run_dir)
    assert read_files(run_dir) == files


@parametrize_scripts(CLASSIC)
def test_another_script_prints_the_command_for_the_stored_copy(script):
    message = get_exit_message(script, "--evaluate", FORMAT_1_RUN)
    assert message.endswith(f"python {FORMAT_1_RUN}/a2c_continuous.py --evaluate {FORMAT_1_RUN}")


@pytest.mark.slow
def test_the_stored_copy_evaluates_a_format_1_run(tmp_path):
    run_dir = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    arguments = get_exit_message(a2c_continuous, "--evaluate", "run").split("python ")[1].split()
    output = subprocess.check_output([sys.executable, *arguments], text=True)
    assert f"episodes: {np.mean(read_results(run_dir)['scores']['train']):.1f} " in output


@pytest.mark.slow
@parametrize_scripts(CLASSIC)
def test_a_lone_copy_trains_and_records_without_a_display(script, tmp_path):
    flags = [*get_short_flags(script), "--capture-video"]
    process = run_script(script, tmp_path, *flags, PYTHONIOENCODING="ascii")
    assert process.returncode == 0, process.stderr
    assert "Warning" not in process.stderr and "Traceback" not in process.stderr
    [run_dir] = (tmp_path / "runs").iterdir()
    assert run_dir.name.startswith(f"{script.Args.env_id}__{script.__name__}__1__")
    assert process.stdout.splitlines()[-1].startswith(f"runs/{run_dir.name}: stopped at step")
    frames = iio.imread(run_dir / "videos/train.mp4", plugin="pyav")
    assert frames[0].std() > 5 and not np.array_equal(frames[0], frames[-1])


@each_main
@pytest.mark.filterwarnings("ignore:.*render fps", "ignore::DeprecationWarning:imageio")
def test_a_video_needs_neither_a_frame_rate_nor_even_sides(script, tmp_path):
    call_main(script, *register_env(script), "--capture-video")
    frames = iio.imread(tmp_path / "run/videos/train.mp4", plugin="pyav")
    assert frames.mean(axis=(1, 2, 3)) == pytest.approx([0, 50, 100, 150], abs=4)

    call_main(script, "--evaluate", "run", "--run-dir", "without")
    call_main(script, "--evaluate", "run", "--run-dir", "with", "--capture-video")
    assert sorted(path.parts[-3] for path in tmp_path.glob("*/videos/*")) == ["run", "with"]


@each_main
@pytest.mark.filterwarnings("ignore:.*render fps")
def test_results_are_saved_before_the_video(script, tmp_path):
    class BrokenRendererEnv(CounterEnv):
        def render(self):
            raise OSError("no renderer")

    with pytest.raises(OSError, match="no renderer"):
        call_main(script, *register_env(script, BrokenRendererEnv), "--capture-video")
    assert read_results(tmp_path / "run")["scores"] == {"train": [6, 6]}


@each_main
def test_track_starts_wandb_before_the_summary_writer(script, tmp_path, monkeypatch):
    calls = []
    stub = SimpleNamespace(init=lambda **kwargs: calls.append((kwargs, read_files(tmp_path))))
    monkeypatch.setitem(sys.modules, "wandb", stub)
    flags = [*register_env(script), "--track"]
    call_main(script, *flags)
    call_main(script, "--evaluate", "run")  # --track is not inherited from the run
    config = vars(script.parse_args(flags))
    assert calls == [({"sync_tensorboard": True, "config": config, "name": "run"}, {})]


@parametrize_scripts(CLASSIC)
def test_every_number_is_range_checked_before_anything_is_written(script, tmp_path):
    numbers = {name for name, value in vars(script.Args()).items() if type(value) in (int, float)}
    assert script.RANGES.keys() <= numbers
    arguments = [f"--{name.replace('_', '-')}=-1" for name in numbers]
    for argument in [*arguments, "--gamma=1.5", "--learning-rate=nan", "--eval-episodes=0"]:
        assert argument.split("=")[0] + " must be in" in get_exit_message(script, argument)
    assert not list(tmp_path.iterdir())


@parametrize_scripts([dqn, sac_state])
def test_a_run_without_updates_is_rejected(script):
    assert "--total-timesteps must exceed" in get_exit_message(script, "--total-timesteps", 1000)


@each_main
@pytest.mark.parametrize(
    ("flags", "error", "cause"),
    [
        ("--env-id Cartpole-v1", gym.error.NameNotFound, "CartPole"),
        ("--env-id no_such_module:Task-v0", ModuleNotFoundError, "no_such_module"),
        ("--device gpu", RuntimeError, "gpu"),
        ("--evaluate .", FileNotFoundError, "results.json"),
    ],
)
def test_a_library_error_comes_before_anything_is_written(script, flags, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        call_main(script, *flags.split())
    assert not list(tmp_path.iterdir())
