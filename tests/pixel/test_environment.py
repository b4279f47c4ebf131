from pathlib import Path

import numpy as np
import pytest
from helpers import make_agent, make_args, make_envs

pytestmark = pytest.mark.plumbing

TASKS = ["walker-walk", "walker-stand", "cartpole-swingup", "ball_in_cup-catch", "finger-spin"]
MODES = ["train", "color_easy", "color_hard", "video_easy", "video_hard"]


def make_control_env(script, *flags):
    return script.DMControlEnv(make_args(script, *flags))


def reset(env, mode, seed):
    return env.reset(seed=seed, options={"mode": mode, "clips": {}})[0]


def run_steps(env, mode, seed, step_count=4):
    env.action_space.seed(0)
    reset(env, mode, seed)
    steps = [env.step(env.action_space.sample()) for _ in range(step_count)]
    frames, rewards, *_ = zip(*steps, strict=True)
    return np.array(frames), rewards, env.env.physics.get_state().tolist()


def run_episode(env):
    env.reset(seed=0)
    steps = []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(np.zeros(env.action_space.shape)))
    return steps


@pytest.mark.parametrize("task", TASKS)
def test_modes_change_the_background_but_not_the_physics(script, task):
    env = make_control_env(script, "--env-id", task, "--image-size", 32)
    runs = {mode: run_steps(env, mode, seed=3) for mode in reversed(MODES)}
    assert all(run[1:] == runs["train"][1:] for run in runs.values())

    # A pixel counts as sky, floor or body if all of its area is, in a finer segmentation.
    ids, kinds = np.moveaxis(env.get_camera(256).render(segmentation=True), 2, 0)
    is_sky, is_floor = ids == -1, (ids == 0) & (kinds == 5)
    regions = is_sky, is_floor, ~is_sky, ~is_sky & ~is_floor
    sky, floor, not_sky, body = (x.reshape(32, 8, 32, 8).all((1, 3)) for x in regions)
    changed = {mode: (run[0][-1] != runs["train"][0][-1]).any(-1) for mode, run in runs.items()}
    assert sky.mean() > 0.25 and floor.mean() > 0.05
    for mode in MODES[1:]:
        assert changed[mode][sky].mean() > 0.95
        assert changed[mode][floor].mean() > 0.95 or mode == "video_easy"
    assert not changed["video_easy"][not_sky].any() and not changed["video_hard"][body].any()
    for mode in "video_easy", "video_hard":
        assert (runs[mode][0][-1] != runs[mode][0][-2]).any(-1)[sky].mean() > 0.5


def test_video_keeps_cartpoles_rail_which_is_thinner_than_a_pixel(script):
    env = make_control_env(script, "--env-id", "cartpole-swingup", "--image-size", 32)
    reset(env, "video_easy", 0)
    env.video = iter([np.zeros((8, 8, 3), np.uint8)])
    sky_rows = env.render(32)[:17]
    assert sky_rows[:14].max() == 0 and sky_rows.any(2).mean(1).max() > 0.7


@pytest.mark.parametrize("mode", MODES)
def test_a_seed_determines_the_pixels_whatever_came_before(script, mode):
    env = make_control_env(script)
    first, other = (run_steps(env, mode, seed)[0] for seed in (1, 2))
    reset(env, "color_hard", 3), reset(env, "video_hard", 3)
    assert np.array_equal(first, run_steps(env, mode, 1)[0]) and not np.array_equal(first, other)


def test_a_reset_without_options_restores_the_training_scene(script):
    env = make_control_env(script)
    expected = env.reset(seed=1)[0]
    for mode in MODES[1:]:
        reset(env, mode, 3)
        assert np.array_equal(env.reset(seed=1)[0], expected)


@pytest.mark.parametrize(("mode", "std"), [("color_easy", 0.1), ("color_hard", 0.2)])
def test_colour_modes_add_gaussian_noise_to_floor_body_and_sky(script, mode, std):
    env, rng = make_control_env(script), np.random.default_rng(5)
    env.reset(seed=5, options={"mode": mode, "clips": {"unused": ["unused"]}})
    rng.integers(2**32)  # the simulator's seed
    default = [[0.1, 0.2, 0.3], [0.7, 0.5, 0.3], [0.4, 0.6, 0.8]]
    floor, body, sky = np.clip(default + std * rng.standard_normal((3, 3)), 0, 1)
    model = env.env.physics.model.ptr
    np.testing.assert_allclose(model.material("self").rgba[:3], body, atol=1e-6)
    grid, skybox = (model.texture(name).data / 255 for name in ("grid", "skybox"))
    np.testing.assert_allclose(grid.min((0, 1)), floor, atol=0.01)
    np.testing.assert_allclose(grid.max((0, 1)), np.minimum(floor + 0.1, 1), atol=0.01)
    np.testing.assert_allclose(skybox[env.textures["skybox"].min(2) < 255].max(0), sky, atol=0.02)


