import av
import imageio.v3 as iio
import numpy as np
import pytest
from helpers import make_args

pytestmark = pytest.mark.plumbing


def write_clip(path, frames, codec="libx264", pix_fmt="yuv420p", shape=(48, 64), rotation=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25)
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *shape, pix_fmt
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.full((*shape, 3), pixels, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def play_clips(script):
    env = script.DMControlEnv(make_args(script, "--image-size", 32))

    def list_frames(directory, step_count, seed=0):
        """The frames of video_hard, at the reset and after each step."""
        options = {"mode": "video_hard", "clips": script.find_clips(directory, 10)}
        frames = [env.reset(seed=seed, options=options)[0]]
        return np.array(frames + [env.step(np.zeros(6))[0] for _ in range(step_count)], int)

    return list_frames


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "shape"),
    [
        ("plain.mp4", "libx264", "yuv420p", (48, 64)),
        ("PHONE.MOV", "libx264", "yuv420p10le", (1920, 1080)),
        ("odd sïze #1?.mkv", "ffv1", "gray", (7, 301)),
        ("12:30 %d.Webm", "libvpx-vp9", "yuva420p", (16, 16)),
        ("in/a/subdirectory.avi", "mjpeg", "yuvj422p", (48, 64)),
        ("stream.ts", "libx264", "yuv420p", (48, 64)),
        ("loop.gif", "gif", "gray", (20, 20)),
    ],
)
def test_clips_play_one_frame_a_step_and_loop(play_clips, tmp_path, name, codec, pix_fmt, shape):
    greys = list(range(20, 240, 24))
    write_clip(tmp_path / name, greys, codec, pix_fmt, shape)
    expected = np.transpose(3 * [greys + greys[:2]])
    np.testing.assert_allclose(play_clips(tmp_path, len(greys) + 1)[:, 0, 0], expected, atol=5)


@pytest.mark.parametrize("pattern", ["{:05}.jpg", "frame{}.PNG", "{}.jpeg"])
def test_a_directory_of_frames_is_a_clip(script, play_clips, tmp_path, pattern):
    greys = list(range(10, 250, 20))
    (tmp_path / "bear").mkdir()
    (tmp_path / "bear/Thumbs.db").write_bytes(bytes(range(256)))
    for index, grey in enumerate(greys):
        iio.imwrite(tmp_path / "bear" / pattern.format(index), np.full((9, 9, 3), grey, np.uint8))
    assert list(script.find_clips(tmp_path, 10)) == ["bear"]
    np.testing.assert_allclose(play_clips(tmp_path, 12)[:, 0, 0, 0], [*greys, 10], atol=2)


def test_each_episode_gets_the_next_clip_in_its_true_colours(play_clips, tmp_path):
    colors = [(200, 30, 30), (30, 30, 200), (30, 200, 30)]
    for name, color in zip("abc", colors, strict=True):
        write_clip(tmp_path / f"{name}.mp4", [color] * 2)
    found = [play_clips(tmp_path, 1, seed)[-1, 0, 0] for seed in range(101_000, 101_004)]
    np.testing.assert_allclose(found, [*colors, colors[0]], atol=5)


def test_a_portrait_clip_from_a_phone_is_upright(play_clips, tmp_path):
    red_left_of_blue = np.repeat([(255, 0, 0), (0, 0, 255)], 32, axis=0)
    write_clip(tmp_path / "clip.mp4", [red_left_of_blue] * 2, rotation=-90)  # clockwise
    corners = play_clips(tmp_path, 0)[0, ::31, ::31]
    np.testing.assert_allclose(corners, [[(255, 0, 0)] * 2, [(0, 0, 255)] * 2], atol=8)


def test_clips_are_resized_bilinearly_without_antialiasing(play_clips, tmp_path):
    columns = np.random.default_rng(0).integers(256, size=(128, 1))
    write_clip(tmp_path / "clip.mkv", [columns] * 2, "ffv1", "bgr0", (4, 128))
    expected = (columns[1::4] + columns[2::4]) / 2  # the two columns nearest to each centre
    np.testing.assert_allclose(play_clips(tmp_path, 0)[0, 0, :, :1], expected, atol=1)


def test_a_title_in_latin_1_is_harmless(play_clips, tmp_path):
    write_clip(path := tmp_path / "clip.mp4", [90, 90])
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    np.testing.assert_allclose(play_clips(tmp_path, 1)[:, 0, 0], 90, atol=5)


def test_only_as_many_clips_are_opened_as_there_are_episodes(script, tmp_path, capsys):
    for name in "abc":
        write_clip(tmp_path / f"{name}.mp4", [0, 0])
    (tmp_path / "d.mp4").touch()
    assert list(script.find_clips(tmp_path, 2)) == ["a.mp4", "b.mp4"]
    assert not capsys.readouterr().out


def test_other_files_are_skipped(script, tmp_path, capsys):
    for name in ("notes.txt", "._clip.mp4", "Thumbs.db"):
        (tmp_path / name).write_text("not a clip\n" * 100)
    (tmp_path / "empty_é.mp4").touch()
    (tmp_path / "directory.mp4").mkdir()
    write_clip(tmp_path / "poster.png", [9], "png", "rgb24")
    with pytest.raises(SystemExit, match="no readable clip"):
        script.find_clips(tmp_path, 10)
    write_clip(tmp_path / "clip.mp4", [9, 9])
    assert script.find_clips(tmp_path, 10) == {"clip.mp4": [tmp_path / "clip.mp4"]}
    assert r"empty_\xe9.mp4" in capsys.readouterr().out
