import pytest
import sac_curl_randconv as script
import torch
from helpers import TINY, call_main, make_args, read_results, sample_real_batch

pytestmark = pytest.mark.slow


@pytest.fixture
def run_update(monkeypatch):
    """Returns an update's metrics and gradients. No weight changes."""
    torch.compiler.reset()
    args = make_args(script, "--batch-size", 4, "--buffer-size", 100, "--clean-weight", 0.5)
    agent, batch, gradients = script.Agent(6, args), sample_real_batch(script, args), []

    @torch.compiler.disable
    def record_gradients(self, optimizers, loss, progress):
        params = [param for each in optimizers for param in each.param_groups[0]["params"]]
        gradients.append(torch.autograd.grad(loss, params))

    monkeypatch.setattr(script.Agent, "step_optimizers", record_gradients)
    monkeypatch.setattr(script, "soft_update", lambda *_: None)
    updates = {False: agent.update, True: torch.compile(agent.update)}
    return lambda compiled, progress: (
        updates[compiled](batch, torch.tensor(progress), True),
        gradients[-2:],
    )


def test_compiled_losses_and_gradients_match_eager(run_update):
    outcomes = []
    with torch._inductor.config.patch(fallback_random=True):  # draw eager's random numbers
        for compiled in False, True:
            torch.manual_seed(1)
            outcomes.append(run_update(compiled, 0.8))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)


def test_one_compilation_serves_every_alpha_and_draws_new_noise(run_update):
    first = run_update(True, 0.1)[0]
    with torch.compiler.set_stance("fail_on_recompile"):
        second, third = (run_update(True, 1.0)[0] for _ in range(2))
    assert [first["charts/alpha"], second["charts/alpha"]] == pytest.approx([1, 0.2])
    for tag in "losses/qf_loss", "losses/curl_loss", "losses/actor_loss":
        assert second[tag] != third[tag]


@pytest.mark.parametrize("preset", ["laptop", "paper"])
def test_a_compiled_run_finishes(tmp_path, preset):
    torch.compiler.reset()
    flags = "--preset", preset, "--eval-modes", "train", "--compile", "--run-dir", "run"
    call_main(script, *TINY, *flags)
    assert read_results(tmp_path / "run")["updates"] == 25
