"""When two runs are the same: equal code, training settings, task and seed."""

import ast
import hashlib
import json
from collections.abc import Mapping

EVALUATION_SETTINGS = {"eval_episodes", "eval_modes", "video_dir"}  # they identify a set of scores
RESERVED_SETTINGS = {"env_id", "seed", "run_dir", "resume", "evaluate", "help"}
NEUTRAL_SETTINGS = {"eval_every", "checkpoint_every", "capture_video", "track", "compile", "device"}


def compute_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


class DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def normalize_code(source: bytes) -> str:
    """The code without comments, docstrings and formatting."""
    try:
        return ast.unparse(DocstringRemover().visit(ast.parse(source)))
    except SyntaxError:
        return source.hex()


def select_training_settings[Value](settings: Mapping[str, Value]) -> dict[str, Value]:
    excluded = EVALUATION_SETTINGS | RESERVED_SETTINGS | NEUTRAL_SETTINGS
    if "eval_every" in settings and not settings.keys() & {"eval_modes", "video_dir"}:
        excluded -= {"eval_every", "eval_episodes"}  # a classic script stops on their outcome
    return {name: value for name, value in settings.items() if name not in excluded}
