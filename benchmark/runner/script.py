"""What is known of a script without importing it: its code, and the flags in its --help."""

import ast
import contextlib
import functools
import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from joblib import cpu_count

from ..common import exit_with_error, require, write_atomically
from ..identity import compute_digest, normalize_code
from .suite import get_flag, get_setting_name

Values = dict[str, list[str]]  # setting → its arguments; ["True"] or ["False"] for a switch
INPUT_DIRECTORIES = ("video_dir", "overlay_dir")  # identified by content, not by path
JUNK_FILES = re.compile(r"(?i)(^|/)(\.|__macosx/|thumbs\.db$|desktop\.ini$)")


@dataclass
class Flag:
    spelling: str
    metavar: str  # empty for a switch
    default: list[str]  # empty if --help does not show it


@dataclass
class Script:
    path: Path
    files: dict[str, bytes]  # the script, then the local modules that it imports, by relative path
    flags: dict[str, Flag]

    @functools.cached_property
    def code_digest(self) -> str:
        code, *modules = map(normalize_code, self.files.values())
        return compute_digest([code, dict(zip(list(self.files)[1:], modules, strict=True))])

    @property
    def can_evaluate(self) -> bool:
        """A pixel script without --eval-modes is of release 0.1.0, and cannot store new scores."""
        flags = self.flags
        return "evaluate" in flags and ("eval_modes" in flags or "video_dir" not in flags)

    def copy_to(self, directory: Path) -> None:
        for name, content in self.files.items():
            if not (directory / name).exists():
                write_atomically(directory / name, content)

    def resolve_setting(self, name: str, values: list[str]) -> tuple[str, list[str]]:
        """Spell a switch in one way, so that --no-x and --x set the same setting."""
        if self.flags[name].metavar:
            return name, values
        text = " ".join(values).capitalize() or "True"
        require(text in ("True", "False"), f"{get_flag(name)} is a switch, and got {text!r}")
        positive = name.removeprefix("no_") if name.removeprefix("no_") in self.flags else name
        return positive, [str((text == "True") == (positive == name))]

    def format_arguments(self, settings: Values) -> list[str]:
        arguments = []
        for name, values in settings.items():
            if self.flags[name].metavar:
                arguments += [self.flags[name].spelling, *values]
            elif flag := self.flags.get(name if values == ["True"] else f"no_{name}"):
                arguments.append(flag.spelling)
        return arguments

    def normalize_value(self, name: str, values: list[str]) -> str:
        """One text for equal values, such as 1e-3 and 0.001."""
        metavar = self.flags[name].metavar
        if values in ([], ["None"]):
            return " ".join(values)
        if name in INPUT_DIRECTORIES:
            return hash_directory(Path(" ".join(values)).absolute(), get_flag(name))
        try:
            if parse := {"INT": int, "FLOAT": float}.get(metavar):
                parse(" ".join(values))
        except ValueError as error:
            exit_with_error(f"{get_flag(name)} of {self.path.name} takes one {metavar}: {error}")
        if re.search(r"\b(INT|FLOAT)\b", metavar):
            with contextlib.suppress(ArithmeticError):
                return " ".join(f"{Decimal(value).normalize():f}" for value in values)
        return shlex.join(values)


@functools.cache
def hash_directory(directory: Path, flag: str) -> str:
    require(directory.is_dir(), f"{flag} {directory} is not a directory")
    digests = {}
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix()
        if path.is_file() and not JUNK_FILES.search(name):
            with path.open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return compute_digest(digests)


def read_code(path: Path, root: Path, files: dict[str, bytes]) -> dict[str, bytes]:
    """Add `path` to `files`, and recursively the modules under `root` that it imports."""
    if not path.is_file() or (key := path.relative_to(root).as_posix()) in files:
        return files
    files[key] = path.read_bytes()
    with contextlib.suppress(SyntaxError):  # reported when the script imports the module
        for node in ast.walk(ast.parse(files[key])):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                level = getattr(node, "level", 0)
                module = root / Path(key).parents[:level][-1] if level else root
                for part in f"{getattr(node, 'module', '') or ''} {alias.name}".replace(
                    ".", " "
                ).split():
                    module /= part
                    read_code(module.with_suffix(".py"), root, files)
                    read_code(module / "__init__.py", root, files)
    return files


def read_flags(path: Path, *arguments: str) -> dict[str, Flag]:
    """Parse the --help of tyro or argparse, whose defaults may depend on `arguments`."""
    command = [sys.executable, "-B", str(path), *arguments, "--help"]
    env = os.environ | {"COLUMNS": "10000", "NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"}
    process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=env)
    last_lines = "\n".join(process.stderr.decode(errors="replace").splitlines()[-10:])
    require(process.returncode == 0, f"{shlex.join(command[2:])} failed:\n{last_lines}")
    text = re.sub(r"(?m)^[│|]| *[│|]?\r?$", "", process.stdout.decode(errors="replace"))
    flags = {}
    for header, description in re.findall(r"(?m)^ {1,4}(-(?: ?\S)+)(.*(?:\n {5,}.*)*)", text):
        defaults = re.findall(r"\(default: ((?:(?!\(default: ).)*)\)$", description)
        for spelling, metavar in re.findall(r"(?:^|, )(--[\w-]+) ?((?:(?!, -).)*)", header):
            flags[get_setting_name(spelling)] = Flag(spelling, metavar, " ".join(defaults).split())
    return flags


def load_script(path: Path) -> Script:
    return Script(path := path.absolute(), read_code(path, path.parent, {}), read_flags(path))


def map_in_parallel[Key: Hashable, Value](
    function: Callable[[Key], Value], keys: Iterable[Key]
) -> dict[Key, Value]:
    """Call `function` once for each distinct key."""
    distinct = list(dict.fromkeys(keys))
    with ThreadPoolExecutor(cpu_count()) as pool:
        return dict(zip(distinct, pool.map(function, distinct), strict=True))
