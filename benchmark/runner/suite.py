"""Suite files: named methods × tasks × seeds, in TOML."""

import shlex
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..common import SCRIPTS, exit_with_error, require, require_among
from ..identity import RESERVED_SETTINGS

SHIPPED = Path(__file__).parent.parent / "suites"
ALL = ("smoke", "classic", "ablation", "generalization")

Grid = dict[str, list[list[str]]]  # setting → its alternative values, each a list of arguments
Name = Annotated[str, msgspec.Meta(min_length=1)]
Seed = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Sweep = dict[str, Annotated[list[str | int | float | bool], msgspec.Meta(min_length=1)]]


class Section(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The keys of both a suite and a method. A method's values take precedence."""

    tasks: list[Name] = []  # without any, a script runs on its default task
    flags: str | list[str] = ""
    sweep: Sweep = {}
    cores: Annotated[int, msgspec.Meta(ge=1)] | None = None
    memory: Annotated[float, msgspec.Meta(gt=0)] | None = None
    gpu: bool | None = None


class Method(Section):
    script: Name


class Suite(Section):
    methods: Annotated[dict[Name, Any], msgspec.Meta(min_length=1)]  # of Method, once read
    seeds: Annotated[list[Seed], msgspec.Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: [101, 102, 103, 104, 105]
    )
    baseline: str | None = None


def parse_grid(section: Section, location: str) -> Grid:
    """A flag is a setting with one alternative, and a sweep is one with several."""
    grid: Grid = {}
    try:
        flags = section.flags
        for argument in shlex.split(flags) if isinstance(flags, str) else flags:
            if argument.startswith("--"):
                flag, equals, value = argument.partition("=")
                grid.pop(name := get_setting_name(flag), None)  # --x --no-x --x ends with --x
                grid[name] = [values := [value] if equals else []]
            else:
                require(grid, f"{location}: {argument!r} follows no --flag")
                values.append(argument)
        for flag, alternatives in section.sweep.items():
            grid[name := get_setting_name(flag)] = [shlex.split(str(a)) for a in alternatives]
            require(all(grid[name]), f"{location}: the sweep of {flag!r} has an empty value")
    except ValueError as error:
        exit_with_error(f"{location}: {error}")
    for name in grid.keys() & RESERVED_SETTINGS:
        exit_with_error(f"{location}: {get_flag(name)} is set by the benchmark itself")
    return grid


def get_setting_name(flag: str) -> str:
    return flag.strip().lstrip("-").replace("-", "_")


def get_flag(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def convert_table[Table](table: Any, kind: type[Table], location: str) -> Table:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        exit_with_error(f"{location}: {str(error).replace('$.', '')}")


def find_suites(name: str) -> list[Path]:
    if name not in (*ALL, "all") and Path(name).is_file():
        return [Path(name)]
    require(not Path(name).suffix, f"there is no suite file {name}")
    require_among(name, [*ALL, "all"], "suite")
    return [SHIPPED / f"{shipped}.toml" for shipped in ALL if name in (shipped, "all")]


def read_suite(path: Path) -> Suite:
    """Scripts are looked up beside the file, then in cleanrl_style/."""
    try:
        suite = convert_table(tomllib.loads(path.read_text("utf-8-sig")), Suite, str(path))
    except UnicodeDecodeError:
        exit_with_error(f"{path} is not UTF-8 text; save it as UTF-8")
    except tomllib.TOMLDecodeError as error:
        exit_with_error(f"{path}: {error}")
    for name, table in suite.methods.items():
        location = f"{path}: methods.{name!r}"
        method = suite.methods[name] = convert_table(table, Method, location)
        script = path.parent / Path(method.script).expanduser()
        if not script.is_file():
            require_among(
                method.script, (p.name for p in SCRIPTS.glob("*.py")), f"{location}: script"
            )
            script = SCRIPTS / method.script
        method.script = str(script)
    if suite.baseline is not None:
        require_among(suite.baseline, suite.methods, f"{path}: baseline")
    return suite
