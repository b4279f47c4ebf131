"""The report on stored results: figures worked out by hand, and what must not be compared."""

import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import mannwhitneyu, t
from toys import (
    HERE,
    get_exit_message,
    read_means,
    read_records,
    read_tree,
    run_command,
    write_file,
)

from benchmark.report import stats
from benchmark.report.drawing import draw_plot
from benchmark.report.pages import render_page
from benchmark.report.plots import average_curves

SCORES = {
    "base": {"walker-walk": [100, 200, 300], "other": [400, 500, 900]},
    "new": {"walker-walk": [200, 400, 600], "other": [100, 450, 1000]},
}
PAIR = {"base": {"task": [1, 2, 3]}, "new": {"task": [2, 4, 6]}}


def write_run(directory, task, seed, score, **changes):
    """Its episodes differ widely, and its test mode scores 30 less."""
    results = {
        "format": 1,
        "script": "sac.py",
        "script_sha256": "abcdef0",
        "env_id": task,
        "seed": seed,
        "args": {"total_timesteps": 1000, "seed": seed},
        "agent_steps": 1000,
        "simulator_steps": 4000,
        "train_seconds": 90,
        "scores": {"train": [score - 50, score + 50], "color_hard": [score - 30]},
        "curves": {"eval/train": [[500, 45, score / 2], [1000, 90, score]]},
        "video_source": "generated",
    }
    write_file(Path(directory, "results.json"), json.dumps(results | changes))


def write_results(scores=SCORES, out="out", suite="mine", version="v1"):
    entries = []
    for index, (method, tasks) in enumerate(scores.items()):
        for task, row in tasks.items():
            for seed, score in enumerate(row):
                name = f"{method if method.isalpha() else index}-{task}-{seed}"
                entries.append({"method": method, "version": version + method, "folder": name})
                entries[-1] |= {"task": task, "seed": seed}
                write_run(Path(out, "runs", name), task, seed, score)
    index = {"format": 1, "suite": suite, "baseline": "base", "entries": entries}
    write_file(f"{out}/{suite}.suite.json", json.dumps(index))


