"""The design's rules for the six scripts."""

import ast
import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT, command

SCRIPTS = ["eagle", "drqv2_expert", "svea", "dda", "d3a", "segnet_pretrain"]
MAY_DIFFER = {"Args", "main", "PRESETS", "MAY_BE_ZERO", "AT_MOST_ONE"}


def definitions(script):
    source = (ROOT / f"{script}.py").read_text()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            yield node.name, source.splitlines()[start - 1 : node.end_lineno]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), ast.unparse(node)


def test_what_has_the_same_name_has_the_same_text():
    first, compared = {}, 0
    for script in SCRIPTS:
        for name, text in definitions(script):
            owner, wanted = first.setdefault(name, (script, text))
            if name not in MAY_DIFFER:
                assert text == wanted, f"{name} differs between {owner}.py and {script}.py"
                compared += owner != script
    assert compared > 100


def test_every_script_is_packaged_and_imports_no_other():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert sorted(packaged) == sorted(SCRIPTS) == sorted(path.stem for path in ROOT.glob("*.py"))
    for script in SCRIPTS:
        nodes = list(ast.walk(ast.parse((ROOT / f"{script}.py").read_text())))
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert "envs" in imported and not {name.split(".")[0] for name in imported} & {*SCRIPTS, "benchmark"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_answers_without_importing_torch(script):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *command(script, "--help")[1:]], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--checkpoint-every" in done.stdout
    assert "| tyro" in done.stderr and "| torch" not in done.stderr
