"""python -m benchmark COMMAND, or onefile-rl COMMAND once installed."""

import io
import sys

import tyro

from .common import exit_with_error, require

USAGE = """usage: onefile-rl COMMAND [--help]

  run       run a suite of methods, tasks and seeds, locally or on Slurm
  evaluate  score finished runs again, in other modes or on other clips
  report    compare the finished runs in a directory
  speed     time the scripts beside Stable-Baselines3"""


def dispatch_command(command: str, argv: list[str]) -> None:
    """Each command is imported on demand, since torch and matplotlib take seconds to import."""
    prog = f"onefile-rl {command}"
    if command in ("run", "evaluate"):
        from .runner import EvaluateOptions, RunOptions, evaluate_runs, run_suite

        if command == "run":
            options, flags = tyro.cli(RunOptions, prog=prog, args=argv, return_unknown_args=True)
            outcome = run_suite(options, flags)
        else:
            outcome = evaluate_runs(tyro.cli(EvaluateOptions, prog=prog, args=argv))
        try:
            if outcome.has_results:
                from .report import report

                report([outcome.directory])
        finally:
            print(*outcome.failures, sep="\n", end="\n" * bool(outcome.failures))
        require(not outcome.failures, f"{len(outcome.failures)} of {outcome.job_count} runs failed")
    elif command == "report":
        from .report import report

        tyro.cli(report, prog=prog, args=argv, config=[tyro.conf.OmitArgPrefixes])
    elif command == "speed":
        from .speed import speed

        tyro.cli(speed, prog=prog, args=argv)
    else:
        require(command in ("-h", "--help"), f"unknown command {command!r}\n{USAGE}")
        print(USAGE)


def main(argv: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # cp1252, the Windows default, has no α
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        dispatch_command(command, rest)
    except OSError as error:
        exit_with_error(str(error))
    except KeyboardInterrupt:
        exit_with_error("interrupted; the same command resumes")


if __name__ == "__main__":
    main()
