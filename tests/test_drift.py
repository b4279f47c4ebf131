"""What every script must satisfy, and what the pixel scripts share by design."""

import re
import tomllib
from importlib.metadata import version

import drift
import pytest
from helpers import PIXEL, ROOT, SCRIPTS, run_script

# Script → its parent, and the definitions that it changes. After a "+", lines may only be added.
COMMON = "Agent.update PAPER_FLAGS"
CHANGES = {
    "sac_rad": ("sac", f"{COMMON} Agent.__init__ Agent.select_action parse_args+ --image-size"),
    "sac_drq": ("sac", f"{COMMON} parse_args+"),
    "sac_svea": ("sac_drq", f"{COMMON} parse_args augment --clean-weight"),
    "sac_simgrl": (
        "sac_svea",
        f"{COMMON} parse_args augment Encoder.__init__ Encoder.forward main+",
    ),
    "sac_curl": ("sac_rad", "Agent.__init__ Agent.update parse_args"),
    "sac_curl_randconv": ("sac_curl", f"{COMMON} parse_args+"),
    "sac_pad": (
        "sac_rad",
        "Agent.__init__+ Agent.update ReplayBuffer.sample evaluate parse_args+ main",
    ),
}
LINE_LIMITS = {"reinforce": 200, "a2c": 200, "a2c_continuous": 200, "dqn": 250, "sac_state": 250}
PACKAGES = "av dm_control gymnasium imageio numpy OpenGL scipy torch tqdm tyro"
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)


def test_shared_definitions_are_identical():
    diffs = drift.find_drift(PIXEL, CHANGES)
    assert not diffs, "\n\n".join(diffs)


def test_the_list_of_changes_is_exact():
    assert drift.find_inexact_changes(PIXEL, CHANGES) == []


def test_a_shared_flag_has_one_help_text():
    assert drift.find_conflicting_help(PIXEL) == set()


def test_all_pixel_scripts_share_the_header_and_the_environment_variables():
    pattern = rb"(?m)^(?:# .*|os\.environ.*|SCRIPT, .*|RUNTIME_FLAGS.*)$"
    assert len({tuple(re.findall(pattern, script.SOURCE)) for script in PIXEL}) == 1


@pytest.mark.parametrize("script", PIXEL, ids=lambda script: script.__name__)
def test_imports_are_allowed_and_every_name_is_used(script):
    assert drift.get_imported_packages(script) == set(PACKAGES.split())
    assert drift.find_unused_names(script) == set()


@each_script
def test_a_script_is_within_its_line_limit(script):
    assert len(script.SOURCE.splitlines()) <= LINE_LIMITS.get(script.__name__, 600)


@each_script
def test_the_pep_723_header_pins_the_tested_versions(script):
    [block] = re.findall(r"(?s)\A# /// script\n(.*?)# ///\n", script.SOURCE.decode())
    header = tomllib.loads(re.sub(r"(?m)^# ?", "", block))
    pins = dict(re.sub(r"\[.*]", "", each).split("==") for each in header["dependencies"])
    assert {"torch", "gymnasium", "tensorboard"} <= pins.keys()
    assert pins == {name: version(name) for name in pins}
    requirements = (ROOT / "requirements.txt").read_text()
    assert all(re.search(rf"{name}(\[.*])?=={pin}\b", requirements) for name, pin in pins.items())


@pytest.mark.slow
@each_script
def test_help_is_ascii_where_the_terminal_is_not_utf_8(script, tmp_path):
    process = run_script(script, tmp_path, "--help", PYTHONIOENCODING="cp1252")
    assert process.returncode == 0 and "--env-id" in process.stdout and process.stdout.isascii()
