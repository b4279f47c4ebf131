"""The script as its users run it: the run directory, evaluation, crashes and resuming."""

import hashlib
import os
import shutil
import signal
import sys
import time
from types import SimpleNamespace

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    TINY,
    call_main,
    have_equal_weights,
    read_events,
    read_files,
    read_results,
    run_script,
    start_script,
)

pytestmark = pytest.mark.plumbing

MODES = ["train", "color_hard", "video_easy"]
RUN = *TINY, "--eval-modes", "train", "--run-dir", "run"


def test_a_lone_copy_writes_a_complete_run_directory(script, finished_run):
    run, process = finished_run
    assert run.name.startswith(f"cartpole-swingup__{script.__name__}__1__")
    files = {path.name for path in run.iterdir() if not path.name.startswith("events.")}
    assert files == {"results.json", "settings.json", "weights.pt", "videos", script.SCRIPT.name}
    results = read_results(run)
    copied = hashlib.sha256((run / results["script"]).read_bytes()).hexdigest()
    assert results["script_sha256"] == copied == hashlib.sha256(script.SOURCE).hexdigest()
    expected = {"format": 1, "env_id": "cartpole-swingup", "seed": 1, "video_source": "generated"}
    expected |= {"agent_steps": 60, "simulator_steps": 6000, "updates": 25, "video_sha256": None}
    assert expected.items() <= results.items()
    assert results["args"]["action_repeat"] == 100 and "run_dir" not in results["args"]
    assert results["versions"]["mujoco"] and results["train_seconds"] > 0
    steps = {name: [row[0] for row in rows] for name, rows in results["curves"].items()}
    assert steps.pop("charts/episodic_return") == [20, 40, 60]
    assert steps == {f"eval/{mode}": [40, 60] for mode in MODES}

    first, second, *table = process.stdout.splitlines()
    assert "on cpu, rendered by " in first and "None" not in first
    assert f"tensorboard --logdir runs/{run.name}" in second
    assert "episodic_return=" in process.stderr and (process.stdout + process.stderr).isascii()
    assert "Traceback" not in process.stderr and "Warning" not in process.stderr
    for mode, line in zip(MODES, table, strict=False):
        assert line.split()[:2] == [mode, f"{results['scores'][mode][0]:.0f}"]


def test_triton_is_loaded_before_opengl(script, tmp_path):
    """The other order is a segmentation fault with the CUDA wheel of torch, even with no GPU."""
    check = "print('torch._dynamo' in sys.modules, 'OpenGL' in sys.modules)"
    source = script.SOURCE.decode().replace("main(sys.argv[1:])", check)
    assert run_script(script, tmp_path, source=source).stdout == "True False\n"


def test_tensorboard_has_losses_values_scores_and_settings(script, finished_run):
    events = read_events(finished_run[0])
    tags = {"losses/qf_loss", "losses/actor_loss", *(f"eval/{mode}" for mode in MODES)}
    tags |= {f"charts/{name}" for name in ("SPS", "q", "entropy", "temperature")}
    assert tags <= set(events.Tags()["scalars"])
    [text] = events.Tensors("hyperparameters/text_summary")
    assert b"action_repeat=100" in text.tensor_proto.string_val[0]
    if hasattr(script.Args, "alpha_end"):
        assert events.Scalars("charts/alpha")[-1].value == pytest.approx(0.2 + 2 / 60)


def test_the_tensorboard_image_is_the_encoders_input(script, tmp_path, monkeypatch):
    """Wherever a fork augments, as here outside any function of the script."""
    forward = script.Encoder.forward
    monkeypatch.setattr(script.Encoder, "forward", lambda s, x, a: forward(s, 0 * x + 77, a))
    call_main(script, *RUN)
    image = read_events(tmp_path / "run").Images("encoder_input")[-1]
    assert set(iio.imread(image.encoded_image_string).flat) == {77}


def test_track_starts_wandb_before_tensorboard(script, tmp_path, monkeypatch):
    calls = []

    def init(**options):
        calls.append((options, list(tmp_path.glob("run/events.*"))))

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    call_main(script, *RUN, "--track")
    [(options, event_files)] = calls
    assert options["sync_tensorboard"] and options["config"]["seed"] == 1 and not event_files


def test_each_mode_is_recorded(script, finished_run):
    videos = [iio.imread(finished_run[0] / f"videos/{mode}.mp4", plugin="pyav") for mode in MODES]
    for index, video in enumerate(videos):
        assert video.shape == (10, 256, 256, 3)
        assert video[0].std((0, 1)).min() > 5 and not np.array_equal(video[0], video[-1])
        assert np.abs(video.astype(int) - videos[index - 1]).mean() > 5


