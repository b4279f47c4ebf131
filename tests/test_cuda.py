"""What needs a CUDA device. Without one, these are skipped."""

import shutil

import pytest
import torch
from helpers import CLASSIC, PIXEL, TINY, call_main, have_equal_weights, read_results, run_script

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
each_pixel = pytest.mark.parametrize("script", PIXEL, ids=lambda script: script.__name__)
CUDA = [*TINY, "--device", "cuda"]


def run_without_gpu(script, directory, *flags):
    process = run_script(script, directory, *flags, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 0, process.stderr


def interrupt_after_the_first_checkpoint(script, *flags):
    save = script.save

    def save_and_interrupt(path, content):
        save(path, content)
        if path.name == "checkpoint.pt":
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script, "save", save_and_interrupt)
        call_main(script, *flags)


def read_returns(run_dir):
    return read_results(run_dir)["curves"]["charts/episodic_return"]


@pytest.mark.parametrize("script", CLASSIC, ids=lambda script: script.__name__)
def test_a_classic_script_trains_on_cuda_and_is_evaluated_without(script, tmp_path):
    call_main(script, "--device", "cuda", "--total-timesteps", 3000, "--run-dir", "run")
    run_without_gpu(script, tmp_path, "--evaluate", "run", "--run-dir", "cpu")
    trained, evaluated = (read_results(tmp_path / name) for name in ("run", "cpu"))
    assert trained["updates"] > 0
    assert evaluated["scores"]["train"] == pytest.approx(trained["scores"]["train"], rel=0.01)


@each_pixel
def test_a_run_resumes_and_is_evaluated_with_and_without_a_gpu(script, tmp_path):
    interrupt_after_the_first_checkpoint(script, *CUDA, "--run-dir", "cuda")
    shutil.copytree("cuda", "to_cpu")
    call_main(script, *CUDA, "--run-dir", "cuda", "--resume", "--capture-video")
    run_without_gpu(script, tmp_path, *TINY, "--run-dir", "to_cpu", "--resume")
    interrupt_after_the_first_checkpoint(script, *TINY, "--run-dir", "to_cuda")
    call_main(script, *CUDA, "--run-dir", "to_cuda", "--resume")
    curves = [read_returns(tmp_path / name) for name in ("cuda", "to_cpu", "to_cuda")]
    assert curves[0][0] == curves[1][0]  # with its seconds, so that round was not repeated
    assert all([row[0] for row in rows] == [20, 40, 60] for rows in curves)

    call_main(script, "--evaluate", "cuda", "--device", "cuda", "--run-dir", "again")
    expected, scores = (read_results(tmp_path / name)["scores"] for name in ("cuda", "again"))
    assert scores["train"] == pytest.approx(expected["train"], rel=0.01)
    run_without_gpu(script, tmp_path, "--evaluate", "cuda")


@each_pixel
def test_a_resumed_run_equals_an_uninterrupted_one(script, tmp_path):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        call_main(script, *CUDA, "--run-dir", "uninterrupted")
        interrupt_after_the_first_checkpoint(script, *CUDA, "--run-dir", "resumed")
        call_main(script, *CUDA, "--run-dir", "resumed", "--resume")
    assert have_equal_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


@each_pixel
def test_a_compiled_run_finishes(script, tmp_path):
    torch.compiler.reset()
    call_main(script, *CUDA, "--compile", "--run-dir", "run")
    assert len(read_returns(tmp_path / "run")) == 3