def update_runs(pattern, **changes):
    for path in Path("out/runs").glob(f"{pattern}/results.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def report_aggregates(flags=""):
    run_command(f"report out {flags}")
    rows = (row for row in read_records("aggregates") if row["mode"] == "train")
    return {(r["method"], r["statistic"].split()[0]): r["note"] or float(r["value"]) for r in rows}


def report_differences(method="new"):
    run_command("report out")
    return {r["measure"]: r for r in read_records("leads") if r["method"] == method}


def read_report(out="out"):
    return Path(out, "report/report.md").read_text(encoding="utf-8")


def test_figures_equal_those_worked_out_by_hand(capsys):
    write_results()
    assert report_aggregates() == {
        ("base", "interquartile"): (200 + 300 + 400 + 500) / 4,
        ("new", "interquartile"): (200 + 400 + 450 + 600) / 4,
        ("new", "probability"): pytest.approx((7.5 / 9 + 4 / 9) / 2),
    }
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["walker-walk", "new", "400", "±", "200", "370", "±", "200", "3"] in rows
    expected = {"mean": "170", "sd": "100", "gap": "30", "seeds": "3", "minutes": "1.5"}
    assert expected.items() <= read_records()[1].items()
    assert report_aggregates("--baseline new")["base", "probability"] == pytest.approx(13 / 36)


def test_format_1_results_give_the_figures_of_their_release():
    shutil.copytree(HERE / "format_1", "out")
    before = read_tree("out")
    difference = report_differences("SVEA")["train"]
    assert round(float(difference["lead"])) == -222 and difference["unequal"] == "machines"
    rows = [[cell.strip() for cell in line.split("|")[1:5]] for line in read_report().splitlines()]
    assert ["CURL", "803 ± 62", "680 ± 21", "491 ± 59"] in rows
    assert ["SVEA", "581 ± 126", "607 ± 137", "475 ± 73"] in rows
    assert "video0.mp4, video1.mp4" in read_report() and before.items() < read_tree("out").items()


def test_welchs_test_is_corrected_for_the_comparisons_with_the_baseline():
    rows = {"base": [100, 200, 300], "new": [1200, 1400, 1600], "few": [1, 2]}
    write_results({method: {"task": row} for method, row in rows.items()})
    record, test_count = report_differences()["train"], 2 * 3  # two modes and a gap
    variances = np.array([200**2 / 3, 100**2 / 3])  # of the two means
    freedom, error = variances.sum() ** 2 / (variances**2 / 2).sum(), variances.sum() ** 0.5
    margin = t.isf(0.025 / test_count, freedom) * error
    expected = [1200, 1200 - margin, 1200 + margin, test_count * 2 * t.sf(1200 / error, freedom)]
    assert [float(record[key]) for key in ("lead", "low", "high", "p")] == pytest.approx(expected)
    assert float(record["p"]) < 0.05 and record["significant"] == "False"  # only three seeds
    assert r"-198 \[no interval\]" in read_report()


@pytest.mark.parametrize(("method_count", "significant"), [(1, True), (9, False)])
def test_significance_depends_on_the_number_of_comparisons(capsys, method_count, significant):
    base = [100, 110, 120, 130, 140]
    methods = {f"m{index}": {"task": [s + 30 for s in base]} for index in range(method_count)}
    write_results({"base": {"task": base}} | methods)
    run_command("report out --modes train")
    assert ("150 ± 16 *" in capsys.readouterr().out) == significant


def test_a_gap_is_taken_within_each_seed():
    write_results(PAIR)
    for method, gaps in {"base": [90, 100, 110], "new": [0, 10, 20]}.items():
        for seed, (train, gap) in enumerate(zip([200, 900, 500], gaps, strict=True)):
            update_runs(f"{method}-task-{seed}", scores={"train": [train], "other": [train - gap]})
    found, error = report_differences(), (2 * 10**2 / 3) ** 0.5
    assert float(found["gap, other"]["p"]) == pytest.approx(3 * 2 * t.sf(90 / error, 4))
    assert found["other"]["p"] == "1"


def test_runs_that_stop_early_are_compared_by_cost_and_times_only_on_one_machine():
    write_results(PAIR)
    curves = {200: [10, 90, 40, 30, 500], 600: [10, 500], 1000: [300, 0, 200, 100]}
    for seed, (steps, scores) in enumerate(curves.items()):
        curve = {"eval/train": [[step, step, score] for step, score in enumerate(scores)]}
        update_runs(f"new-task-{seed}", agent_steps=steps, curves=curve)
    found = report_differences()
    assert found["agent steps"]["lead"] == "-400" and found["seconds"]["lead"] == "0"
    costs = {r["measure"]: r["mean"] for r in read_records("stopping") if r["method"] == "new"}
    assert costs == {"agent steps": "600", "seconds": "90", "max drawdown": "120"}
    write_file("out/runs/new-task-0/machine.txt", "\ufeffother\r\n")
    found = report_differences()
    assert found["seconds"]["note"] == "unequal machines" and found["train"]["note"] == ""
    assert "other, on cpu for new" in read_report()


def test_bootstrap_intervals_equal_those_of_every_possible_resampling():
    def list_resamples(*samples):
        return itertools.product(*(itertools.product(s, repeat=len(s)) for s in samples))

    def check_interval(estimate, values, tail):
        for bound, level in zip(estimate[1:3], (tail, 100 - tail), strict=True):
            low, high = np.percentile(values, [level - 1, level + 1])
            assert low - 1e-9 <= bound <= high + 1e-9

    a, b, c = np.array([[1.0, 4, 9], [102, 107, 115], [2, 4, 5]])
    means = [np.mean(sorted(x + y)[1:5]) for x, y in list_resamples(a, b)]
    check_interval(stats.estimate_interquartile_mean([a, b]), means, 2.5)
    shares = [(1 + np.sign(np.subtract.outer(x, y)).mean()) / 2 for x, y in list_resamples(a, c)]
    check_interval(stats.estimate_improvement_probability([a], [c], 2), shares, 1.25)


def test_probability_equals_the_mann_whitney_statistic():
    rng = np.random.default_rng(0)
    first, second = ([rng.integers(9, size=n) for n in sizes] for sizes in ((5, 8), (7, 3)))
    shares = [mannwhitneyu(x, y)[0] / len(x) / len(y) for x, y in zip(first, second, strict=True)]
    estimate = stats.estimate_improvement_probability(first, second, 1)
    assert estimate.value == pytest.approx(np.mean(shares))


@pytest.mark.parametrize(
    ("changes", "kind", "note", "reason"),
    [
        ({"args": {"total_timesteps": 5}}, "budgets", "5 agent steps for new", "unequal budgets"),
        (
            {"versions": {"torch": "2.16"}},
            "versions",
            "torch 2.13 for base; torch 2.16 for new",
            "",
        ),
        ({"scores": {"train": [1] * 30}}, "episodes", "2 for base; 30 for new", ""),
    ],
)
def test_unequal_conditions_are_named_beside_each_figure(plots, changes, kind, note, reason):
    write_results()
    update_runs("*", versions={"torch": "2.13"})
    update_runs("new-*", **changes)
    record = report_differences()["train"]
    assert (record["unequal"], record["note"]) == (kind, reason) and note in read_report()
    assert read_records("aggregates")[-1]["unequal"] == kind
    assert all(f"unequal {kind}" in plot.note for plot in plots)
    assert f"unequal {kind}" in Path("out/report/mine__summary.tex").read_text()


def test_clips_with_equal_names_and_other_content_are_not_compared(plots):
    write_results(PAIR)
    update_runs("*", scores={"train": [5], "video_easy": [4]}, video_source=["a.mp4"])
    for method in PAIR:
        update_runs(f"{method}-*", video_sha256=method)
    notes = {name: r["note"] for name, r in report_differences().items() if "gap" not in name}
    expected = {f"video_easy (clips {method})": "not scored" for method in PAIR}
    assert notes == {"train": ""} | expected and "unequal clips" in plots[1].note


def test_a_mode_that_one_task_lacks_is_aggregated_over_the_others():
    write_results()
    update_runs("*-other-*", scores={"train": [1]})
    run_command("report out")
    record = read_records("aggregates")[1]
    assert (record["mode"], record["tasks"], record["value"]) == (
        "color_hard",
        "walker-walk",
        "170",
    )
    assert "(walker-walk only)" in read_report()


def test_unequal_seeds_are_not_aggregated():
    write_results({"base": {"a": [100], "b": [300]}, "new": {"a": [1, 2, 3], "b": [4]}})
    assert report_aggregates()["new", "interquartile"] == "unequal seeds"
    assert read_records("aggregates")[0]["low"] == read_records()[0]["sd"] == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{", ""),
        ("[150, 250]", "[]"),
        ("[150, 250]", "[NaN]"),
        ('"scores"', '"score"'),
        ("[500, 45, 100.0]", "[500]"),
        ('"format": 1', '"format": 2'),
    ],
)
def test_a_damaged_result_is_named_and_the_rest_are_reported(capsys, old, new):
    write_results()
    path = Path("out/runs/new-walker-walk-0/results.json")
    path.write_text(path.read_text().replace(old, new))
    found, output = report_aggregates(), capsys.readouterr().out
    assert found["new", "interquartile"] == "missing runs" and found["base", "interquartile"] == 350
    assert read_means()["new", "walker-walk"] == 500
    assert f"Skipped: {path}" in output and "2 of 3" in output and "new, seed 0." in output


