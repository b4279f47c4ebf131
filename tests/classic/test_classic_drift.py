"""What two classic scripts share is identical, apart from the listed changes."""

import re

import drift
from classic_helpers import (
    CLASSIC,
    a2c,
    a2c_continuous,
    dqn,
    parametrize_scripts,
    reinforce,
    sac_state,
)

AGENT = "Agent.__init__ Agent.select_action Agent.update"
CHANGES = {
    "a2c": ("reinforce", f"{AGENT} RANGES evaluate train main --gamma"),
    "a2c_continuous": (
        "a2c",
        "Agent.__init__ Agent.get_policy Agent.update make_envs "
        "--env-id --num-envs --learning-rate --gamma",
    ),
    "dqn": ("a2c", f"{AGENT} RANGES train parse_args+ --num-envs --learning-rate --gamma"),
    "sac_state": (
        "dqn",
        f"{AGENT} RANGES make_envs train --env-id --total-timesteps --num-envs --learning-rate "
        "--gamma --batch-size --buffer-size --eval-every",
    ),
}
PACKAGES = {"gymnasium", "imageio", "numpy", "torch", "tqdm", "tyro", "wandb"}


def test_shared_definitions_are_identical():
    diffs = drift.find_drift(CLASSIC, CHANGES)
    assert not diffs, "\n\n".join(diffs)


def test_the_list_of_changes_is_exact():
    assert drift.find_inexact_changes(CLASSIC, CHANGES) == []


def test_an_unlisted_change_is_found():
    changes = {"a2c": ("reinforce", CHANGES["a2c"][1].replace("--gamma", ""))}
    [diff] = drift.find_drift([reinforce, a2c], changes)
    assert "--- reinforce.py: --gamma" in diff


def test_the_continuous_scripts_share_make_envs():
    assert drift.format_diff(a2c_continuous, sac_state, "make_envs") == ""


def test_main_differs_only_in_lines_that_use_an_environment():
    changed = re.findall(r"(?m)^[+-] .*", drift.format_diff(reinforce, a2c, "main"))
    assert changed and all(re.search(r"\b(env|envs|eval_envs)\b", line) for line in changed)


@parametrize_scripts([a2c_continuous, dqn, sac_state])
def test_train_logs_and_evaluates_as_in_a2c(script):
    def get_logging_lines(module):
        return "\n".join(drift.get_definitions(module)["train"]).split("scalars = ")[1]

    assert get_logging_lines(script) == get_logging_lines(a2c)


def test_a_shared_flag_has_one_help_text_and_range():
    assert drift.find_conflicting_help(CLASSIC) == set()
    ranges = {name: bounds for script in CLASSIC for name, bounds in script.RANGES.items()}
    for script in CLASSIC:
        expected = {name: ranges[name] for name in vars(script.Args()) if name in ranges}
        assert expected == script.RANGES


@parametrize_scripts(CLASSIC)
def test_imports_are_allowed_and_every_name_is_used(script):
    assert drift.get_imported_packages(script) == PACKAGES
    assert drift.find_unused_names(script) == set()
