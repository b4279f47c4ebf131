"""A minimal fork with argparse. Its score is --score plus the seed."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

BONUS = 0

parser = argparse.ArgumentParser()
parser.add_argument("--env-id", default="toy-task")
parser.add_argument("--seed", type=int)
parser.add_argument("--run-dir", type=Path)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--score", type=float, default=100)
parser.add_argument("--label", default="")
parser.add_argument("--eval-episodes", type=int, default=2)
parser.add_argument("--checkpoint-every", type=int)
parser.add_argument("--wait-for", type=Path, help="a file, without which it does not finish")
args = parser.parse_args()

args.run_dir.mkdir(parents=True, exist_ok=getattr(args, "resume", False))
child_pids = [subprocess.Popen(["sleep", "600"]).pid] if args.wait_for else []
with (args.run_dir / "starts").open("a") as file:
    print(json.dumps({"pids": [os.getpid(), *child_pids], "env": dict(os.environ)}), file=file)
print(" 10%|#\r 40%|####", file=sys.stderr)
if str(args.seed) == os.environ.get("FAILING_SEED"):
    sys.exit("training diverged")
while args.wait_for and not args.wait_for.exists():
    time.sleep(0.02)
results = {
    "format": 1,
    "script": Path(__file__).name,
    "script_sha256": "",
    "env_id": args.env_id,
    "seed": args.seed,
    "args": {"score": args.score, "label": args.label},
    "agent_steps": 10,
    "train_seconds": 6,
    "scores": {"train": [args.score + args.seed + BONUS] * args.eval_episodes},
}
(args.run_dir / "results.json").write_text(json.dumps(results))