def test_a_run_in_two_directories_is_named(capsys):
    write_results(PAIR, out="a")
    write_results({"new": {"task": [100]}}, out="b")
    run_command("report a b ./a")
    assert read_means("a")["new", "task"] == 4
    output = capsys.readouterr().out
    assert "b/runs/new-task-0 duplicates a/runs/new-task-0" in output
    assert output.count("duplicates") == 1


@pytest.mark.parametrize("flags", ["", "--baseline base"])
def test_a_baseline_in_two_versions_is_that_of_the_first_directory(flags):
    write_results(PAIR, out="stored")
    write_results({"base": {"task": [5, 6, 7]}, "fork": {"task": [7, 8, 9]}}, version="v2")
    run_command(f"report out stored {flags}")
    leads = {r["method"]: r["lead"] for r in read_records("leads") if r["measure"] == "train"}
    assert leads == {"base (code=v1base)": "-4", "fork": "2", "new": "-2"}


def test_a_baseline_may_come_from_another_suite():
    write_results(PAIR, out="stored", suite="ablation")
    write_results({"fork": {"task": [7, 8, 9]}})
    run_command("report out stored --baseline new")
    expected = {"suite": "mine", "method": "fork", "against": "new", "lead": "4"}
    assert expected.items() <= read_records("leads")[0].items()


def test_loose_runs_are_split_by_their_settings_and_unfinished_ones_are_missing():
    def get_args(task, seed):
        own = {
            "a": {"alpha_end": 1.0, "action_repeat": 4},
            "b": {"alpha_end": 0.2, "action_repeat": 8},
        }
        return own[task] | {"env_id": task, "seed": seed, "checkpoint_every": seed}

    for task, seed in itertools.product("ab", range(5)):
        directory, args = f"out/{task}{seed}", get_args(task, seed)
        write_file(f"{directory}/sac.py", f"pass  # comment {seed}")
        write_file(f"{directory}/settings.json", json.dumps({"format": 1, "args": args}))
        if task == "a" or seed < 3:
            write_run(directory, task, seed, 100 + seed, args=args, script_sha256=str(seed))
    run_command("report out")
    assert read_means() == {("sac (alpha-end=1)", "a"): 102, ("sac (alpha-end=0.2)", "b"): 101}
    assert "Missing on b: sac (alpha-end=0.2), seed 3, 4." in read_report()


def test_the_output_of_a_scripts_evaluate_joins_its_run():
    write_run("out/run", "task", 1, 100)
    write_run("out/scored", "task", 1, 100, scores={"video_hard": [7]})
    run_command("report out")
    assert [record["mean"] for record in read_records()] == ["100", "70", "7"]