def test_evaluate_writes_new_scores_and_leaves_the_run_unchanged(script, finished_run, tmp_path):
    run, before = finished_run[0], read_files(finished_run[0])
    call_main(script, "--evaluate", run, "--capture-video")
    [output_dir] = (tmp_path / "evaluations").iterdir()
    assert read_results(output_dir)["scores"] == read_results(run)["scores"]

    flags = "--video-dir", output_dir / "videos", "--eval-episodes", 3, "--eval-modes", "video_hard"
    call_main(script, "--evaluate", run, *flags, "--run-dir", "out")
    results = read_results(tmp_path / "out")
    assert results["video_source"] == [f"{mode}.mp4" for mode in sorted(MODES)]
    assert len(results["video_sha256"]) == 64 and results["args"]["eval_episodes"] == 3
    assert list(results["scores"]) == ["video_hard"] and len(results["scores"]["video_hard"]) == 3
    assert results["curves"] == read_results(run)["curves"] and read_files(run) == before


def test_load_agent_restores_the_weights_and_the_settings(script, finished_run):
    agent = script.load_agent(str(finished_run[0]))
    stored = torch.load(finished_run[0] / "weights.pt")["agent"]
    torch.testing.assert_close(agent.state_dict(), stored)
    assert (agent.args.env_id, agent.args.action_repeat) == ("cartpole-swingup", 100)


def test_evaluation_and_checkpoints_do_not_change_the_weights_but_the_seed_does(
    script, finished_run, tmp_path
):
    modes = "--eval-modes", "color_hard", "video_hard"
    call_main(script, *RUN[:-1], "often", "--eval-every", 1, "--checkpoint-every", 1, *modes)
    call_main(script, *RUN[:-1], "never", "--eval-every", 999, "--checkpoint-every", 999)
    call_main(script, *RUN[:-1], "other", "--seed", 2)
    assert have_equal_weights(tmp_path / "often", finished_run[0])
    assert have_equal_weights(tmp_path / "never", finished_run[0])
    assert not have_equal_weights(tmp_path / "other", finished_run[0])


def assert_equal_runs(run, expected_run):
    assert have_equal_weights(run, expected_run) and not list(run.glob("checkpoint*"))
    results, expected = read_results(run), read_results(expected_run)
    for key in "scores", "simulator_steps", "updates":
        assert results[key] == expected[key]
    for name, rows in expected["curves"].items():
        assert [row[::2] for row in results["curves"][name]] == [row[::2] for row in rows]
    events, expected_events = read_events(run), read_events(expected_run)
    for tag in expected_events.Tags()["scalars"]:
        assert [e.step for e in events.Scalars(tag)] == [
            e.step for e in expected_events.Scalars(tag)
        ]


def write_half_a_checkpoint(content, path):
    return isinstance(content, list) and content[0]["agent_steps"] == 40 and path.write_text("half")


CRASHES = {  # name → (owner, function, condition on its arguments, the step to resume at)
    "before any checkpoint": ("Agent", "update", lambda _, __, p, ___: p > 0.2, 0),
    "after a checkpoint": ("Agent", "update", lambda _, __, p, ___: p > 0.6, 20),
    "while saving": ("torch", "save", write_half_a_checkpoint, 20),
    "before the results": (None, "save", lambda path, _: path.name == "results.json", 60),
}


@pytest.mark.parametrize("crash", CRASHES)
def test_a_resumed_run_equals_an_uninterrupted_one(script, finished_run, tmp_path, capsys, crash):
    owner_name, name, condition, step = CRASHES[crash]
    owner = getattr(script, owner_name) if owner_name else script
    function = getattr(owner, name)

    def crash_when(*args):
        if condition(*args):
            raise KeyboardInterrupt
        return function(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, crash_when)
        call_main(script, *TINY, "--run-dir", "run", "--resume")
    capsys.readouterr()
    time.sleep(1)  # TensorBoard orders event files by the second in their names
    call_main(script, *TINY, "--run-dir", "run", "--resume")
    assert f"Starting at step {step}." in capsys.readouterr().out
    assert_equal_runs(tmp_path / "run", finished_run[0])


@pytest.mark.parametrize("signal_name", ["SIGKILL", pytest.param("SIGINT", marks=pytest.mark.slow)])
def test_a_signal_leaves_no_process_and_the_run_resumes(
    script, finished_run, tmp_path, signal_name
):
    flags = *TINY, "--run-dir", "run", "--resume"
    process = start_script(script, tmp_path, *flags)
    while not (tmp_path / "run/checkpoint.pt").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    workers = psutil.Process(process.pid).children(recursive=True)
    kill = os.kill if signal_name == "SIGKILL" else os.killpg  # Ctrl-C reaches the whole group
    kill(process.pid, getattr(signal, signal_name))
    process.communicate(timeout=60)  # the workers hold its pipes open until they exit
    assert len(workers) > 2 and not (tmp_path / "run/results.json").exists()
    call_main(script, *flags)
    assert_equal_runs(tmp_path / "run", finished_run[0])


