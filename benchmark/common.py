"""What every command needs: the scripts' directory, one-line errors, and safe text and files."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import filelock

SCRIPTS = Path(__file__).resolve().parent.parent / "cleanrl_style"


def exit_with_error(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def require(condition: object, message: str) -> None:
    if not condition:
        exit_with_error(message)


def require_among(name: str, known: Iterable[str], subject: str) -> None:
    if name not in (names := set(known)):
        closest = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
        exit_with_error(f"{subject} {name!r} is unknown; closest: {closest or 'none'}")


def slugify(text: str) -> str:
    """A part of a file name. Different texts may give the same slug."""
    return re.sub(r"[^\w.-]+", "-", text)[:40].strip(".-") or "-"


def make_printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def lock_directory(directory: Path) -> filelock.FileLock:
    directory.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(directory / ".lock")


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one. Concurrent writers must hold a lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    partial.replace(path)
