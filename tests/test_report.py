"""`fovea report`, on runs that are written by hand."""

import csv
import html
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import markdown
import numpy as np
import pytest
from conftest import ROOT
from scipy.stats import mannwhitneyu, trim_mean
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from envs import UserError, origins
from fovea.report import command as report
from fovea.report import curves, published
from fovea.report.tables import aggregate, improvement
from fovea.scripts import SCRIPTS, read_head

TOY = """
from dataclasses import dataclass

@dataclass
class Args:
    total_steps: int = 100
    lr: float = 0.1
    action_repeat: int = 2
    aug: str = "overlay"
    young: bool = True

PRESETS = {"* b": dict(lr=0.2, action_repeat=8), "* rmdb_*": dict(aug="conv")}
raise SystemExit("the rest of a script must not run")
"""
BY_TASK = {"b": {"lr": 0.2, "action_repeat": 8}, "rmdb_push": {"aug": "conv", "overlay": None}}


def write(returns, env="a", seed=0, modes=("video_hard",), data="official", successes=(), **changes):
    """A run of TOY, with the same returns in each of the modes."""
    Path("runs").mkdir(exist_ok=True)
    (folder := Path("runs", f"r{len(list(Path('runs').iterdir())):02}")).mkdir()
    Path("toy.py").write_text(TOY)
    config = {"format": 2, "algo": "toy", "env": env, "seed": seed, "preset": "quick", "overlay": "generated"}
    if changes.get("format") != 1:
        config |= {"code": [origins.code_fingerprint("toy.py")], "id": folder.name}
    config |= {"total_steps": 100, "lr": 0.1, "action_repeat": 2, "aug": "overlay", "eval_modes": modes}
    (folder / "config.json").write_text(json.dumps(config | BY_TASK.get(env, {}) | changes))
    score = {"returns": returns, "successes": successes, "data": data}
    (folder / "results.json").write_text(json.dumps({"format": 2, "eval": dict.fromkeys(modes, score)}))
    return folder


@pytest.fixture
def show(capsys):
    """Runs the report. Returns its text, and its cells by table, column and row."""

    def run(*flags, script=True):
        report.cli(["runs", *flags, *["--scripts", "toy.py"] * script])
        text, tables = capsys.readouterr().out, {}
        page = markdown.markdown(text, extensions=["tables"])
        for title, body in re.findall(r"<h3>(.*?)</h3>(.*?)</table>", page, re.S):
            head, *rows = (
                [html.unescape(cell) for cell in re.findall(r"<t[hd]>([^<]*)</t[hd]>", row)]
                for row in body.split("<tr>")[1:]
            )
            columns = {name: {row[0]: row[index] for row in rows} for index, name in enumerate(head) if index}
            tables[html.unescape(title)] = columns
        return text, tables

    return run


def only(tables):
    (columns,) = tables.values()
    return columns


def test_a_cell_is_the_mean_and_sample_deviation_of_the_seeds_means(show):
    write([0, 200])
    write([200, 200, 200, 200], seed=1)
    write([600, 600], seed=2)  # means 100, 200, 600: the variance is (200² + 100² + 300²) / 2 = 264.6²
    write([10, 90], env="b")  # the middle half of the weight: 1/4 on 50, 1/6 on 100 and 1/12 on 200
    text, tables = show("--csv", "out/t.csv")
    cells = {"a": "300 ± 265 (n=3, 2 to 4 ep)", "b": "50 (n=1, 2 ep)", "Mean": "175", "IQM": "92"}
    assert tables == {"video_hard: return. Test data: official": {"toy quick": cells}}  # and no interval on one seed
    assert "Missing seeds 1 2: toy quick on b (video_hard)" in text
    a, b, *_ = csv.DictReader(Path("out/t.csv").read_text().splitlines())
    assert (float(a["value"]), a["n"], a["seeds"], b["spread"]) == (300, "3", "0 1 2", "")
    assert float(a["spread"]) == pytest.approx(70_000**0.5)


