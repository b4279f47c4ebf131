import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
SCRIPTS = [importlib.import_module(p.stem) for p in sorted(ROOT.glob("cleanrl_style/*.py"))]
PIXEL = [script for script in SCRIPTS if hasattr(script, "DMControlEnv")]
CLASSIC = [script for script in SCRIPTS if script not in PIXEL]

# Three rounds of two episodes of ten steps, with updates, checkpoints and a wrapped replay buffer.
TINY = [
    *("--env-id", "cartpole-swingup", "--action-repeat", "100", "--total-timesteps", "60"),
    *("--num-envs", "2", "--learning-starts", "8", "--batch-size", "8", "--buffer-size", "30"),
    *("--eval-every", "40", "--eval-episodes", "1", "--checkpoint-every", "20", "--device", "cpu"),
]


class InProcessVectorEnv(gym.vector.SyncVectorEnv):
    """AsyncVectorEnv's interface without its worker processes, which take seconds to start."""

    def __init__(self, env_fns, context=None):
        super().__init__(env_fns)

    def step_async(self, actions):
        self.pending_actions = actions.copy()

    def step_wait(self):
        return self.step(self.pending_actions)


def make_args(script, *flags):
    return script.parse_args(["--device", "cpu", *map(str, flags)])


def make_envs(script, args):
    return InProcessVectorEnv([lambda: script.make_env(args)] * args.num_envs)


def make_agent(script, action_size, args):
    agent = script.Agent(action_size, args)
    if hasattr(script, "load_overlays"):
        agent.overlays = script.load_overlays(args).to(args.device)
    return agent


def call_main(script, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gym.vector, "AsyncVectorEnv", InProcessVectorEnv)
        patch.setattr(sys, "argv", [str(script.SCRIPT), *map(str, flags)])
        script.main(sys.argv[1:])


def get_exit_message(script, *flags):
    with pytest.raises(SystemExit) as exit_info:
        call_main(script, *flags)
    [line] = exit_info.value.code.splitlines()
    return line


def start_script(script, directory, *flags, source=None, **variables):
    """Start a copy of the script, or an edited source, alone in a directory and headless."""
    path = directory / script.SCRIPT.name
    path.write_bytes(source.encode() if source else script.SOURCE)
    unset = {"MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "PYTHONPATH"}
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env |= {"OMP_NUM_THREADS": "1", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, path, *map(str, flags)]
    return subprocess.Popen(command, cwd=directory, env=env, start_new_session=True, **pipes)


def run_script(script, directory, *flags, source=None, **variables):
    """Wait for start_script, and for every process that inherited its output."""
    process = start_script(script, directory, *flags, source=source, **variables)
    output = process.communicate(timeout=1800)
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def read_results(run_dir):
    return json.loads((run_dir / "results.json").read_text())


def have_equal_weights(*run_dirs):
    first, second = (torch.load(run_dir / "weights.pt")["agent"] for run_dir in run_dirs)
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def read_events(run_dir):
    return EventAccumulator(str(run_dir)).Reload()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def sample_real_batch(script, args):
    """A batch of rendered frames from a few random steps."""
    args.num_envs = 1
    envs = make_envs(script, args)
    buffer = script.ReplayBuffer(envs.single_action_space.shape[0], args)
    envs.action_space.seed(0)
    buffer.add(envs.reset(seed=0)[0], age=np.zeros(1))
    for age in range(1, 13):
        action = envs.action_space.sample()
        obs, reward, *_ = envs.step(action)
        buffer.add(obs, action=action, reward=reward, age=np.array([age]))
    return buffer.sample()


def record_encoder_inputs(agent, call):
    """The arguments that the encoder, and then the target encoder, receive during the call."""
    inputs = {"encoder": [], "target_encoder": []}
    for name, calls in inputs.items():
        getattr(agent, name).register_forward_pre_hook(lambda _, x, to=calls: to.append(x))
    call()
    return inputs.values()
