"""The docs' tables of scores agree with the files that they come from."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from conftest import ROOT

from fovea.report import command as report

RESULTS = ROOT / "results"
FIVE = ["ball_in_cup_catch", "cartpole_swingup", "finger_spin", "walker_stand", "walker_walk"]


def tables(page, heading):
    """The rows of each table whose first heading begins so, as a dictionary from headings to cells."""
    found = []
    for block in (ROOT / "docs" / page).read_text().split("\n\n"):
        if block.startswith(f"| {heading}"):
            headings, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
            found += [dict(zip(headings, cells, strict=True)) for cells in lines]
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_generated_tables_are_current(page, tmp_path, monkeypatch):
    shutil.copy(ROOT / page, copy := tmp_path / "page.md")
    monkeypatch.chdir(ROOT)
    report.main(report.Args((), refresh=(copy,)))
    assert copy.read_text() == (ROOT / page).read_text(), f"run: fovea report --refresh {page}"


def scores(run):
    return json.loads((RESULTS / run / "results.json").read_text())["eval"]


def seed(run):
    return json.loads((RESULTS / run / "config.json").read_text())["seed"]


def test_ablations_are_those_of_the_results_files():
    for row in tables("results.md", "Change"):
        name = f"eagle_{row['Task']}"
        robot = row["Task"].startswith("rmdb_")
        changed = f"ablations/{name}_{row['Run']}"
        presets = (RESULTS / ("robots" if robot else "dmcgb/eagle_redraw")).glob(f"{name}*")
        (unchanged,) = (run for run in presets if seed(run) == seed(changed))
        runs = {"Unchanged": unchanged, "Changed": changed}
        for heading, run in runs.items():
            found = scores(run)[row["Mode"]]
            assert row[heading] == (
                f"{np.mean(found['successes']):.2f}" if robot else f"{np.mean(found['returns']):.0f}"
            )


def test_the_masks_gains_are_those_of_the_results_files():
    for row in tables("results.md", "Gain on"):
        run = f"dmcgb/eagle/eagle_{row['Gain on']}".replace("walker_walk", "walker_walk_36000")
        masked, plain = (np.array(scores(name)["video_hard"]["returns"]) for name in (run, f"{run}_no_mask"))
        error = np.sqrt(masked.var(ddof=1) / len(masked) + plain.var(ddof=1) / len(plain))
        assert row["Measured"] == f"{masked.mean() - plain.mean():.0f} ± {error:.0f}"


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_lead_of_dda_is_that_of_the_results_files(page):
    dda, svea = (
        np.array([np.mean(scores(run)["video_hard"]["returns"]) for run in RESULTS.glob(f"dmcgb/sac/{name}_40000*")])
        for name in ("dda_walker_stand", "svea_walker_stand")
    )
    error = np.sqrt(dda.var(ddof=1) / len(dda) + svea.var(ddof=1) / len(svea))
    assert f" {dda.mean() - svea.mean():.0f} ± {error:.0f} " in (ROOT / page).read_text()


@pytest.mark.parametrize(("page", "words"), [("README.md", "in part: {},"), ("docs/results.md", "SVEA by {} on")])
def test_the_lead_of_dda_on_cartpole_is_that_of_the_results_files(page, words):
    runs = (RESULTS / f"dmcgb/sac/{name}_cartpole_swingup_96000" for name in ("dda", "svea"))
    dda, svea = (np.mean(scores(run)["video_hard"]["returns"]) for run in runs)
    assert words.format(round(dda - svea)) in (ROOT / page).read_text()


def test_means_over_tasks_are_those_of_the_results_files():
    for row in tables("results.md", "Mean of"):
        tasks = {"five": FIVE, "seven": [*FIVE, "cheetah_run", "finger_turn_easy"]}[row["Tasks"]]
        seeds = [RESULTS.glob(f"dmcgb/eagle_redraw/eagle_{task}*") for task in tasks]
        found = [[scores(run).get(row["Mean of"]) for run in runs] for runs in seeds]
        means = [np.mean([np.mean(score["returns"]) for score in task if score]) for task in found]
        assert row["Measured, with one environment"] == f"{np.mean(means):.0f}"


def test_published_figures_are_those_of_the_papers():
    with (ROOT / "fovea/report/published.csv").open() as file:
        printed = {
            (row["method"], row["task"], row["mode"], f"{row['mean']} ± {row['spread']}".removesuffix(" ± "))
            for row in csv.DictReader(file)
        }
    for row in tables("results.md", "Published"):
        (_, method), (_, task), *cells = row.items()
        assert {(method, task, mode, cell) for mode, cell in cells if cell != "–"} <= printed


def test_every_link_between_pages_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings}, (page, anchor)
