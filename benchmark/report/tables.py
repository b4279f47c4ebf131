"""The content of the tables. Each has rows of text to read, and records of numbers for CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..storage import Result
from . import stats
from .comparison import Cell, Comparison
from .conditions import (
    describe_differences,
    find_differences,
    get_incomparability_reason,
    list_conditions,
)
from .formats import Row, Table, format_estimate, format_mean

PUBLISHED = Path(__file__).parent / "published_scores.csv"
Measures = dict[str, dict[str, np.ndarray]]  # method → measure → one value for each seed


def compute_max_drawdown(result: Result) -> float | None:
    returns = np.array([row[2] for row in result.curves.get("eval/train", [])])
    return (np.maximum.accumulate(returns) - returns).max() if len(returns) else None


def compute_scores(comparison: Comparison, cell: Cell) -> dict[str, np.ndarray]:
    """The scores of each column, then how far each seed's lie below its own on `train`."""
    measures = {
        column: cell.get_scores(column) for column in comparison.columns if column in cell.scores
    }
    train = next((cell.scores[c] for c in measures if comparison.columns[c].mode == "train"), {})
    for column in list(measures):
        if (
            comparison.columns[column].mode != "train"
            and cell.scores[column].keys() <= train.keys()
        ):
            measures[f"gap, {column}"] = np.array(
                [train[s] - v for s, v in cell.scores[column].items()]
            )
    return measures


def compute_costs(cell: Cell) -> dict[str, np.ndarray]:
    rows = [(r.agent_steps, r.train_seconds, compute_max_drawdown(r)) for r in cell.results]
    columns = zip(("agent steps", "seconds", "max drawdown"), zip(*rows, strict=True), strict=False)
    return {name: np.array(values, float) for name, values in columns if None not in values}


def count_early_stops(cell: Cell) -> int:
    return sum(r.agent_steps < (r.args.get("total_timesteps") or 0) for r in cell.results)


def get_scale(measures: Measures, name: str) -> float:
    """The magnitude that sets the digits of a measure. A gap has that of its scores."""
    name = name.removeprefix("gap, ")
    magnitudes = [abs(own[name]).max() for own in measures.values() if name in own]
    return min(magnitudes) if name == "seconds" else max(magnitudes)


def list_notes(comparison: Comparison, task: str) -> Iterator[str]:
    cells = comparison.tasks[task]
    for method, cell in cells.items():
        if missing := sorted(seed for seed, run in cell.runs.items() if not run.results):
            yield f"Missing on {task}: {method}, seed {', '.join(map(str, missing))}."
    if any(0 < len(cell.results) < stats.RECOMMENDED_SEEDS for cell in cells.values()):
        yield f"With fewer than {stats.RECOMMENDED_SEEDS} seeds, no difference is significant."
    for column in comparison.list_columns(task):
        if clips := comparison.columns[column].clips:
            yield f"Backgrounds of {column}: {comparison.clip_names.get(clips, clips)}."


def make_mean_table(kind: str, comparison: Comparison, task: str, measures: Measures) -> Table:
    """The `scores` table, or the `stopping` table of what it took to end training."""
    subject = "final return" if kind == "scores" else "cost until training stopped"
    table = Table(
        kind, f"{comparison.suite}: {task}, {subject}, mean ± standard deviation over seeds"
    )
    cells = comparison.tasks[task]
    for method, cell in cells.items():
        count, key = len(cell.results), {"suite": comparison.suite, "task": task, "method": method}
        row: Row = {"method": method}
        facts: Row = {"seeds": count, "planned_seeds": len(cell.runs)}
        if count:
            facts["minutes"] = np.mean([result.train_seconds for result in cell.results]) / 60
            facts["agent_steps"] = np.mean([result.agent_steps for result in cell.results])
        for condition, _, value in sorted(set(list_conditions(cell))):
            if condition != "episodes":
                facts[condition] = "; ".join(filter(None, [facts.get(condition), value]))
        for name, values in measures[method].items():
            row[name] = format_mean(values, get_scale(measures, name))
            row[name] += f" (n = {len(values)})" * (len(values) < count)
            record: Row = {"mode" if kind == "scores" else "measure": name, "mean": values.mean()}
            record["sd"] = values.std(ddof=1) if len(values) > 1 else None
            if name in cell.scores:
                clips, gaps = comparison.columns[name].clips, measures[method].get(f"gap, {name}")
                record["gap"] = None if gaps is None else gaps.mean()
                record["episodes"] = "; ".join(map(str, sorted(cell.episode_counts[name])))
                record["videos"] = comparison.clip_names.get(clips, clips)
            if not name.startswith("gap, "):
                table.records.append(key | record | facts | {"seeds": len(values)})
        table.records += [key | facts] * (not measures[method])
        row["seeds"] = str(count) if count == len(cell.runs) else f"{count} of {len(cell.runs)}"
        if kind == "stopping":
            row["stopped early"] = str(count_early_stops(cell))
        elif count:
            row |= {
                "minutes": f"{facts['minutes']:.3g}",
                "agent steps": f"{facts['agent_steps']:,.0f}",
            }
        table.rows.append(row)
    table.notes = list(describe_differences(cells.values()))
    if kind == "scores":
        table.notes = [*list_notes(comparison, task), *table.notes]
    return table