def test_a_run_that_no_index_lists_is_reported():
    write_results(PAIR)
    write_run("out/runs/superseded", "task", 1, 100)
    run_command("report out")
    assert read_means()["sac", "task"] == 100


def test_filters_select_rows_and_leave_no_stale_file():
    write_results(SCORES | {"third": {"other": [1]}})
    write_results(PAIR, suite="second")
    write_file("out/report/my figure.pdf", "")
    run_command("report out")
    run_command("report out --suites mine --methods new --tasks other --modes color_hard")
    keys = [(r["suite"], r["task"], r["method"], r["mode"]) for r in read_records()]
    assert keys == [("mine", "other", method, "color_hard") for method in ("base", "new")]
    run_command("report out --tasks task --methods base")
    figures = {
        f"second__task__{k}.{s}" for k in ("scores", "curves", "methods") for s in ("png", "pdf")
    }
    others = {"report.md", "scores.csv", "second__summary.tex", "my figure.pdf"}
    assert {path.name for path in Path("out/report").glob("[!.]*")} == figures | others


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("empty", "no finished run"),
        ("missing", "not a directory"),
        ("out --baseline bsae", "closest: base"),
        ("out --modes trian", "closest: train"),
        ("out --suites mien", "closest: mine"),
        ("out --methods third --tasks walker-walk", "no run matches"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    write_results(SCORES | {"third": {"other": [1]}})
    Path("empty").mkdir()
    assert cause in get_exit_message(run_command, f"report {arguments}")


def test_published_scores_have_their_own_table():
    write_results()
    run_command("report out")
    measured, published = read_report().split("## Published scores")
    assert "445 ± 99" in published and "445" not in measured and "finger" not in published
    assert "500,000 agent steps" in published and "arXiv:2107.00644" in published


def test_a_mean_curve_keeps_the_runs_that_ended_early():
    series = average_curves([np.array([[0, 10], [0, 8]]), np.array([[0, 20], [0, 4]])])
    assert (series.x.tolist(), series.mean.tolist()) == ([0, 10, 20], [0, 5, 6])
    assert series.high - series.mean == pytest.approx([0, 18**0.5, 8**0.5])


@pytest.mark.parametrize(
    ("axis", "expected"), [("agent-steps", 1000), ("simulator-steps", 4000), ("seconds", 90)]
)
def test_curves_have_the_requested_axis(plots, axis, expected):
    write_results(PAIR)
    run_command(f"report out --x-axis {axis}")
    assert plots[1].panels["Evaluation: train"]["new"].x[-1] == expected
    assert axis.replace("-", " ") in plots[1].x_label


def test_the_main_figure_has_every_seed_and_each_figure_is_drawn_in_two_formats(plots):
    write_results({"base": {"a": [100]}, r"_$\broken{$": {"a": [200, 400, 600]}})
    run_command("report out")
    series = plots[0].panels["train"][r"_$\broken{$"]
    assert series.samples[0].tolist() == [200, 400, 600]
    assert series.high[0] == pytest.approx(400 + t.ppf(0.975, 2) * 200 / 3**0.5)
    for files in map(draw_plot, plots[:2]):
        assert files["png"].startswith(b"\x89PNG") and files["pdf"].startswith(b"%PDF")


@pytest.mark.slow  # needs pdflatex and booktabs
def test_the_latex_table_compiles_with_any_name():
    names = [r"a_b & 5% #1 $x^2$ ~ {\input{x}", "[α] < | > --flag", "*더\nnew line"]
    write_results({name: {"[task]": [1, 2, 3]} for name in names}, suite="100%")
    run_command("report out")
    table = Path("out/report/100__summary.tex").read_text(encoding="utf-8")
    assert r"a\_b \& 5\% \#1" in table and r"\toprule" in table
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    write_file("paper.tex", preamble + r"\input{out/report/100__summary}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0 and Path("paper.pdf").exists(), process.stdout


def test_the_report_fills_the_marked_blocks_of_a_page():
    write_results()
    page, marker = Path("page.md"), "<!-- report: summary --tasks other --modes train -->"
    write_file(page, f"before\n{marker}\nstale\n<!-- end report -->\nafter\n")
    assert render_page(page, [Path("out")]) != page.read_text(encoding="utf-8")
    run_command("report out --pages page.md")
    text = page.read_text(encoding="utf-8")
    assert text == render_page(page, [Path("out")])
    assert text.startswith(f"before\n{marker}\n") and text.endswith("report -->\nafter\n")
    assert "600 ± 265" in text and "walker" not in text and "stale" not in text
    write_file(page, f"{marker}\nprose that must survive\n{text}")
    assert "pairs of lines" in get_exit_message(run_command, "report out --pages page.md")
