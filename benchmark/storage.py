"""The stored formats: a run's results.json, and the index that lists a suite's runs."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

FORMAT = 1
RESULTS = "results.json"
MACHINE = "machine.txt"  # in a run directory
EVALUATIONS = "evaluations"  # in a run directory: one subdirectory for each later evaluation
INDEX_SUFFIX = ".suite.json"


class UnreadableError(OSError):
    """A stored file cannot be used. The message names the file and the cause."""


class Header(msgspec.Struct):
    format: int


class Settings(Header):
    args: dict[str, Any]
    video_source: str | list[str] | None = None
    overlay_sha256: str | None = None


class Result(Settings, kw_only=True):
    script: str
    script_sha256: str
    env_id: str
    seed: int
    agent_steps: int
    train_seconds: float
    scores: dict[str, Annotated[list[float], msgspec.Meta(min_length=1)]]
    curves: dict[str, list[tuple[float, float, float]]] = {}
    simulator_steps: int | None = None
    video_sha256: str | None = None
    versions: dict[str, Any] = {}


class Entry(msgspec.Struct):
    method: str
    version: str  # a hash of the code and of the training settings as resolved for the task
    task: str  # empty for the script's default
    seed: int
    folder: str  # the name of the run directory, in runs/
    variant: dict[str, str] = {}  # "code", and the training settings that flags gave
    call: int = 0  # the number of the last `run` call that requested the run


class Index(Header):
    suite: str
    baseline: str | None
    entries: list[Entry]


def is_auxiliary(directory: Path) -> bool:
    """Whether it holds a later evaluation, or a broken attempt that was set aside, and no run."""
    is_in_run = (directory.parent.parent / RESULTS).exists()
    return (is_in_run and directory.parent.name == EVALUATIONS) or ".broken-" in directory.name


def read_json[Stored: Header](path: Path, kind: type[Stored]) -> Stored:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (found := msgspec.json.decode(text, type=Header).format) == FORMAT:
            return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, OSError) as error:
        raise UnreadableError(f"{path} is damaged: {error}") from error
    raise UnreadableError(f"{path} has format {found}, and this release reads format {FORMAT}")
