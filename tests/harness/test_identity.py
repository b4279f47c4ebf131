"""Which calls train again, and which rows the report then has. Includes sweeps and evaluate."""

import contextlib
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from toys import (
    PIXEL_SUITE,
    SUITE,
    count_starts,
    edit_file,
    get_exit_message,
    read_means,
    read_records,
    read_tree,
    run_command,
    run_suite,
    write_file,
    write_suite,
)

from benchmark.identity import select_training_settings
from benchmark.runner.options import RunOptions
from benchmark.runner.plan import plan_suites
from benchmark.runner.script import read_code

ONE = "--methods plain --tasks left --seeds 1"


@pytest.fixture(autouse=True)
def suite(plots):
    write_suite()


def read_scores():
    return {record["mode"]: float(record["mean"]) for record in read_records()}


def test_comments_docstrings_names_and_evaluation_settings_train_nothing(capsys):
    run_suite(ONE)
    edit_file("toy.py", "A minimal fork", "A fork")
    edit_file("toy.py", "BONUS = 0", "\nBONUS = (0)  # edited")
    Path("toy.py").rename("renamed.py")
    edit_file("mine.toml", "toy.py", "renamed.py")
    run_suite(f"{ONE} --checkpoint-every 3 --eval-episodes 7")
    assert count_starts() == [1] and read_means() == {("plain", "left"): 101}
    assert read_records()[0]["episodes"] == "2"
    assert "renamed.py has no --evaluate" in capsys.readouterr().out


def test_an_unfinished_run_resumes_with_its_own_copy_after_a_comment_edit(monkeypatch):
    write_suite(PIXEL_SUITE)
    monkeypatch.setenv("FAILING_SEED", "1")
    assert "1 of 1 runs failed" in get_exit_message(run_suite)
    monkeypatch.delenv("FAILING_SEED")
    edit_file("pixel_toy.py", "import tyro", "import tyro  # edited")
    shutil.rmtree("out/work")
    run_suite()
    assert count_starts() == [2]


def test_a_change_to_an_imported_module_is_a_new_run_and_the_old_one_stays_reported():
    write_file("aug.py", "BONUS = 10")
    edit_file("toy.py", "BONUS = 0", "from aug import BONUS")
    for text in ("BONUS = 10", "BONUS = 10  # edited", "BONUS = 2000"):
        write_file("aug.py", text)
        run_suite(ONE)
    means = {re.sub(r"=\w+", "", method): mean for (method, _), mean in read_means().items()}
    assert count_starts() == [1, 1] and means == {"plain": 2101, "plain (code)": 111}
    assert len(list(Path("out").glob("runs/*/aug.py"))) == 2


def test_imports_are_followed_through_packages(tmp_path):
    files = {
        "fork.py": "import os, a.b\ndef f():\n    from c import d",
        "a/__init__.py": "from . import e",
        "a/b.py": "from .f import g\nimport fork",
        "a/e.py": "",
        "a/f.py": "def (",
        "c/d.py": "",
    }
    for name, text in (files | {"a/unused.py": "", "unused.py": ""}).items():
        write_file(name, text)
    assert read_code(tmp_path / "fork.py", tmp_path, {}).keys() == files.keys()


def test_flags_are_compared_as_resolved_settings():
    methods = {
        "default": "",
        "restated": "--preset laptop --alpha_end=2e-1 --strides 2 1 --eval-every 1 --device cpu",
        "repeat 8": "--action-repeat 8",  # the default on the task `right`
        "paper": "--preset paper",
        "paper restated": "--preset paper --total-timesteps 500",
        "paper short": "--preset paper --total-timesteps 10",
        "pinned": "--preset paper --total-timesteps 10 --num-envs 8",  # its default may follow
    }
    lines = [f"'{n}' = {{ script = 'pixel_toy.py', flags = '{f}' }}" for n, f in methods.items()]
    write_suite("\n".join(["seeds = [1]\ntasks = ['left', 'right']\n[methods]", *lines]))
    [(index, _)], _ = plan_suites(RunOptions("mine.toml"), [])
    for task, expected in ("left", [0, 0, 2, 3, 3, 5, 6]), ("right", [0, 0, 0, 3, 3, 5, 6]):
        run_dirs = [entry.folder for entry in index.entries if entry.task == task]
        assert [run_dirs.index(run_dir) for run_dir in run_dirs] == expected


def test_a_methods_switch_takes_precedence_over_its_negation():
    write_suite(PIXEL_SUITE + 'methods.on = { script = "pixel_toy.py", flags = "--edge-filters" }')
    run_suite("--no-edge-filters")
    assert read_means() == {("pixel", "left"): 201, ("on", "left"): 701}


def test_restated_defaults_add_no_row():
    write_suite(PIXEL_SUITE)
    run_suite()
    run_suite("--preset laptop --seeds 3")
    assert read_means() == {("pixel", "left"): 702}