@pytest.mark.parametrize("shape", [(2, 1), (2, 2), (3, 3), (7, 5)])
def test_iqm_is_the_trimmed_mean(shape):
    scores = np.random.default_rng(0).exponential(100, shape)
    assert aggregate(scores.tolist()).iqm == pytest.approx(trim_mean(scores.ravel(), 0.25))


def test_more_seeds_give_a_task_no_more_weight():
    assert aggregate([[0, 0], [100] * 6]).iqm == pytest.approx(50)


def test_the_interval_is_that_of_resampling_seeds_within_tasks():
    tasks = [[10, 40, 25], [500, 700, 580]]
    every = [trim_mean(a + b, 0.25) for a, b in itertools.product(*(itertools.product(t, repeat=3) for t in tasks))]
    low, high = np.round(aggregate(tasks).interval, 6)
    assert np.percentile(every, 2) <= low <= np.percentile(every, 3)
    assert np.percentile(every, 97) <= high <= np.percentile(every, 98)
    assert aggregate([[0, 0], [8, 8]]).interval == pytest.approx((4, 4))  # tasks are not resampled


@pytest.mark.parametrize("script", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"preset": "paper"},
        {"lr": 0.5},
        {"total_steps": 9},
        {"overlay": "Places365"},
        {"young": False},
        {"algo": "fork"},
        {"data": "generated"},
    ],
)
def test_runs_that_differ_are_never_pooled(show, change, script):
    write([100])
    write([300], seed=1, **change)
    cells = [column["a"] for table in show(script=script)[1].values() for column in table.values()]
    assert sorted(cells) == ["100 (n=1, 1 ep)", "300 (n=1, 1 ep)"]


def test_what_decides_no_result_splits_nothing(show):
    write([100], expert_sha1="aa")
    free = {"device": "cuda", "compile": True, "bf16": False, "run_dir": "x", "eval_every": 5, "expert": "e.pt2"}
    write([300], seed=1, expert_sha1="bb", young=True, added_input=None, **free)
    assert only(show()[1]) == {"toy quick": {"a": "200 ± 141 (n=2, 1 ep)"}}


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_scripts_presets_can_be_read(name):
    script = read_head(SCRIPTS[name])
    assert script.preset("smoke", "walker_walk")["total_steps"] < script.preset("paper", "walker_walk")["total_steps"]


def test_two_experts_on_one_seed_are_two_methods(show):
    for seed, expert in itertools.product((0, 1), "ab"):
        write([100 if expert == "a" else 300], seed=seed, expert_sha1=expert)
    assert only(show()[1]) == {
        "toy quick, expert_sha1=a": {"a": "100 ± 0 (n=2, 1 ep)"},
        "toy quick, expert_sha1=b": {"a": "300 ± 0 (n=2, 1 ep)"},
    }


@pytest.mark.parametrize("script", [True, False])
def test_a_presets_values_by_task_make_one_column(show, script):
    for task in "a", "b", "rmdb_push":
        write([100], env=task)
    text, tables = show("--csv", "t.csv", script=script)
    assert {row["method"] for row in csv.DictReader(Path("t.csv").read_text().splitlines())} == {"toy quick"}
    assert ("taken for its preset's: action_repeat, aug, lr" in text) != script
    assert "Overlay pictures in training toy quick: generated" in text and tables


def test_a_swept_value_is_one_column_even_where_it_is_the_presets(show):
    for task, lr in itertools.product("ab", (0.1, 0.2)):
        write([1000 * lr], env=task, lr=lr)
    write([7], env="b", total_steps=9)
    text, tables = show()
    assert {name: column["Mean"] for name, column in only(tables).items()} == {
        "toy quick": "150",
        "toy quick, lr=0.1": "100",
        "toy quick, lr=0.2": "200",
        "toy quick, total_steps=9": "–",
    }
    assert "lacks some of a table's tasks" in text


