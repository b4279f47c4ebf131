"""A test that takes `script` runs on every pixel script."""

import pytest
import sac_curl_randconv
from helpers import PIXEL, TINY, run_script


@pytest.fixture(scope="session", params=PIXEL, ids=lambda script: script.__name__)
def script(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Plumbing is costly to test, and test_drift.py shows where it differs between the scripts."""
    for item in list(items):
        script = item.callspec.params.get("script") if hasattr(item, "callspec") else None
        if item.get_closest_marker("plumbing") and script not in (None, sac_curl_randconv):
            item.add_marker(pytest.mark.slow)
            if script.__name__ not in ("sac", "sac_simgrl", "sac_pad"):
                items.remove(item)


@pytest.fixture(scope="session")
def finished_run(script, tmp_path_factory):
    """An uninterrupted TINY run, made by a lone copy of the script. Tests must not change it."""
    directory = tmp_path_factory.mktemp("alone")
    process = run_script(script, directory, *TINY, "--capture-video")
    assert process.returncode == 0, process.stderr
    [run] = (directory / "runs").iterdir()
    return run, process
