import numpy as np
import pytest
import torch
from helpers import make_args
from hypothesis import given
from hypothesis import strategies as st

pytestmark = pytest.mark.plumbing


def fill_buffer(script, episodes_by_env, size, n_step, frame_count):
    """A buffer of numbered frames, and a naive list of the transitions that it should hold."""
    width, settings = len(episodes_by_env), {"n_step": n_step, "frame_count": frame_count}
    settings |= {"num_envs": width, "buffer_size": size, "batch_size": 2500, "gamma": 0.5}
    buffer = script.ReplayBuffer(1, script.Args(device="cpu", image_size=1, **settings))
    steps_by_env = [
        [(age, ends and age == length) for length, ends in episodes for age in range(length + 1)]
        for episodes in episodes_by_env
    ]
    rows = np.array(list(zip(*steps_by_env, strict=False)))  # (row, env, (age, terminated))
    numbers = np.arange(rows[..., 0].size).reshape(-1, width)
    for row, number in zip(rows, numbers, strict=True):
        obs = np.broadcast_to(number.reshape(-1, 1, 1, 1, 1), (width, frame_count, 1, 1, 3))
        columns = {"action": -number[:, None], "reward": number + 1000}
        buffer.add(obs, **columns, age=row[:, 0], terminated=row[:, 1])

    def get_state(row, env):
        lags = np.minimum(np.arange(frame_count)[::-1], rows[row, env, 0])
        return tuple(numbers[row - lags, env].tolist()), -numbers[row, env]

    expected = set()
    for row, env in np.argwhere(rows[..., 0]):
        last = row
        while last + 1 < min(row + n_step, len(rows)) and rows[last + 1, env, 0]:
            last += 1
        reward = sum(0.5**i * (numbers[row + i, env] + 1000) for i in range(last + 1 - row))
        discount = 0 if rows[last, env, 1] else 0.5 ** (last + 1 - row)
        # The oldest rows of a full ring serve only as the history of later ones.
        if numbers[row, env] >= numbers.size - size + frame_count * width:
            action = -numbers[row, env]
            expected.add(
                (*get_state(row - 1, env), action, reward, discount, *get_state(last, env))
            )
    return buffer, expected


def list_transitions(batch):
    columns = [
        map(tuple, x[:, 0, 0, ::3].tolist()) if x.dim() == 4 else x.flatten().tolist()
        for x in batch[:7]
    ]
    return list(zip(*columns, strict=True))


EPISODES = st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=7)


@given(
    episodes_by_env=st.lists(EPISODES, min_size=1, max_size=3),
    spare_size=st.integers(0, 30),
    n_step=st.integers(1, 8),
    frame_count=st.integers(1, 3),
)
def test_the_buffer_equals_a_naive_list(script, episodes_by_env, spare_size, n_step, frame_count):
    size = len(episodes_by_env) * (frame_count + 3) + spare_size
    buffer, expected = fill_buffer(script, episodes_by_env, size, n_step, frame_count)
    assert set(list_transitions(buffer.sample())) == expected


def test_transitions_are_sampled_uniformly(script):
    episodes = [[(3, False), (1, True), (4, False), (2, True)], [(6, True), (6, False)]]
    buffer, expected = fill_buffer(script, episodes, 24, 3, 2)
    sampled = [row for _ in range(10) for row in list_transitions(buffer.sample())]
    for row in expected:
        assert sampled.count(row) == pytest.approx(len(sampled) / len(expected), rel=0.1)


@pytest.mark.parametrize("preset", ["laptop", "paper"])
def test_memory_is_under_1_1_times_the_raw_frames_and_constant(script, preset):
    args = make_args(script, "--preset", preset, "--buffer-size", 50, "--num-envs", 1)
    buffer = script.ReplayBuffer(6, args)
    obs = np.zeros((1, args.frame_count, args.image_size, args.image_size, 3), np.uint8)
    for age in range(200):
        buffer.add(obs, age=np.array([age]))
    assert sum(column.nbytes for column in buffer.buffers()) < 1.1 * 50 * obs[0, 0].nbytes
    assert buffer.sample()[0].dtype == torch.uint8
