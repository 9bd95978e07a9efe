"""Carries one script's shared definitions to the others: `make copies FROM=eagle.py`.

A definition is shared if another script has a top-level one of the same name. A definition that is new to a script, and
any import that it needs, are added by hand.
"""

import ast
import sys
from pathlib import Path

from envs import files
from fovea.scripts import OFFLINE, SCRIPTS

ROOT = Path(__file__).parent.parent
MAY_DIFFER = {"Args", "PRESETS", "FREE", "RANGES", "main", "make_envs", "sample_batch", "strong_view"}
MAY_DIFFER |= {"SAC.__init__", "SAC.critic_losses", "SAC.shown_mask"}
BY_METHOD = {"SAC", "Run"}  # a script may leave out a method, or add one
# These concern environments, which the scripts that learn from a set do not step.
OFFLINE_OWN = ("Run.", "prepare", "parse_args", "check_ranges", "evaluate")


def spans(nodes, prefix=""):
    """Each shared definition's name, and the slice of lines that it takes."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name, first = node.name, min(each.lineno for each in (node, *node.decorator_list))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name, first = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node.lineno
        else:
            continue
        if name in BY_METHOD:
            yield from spans(node.body, f"{name}.")
        elif prefix + name not in MAY_DIFFER:
            yield prefix + name, slice(first - 1, node.end_lineno)


def places(path, lines):
    for name, span in spans(ast.parse("".join(lines)).body):
        if not (path.stem in OFFLINE and name.startswith(OFFLINE_OWN)):
            yield name, span


def definitions(path):
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    return {name: lines[span] for name, span in places(path, lines)}


def carry(source, target):
    """Returns the names that it changed."""
    wanted = definitions(source)
    lines = target.read_text(encoding="utf-8").splitlines(keepends=True)
    changed = []
    for name, span in reversed(list(places(target, lines))):  # from the end, so that spans stay true
        if wanted.get(name, lines[span]) != lines[span]:
            lines[span] = wanted[name]
            changed.insert(0, name)
    if changed:
        files.write_bytes(target, "".join(lines).encode())
    return changed


def main(words, root=ROOT):
    scripts = {path.name: path for path in sorted([*root.glob("*.py"), *root.glob("baselines/*.py")])}
    if len(words) != 1 or Path(words[0]).name not in scripts:
        sys.exit(f"error: name the script that you edited, as in FROM=eagle.py. There are: {', '.join(scripts)}.")
    source = scripts.pop(Path(words[0]).name)
    for target in scripts.values():
        if target.stem in SCRIPTS:  # a fork that lies beside the scripts is its owner's
            print(f"{target.name}: {', '.join(carry(source, target)) or 'no change'}")


if __name__ == "__main__":
    main(sys.argv[1:])