def test_evaluation_is_part_of_training_where_it_can_stop_training():
    classic = {"gamma": 1, "eval_every": 2, "eval_episodes": 3}
    assert select_training_settings(classic | {"device": "cpu", "seed": 1}) == classic
    assert select_training_settings(classic | {"video_dir": None}) == {"gamma": 1}


def test_overlay_images_identify_a_run_by_their_content():
    def get_run_dir(directory):
        return plan_suites(RunOptions("mine.toml"), ["--overlay-dir", directory])[1][0].run_dir

    write_suite(PIXEL_SUITE)
    for path, text in {"a/x/1.jpg": "1", "b/x/1.jpg": "1", "c/x/1.jpg": "2"}.items():
        write_file(path, text)
    write_file("b/x/.DS_Store", "")
    assert get_run_dir("a") == get_run_dir("b") != get_run_dir("c")


def test_other_clips_are_scored_without_training_again():
    write_suite(PIXEL_SUITE)
    write_file("clips/indoor/a.mp4", "1")
    run_suite("--video-dir clips")
    before = read_tree("out/runs")
    Path("clips").rename("moved")
    write_file("moved/Thumbs.db", "")
    run_suite("--video-dir moved")
    assert read_tree("out/runs") == before
    write_file("moved/indoor/a.mp4", "123")
    run_suite("--video-dir moved")
    assert count_starts() == [1] and before.items() < read_tree("out/runs").items()
    expected = {"video_easy (clips 6b86b2)": 690, "video_easy (clips a665a4)": 688}
    assert read_scores() == {"train": 701} | expected


def test_evaluate_adds_scores_beside_the_earlier_ones(capsys):
    write_suite(PIXEL_SUITE + 'methods.toy = { script = "toy.py", tasks = ["other"] }')
    run_suite()
    before = read_tree("out/runs")
    write_file("pixel_toy.py", "the run's own copy is used")
    write_file("clips/house.mp4", "12345")
    for _ in range(2):
        run_command("evaluate out --eval-modes video_hard --video-dir clips --gpus 0")
    output = capsys.readouterr().out
    assert "0 to run, 1 finished" in output and "Skipped 1 of 2 runs: its toy.py" in output
    assert "Backgrounds of video_hard: house.mp4." in output
    assert len(read_tree("out/runs").items() - before.items()) == 1 and count_starts() == [1, 1]
    run_command("evaluate out --eval-modes train --eval-episodes 5 --gpus 0")
    run_command("report out --methods pixel")
    expected = {"train (2 episodes)": 701, "train (5 episodes)": 701}
    assert read_scores() == expected | {"video_easy": 691, "video_hard": 686}


def test_evaluate_explains_what_it_cannot_do():
    write_suite(PIXEL_SUITE)
    run_suite()
    [copy] = Path("out").glob("runs/*/pixel_toy.py")
    edit_file(copy, "    eval_modes:", "    # eval_modes:")  # as in release 0.1.0
    assert "too old" in get_exit_message(run_command, "evaluate out --eval-episodes 3")
    copy.unlink()
    assert "no copy" in get_exit_message(run_command, "evaluate out --eval-episodes 3")
    assert "needs --eval-modes" in get_exit_message(run_command, "evaluate out")


def test_an_evaluation_that_stores_nothing_fails_with_the_cause(capsys):
    write_suite(PIXEL_SUITE)
    edit_file("pixel_toy.py", "if args.evaluate:", "if args.evaluate:\n    sys.exit()")
    run_suite()
    assert "1 of 1" in get_exit_message(run_command, "evaluate out --eval-episodes 3 --gpus 0")
    assert "wrote no readable results.json (the scripts of release" in capsys.readouterr().out


def test_a_failed_run_stays_reported_after_a_call_for_another_task(monkeypatch):
    write_suite(SUITE.replace('tasks = ["left", "right"]', ""))
    monkeypatch.setenv("FAILING_SEED", "2")
    get_exit_message(run_suite, "--tasks t1")
    monkeypatch.delenv("FAILING_SEED")
    run_suite("--tasks t2")
    assert {r["task"]: r["note"] for r in read_records("leads")} == {"t1": "missing runs", "t2": ""}


def test_a_loop_over_a_flag_gives_a_row_for_each_value():
    for score in (1, 2):
        run_suite(f"{ONE} --score {score}")
    assert read_means() == {("plain (score=1)", "left"): 2, ("plain (score=2)", "left"): 3}


def test_a_mistyped_value_changes_nothing():
    run_suite(ONE)
    before = read_tree("out")
    assert "30k" in get_exit_message(run_suite, f"{ONE} --score 30k")
    message = get_exit_message(run_suite, "--script pixel_toy.py --total-timesteps 30k")
    assert "--total-timesteps of pixel_toy.py takes one INT" in message
    assert read_tree("out") == before


