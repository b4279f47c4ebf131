import pickle
import shlex
import shutil

import pytest
import sac_curl
import sac_curl_randconv
import sac_rad
import torch
from helpers import (
    TINY,
    call_main,
    get_exit_message,
    make_args,
    read_files,
    read_results,
    run_script,
)

pytestmark = pytest.mark.plumbing


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gamma nan", "--gamma"),
        ("--learning-rate 0", "--learning-rate"),
        ("--total-timesteps 8", "--total-timesteps must be from 12"),
        ("--action-repeat 0", "--action-repeat"),
        ("--buffer-size 7", "--buffer-size"),
        ("--env-id walker_walk", "unknown --env-id walker_walk"),
        ("--video-dir missing", "missing holds no readable clip"),
        ("--resume", "--run-dir"),
    ],
)
def test_bad_flags_are_named_before_anything_is_written(script, tmp_path, flags, cause):
    assert cause in get_exit_message(script, *TINY, *flags.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"), [("--device gpu", "gpu"), ("--evaluate .", "weights.pt")]
)
def test_a_library_names_other_bad_flags_before_anything_is_written(script, tmp_path, flags, cause):
    with pytest.raises((RuntimeError, FileNotFoundError), match=cause):
        call_main(script, *TINY, *flags.split())
    assert not list(tmp_path.iterdir())


def test_every_number_has_a_range_that_is_enforced(script):
    for name, value in vars(script.Args()).items():
        if type(value) in (int, float):
            for bad in -1, 2**33:
                flag = "--" + name.replace("_", "-")
                assert f"{flag} must be from" in get_exit_message(script, flag, bad)


def test_a_flag_wins_over_the_preset_even_at_the_laptop_value(script):
    laptop = make_args(script).batch_size
    assert make_args(script, "--batch-size", laptop, "--preset", "paper").batch_size == laptop


def test_help_shows_the_defaults_of_the_preset_and_the_task(script, capsys):
    with pytest.raises(SystemExit):
        script.parse_args(["--preset", "paper", "--env-id", "finger-spin", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "per update (default: 128)" in text and "per agent step (default: 2)" in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--image-size 84", 81),
        ("--image-size 50 --preset paper", 42),
        ("--image-size 84 --crop-size 31", 31),
        ("--image-size=84 --crop_size=40", 40),
    ],
)
def test_the_crop_follows_the_image_size_unless_it_is_given(flags, expected):
    assert make_args(sac_curl_randconv, *flags.split()).crop_size == expected


def test_alpha_below_0_2_is_allowed(tmp_path):
    flags = "--alpha-end", 0, "--eval-modes", "train", "--run-dir", "new/nested"
    call_main(sac_curl_randconv, *TINY, *flags)
    assert read_results(tmp_path / "new/nested")["args"]["alpha_end"] == 0


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "my run")


def test_a_run_is_never_overwritten_or_mixed(script, run):
    before, flags = read_files(run), [*TINY, "--run-dir", run]
    assert "already holds a run" in get_exit_message(script, *flags)
    assert "already holds" in get_exit_message(script, *flags, "--evaluate", run, "--resume")
    assert "seed=1" in get_exit_message(script, *flags, "--resume", "--seed", 2)
    assert "env_id=cartpole" in get_exit_message(
        script, "--evaluate", run, "--env-id", "cheetah-run"
    )
    assert read_files(run) == before


@pytest.mark.parametrize("finished", [True, False])
def test_other_code_refuses_to_resume_and_prints_the_command(script, run, monkeypatch, finished):
    if not finished:
        (run / "results.json").unlink()
    before, flags = read_files(run), [*TINY, "--run-dir", str(run), "--resume"]
    other = sac_curl if script is sac_rad else sac_rad
    monkeypatch.setattr(script, "SOURCE", script.SOURCE + b"# edited")
    for each in script, other:
        command = get_exit_message(each, *flags).split("the run's script: ")[1]
        assert shlex.split(command) == ["python", str(run / script.SCRIPT.name), *flags]
    assert read_files(run) == before


def test_the_users_own_files_are_never_overwritten(script, tmp_path):
    fork = tmp_path / script.SCRIPT.name
    fork.write_text("my fork")
    assert "already holds" in get_exit_message(script, *TINY, "--run-dir", ".")
    with pytest.raises(FileNotFoundError, match=r"settings\.json"):
        call_main(script, *TINY, "--run-dir", ".", "--resume")
    assert read_files(tmp_path) == {fork: b"my fork"}


def test_weights_of_another_network_are_refused(script, run):
    stored = torch.load(run / "weights.pt")
    torch.save(stored | {"agent": {"W": torch.zeros(1)}}, run / "weights.pt")
    message = get_exit_message(script, "--evaluate", run)
    assert "state_dict mismatch" in message and str(run / script.SCRIPT.name) in message


@pytest.mark.parametrize("name", ["weights.pt", "checkpoint.pt"])
def test_a_stored_file_cannot_run_code(script, run, name):
    class Payload:
        def __reduce__(self):
            return (shutil.rmtree, (str(run / "videos"),))

    (run / "results.json").unlink()
    torch.save({"agent": Payload()}, run / name)
    flags = ("--evaluate", run) if name == "weights.pt" else ("--run-dir", run, "--resume")
    with pytest.raises(pickle.UnpicklingError):
        call_main(script, *TINY, *flags)
    assert (run / "videos").exists()


def test_missing_opengl_names_the_package(script, tmp_path):
    process = run_script(script, tmp_path, *TINY, __EGL_VENDOR_LIBRARY_FILENAMES="/no/driver.json")
    assert process.returncode == 1 and "apt install libegl1" in process.stderr.splitlines()[-1]


def test_mujoco_gl_is_obeyed(script, tmp_path):
    process = run_script(script, tmp_path, *TINY, MUJOCO_GL="glfw")  # which fails without a screen
    assert process.returncode == 1 and "GLFW" in process.stderr