def test_the_same_seed_twice_is_one_seed_and_the_better_score_does_not_win(show):
    write([900])
    shutil.copytree(write([100, 100]), "runs/z")
    text, tables = show("runs/r01", "./runs")
    assert only(tables) == {"toy quick": {"a": "100 (n=1, 2 ep)"}}
    assert text.count("Seed 0 twice: runs/r01 is counted") == 2


def test_unfinished_and_unreadable_runs_and_missing_seeds_are_named(show):
    write([100], eval_modes=["video_hard", "train"])
    (write([1], seed=1) / "results.json").unlink()
    (write([1], seed=2) / "results.json").write_text('{"format": 1, "ev')
    (write([1], seed=3) / "config.json").unlink()
    write([float("nan")], seed=4)
    write([1], seed=5, format=3)
    write(["many"], seed=6)
    write([1], seed=[7])
    (write([1], seed=8) / "results.json").write_text('{"format": 1, "steps": 99, "eval": {}}')
    Path("runs/queued").mkdir()
    Path("runs/queued/log.txt").touch()
    text, tables = show("--seeds", "0", "1", "9")
    assert only(tables) == {"toy quick": {"a": "100 (n=1, 1 ep)"}}
    assert re.findall(r"Unreadable: runs/r0(\d)", text) == list("2345678")
    for note in "r00 lacks train", "r01 has no scores", "Missing seeds 1 9", "runs/queued/log.txt":
        assert note in text


def test_manipulation_shows_success_rates_and_the_average_of_the_five_tests(show):
    folder = write([5] * 4, "rmdb_push", modes=[f"test{n}" for n in range(1, 6)], successes=[True, False, False, False])
    results = json.loads((folder / "results.json").read_text())
    results["eval"]["test5"]["successes"] = [True] * 4
    (folder / "results.json").write_text(json.dumps(results))
    assert show("--modes", "test", "--published", "eagle")[1] == {
        "test: success rate. Test data: official": {
            "toy quick": {"rmdb_push": "0.40 (n=1, 20 ep)"},
            "EAGLE, published (EAGLE paper, Table 2)": {"rmdb_push": "0.50 ± 0.10"},
        }
    }
    returns = show("--modes", "test", "--published", "eagle", "--returns")[1]
    assert only(returns) == {"toy quick": {"rmdb_push": "5 (n=1, 20 ep)"}}


def test_published_figures_keep_to_their_own_columns(show):
    for task in "walker_walk", "cartpole_swingup", "cheetah_run":
        write([100], env=task, modes=["video_hard", "train"])
    columns = only(show("--published", "DDA", "--modes", "video_hard", "--tasks", "w*", "cart*", "--csv", "t.csv")[1])
    assert columns["toy quick"]["Mean"] == "100"
    paper = {"cartpole_swingup": "624 ± 71", "walker_walk": "837 ± 59", "Mean": "730", "IQM": "–"}
    assert columns["DDA, published (DDA/D3A paper, Table 1)"] == paper
    assert "published,DDA,walker_walk,video_hard,,return,mean,837,59" in Path("t.csv").read_text()


def test_published_csv_agrees_with_the_averages_that_the_papers_print():
    rows = published.read()
    assert len({tuple(row.values())[:5] for row in rows}) == len(rows)
    for key, printed in {
        ("EAGLE", "Table 1", "EAGLE", "video_hard"): 741,
        ("EAGLE", "Table 1", "SGQN", "video_easy"): 749,
        ("EAGLE", "Table 3", "E+Aug", "train"): 826.9,
        ("DDA/D3A", "Table 1", "DDA", "video_hard"): 815,
        ("DDA/D3A", "Table 1", "D3A", "color_hard"): 937,
    }.items():
        cells = [float(row["mean"]) for row in rows if (row["paper"], row["table"], row["method"], row["mode"]) == key]
        assert np.mean(cells) == pytest.approx(printed, abs=0.5)


