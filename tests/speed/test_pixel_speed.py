import subprocess
import sys

import psutil
import pytest

from benchmark.common import SCRIPTS
from benchmark.speed import pixel, speed


def test_memory_includes_the_child_processes():
    code = "import sys; data = b'x' * 10**8; print(flush=True); sys.stdin.read()"
    before = pixel.measure_memory(psutil.Process())
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        assert 0.95e8 < pixel.measure_memory(psutil.Process()) - before < 1.5e8


def test_each_script_gets_only_the_flags_that_it_accepts():
    paths = [SCRIPTS / "sac.py", SCRIPTS / "sac_curl_randconv.py"]
    argvs = pixel.distribute_flags("--alpha-end 1 --batch-size=8", paths)
    assert list(argvs.values()) == [["--batch-size=8"], ["--alpha-end", "1", "--batch-size=8"]]
    with pytest.raises(SystemExit, match="alpha_end"):
        pixel.distribute_flags("--alpha-end 1", paths[:1])


@pytest.mark.slow
def test_the_table_has_a_row_for_each_script_and_the_baseline(capsys):
    names = "sac_curl_randconv", "sac_simgrl"
    speed(names, presets=("laptop",), seconds=0.2, flags="--num-envs 2")
    _, sb3_row, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert sb3_row[:3] == ["Stable-Baselines3", "SAC", "laptop"]
    assert [row[:2] for row in rows] == [[name, "laptop"] for name in names]
    for *_, rate, peak, ratio in rows:
        assert float(ratio[:-1]) == pytest.approx(float(rate) / float(sb3_row[3]), abs=0.06)
        assert 0.5 < float(peak) < 3
