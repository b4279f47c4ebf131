import numpy as np
import pytest
import sac_curl_randconv as script
from helpers import read_results, run_script


@pytest.mark.slow
def test_the_agent_learns_from_pixels_and_generalises(tmp_path):
    flags = "--env-id", "walker-stand", "--total-timesteps", 30_000, "--device", "cpu"
    process = run_script(script, tmp_path, *flags, "--eval-every", 30_000, "--run-dir", "run")
    assert process.returncode == 0, process.stderr
    scores = read_results(tmp_path / "run")["scores"]
    assert len(scores) == 3
    assert all(np.mean(returns) > 280 for returns in scores.values())  # twice random actions