def test_names_stay_text(show):
    algo, task = "=1+1|<b>*x*_y_ `z` [a](b) $5 ~\\&", "[1]\n\\input{x}%^#;@A1"
    write([100], algo=algo, env=task, data="-2 <script>")
    _, tables = show("--latex", "t.tex", "--csv", "t.csv")
    plain = task.replace("\n", " ")
    assert tables == {"video_hard: return. Test data: -2 <script>": {f"{algo} quick": {plain: "100 (n=1, 1 ep)"}}}
    (row,) = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (row["method"], row["task"], row["data"]) == (
        f"'{algo} quick",
        "'" + plain.replace("@", "'@"),
        "'-2 <script>",
    )
    latex = Path("t.tex").read_text()
    assert r"{[}1{]} \textbackslash{}input\{x\}\%\textasciicircum{}\#;@A1" in latex
    assert r"\$5 \textasciitilde{}\textbackslash{}\&" in latex and r"& 100" in latex


def test_long_lists_of_settings_move_to_the_notes(show):
    write([100], aug="x" * 70)
    write([200], aug="x" * 70, lr=0.5)
    write([300], aug="x" * 70, more="y" * 70)
    text, tables = show()
    assert list(only(tables)) == [f"toy quick (modified){end}" for end in ("", ", lr=0.5", ", variant 3")]
    assert f"has aug={'x' * 70}." in text and f"Variant 3 of toy quick (modified) has more={'y' * 70}." in text


def test_columns_can_be_renamed_but_not_merged(show):
    write([100])
    write([300], lr=0.5)
    assert list(only(show("--rename", "toy quick", "Ours", "toy quick, lr=0.5", "Ours")[1])) == ["Ours", "Ours (2)"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere", "not a folder"),
        ("--tasks c", "They have: a"),
        ("--modes train", "They have: video_hard"),
        ("--seeds 4", "no scores to show"),
        ("--published nobody", "SGQN"),
        ("--rename x y", "They are: toy quick"),
        ("--plot curves.txt", "Cannot draw"),
        ("--ladder ladder.txt", "Give --ladder a name"),
        ("--ladder ladder.png", "no --batch-size"),
    ],
)
def test_mistakes_are_refused(show, flags, message):
    write([100])
    with pytest.raises(UserError, match=message):
        show(*flags.split())


def log(folder, attempt, points, tag="charts/episodic_return"):
    """One attempt's events. It starts by hiding the points from its first step on, as the scripts do."""
    events = [Event(file_version="brain.Event:2"), Event(step=min(points), session_log=SessionLog(status="START"))]
    for step, value in points.items():
        events.append(Event(step=step, summary=Summary(value=[{"tag": tag, "simple_value": value}])))
    with (folder / f"events.out.tfevents.{attempt}").open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())


def test_curves_forget_what_a_resumed_run_went_back_on_and_span_only_shared_steps():
    log(Path(), 1, {10: 1, 20: 2, 30: 99, 35: 99})
    log(Path(), 2, {30: 3, 40: 4})
    (resumed,) = curves.read_curves(Path()).values()
    steps, values = curves.align([resumed, (np.array([15, 35]), np.array([0, 20]))])
    assert steps.tolist() == [15, 20, 30, 35] and values.tolist() == [[1.5, 2, 3, 3.5], [0, 5, 15, 20]]


def test_a_plot_names_the_runs_without_curves_and_draws_names_as_text(show):
    folder = write([100], algo="_$\\x$")
    assert "was not drawn" in show("--plot", "c.svg")[0] and not Path("c.svg").exists()
    log(folder, 1, {step: step for step in range(1, 300)})
    write([100], seed=1, algo="_$\\x$")
    assert "No curves in runs/r01" in show("--plot", "c.svg")[0]
    assert "<!-- _$\\x$ quick -->" in Path("c.svg").read_text()


