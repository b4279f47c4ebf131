"""Against a real Slurm of one node, which the fixture starts. It needs root."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from toys import (
    PIXEL_SUITE,
    ROOT,
    SUITE,
    count_starts,
    get_exit_message,
    list_live_pids,
    read_means,
    read_records,
    read_starts,
    run_command,
    run_suite,
    start_suite,
    wait_until,
    write_suite,
)

from benchmark.runner.slurm import list_queued_ids

pytestmark = pytest.mark.slurm
ONE = "--slurm --memory 1 --methods plain --tasks left"

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
MaxArraySize=3
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def call_slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def count_arrays():
    return len({task_id.split("_")[0] for task_id in list_queued_ids()})


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        directory, host = Path(name), socket.gethostname().split(".")[0]
        directory.chmod(0o755)
        text = CONFIGURATION.format(
            directory=directory, host=host, ports=[find_free_port(), find_free_port()]
        )
        (directory / "slurm.conf").write_text(text)
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        subprocess.run(["mungekey", f"--keyfile={directory}/munge.key"], check=True)
        files = (f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed"))
        daemons = [subprocess.Popen(["munged", "-F", f"--socket={directory}/munge.socket", *files])]
        try:
            wait_until((directory / "munge.socket").exists, 30)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_until(lambda: "idle" in call_slurm("sinfo"), 60)
            yield
            call_slurm("scancel", "--me")
            wait_until(lambda: not list_queued_ids())
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(60)


@pytest.fixture(autouse=True)
def suite(plots, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # the tasks import the benchmark
    write_suite()


def test_runs_are_submitted_as_one_array_with_the_requested_limits(monkeypatch):
    monkeypatch.setenv("FAILING_SEED", "2")
    out, request = "my 'out' | 1", "--partition main --time 7 --jobs 1 --wait-for go"
    call = start_suite(f'{ONE} {request} --seeds 1 2 3 --out "{out}"')
    wait_until(lambda: count_starts(out) == [1])
    fields = set(call_slurm("scontrol", "show", "job").split())
    assert {"ArrayTaskThrottle=1", "TimeLimit=00:07:00", "Partition=main"} <= fields
    assert len(list_queued_ids()) == 3 and count_arrays() == 1
    Path("go").touch()
    output = call.communicate(timeout=120)[0]
    assert call.returncode == 1 and "diverged" in output and "1 of 3 runs failed" in output
    assert read_means(out) == {("plain", "left"): 102}


def test_a_suite_above_max_array_size_is_split_and_keeps_its_job_limit():
    call = start_suite(f"{ONE} --wait-for go --jobs 1 --seeds 1 2 3 4 5")
    wait_until(lambda: count_starts() == [1] and len(list_queued_ids()) == 5)
    wait_until(lambda: "Dependency" in call_slurm("squeue", "--format=%r"))
    assert count_arrays() == 2
    Path("go").touch()
    output = call.communicate(timeout=120)[0]
    assert call.returncode == 0 and read_means() == {("plain", "left"): 103}, output


@pytest.mark.parametrize(
    "command", [("scontrol", "requeue"), ("scancel", "--signal=USR2")], ids=["preempted", "timeout"]
)
def test_a_job_is_requeued_and_resumes(command):
    call = start_suite(f"{ONE} --wait-for go")
    wait_until(lambda: count_starts() == [1, 1])
    call_slurm(*command, min(list_queued_ids()))  # Slurm sends USR2 before the time limit
    wait_until(lambda: count_starts() == [1, 2])
    Path("go").touch()
    output = call.communicate(timeout=120)[0]
    assert call.returncode == 0 and read_means() == {("plain", "left"): 101.5}, output
    env = max(read_starts(), key=len)[1]["env"]
    assert env["SLURM_RESTART_COUNT"] == "1" and not list_live_pids()


def test_a_pixel_run_gets_cores_for_its_workers_and_is_evaluated_on_slurm():
    write_suite(PIXEL_SUITE)
    run_suite("--slurm")
    [[start]] = read_starts()
    assert (start["env"]["SLURM_CPUS_PER_TASK"], start["env"]["SLURM_MEM_PER_NODE"]) == (
        "2",
        "8192",
    )
    run_command("evaluate out --slurm --eval-modes video_hard")
    assert read_records()[-1]["mode"] == "video_hard"


def test_a_cpu_only_script_requests_no_gpu():
    run_suite(f"{ONE} --gpus 1 --seeds 1")  # the node has none
    assert read_means() == {("plain", "left"): 101}


def test_a_second_call_joins_the_queued_jobs_and_ctrl_c_cancels_them():
    first = start_suite(f"{ONE} --wait-for go")
    wait_until(lambda: count_starts() == [1, 1])
    ids = list_queued_ids()
    first.send_signal(signal.SIGHUP)  # the terminal is closed
    first.communicate()
    second = start_suite(f"{ONE} --wait-for go")
    wait_until(lambda: b"runs done" in os.read(second.stdout.fileno(), 9999))
    assert list_queued_ids() == ids and list_live_pids()
    second.send_signal(signal.SIGINT)
    assert "interrupted" in second.communicate(timeout=60)[0]
    wait_until(lambda: not list_queued_ids() and not list_live_pids())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--partition none", "partition"), ("--gpus 1", "gres"), ("--out 5%j", "%")],
)
def test_a_request_that_cannot_be_met_is_named(flags, cause):
    write_suite("gpu = true\n" + SUITE)
    assert cause in get_exit_message(run_suite, f"{ONE} {flags}") and not list_queued_ids()


def test_a_missing_sbatch_is_named(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "sbatch is not on the PATH" in get_exit_message(run_suite, ONE)
