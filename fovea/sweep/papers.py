"""The papers' tables and figures that need training, and their report."""

import re
from pathlib import Path

from envs import files
from envs.tasks import INTENSITIES
from fovea.report import command as report
from fovea.report import published
from fovea.sweep.launch import Job

PAPERS = {"eagle": "EAGLE", "dda": "DDA/D3A"}
FIVE = ("cartpole_swingup", "walker_stand", "walker_walk", "ball_in_cup_catch", "finger_spin")
SIX = (*FIVE[1:], "finger_turn_easy", "cheetah_run")
TWO = ("walker_walk", "finger_spin")
RMDB = ("rmdb_hammer", "rmdb_pegbox", "rmdb_push", "rmdb_reach")
RIVALS = ("sam_expert", "sgqn", "tlda", "vai")
TABLE1 = ("eagle", "svea --aug overlay,none", "drqv2", "rad", "soda", *RIVALS)
Q_MASK = "drqv2 --aug overlay --mask"
DISTRACTING = " --eval-modes " + " ".join(f"distracting_{intensity}" for intensity in INTENSITIES)
# Each is (scripts, tasks).
NAMED: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "eagle-table1": (TABLE1, ("cartpole_swingup", *SIX)),
    "eagle-table2": (("eagle", "svea", *RIVALS), RMDB),
    "eagle-table3": (("eagle --mask,--no-mask", "drqv2 --aug none,overlay", Q_MASK), SIX),
    "eagle-figure4": (tuple(row + DISTRACTING for row in TABLE1), ("cartpole_swingup", *SIX)),
    "eagle-figure6": (("eagle --mask,--no-mask", Q_MASK), ("dogb_drawer",)),
    "eagle-figure7": (
        ("svea", "soda --aug conv", "sgqn", "vai", "plus_expert --method svea,soda,sgqn,vai"),
        ("rmdb_pegbox",),
    ),
    "eagle-figure10": (("eagle", "eagle --beta 0", "eagle --lam 0", "eagle --no-ae"), FIVE),
    "dda-table1": (
        ("dda", "d3a", "svea --aug conv,overlay,none", "pad", "soda --aug conv,overlay", "tlda", "tlda --aug overlay"),
        FIVE,
    ),
    "dda-table4": (("d3a", "d3a --stable-steps 0"), TWO),
    "dda-table5": (("dda", "d3a", "pieg", "sgqn", "vai"), FIVE),
    "dda-figure5": (("dda", "dda --augs conv", "d3a", "d3a --quantile never"), TWO),
    "dda-figure7": (("d3a --quantile quartile,median,never",), TWO),
}


def write_report(name: str, jobs: list[Job], root: Path) -> str:
    """The jobs' scores beside the paper's figures for that table's methods, as Markdown, LaTeX and CSV."""
    paper, part = name.split("-")
    table = re.sub(r"(\d+)", r" \1", part).title()
    algos = {Path(job.command[1]).stem for job in jobs}
    own = [row for row in published.read() if row["paper"] == PAPERS[paper]]
    printed = [row for row in own if row["table"] == table or row["method"].lower().split()[0] in algos]
    printed.sort(key=lambda row: row["table"] != table)  # where a figure is printed twice, the first stands
    args = report.Args(tuple(job.folder for job in jobs), latex=root / f"{name}.tex", csv=root / f"{name}.csv")
    text = report.report(args, printed)
    files.write_bytes(root / f"{name}.md", text.encode())
    return text