def test_a_checkpoint_is_written_every_minute(script, tmp_path, monkeypatch):
    clock, steps, save = iter(range(0, 10**6, 31)), [], script.save
    fake_time = SimpleNamespace(time=clock.__next__, time_ns=time.time_ns, perf_counter=time.time)
    monkeypatch.setattr(script, "time", fake_time)
    monkeypatch.setattr(script, "save", lambda path, x: steps.append(x) or save(path, x))
    call_main(script, *RUN, "--checkpoint-every", 999, "--total-timesteps", 100)
    assert sum(isinstance(content, list) for content in steps) == 2  # of 5 rounds of 31 seconds


def test_resuming_a_finished_run_adds_at_most_its_videos(script, finished_run, tmp_path, capsys):
    run = shutil.copytree(finished_run[0], tmp_path / "run")
    before = read_files(run)
    call_main(script, *TINY, "--run-dir", run, "--resume")
    assert read_files(run) == before and "video_easy" in capsys.readouterr().out
    shutil.rmtree(run / "videos")
    call_main(script, *TINY, "--run-dir", run, "--resume", "--capture-video")
    after = read_files(run)
    assert (
        after.keys() == before.keys()
        and after[run / "results.json"] == before[run / "results.json"]
    )


@pytest.mark.parametrize("step", [26, 38])  # within a round, and just before a checkpoint
def test_a_nan_stops_the_run_and_is_never_saved(script, tmp_path, monkeypatch, step):
    update = script.Agent.update

    def inject_nan(self, batch, progress, update_actor):
        batch[3].mul_(np.nan if round(60 * float(progress)) == step else 1)
        return update(self, batch, progress, update_actor)

    monkeypatch.setattr(script.Agent, "update", inject_nan)
    with pytest.raises(SystemExit, match="NaN"):
        call_main(script, *RUN)
    assert torch.load(tmp_path / "run/checkpoint.pt")[0]["agent_steps"] == 20
    assert not (tmp_path / "run/results.json").exists()


def test_a_diverged_simulation_is_truncated_and_counted(script, tmp_path, monkeypatch):
    step, calls = script.DMControlEnv.step, iter(range(10**6))

    def apply_huge_force_once(self, action):
        self.env.physics.data.xfrc_applied[:] = 1e20 * (next(calls) == 25)
        return step(self, action)

    monkeypatch.setattr(script.DMControlEnv, "step", apply_huge_force_once)
    call_main(script, *RUN)
    results = read_results(tmp_path / "run")
    assert results["diverged_episodes"] == 1 and results["agent_steps"] >= 60


class CountdownEnv(gym.Env):
    """Steps with a reward of 1, and frames that show the step's number."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, args, length, terminates):
        self.observation_space = gym.spaces.Box(0, 255, (*[args.image_size] * 2, 3), np.uint8)
        self.length, self.ending = length, (terminates, not terminates)

    def reset(self, *, seed=None, options=None):
        self.frame = np.zeros(self.observation_space.shape, np.uint8)
        return self.frame, {}

    def step(self, action):
        self.frame = self.frame + 1
        ending = self.ending if self.frame.max() == self.length else (False, False)
        return self.frame, 1.0, *ending, {}


@pytest.mark.parametrize(("terminates", "discount"), [(False, 0.5), (True, 0)])
def test_only_termination_disables_bootstrapping_and_no_transition_crosses_a_reset(
    script, tmp_path, monkeypatch, terminates, discount
):
    envs, batches = iter([(2, terminates), (7, False)]), []
    monkeypatch.setattr(script, "DMControlEnv", lambda args: CountdownEnv(args, *next(envs)))
    monkeypatch.setattr(script.Agent, "update", lambda _, batch, *__: batches.append(batch) or {})
    call_main(script, *RUN, "--gamma", 0.5, "--n-step", 1, "--batch-size", 500)
    obs, previous_action, _, rewards, discounts, next_obs, *_ = batches[-1]
    shown = (x[:, 0, 0, -1].tolist() for x in (obs, next_obs))
    expected = {(t, t + 1, 0.5) for t in range(7)} | {(1, 2, discount)}
    assert set(zip(*shown, discounts.tolist(), strict=True)) == expected and (rewards == 1).all()
    assert torch.equal(previous_action[:, 0] == 0, obs[:, 0, 0, -1] == 0)
    results = read_results(tmp_path / "run")
    assert {row[2] for row in results["curves"]["charts/episodic_return"]} == {4.5}
    assert results["scores"] == {"train": [2]}


@pytest.mark.parametrize(
    ("cores", "preset", "expected"), [(2, "laptop", 1), (16, "laptop", 9), (2, "paper", 2)]
)
def test_the_learner_leaves_cores_to_the_workers(script, monkeypatch, cores, preset, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(torch, "set_num_threads", sys.exit)
    with pytest.raises(SystemExit) as exit_info:
        call_main(script, "--preset", preset)
    assert exit_info.value.code == expected