def make_difference_table(comparison: Comparison, task: str, measures: Measures) -> Table:
    cells, baseline = comparison.tasks[task], comparison.baseline
    if baseline not in cells:
        return Table("leads", "")
    names = dict.fromkeys(name for own in measures.values() for name in own)
    caveats = {
        m: find_differences([cell, cells[baseline]]) for m, cell in cells.items() if m != baseline
    }
    reasons = {}
    for method, name in ((method, name) for method in caveats for name in names):
        counts = [len(measures[m].get(name, ())) for m in (method, baseline)]
        reason = get_incomparability_reason(
            [cells[method], cells[baseline]], counts, caveats[method]
        )
        is_timed_apart = name == "seconds" and "machines" in caveats[method]
        reasons[method, name] = reason or "unequal machines" * is_timed_apart
    test_count = sum(not reason for reason in reasons.values())
    title = f"mean minus that of {baseline} [95% interval, corrected for {test_count} comparisons]"
    table = Table("leads", f"{comparison.suite}: {task}, {title}")
    for method, differences in caveats.items():
        row, unequal = {"method": method}, ", ".join(differences)
        for name in names:
            record: Row = {"suite": comparison.suite, "task": task, "method": method}
            record |= {"against": baseline, "measure": name}
            row[name] = reasons[method, name]
            if not row[name]:
                samples = measures[method][name], measures[baseline][name]
                estimate = stats.estimate_difference(*samples, test_count)
                has_enough_seeds = min(map(len, samples)) >= stats.RECOMMENDED_SEEDS
                significant = bool(
                    has_enough_seeds and estimate.p is not None and estimate.p < stats.ALPHA
                )
                row[name] = (
                    format_estimate(estimate, get_scale(measures, name)) + " *" * significant
                )
                record |= dict(zip(("lead", "low", "high", "p"), estimate, strict=True))
                record |= {"comparisons": test_count, "significant": significant}
            table.records.append(record | {"note": reasons[method, name], "unequal": unequal})
        table.rows.append(row | ({"unequal": unequal} if unequal else {}))
    return table


def make_aggregate_table(comparison: Comparison, baseline: str | None) -> Table:
    """Each method's interquartile mean, or its probability of improvement over `baseline`."""
    name = f"probability of beating {baseline}" if baseline else "interquartile mean"
    tasks, columns = comparison.tasks, comparison.columns
    methods = dict.fromkeys(m for cells in tasks.values() for m in cells if m != baseline)
    method_tasks = {
        m: [task for task in tasks if {m, baseline or m} <= tasks[task].keys()] for m in methods
    }
    method_tasks = {method: own for method, own in method_tasks.items() if len(own) > 1}
    test_count = len(method_tasks) * len(columns)
    correction = f", corrected for {test_count} comparisons" if baseline else ""
    table = Table(
        "aggregates", f"{comparison.suite}: {name} across tasks [95% interval{correction}]"
    )
    scored_columns = {task: comparison.list_columns(task) for task in tasks}
    for method, own_tasks in method_tasks.items():
        groups = {t: [tasks[t][m] for m in filter(None, [method, baseline])] for t in own_tasks}
        differences = {kind: None for group in groups.values() for kind in find_differences(group)}
        row = {"method": method}
        for column in columns:
            scored = [task for task in own_tasks if column in scored_columns[task]] or own_tasks
            cells = [cell for task in scored for cell in groups[task]]
            scores = [cell.get_scores(column) for cell in cells]
            reason = get_incomparability_reason(cells, [*map(len, scores)], differences)
            if not (reason or baseline) and len({*map(len, scores)}) > 1:
                reason = "unequal seeds"  # some tasks would weigh more than others
            record: Row = {"suite": comparison.suite, "method": method, "mode": column}
            record |= {"statistic": name, "tasks": ", ".join(scored)}
            row[column] = reason
            if not reason:
                if baseline:
                    estimate = stats.estimate_improvement_probability(
                        scores[::2], scores[1::2], test_count
                    )
                else:
                    estimate = stats.estimate_interquartile_mean(scores)
                row[column] = format_estimate(
                    estimate, 1 if baseline else max(abs(s).max() for s in scores)
                )
                row[column] += f" ({', '.join(scored)} only)" * (scored != own_tasks)
                record |= dict(zip(("value", "low", "high"), estimate, strict=False))
            table.records.append(record | {"note": reason, "unequal": ", ".join(differences)})
        row["tasks"] = f"all {len(tasks)}" if len(own_tasks) == len(tasks) else ", ".join(own_tasks)
        table.rows.append(row | ({"unequal": ", ".join(differences)} if differences else {}))
    return table


