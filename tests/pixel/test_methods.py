"""What defines each method: the views that its encoders receive, and its losses on them."""

import copy

import numpy as np
import pytest
import sac
import sac_curl
import sac_curl_randconv
import sac_drq
import sac_pad
import sac_rad
import sac_simgrl
import sac_svea
import torch
from helpers import (
    TINY,
    call_main,
    have_equal_weights,
    make_agent,
    make_args,
    make_envs,
    read_results,
    record_encoder_inputs,
)
from scipy import special

B = 6
CROP = "--image-size", 35, "--crop-size", 31


class Update:
    """One update on noise, with all that went into its losses. It changes no weight."""

    def __init__(self, script, *flags, progress=0.99):
        args = make_args(script, "--temperature", 0.1, "--min-weight", 1, *flags)
        self.agent = agent = make_agent(script, 2, args)
        for param in agent.parameters():  # so that the targets differ from the online networks
            param.data += 0.02 * torch.randn_like(param) * (param.dim() > 0)
        shape = 3, B, args.image_size, args.image_size, 6
        self.obs, self.next_obs, self.after = torch.randint(256, shape, dtype=torch.uint8)
        self.previous, self.action, self.last = torch.rand(3, B, 2)
        self.reward, self.discount = torch.randn(B), torch.tensor([0.9, 0, 0.5, 0.9, 0, 0.7])
        batch = self.obs, self.previous, self.action, self.reward, self.discount
        batch += (self.next_obs, self.last, *[self.after] * (script is sac_pad))
        self.samples, self.losses, self.metrics, sample_action = [], [], {}, agent.sample_action
        agent.sample_action = lambda z: (
            self.samples.append((z, *sample_action(z))) or self.samples[-1][1:]
        )
        agent.step_optimizers = lambda _, loss, __: self.losses.append(loss)
        agent.requires_grad_(False)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(script, "soft_update", lambda *_: None)
            inputs = record_encoder_inputs(
                agent,
                lambda: self.metrics.update(agent.update(batch, torch.tensor(progress), True)),
            )
        self.online, self.target = ([x for x, _ in calls] for calls in inputs)

    def encode(self, view):
        return self.agent.encoder(view, self.previous)

    def compute_qf_loss(self, view):
        """The critic's loss on one view, against the target averaged over its views."""
        agent, (_, action, log_prob), next_views = self.agent, self.samples[0], self.target[0]
        next_z = torch.cat([agent.target_encoder(x, self.last) for x in next_views.split(B)])
        next_q = torch.minimum(*(q(torch.cat([next_z, action], 1)) for q in agent.target_critics))
        values, z, total = next_q[:, 0] - 0.1 * log_prob, self.encode(view), 0
        for i in range(B):
            y = self.reward[i] + self.discount[i] * values[i::B].mean()
            for critic in agent.critics:
                total += float((critic(torch.cat([z[i], self.action[i]])) - y) ** 2) / B
        return total

    def compute_curl_loss(self):
        keys = self.agent.target_encoder(self.target[1], self.previous)[:, :50]
        queries = self.encode(self.online[0])[:, :50]
        logits = [[float(query @ self.agent.W @ key) for key in keys] for query in queries]
        return np.mean([special.logsumexp(row) - row[i] for i, row in enumerate(logits)])

    def check(self, actor_view, **expected):
        found = {tag[7:]: float(x) for tag, x in self.metrics.items() if tag[:7] == "losses/"}
        del found["actor_loss"]
        assert found == pytest.approx(expected, rel=1e-3)
        assert float(self.losses[0]) == pytest.approx(sum(expected.values()), rel=1e-3)
        torch.testing.assert_close(self.samples[1][0], self.encode(actor_view), atol=1e-4, rtol=0)


def find_offsets(view, obs, pad=0):
    """Where each sample of view lies in obs, or None if some sample is not a window of it."""
    padded = torch.as_tensor(np.pad(obs, [(0, 0), (pad, pad), (pad, pad), (0, 0)], "edge"))
    windows = padded.unfold(1, view.shape[1], 1).unfold(2, view.shape[1], 1)
    match = (windows == view.movedim(3, 1)[:, None, None]).all((3, 4, 5)).flatten(1)
    return tuple(match.int().argmax(1).tolist()) if match.any(1).all() else None


def are_independent_windows(*pairs, pad=0):
    """Each view is cut from its observation at offsets of its own, which differ by sample."""
    found = [find_offsets(view, obs, pad) for view, obs in pairs]
    return len(set(found)) == len(found) and all(len(set(each or ())) > 1 for each in found)


