"""A child process that leaves no descendant behind."""

import contextlib
import os
import signal
import subprocess
import threading
from typing import TextIO

import psutil


def run_process(
    command: list[str], env: dict[str, str], log: TextIO, lock: int, stop_event: threading.Event
) -> int:
    """On POSIX the child inherits `lock`, which stays held even if this process is killed."""
    is_posix = hasattr(os, "killpg")
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=env,
        pass_fds=[lock] if is_posix else [],
        start_new_session=is_posix,
    )
    try:
        while process.poll() is None and not stop_event.wait(0.02):
            pass
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
            if is_posix:
                os.killpg(process.pid, signal.SIGKILL)
            elif process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
        process.kill()
    return process.wait()