def make_suite_tables(comparison: Comparison) -> list[Table]:
    """The summary, then the tables of each task, then those across tasks."""
    summary = Table(
        "summary", f"{comparison.suite}: final return, mean ± standard deviation over seeds"
    )
    tables = [summary]
    for task, cells in comparison.tasks.items():
        measures = {method: compute_scores(comparison, cell) for method, cell in cells.items()}
        tables.append(scores := make_mean_table("scores", comparison, task, measures))
        if any(map(count_early_stops, cells.values())):
            costs = {method: compute_costs(cell) for method, cell in cells.items()}
            tables.append(make_mean_table("stopping", comparison, task, costs))
            measures = {method: measures[method] | costs[method] for method in cells}
        tables.append(differences := make_difference_table(comparison, task, measures))
        marked = {(r["method"], r["measure"]) for r in differences.records if r.get("significant")}
        for row in scores.rows:
            means = {
                c: row.get(c, "") + " *" * ((row["method"], c) in marked)
                for c in comparison.columns
            }
            summary.rows.append(
                {"task": task, "method": row["method"], **means, "seeds": row["seeds"]}
            )
        summary.notes += list_notes(comparison, task)
        if unequal := find_differences(cells.values()):
            summary.notes.append(f"The runs on {task} have unequal {', '.join(unequal)}.")
        if marked:
            differences.notes.append(
                f"* Differs from {comparison.baseline} at p < 0.05, corrected."
            )
            summary.notes += differences.notes * any(
                column in comparison.columns for _, column in marked
            )
    summary.notes = list(dict.fromkeys(summary.notes))
    return tables + [
        make_aggregate_table(comparison, b) for b in dict.fromkeys([None, comparison.baseline])
    ]


def make_published_table(comparisons: list[Comparison]) -> Table:
    """What papers report for the tasks and modes that were run."""
    table = Table("published", "Published scores: other code and budgets, so not comparable")
    scored = {
        (t, c.columns[column].mode)
        for c in comparisons
        for t in c.tasks
        for column in c.list_columns(t)
    }
    with PUBLISHED.open(encoding="utf-8", newline="") as file:
        table.records = [r for r in csv.DictReader(file) if (r["task"], r["mode"]) in scored]
    sources = list(dict.fromkeys(record["source"] for record in table.records))
    rows: dict[tuple[str, ...], Row] = {}
    for record in sorted(table.records, key=lambda record: record["task"]):
        key = {"task": record["task"], "method": record["method"]}
        key["budget"] = f"{int(record['steps']):,} {record['step_unit']} steps"
        key["source"] = f"({sources.index(record['source']) + 1})"
        rows.setdefault(tuple(key.values()), key)[record["mode"]] = (
            f"{record['mean']} ± {record['std']}"
        )
    table.rows = list(rows.values())
    table.notes = [f"({number}) {source}" for number, source in enumerate(sources, 1)]
    return table


def make_tables(comparisons: list[Comparison]) -> list[Table]:
    tables = [table for comparison in comparisons for table in make_suite_tables(comparison)]
    return [*tables, make_published_table(comparisons)]