def test_evaluation_scenes_follow_the_seed_of_the_run_and_nothing_else(script):
    def list_first_frames(seed, num_envs):
        flags = "--seed", seed, "--num-envs", num_envs, "--eval-episodes", 2
        args = make_args(script, *flags, "--eval-modes", "color_hard", "--action-repeat", 1000)
        agent, frames = make_agent(script, 6, args), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                script.Agent,
                "select_action",
                lambda _, x, a, *__, **___: frames.extend(x) or a.astype(np.float32),
            )
            assert len(script.evaluate(agent, make_envs(script, args), {})["color_hard"]) == 2
        return [frame.tobytes() for frame in frames]

    first, other = list_first_frames(1, 1), list_first_frames(2, 1)
    assert first == list_first_frames(1, 2) and len({*first, *other}) == 4


@pytest.mark.parametrize("task", ["humanoid-walk", "reacher-easy"])
def test_a_mode_that_changes_no_pixel_gets_no_score(script, task, capsys):
    flags = "--num-envs", 1, "--eval-episodes", 1, "--action-repeat", 500
    args = make_args(script, "--env-id", task, *flags, "--eval-modes", "video_easy", "video_hard")
    envs = make_envs(script, args)
    agent = make_agent(script, envs.single_action_space.shape[0], args)
    assert list(script.evaluate(agent, envs, {})) == ["video_hard"]
    assert f"No score for video_easy: it changes no pixel of {task}" in capsys.readouterr().out


def test_a_mode_without_an_implementation_is_an_error(script):
    with pytest.raises(KeyError, match="video_blurred"):
        reset(make_control_env(script), "video_blurred", 0)


def test_colors_do_not_depend_on_the_clips(script):
    env, clips = make_control_env(script), {"unread": [Path("unread.mp4")]}
    frames = [env.reset(seed=0, options={"mode": "color_hard", "clips": c})[0] for c in ({}, clips)]
    assert np.array_equal(*frames)


def test_generated_backgrounds_move_smoothly_and_differ(script):
    videos = (script.generate_frames(np.random.default_rng(seed)) for seed in (0, 1))
    video, other = (np.array([next(each) for _ in range(101)], float) for each in videos)
    step, drift = np.abs(video[1] - video[0]).mean(), np.abs(video[100] - video[0]).mean()
    assert 0 < 5 * step < drift and np.abs(video - other).mean() > 10


def test_generated_backgrounds_have_the_contrast_of_real_clips(script):
    """At 32 px, adjacent rows of DMC-GB's clips 0, 1, 6 and 8 differ by 13.4 levels on average."""
    frames = [next(script.generate_frames(np.random.default_rng(seed))) for seed in range(24)]
    assert np.abs(np.diff(np.array(frames, float)[:, 4::8, 4::8], axis=1)).mean() > 15


def test_an_action_repeat_that_does_not_divide_the_episode(script):
    steps, [single] = (
        run_episode(make_control_env(script, "--env-id", "cartpole-balance", "--action-repeat", n))
        for n in (300, 1000)
    )
    assert [info["simulator_steps"] for *_, info in steps] == [300, 300, 300, 100]
    assert steps[-1][2:4] == (False, True)  # a time limit truncates
    assert sum(step[1] for step in steps) == pytest.approx(single[1])
    assert np.array_equal(steps[-1][0], single[0])


def test_lqr_ends_after_1000_steps_and_gets_bounded_controls(script):
    env = script.make_env(make_args(script, "--env-id", "lqr-lqr_2_1", "--action-repeat", 400))
    assert sum(info["simulator_steps"] for *_, info in run_episode(env)) == 1000
    env.reset(seed=0)
    env.step(np.ones(1))
    assert env.unwrapped.env.physics.data.ctrl.tolist() == [1]


def test_quadruped_uses_camera_2_and_its_own_control_range(script):
    env = script.make_env(make_args(script, "--env-id", "quadruped-walk"))
    env.reset(seed=0)
    frame, task = env.step(np.ones(12))[0][-1], env.unwrapped.env
    assert np.array_equal(frame, task.physics.render(*frame.shape[:2], camera_id=2))
    np.testing.assert_allclose(task.physics.data.ctrl, task.action_spec().maximum, rtol=1e-6)


def test_observations_stack_the_last_frames(script):
    env, plain = script.make_env(make_args(script, "--frame-count", 3)), make_control_env(script)
    frames, observations = 3 * [plain.reset(seed=0)[0]], [env.reset(seed=0)[0]]
    for _ in range(3):
        frames.append(plain.step(np.ones(6))[0])
        observations.append(env.step(np.ones(6))[0])
    for t, obs in enumerate(observations):
        assert obs in env.observation_space and np.array_equal(obs, frames[t : t + 3])
