"""Suite files and the command line: bad input, and the shipped suites."""

from pathlib import Path

import pytest
from toys import ROOT, SUITE, get_exit_message, read_records, run_command, write_file, write_suite

from benchmark.runner.options import RunOptions
from benchmark.runner.plan import plan_suites
from benchmark.runner.suite import ALL, Section, find_suites, parse_grid, read_suite


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seeds", "seed", "unknown field `seed`"),
        ("[1, 2]", '"1"', "at `seeds`"),
        ("[1, 2]", "[-1]", "at `seeds[0]`"),
        ("[1, 2]", "[]", "at `seeds`"),
        ("[1, 2]", "[1, 2", "line 3"),
        ("flags", "flag", "'better': Object contains unknown field `flag`"),
        ('"toy.py" }', '"sac_curl_randcov.py" }', "closest: sac_curl_randconv.py"),
        ('= "plain"', '= "plian"', "baseline 'plian' is unknown; closest: plain"),
        ("--score", "--scor", "'better': '--scor' is unknown; closest: --score"),
        ("--score", "score", "'score' follows no --flag"),
        ("--score", "--seed", "--seed is set by the benchmark"),
        ("200", "'200", "No closing quotation"),
        ("baseline", 'flags = "--lable x"\nbaseline', "'--lable' is unknown"),
        ("baseline", "sweep.scor = [1]\nbaseline", "'--scor' is unknown"),
        ("baseline", "sweep.score = []\nbaseline", "at `sweep"),
        ("baseline", "memory = 0\nbaseline", "at `memory`"),
    ],
)
def test_a_typo_in_a_suite_names_the_file_and_the_key(old, new, cause):
    write_suite(SUITE.replace(old, new))
    message = get_exit_message(run_command, "run mine.toml --out out")
    assert message.startswith("error: mine.toml: ") and cause in message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("mine.toml --methods plian", "closest: plain"),
        ("mine.toml --tasks lefft", "closest: left"),
        ("mine.toml --baseline x", "--baseline 'x'"),
        ("mine.toml --lable x", "closest: --label"),
        ("mine.toml --seed 3", "--seed"),
        ("mine.toml --seeds 4294967296", "--seeds"),
        ("mine.toml --script missing.py", "missing.py"),
        ("mine.toml --script broken.py", "SyntaxError"),
        ("mine.toml --script pixel_toy.py --video-dir missing", "not a directory"),
        ("mine.toml --sweep scor=1,2", "closest: --score"),
        ("mine.toml --sweep score", "empty value"),
        ("mine.toml --sweep score=1 --sweep score=2", "twice"),
        ("mine.toml --sweep seed=1,2", "--seed is set by the benchmark"),
        ("mine.toml --jobs 0", "--jobs"),
        ("mine.toml --threads 9999", "--threads"),
        ("mine.toml --gpus 9999", "--gpus"),
        ("mine.toml --partition main", "needs --slurm"),
        ("mine.toml --out toy.py", "toy.py"),
        ("yours.toml", "no suite file yours.toml"),
        ("generalisation", "closest: generalization"),
    ],
)
def test_bad_flags_are_named_before_anything_starts(flags, cause):
    write_suite()
    write_file("broken.py", "def (")
    assert cause in get_exit_message(run_command, f"run {flags}")
    assert not Path("results").exists()


def test_a_suite_saved_on_windows_reads_like_a_clean_one():
    write_suite(text := SUITE.replace("better", '"더 나은 α"'))
    clean = read_suite(Path("mine.toml"))
    Path("mine.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_suite(Path("mine.toml")) == clean and "더 나은 α" in clean.methods
    Path("mine.toml").write_text(text, encoding="utf-16")
    assert "save it as UTF-8" in get_exit_message(run_command, "run mine.toml")


def test_flags_are_read_in_each_spelling():
    section = Section(flags="--strides 2 1 --alpha_end=-1 --compile", sweep={"a-b": [1, "2 3"]})
    expected = {"strides": [["2", "1"]], "alpha_end": [["-1"]], "compile": [[]]}
    assert parse_grid(section, "") == expected | {"a_b": [["1"], ["2", "3"]]}


def test_suites_have_five_seeds_by_default():
    write_suite(SUITE.replace("seeds = [1, 2]", ""))
    for name in ("mine.toml", "ablation"):
        assert read_suite(*find_suites(name)).seeds == [101, 102, 103, 104, 105]


def test_shipped_suites_cover_the_scripts():
    suites = dict(zip(ALL, map(read_suite, find_suites("all")), strict=True))
    scripts = {n: {Path(m.script) for m in suite.methods.values()} for n, suite in suites.items()}
    assert scripts["smoke"] == set(ROOT.glob("cleanrl_style/*.py"))
    assert scripts["classic"] == scripts["smoke"] - scripts["generalization"]
    assert len(suites["generalization"].seeds) == 5


@pytest.mark.slow
def test_shipped_suites_use_real_flags():
    tasks = [
        "walker-walk",
        *{t for m in read_suite(*find_suites("classic")).methods.values() for t in m.tasks},
    ]
    updates, jobs = plan_suites(RunOptions("all", tasks=tasks), [])
    assert [index.suite for index, _ in updates] == list(ALL)
    assert {job.resources for job in jobs} == {(1, 1, 1, False), (1, 2, 4, True)}


@pytest.mark.slow
def test_real_scripts_run_and_are_evaluated_again():
    run_command("run smoke --methods A2C RAD --gpus 0")
    run_command("evaluate results --eval-modes video_hard --eval-episodes 1 --gpus 0")
    found = {(record["method"], record["mode"]) for record in read_records(out="results")}
    modes = ("train", "color_hard", "video_easy", "video_hard")
    assert found == {("A2C", "train"), *(("RAD", mode) for mode in modes)}
