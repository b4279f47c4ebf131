"""What differs between the runs of a comparison, apart from their methods."""

from collections.abc import Iterable, Iterator

from .comparison import Cell


def list_conditions(cell: Cell) -> Iterator[tuple[str, str, str]]:
    """Triples of kind, subject and value. Values of one kind and subject should be equal."""
    for run in cell.runs.values():
        for result in run.results[:1]:
            steps = f"{result.args.get('total_timesteps', result.agent_steps)} agent steps"
            names = [name for name in ("action_repeat", "preset") if name in result.args]
            yield "budgets", "", ", ".join([steps, *(f"{n} {result.args[n]}" for n in names)])
            yield "machines", "", run.machine
        for result in run.results:
            yield from (("versions", name, f"{name} {v}") for name, v in result.versions.items())
    for column, counts in cell.episode_counts.items():
        yield from (("episodes", column, str(count)) for count in sorted(counts))


def find_differences(cells: Iterable[Cell]) -> dict[str, dict[str, dict[str, None]]]:
    """For each kind of condition that differs: its values, each with the methods that have it."""
    found: dict[tuple[str, str], dict[str, dict[str, None]]] = {}
    for cell in cells:
        for kind, subject, value in list_conditions(cell):
            found.setdefault((kind, subject), {}).setdefault(value, {})[cell.method.label] = None
    differences: dict[str, dict[str, dict[str, None]]] = {}
    for (kind, _), values in found.items():
        for value, methods in values.items() if len(values) > 1 else ():
            differences.setdefault(kind, {}).setdefault(value, {}).update(methods)
    return differences


def describe_differences(cells: Iterable[Cell]) -> Iterator[str]:
    for kind, values in find_differences(cells).items():
        groups: dict[str, list[str]] = {}
        for value, methods in values.items():
            groups.setdefault(", ".join(methods), []).append(value)
        parts = (f"{' and '.join(values)} for {methods}" for methods, values in groups.items())
        yield f"Unequal {kind}: {'; '.join(parts)}."


def get_incomparability_reason(
    cells: list[Cell], counts: list[int], differences: Iterable[str]
) -> str:
    """Why `cells`, which have `counts` values of a measure, cannot be compared, if they cannot."""
    if any(len(cell.results) < len(cell.runs) for cell in cells):
        return "missing runs"
    if any(count < len(cell.runs) for cell, count in zip(cells, counts, strict=True)):
        return "not scored"
    return "unequal budgets" if "budgets" in differences else ""
