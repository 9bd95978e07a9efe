"""The docs' tables of scores agree with the files that they come from."""

import csv
import json
import shutil

import numpy as np
import pytest
from conftest import ROOT
from fovea.report import command as report

ABLATED = {"Cartpole": "cartpole_swingup", "Walker": "walker_walk"}


def tables(page, heading):
    """The rows of each table whose first heading begins so, as a dictionary from headings to cells."""
    found = []
    for block in (ROOT / "docs" / page).read_text().split("\n\n"):
        if block.startswith(f"| {heading}"):
            headings, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
            found += [dict(zip(headings, cells, strict=True)) for cells in lines]
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    sorted(page.name for page in (ROOT / "docs").glob("*.md") if "\n<!-- report.py benchmark" in page.read_text()),
)
def test_generated_tables_are_current(page, tmp_path, monkeypatch):
    shutil.copy(ROOT / "docs" / page, copy := tmp_path / page)
    monkeypatch.chdir(ROOT)
    report.main(report.Args((), refresh=(copy,)))
    assert copy.read_text() == (ROOT / "docs" / page).read_text(), f"run: fovea report --refresh docs/{page}"


def test_ablations_are_those_of_the_results_files():
    for row in tables("ablations.md", "Change"):
        row.pop("Change")
        run = row.pop("Run")
        for heading, cell in row.items():
            robot, mode = heading.replace("`", "").split(", ")
            name = f"eagle_{ABLATED[robot]}_seed2"
            folder = f"eagle/{name}" if run == "–" else f"ablations/{name}_{run}"
            file = ROOT / "benchmark/results/dmcgb" / folder / "results.json"
            score = json.loads(file.read_text())["eval"].get(mode) if file.exists() else None
            assert cell == (f"{np.mean(score['returns']):.0f}" if score else "–"), (folder, mode)


@pytest.mark.parametrize("page", ["results.md", "results_quick.md", "manipulation.md"])
def test_published_figures_are_those_of_the_papers(page):
    with (ROOT / "benchmark/fovea/report/published.csv").open() as file:
        printed = {
            (row["method"], row["task"], row["mode"], f"{row['mean']} ± {row['spread']}".removesuffix(" ± "))
            for row in csv.DictReader(file)
        }
    for row in tables(page, "Published"):
        (_, method), (_, task), *cells = row.items()
        assert {(method, task, mode, cell) for mode, cell in cells if cell != "–"} <= printed
