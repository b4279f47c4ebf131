import imageio.v3 as iio
import numpy as np
import pytest
import sac_curl_randconv as script
import sac_simgrl
import sac_svea
import torch
from helpers import TINY, call_main, get_exit_message, make_args, read_results
from scipy import ndimage, special


def test_random_crop_reaches_every_offset_and_cuts_all_frames_alike():
    image, offsets = torch.arange(5 * 5 * 6, dtype=torch.uint8).view(5, 5, 6), set()
    for crop in script.random_crop(image.repeat(200, 1, 1, 1), 3):
        top, left = divmod(int(crop[0, 0, 0]) // 6, 5)
        assert torch.equal(crop, image[top : top + 3, left : left + 3])
        offsets.add((top, left))
    assert offsets == {(top, left) for top in range(3) for left in range(3)}


def test_random_crop_keeps_samples_apart_and_channels_last():
    obs = torch.arange(7, dtype=torch.uint8).view(7, 1, 1, 1).repeat(1, 5, 5, 6)
    crop = script.random_crop(obs, 3)
    assert torch.equal(crop, obs[:, :3, :3]) and crop.is_contiguous()
    assert script.augment(crop, torch.tensor(0.5), script.Args()).is_contiguous()


def measure_kernels(batch_size, scale=1):
    """The K of each sample, (batch, out, in, 3, 3), from the response to unit impulses."""
    impulses = torch.full((batch_size, 5, 5, 3, 3), 127.5)
    impulses[:, 2, 2] += torch.eye(3)  # frame i has an impulse in colour i
    args = script.Args(frame_count=3, kernel_scale=scale)
    response = script.augment(impulses.flatten(3), torch.tensor(0.0), args) - 127.5
    return response[:, 1:4, 1:4].flip(1, 2).unflatten(3, (3, 3)).permute(0, 4, 3, 1, 2).numpy()


def correlate(obs, kernels):
    """Filter every frame of obs[b] with kernels[b], one colour plane at a time."""
    result = np.zeros(obs.shape)
    for sample, channel, source in np.ndindex(len(obs), obs.shape[3], 3):
        plane, kernel = obs[sample, ..., channel // 3 * 3 + source], kernels[sample, channel % 3]
        result[sample, ..., channel] += ndimage.correlate(plane, kernel[source], mode="nearest")
    return result


@pytest.mark.parametrize("alpha", [0, 0.2, 0.8, 1])
@pytest.mark.parametrize("frame_count", [2, 3])
def test_the_blend_equals_its_equation(alpha, frame_count):
    obs = torch.randint(256, (4, 7, 7, 3 * frame_count), dtype=torch.uint8)
    torch.manual_seed(1)
    kernels = measure_kernels(4)
    torch.manual_seed(1)
    args = script.Args(frame_count=frame_count, kernel_scale=1)
    x = obs.double().numpy()
    expected = alpha * x + (1 - alpha) * (correlate(x - 127.5, kernels) + 127.5)
    blended = script.augment(obs, torch.tensor(float(alpha)), args)
    np.testing.assert_allclose(blended, expected, atol=0.02)


def test_kernels_are_xavier_normal_and_redrawn():
    kernels = measure_kernels(500)
    reference = [torch.nn.init.xavier_normal_(torch.empty(3, 3, 3, 3)) for _ in range(500)]
    assert kernels.std(axis=0).mean() == pytest.approx(np.std(reference), rel=0.02)
    assert kernels.mean() == pytest.approx(0, abs=0.005)
    assert np.mean(kernels**4) / kernels.var() ** 2 == pytest.approx(3, abs=0.1)  # uniform has 1.8
    assert not np.allclose(kernels, measure_kernels(500), atol=0.01)


@pytest.mark.parametrize("scale", [0, 0.5])
def test_kernel_scale_moves_the_taps_by_linear_interpolation(scale):
    torch.manual_seed(1)
    full = measure_kernels(3)
    torch.manual_seed(1)
    taps = np.array([[scale, 1 - scale, 0], [0, 1, 0], [0, 1 - scale, scale]])
    expected = np.einsum("boihw,hy,wx->boiyx", full, taps, taps)
    np.testing.assert_allclose(measure_kernels(3, scale), expected, atol=1e-4)


def test_sveas_convolution_equals_its_equation():
    obs = torch.randint(256, (2, 7, 7, 6), dtype=torch.uint8)
    torch.manual_seed(1)
    kernels = torch.randn(2, 3, 3, 3, 3).numpy()
    torch.manual_seed(1)
    expected = 255 * special.expit(correlate(obs.numpy() / 255, kernels))
    augmented = sac_svea.augment(obs, sac_svea.Args(kernel_scale=1))
    np.testing.assert_allclose(augmented, expected, atol=0.01)


def test_simgrl_recolours_half_of_a_batch_and_overlays_a_drifting_image_on_the_rest():
    args = sac_simgrl.Args(image_size=5, drift=2)
    obs = torch.randint(256, (800, 5, 5, 6), dtype=torch.uint8)
    ramp = torch.arange(49, dtype=torch.uint8).view(7, 7, 1).repeat(1, 1, 3)
    augmented = sac_simgrl.augment(obs, torch.stack([ramp, ramp + 100]), args)

    before, after = (x[:400].reshape(400, 50, 3).double() - 127.5 for x in (obs, augmented))
    kernels = torch.linalg.lstsq(before, after).solution  # one for all pixels of both frames
    torch.testing.assert_close(before @ kernels, after, atol=1e-3, rtol=0)
    assert kernels.std(0).min() > 0.5

    images = 2 * augmented[400:] - obs[400:]
    assert torch.equal(images - images[:, :1, :1], ramp[:5, :5, :1].expand(images.shape).float())
    first, second = images[:, 0, 0, ::3].long().T
    assert torch.equal(first // 100, second // 100) and set((first // 100).tolist()) == {0, 1}
    drifts = torch.stack([second % 100 // 7 - first % 100 // 7, second % 100 % 7 - first % 100 % 7])
    assert set(map(tuple, drifts.T.tolist())) == {
        (y, x) for y in range(-2, 3) for x in range(-2, 3)
    }


def test_generated_overlays_are_varied():
    overlays = sac_simgrl.load_overlays(make_args(sac_simgrl))
    assert overlays.shape[1:] == (33, 33, 3) and overlays.dtype == torch.uint8
    assert len(overlays.unique(dim=0)) == len(overlays) > 1000
    assert overlays.float().std((1, 2)).median() > 20


def test_overlay_dir_gives_its_readable_images_and_names_the_others(tmp_path, capsys):
    (tmp_path / "images/nested").mkdir(parents=True)
    (tmp_path / "images/broken.jpg").write_text("not an image")
    flags = *TINY, "--eval-modes", "train", "--overlay-dir", "images", "--run-dir", "run"
    assert "images holds no readable" in get_exit_message(sac_simgrl, *flags)
    assert not (tmp_path / "run").exists()

    iio.imwrite("images/grey.png", np.full((9, 20), 70, np.uint8))
    iio.imwrite("images/nested/red.PNG", np.full((50, 40, 4), (200, 0, 0, 255), np.uint8))
    overlays = sac_simgrl.load_overlays(make_args(sac_simgrl, *flags))
    assert overlays.view(-1, 3).unique(dim=0).tolist() == [[70, 70, 70], [200, 0, 0]]
    assert "broken.jpg" in capsys.readouterr().out

    call_main(sac_simgrl, *flags)
    assert len(read_results(tmp_path / "run")["overlay_sha256"]) == 64
    call_main(sac_simgrl, *flags, "--resume")
    (tmp_path / "images/grey.png").unlink()
    assert "--overlay-dir" in get_exit_message(sac_simgrl, *flags, "--resume")
    call_main(sac_simgrl, "--evaluate", "run")