def test_sac_sees_the_plain_observations():
    update = Update(sac)
    [obs], [next_obs] = update.online, update.target
    assert torch.equal(obs, update.obs) and torch.equal(next_obs, update.next_obs)
    update.check(obs, qf_loss=update.compute_qf_loss(obs))


def test_rad_sees_random_crops():
    update = Update(sac_rad, *CROP)
    [obs], [next_obs] = update.online, update.target
    assert are_independent_windows((obs, update.obs), (next_obs, update.next_obs))
    update.check(obs, qf_loss=update.compute_qf_loss(obs))


@pytest.mark.parametrize(("k", "m"), [(2, 2), (3, 1), (1, 3)])
def test_drq_averages_over_shifted_views(k, m):
    update = Update(sac_drq, "--target-views", k, "--critic-views", m, "--shift", 2)
    views, next_views = update.online[0].split(B), update.target[0].split(B)
    assert (len(next_views), len(views)) == (k, m)
    pairs = [(v, update.obs) for v in views] + [(v, update.next_obs) for v in next_views]
    assert are_independent_windows(*pairs, pad=2)
    update.check(views[0], qf_loss=np.mean([update.compute_qf_loss(view) for view in views]))


def test_a_shift_reaches_every_offset():
    obs = torch.randint(256, (1, 8, 8, 6), dtype=torch.uint8).repeat(400, 1, 1, 1)
    assert set(find_offsets(sac_drq.random_shift(obs, 2), obs, pad=2)) == set(range(25))


@pytest.mark.parametrize("method", [sac_svea, sac_simgrl], ids=["svea", "simgrl"])
def test_a_clean_and_an_augmented_view_fit_one_clean_target(method):
    update = Update(method, "--clean-weight", 0.3, "--shift", 2)
    [clean, augmented], [next_obs] = update.online, update.target
    assert are_independent_windows((clean, update.obs), (next_obs, update.next_obs), pad=2)
    assert (augmented - clean).abs().mean((1, 2, 3)).min() > 20
    losses = update.compute_qf_loss(clean), update.compute_qf_loss(augmented)
    update.check(clean, qf_loss=0.3 * losses[0] + 0.7 * losses[1])


def test_simgrls_first_convolution_sees_each_frame_alone():
    encoder, inputs = sac_simgrl.Encoder(31, make_args(sac_simgrl, "--no-layer-norm")), []
    encoder.convs[2].register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    a, b, c = 255 * torch.rand(3, 1, 31, 31, 3)
    encoder(torch.cat([torch.cat([a, b], 3), torch.cat([c, a], 3)]), torch.zeros(2, 1))
    [[first, second]] = inputs
    torch.testing.assert_close(first[:16], second[16:])
    assert not torch.allclose(first[16:], second[:16])


@pytest.mark.parametrize(("method", "progress"), [(sac_curl, 0.99), (sac_curl_randconv, 0.1)])
def test_curl_matches_two_crops(method, progress):
    update = Update(method, "--curl-weight", 3, *CROP, progress=progress)
    [query], [next_obs, key] = update.online, update.target
    pairs = (query, update.obs), (key, update.obs), (next_obs, update.next_obs)
    assert are_independent_windows(*pairs)
    losses = update.compute_qf_loss(query), update.compute_curl_loss()
    update.check(query, qf_loss=losses[0], curl_loss=3 * losses[1])


@pytest.mark.parametrize("w", [0, 0.3, 1])
def test_the_main_method_blends_the_query_only(w):
    update = Update(sac_curl_randconv, "--curl-weight", 3, "--clean-weight", w, *CROP)
    [blended, *clean], [next_obs, key] = update.online, update.target
    assert find_offsets(blended, update.obs) is None and len(clean) == (w > 0)
    pairs = (key, update.obs), (next_obs, update.next_obs), *((view, update.obs) for view in clean)
    assert are_independent_windows(*pairs)
    last = update.online[-1]
    qf_loss = w * update.compute_qf_loss(last) + (1 - w) * update.compute_qf_loss(blended)
    update.check(last, qf_loss=qf_loss, curl_loss=3 * update.compute_curl_loss())