def test_a_ladder_joins_a_methods_budgets_and_puts_the_papers_figures_at_their_samples(show, monkeypatch):
    sizes = dict(env="walker_walk", batch_size=10, update_every=2)
    write([300], total_steps=600, decay_steps=200, **sizes)
    write([100], **sizes)
    write([200], seed=1, **sizes)
    write([50], aug="none", **sizes)
    figures = []
    monkeypatch.setattr(curves, "save", lambda figure, path: figures.append(figure))
    text, _ = show("--ladder", "l.svg", "--published", "E+Aug", "DrQ")
    ((axes,), (legend,)) = figures[0].axes, figures[0].legends
    points = [bars.lines[0].get_xydata().tolist() for bars in axes.containers]
    assert dict(zip((name.get_text() for name in legend.texts), points, strict=True)) == {
        "toy quick, batch_size=10, update_every=2": [[500, 150], [3000, 300]],
        "toy quick, aug=none, batch_size=10, update_every=2": [[500, 50]],
        "E+Aug, published (EAGLE paper)": [[250_000 * 256, 457.8]],
    }
    assert "The ladder lacks DrQ, published" in text
    assert {"1k", "10M"} <= {label.get_text() for label in axes.get_xticklabels()}


def test_tasks_that_lack_the_same_seeds_share_a_note(show):
    for task, seeds in {"a": (0, 1, 2), "c": (0,), "d": (0, 2), "e": (0,)}.items():
        for seed in seeds:
            write([1], env=task, seed=seed)
    assert re.findall("Missing.*", show()[0]) == [
        "Missing seeds 1 2: toy quick on c, e (video_hard).",
        "Missing seeds 1: toy quick on d (video_hard).",
    ]


def test_manipulation_curves_show_success(show):
    log(write([5], "rmdb_push", modes=["test1"], successes=[True]), 1, {1: 0, 2: 1}, "success/eval_test1")
    show("--plot", "c.svg")
    assert "<!-- success rate -->" in (svg := Path("c.svg").read_text()) and "<!-- rmdb_push (n=1) -->" in svg


def test_the_released_results_make_a_table_from_any_folder():
    text = report.report(report.Args((ROOT / "results",)))
    assert "EAGLE, published" in text and "(n=" in text and "Unreadable" not in text


def test_a_run_of_format_1_departs_from_its_preset_only_where_it_was_trained_otherwise():
    files = (ROOT / "results/dmcgb").rglob("results.json")
    runs = tuple(file.parent for file in files if json.loads(file.read_text())["format"] == 1)
    text = report.report(report.Args(runs, tasks=("walker_stand",), compact=True))
    methods = set(re.findall(r"^\| walker_stand +\| (\w+ quick.*?) +\|", text, re.M))
    assert len(methods) > 12
    assert {flag for name in methods for flag in re.findall(r"(\w+)=", name)} == {"num_envs", "aug", "method"}


def test_the_compact_table_has_a_column_for_each_mode_and_set_of_data(show):
    write([10, 20], modes=("train",), data="simulator")
    write([40], seed=1), write([70], env="b", data="generated")
    text, _ = show("--compact")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[:4]]
    assert rows[0] == ["task", "method", "train", "video_hard", "video_hard (2)"]
    assert rows[2] == ["a", "toy quick", "15 (n=1, 2 ep)", "–", "40 (n=1, 1 ep)"]
    assert rows[3] == ["b", "toy quick", "–", "70 (n=1, 1 ep)", "–"]
    assert "video_hard: generated; video_hard (2): official" in text


def test_the_compact_table_shows_a_run_once_though_two_methods_describe_it(show):
    write([10]), write([20], lr=0.2), write([70], env="b"), write([70], env="b", aug="conv")  # b's preset has that rate
    rows = re.findall(r"^\| (\w) +\| (toy.*?) +\| (\d+)", show("--compact")[0], re.M)
    assert rows == [
        ("a", "toy quick", "10"),
        ("a", "toy quick, lr=0.2", "20"),
        ("b", "toy quick", "70"),
        ("b", "toy quick, aug=conv", "70"),
    ]


def test_no_notes_keeps_the_table_and_the_name_of_its_data(show):
    write([10]), write([40], seed=1), write([70], env="b")
    full, short = show("--compact")[0], show("--compact", "--no-notes")[0]
    assert "Missing seeds 1" in full.removeprefix(short)
    assert short.endswith("- Test data. video_hard: official.\n")


