"""The interface of a pixel script: tyro, a preset, --resume and --evaluate. It trains nothing."""

import hashlib
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import tyro


@dataclass
class Args:
    env_id: str = "left"
    preset: Literal["laptop", "paper"] = "laptop"
    seed: int = 1
    total_timesteps: int = 10
    alpha_end: float = 0.2  # see also --edge-filters (default: not this)
    action_repeat: int = 4
    num_envs: int = 8
    strides: tuple[int, ...] = (2, 1)
    edge_filters: bool = True
    overlay_dir: Path | None = None
    eval_every: int = 5
    eval_episodes: int = 2
    eval_modes: tuple[str, ...] = ("train", "video_easy")
    video_dir: Path | None = None
    device: str = "cpu"
    run_dir: Path | None = None
    resume: bool = False
    evaluate: Path | None = None


def parse_args():
    first = tyro.cli(Args, args=[argument for argument in sys.argv[1:] if argument != "--help"])
    defaults = {"action_repeat": 8 if first.env_id == "right" else 4}
    defaults |= {"total_timesteps": 500} if first.preset == "paper" else {}
    return tyro.cli(Args, default=Args(**defaults))


args = parse_args()
source, copy = Path(__file__).read_bytes(), args.run_dir / Path(__file__).name
args.run_dir.mkdir(parents=True, exist_ok=args.resume)
if args.evaluate:
    results = json.loads((args.evaluate / "results.json").read_text())
else:
    if copy.exists() and copy.read_bytes() != source:
        sys.exit("the script differs from the stored copy")
    copy.write_bytes(source)
    with (args.run_dir / "starts").open("a") as file:
        print(json.dumps({"pids": [], "env": dict(os.environ)}), file=file)
    if str(args.seed) == os.environ.get("FAILING_SEED"):
        sys.exit("training diverged")
    results = {"format": 1, "script": copy.name, "env_id": args.env_id, "seed": args.seed}
    results |= {"script_sha256": hashlib.sha256(source).hexdigest()}
    results |= {"agent_steps": args.total_timesteps, "train_seconds": 6}
    results["args"] = {k: v for k, v in asdict(args).items() if not k.endswith("_dir")}
clips = sorted(args.video_dir.rglob("*.mp4")) if args.video_dir else []
content = b"".join(path.read_bytes() for path in clips)
results["video_source"] = [path.name for path in clips] or "generated"
results["video_sha256"] = hashlib.sha256(content).hexdigest() if clips else None
score = (
    1000 * results["args"]["alpha_end"] + 500 * results["args"]["edge_filters"] + results["seed"]
)
results["scores"] = {
    mode: [score - ("video" in mode) * (10 + len(content))] * args.eval_episodes
    for mode in args.eval_modes
}
(args.run_dir / "results.json").write_text(json.dumps(results))