@pytest.mark.parametrize(
    ("warmup", "progress", "alpha"),
    [(0.2, 0, 1), (0.2, 0.2, 1), (0.2, 0.4, 0.8), (0.2, 1, 0.2), (0, 0.5, 0.6), (1, 0.99, 1)],
)
def test_alpha_is_constant_and_then_falls_linearly(warmup, progress, alpha, monkeypatch):
    alphas = []
    monkeypatch.setattr(sac_curl_randconv, "augment", lambda x, a, _: alphas.append(a) or x)
    update = Update(sac_curl_randconv, "--alpha-warmup", warmup, progress=progress)
    assert [*alphas, update.metrics["charts/alpha"]] == pytest.approx([alpha, alpha])


def test_the_main_method_at_alpha_one_is_bitwise_equal_to_curl(tmp_path):
    flags = *TINY, "--eval-modes", "train", "--run-dir"
    call_main(sac_curl, *flags, "curl")
    call_main(sac_curl_randconv, *flags, "one", "--alpha-end", 1)
    call_main(sac_curl_randconv, *flags, "falling")
    assert have_equal_weights(tmp_path / "curl", tmp_path / "one")
    assert not have_equal_weights(tmp_path / "curl", tmp_path / "falling")


def test_pad_predicts_the_action_from_the_pixels_before_and_after_it():
    update = Update(sac_pad, "--inverse-weight", 3, *CROP)
    obs, after = update.online
    assert are_independent_windows((obs, update.obs), (after, update.after))
    features = torch.cat([update.encode(view)[:, :50] for view in (obs, after)], 1)
    error = np.mean(np.square((update.agent.inverse(features) - update.action).numpy()))
    update.check(obs, qf_loss=update.compute_qf_loss(obs), inverse_loss=3 * error)


def test_pads_replay_buffer_gives_the_observation_one_step_later():
    args = sac_pad.Args(device="cpu", image_size=1, n_step=3, buffer_size=50, num_envs=1)
    buffer = sac_pad.ReplayBuffer(1, args)
    for t in range(9):
        buffer.add(np.full((1, 2, 1, 1, 3), t), action=np.array([[t]]), age=np.array([t]))
    obs, _, action, *_, after = buffer.sample()
    assert torch.equal(after[..., :3], obs[..., 3:])
    assert torch.equal(after[:, 0, 0, -1], action[:, 0].byte())


def test_pad_adapts_a_new_copy_at_each_step_of_each_episode(monkeypatch):
    flags = "--adapt-lr", 1e-3, "--eval-modes", "color_hard", "--eval-episodes", 2, *CROP
    args = make_args(sac_pad, *TINY, *flags)
    agent, envs = sac_pad.Agent(1, args), make_envs(sac_pad, args)
    trained, adapters, adapt = copy.deepcopy(agent.state_dict()), [], sac_pad.Adapter.adapt

    def check_adapt(adapter, obs, action, next_obs):
        previous = getattr(adapter, "previous_action", np.zeros(1))
        assert action == adapter.agent.select_action(obs[None], previous[None], False)[0]
        views, _ = record_encoder_inputs(
            adapter.agent, lambda: adapt(adapter, obs, action, next_obs)
        )
        for (view, _), frames in zip(views, (obs, next_obs), strict=True):
            assert len(set(find_offsets(view, np.stack([np.dstack(frames)] * 32)))) > 1
        adapter.previous_action = action
        adapters.append(adapter)

    def find_changed(agent):
        names = (n for n, weight in agent.state_dict().items() if not weight.equal(trained[n]))
        return {name.rsplit(".", 2)[0] for name in names}

    monkeypatch.setattr(sac_pad.Adapter, "adapt", check_adapt)
    first, again = (sac_pad.evaluate(agent, envs, {}) for _ in range(2))
    assert first == again and len(adapters) == 40 and len(set(adapters)) == 4
    assert find_changed(adapters[0].agent) == {"encoder.convs", "inverse"}
    assert not find_changed(agent)


def test_pad_records_adapted_scores_and_can_be_evaluated_without(tmp_path):
    flags = *TINY, "--eval-modes", "train", "--run-dir"
    call_main(sac_pad, *flags, "adapted", "--adapt-lr", 1e-3)
    call_main(sac_pad, *flags, "frozen", "--adapt-lr", 0)
    call_main(sac_pad, "--evaluate", "adapted", "--adapt-lr", 0, "--run-dir", "again")
    adapted, frozen, again = (
        read_results(tmp_path / name)["scores"] for name in ("adapted", "frozen", "again")
    )
    assert have_equal_weights(tmp_path / "adapted", tmp_path / "frozen")
    assert adapted != frozen == again