BLOCK = "<!-- report.py runs --compact -->\nstale\n<!-- end of report -->\n"


def test_refreshing_a_page_replaces_its_tables_and_nothing_else():
    write([123])
    (page := Path("page.md")).write_text(f"before\n{BLOCK}between\n{BLOCK}after\n")
    report.cli(["--refresh", "page.md"])
    text = page.read_text()
    assert text.count("123 (n=1") == 2 and "stale" not in text
    assert re.sub(r"<!-- report.*?end of report -->\n", "", text, flags=re.S) == "before\nbetween\nafter\n"


@pytest.mark.parametrize("text", ["prose", f"<!-- report.py runs -->\nprose\n{BLOCK}", BLOCK.replace("runs", "gone")])
def test_a_mistake_in_one_page_changes_no_page(text):
    write([123])
    Path("good.md").write_text(BLOCK), Path("bad.md").write_text(text)
    with pytest.raises(UserError):
        report.main(report.Args((), refresh=(Path("good.md"), Path("bad.md"))))
    assert (Path("good.md").read_text(), Path("bad.md").read_text()) == (BLOCK, text)


def test_the_probability_of_improvement_is_mann_whitneys_averaged_over_tasks():
    ours, theirs = [[1, 5, 3], [2, 2]], [[3, 0], [2, 9, 1, 1]]
    wanted = np.mean([mannwhitneyu(x, y).statistic / len(x) / len(y) for x, y in zip(ours, theirs, strict=True)])
    assert improvement(ours, theirs).probability == pytest.approx(wanted)
    assert improvement([[2]], [[1, 3]]).interval is None
    # One of our three seeds wins. All three draws are of it once in 27 times, which is more than the tail's 2.5%.
    assert improvement([[0, 0, 9]], [[5, 5]]).interval == (0, 1)
    assert improvement([[0, 0, 0, 9]], [[5, 5]]).interval == (0, 0.75)


def compared(*flags):
    for seed, (env, lead) in itertools.product((0, 1), [("a", 50), ("c", -5)]):
        write([100 + 10 * seed], env, seed)
        write([100 + 10 * seed + lead], env, seed, lr=0.5)
    names = "--rename", "toy quick, lr=0.5", r"50% of $x_1 & {y}^\z"
    report.cli(["runs", "--scripts", "toy.py", "--baseline", "toy quick", *names, *flags])


def test_a_baseline_gives_each_column_its_probability_of_improvement_and_the_best_is_bold(capsys):
    compared("--csv", "t.csv")
    lines = [re.split(r"\s*\|\s*", line)[1:-1] for line in capsys.readouterr().out.splitlines()]
    rows = {cells[0]: cells[1:] for cells in lines if cells}
    assert rows["a"] == ["105 ± 7 (n=2, 1 ep)", "**155 ± 7 (n=2, 1 ep)**"] and rows["c"][0].startswith("**105")
    assert rows["P(better)"] == ["–", r"0.62 \[0.50, 1.00\]"]  # the mean of 1 and a quarter
    *_, row = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (row["statistic"], row["value"], row["source"]) == ("improvement", "0.625", "against toy quick")
    with pytest.raises(UserError, match="No column is named 'toy'"):
        report.cli(["runs", "--baseline", "toy"])


def test_the_latex_has_plain_cells_and_its_data_in_the_caption():
    compared("--latex", "t.tex")
    latex = Path("t.tex").read_text()
    assert r"a & 105 $\pm$ 7 & \textbf{155 $\pm$ 7} \\" in latex
    (caption,) = (line for line in latex.splitlines() if line.startswith(r"\caption"))
    facts = "Test data: official", "training: generated", "seeds: 2; episodes a seed: 1"
    assert all(fact in caption for fact in facts)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="It needs pdflatex, as in texlive-latex-base.")
def test_the_latex_compiles_with_no_package_and_fits_the_page():
    compared("--latex", "t.tex")
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{t}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], capture_output=True)
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout.decode()