def test_code_that_fails_does_not_get_the_scores_of_earlier_code():
    run_suite(ONE)
    edit_file("toy.py", "BONUS = 0", "BONUS = None")
    get_exit_message(run_suite, ONE)
    run_command("report out")
    rows = [(record["method"][:12], record["mean"]) for record in read_records()]
    assert rows == [("plain", ""), ("plain (code=", "101")]


def test_results_copied_into_the_directories_of_a_dry_run_are_adopted(capsys):
    write_suite(PIXEL_SUITE)
    run_suite("--dry-run")
    run_dir = Path(re.search(r"--run-dir (\S+)", capsys.readouterr().out)[1])
    subprocess.run([sys.executable, "pixel_toy.py", "--run-dir", "elsewhere"], check=True)
    write_file(run_dir / "results.json", Path("elsewhere/results.json").read_text())
    run_suite()
    assert read_means() == {("pixel", "left"): 701} and len(read_tree("out/runs")) == 1


def test_a_renamed_method_and_a_second_suite_share_the_runs():
    run_suite(ONE)
    write_suite(SUITE.replace("plain", "usual"))
    run_suite(ONE.replace("plain", "usual"))
    assert list(read_means()) == [("usual", "left")]
    Path("mine.toml").rename("other.toml")
    run_command(f"run other.toml --out out {ONE.replace('plain', 'usual')}")
    assert count_starts() == [1] and [r["suite"] for r in read_records()] == ["mine", "other"]


def test_a_grid_gives_a_method_for_each_combination_and_a_plot_for_each_setting(plots, capsys):
    write_suite(PIXEL_SUITE + 'methods.toy = { script = "toy.py", tasks = ["left"] }')
    run_suite("--sweep alpha-end=0.5,0.1 --sweep edge-filters=true,false")
    assert read_means() == {("toy", "left"): 101} | {
        (f"pixel (alpha-end={alpha}, edge-filters={edges})", "left"): 1000 * alpha + 500 * edges + 1
        for alpha in (0.5, 0.1)
        for edges in (True, False)
    }
    panels = {plot.x_label: plot.panels["train"] for plot in plots}
    series = panels["alpha-end"]["pixel, edge-filters=False"]
    assert (series.x.tolist(), series.mean.tolist()) == ([0.1, 0.5], [101, 501])
    assert panels["edge-filters"]["pixel, alpha-end=0.1"].x.tolist() == ["True", "False"]
    assert len(capsys.readouterr().out.splitlines()) < 20


def test_a_suite_file_can_sweep():
    write_suite(
        "sweep.score = [1, 2]\n" + SUITE.replace('200" }', '200", sweep.label = ["a", 3] }')
    )
    run_suite("--tasks left --seeds 1")
    assert {method: mean for (method, _), mean in read_means().items()} == {
        "plain (score=1)": 2,
        "plain (score=2)": 3,
        "better (label=a)": 201,
        "better (label=3)": 201,
    }


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_calls_reports_every_run_in_the_row_of_its_settings(seed, monkeypatch):
    """The model holds, for each code, --score and task, whether each requested seed finished."""
    rng, model, bonus = random.Random(seed), {}, 0
    for _ in range(12):
        action = rng.choice(["run", "run", "fail", "fail", "edit", "comment", "report"])
        if action == "edit":
            edit_file("toy.py", f"BONUS = {bonus}\n", f"BONUS = {(bonus := 1000 - bonus)}\n")
        elif action == "comment":
            edit_file("toy.py", "import sys", "import sys  # edited")
        elif action != "report":
            score, task = rng.choice([100, 300]), rng.choice(["left", "right"])
            seeds = rng.sample([1, 2, 4], 2)
            failing_seed = seeds[0] if action == "fail" else None
            monkeypatch.setenv("FAILING_SEED", str(failing_seed))
            finished = model.setdefault((bonus + score, task), {})
            finished |= {s: finished.get(s, False) or s != failing_seed for s in seeds}
            flags = f"--methods plain --tasks {task} --seeds {seeds[0]} {seeds[1]}"
            has_failure = not all(finished[s] for s in seeds)
            with pytest.raises(SystemExit) if has_failure else contextlib.nullcontext():
                run_suite(flags + " --score 300" * (score == 300))
        elif model:
            run_command("report out")
        expected = []
        for (offset, task), finished in model.items():
            seeds = [s for s in finished if finished[s]]
            expected.append(
                (task, round(offset + sum(seeds) / len(seeds)), len(seeds), len(finished))
            )
        records = read_records() if model else []
        rows = [
            (r["task"], round(float(r["mean"])), int(r["seeds"]), int(r["planned_seeds"]))
            for r in records
        ]
        assert sorted(rows) == sorted(expected)
        offsets = {(r["method"], float(r["mean"]) // 100) for r in records}
        assert len(offsets) == len(dict(offsets))  # a method is the same on both tasks
    results = [json.loads(path.read_text()) for path in Path("out").glob("runs/*/results.json")]
    assert len(results) == sum(sum(finished.values()) for finished in model.values())
