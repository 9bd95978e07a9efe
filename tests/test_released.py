"""The runs that earlier releases wrote still open. released/freeze.py recorded each release in a folder of its own."""

import importlib
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from released import freeze
from run_folders import checkpoint, files_in, results

import envs
from fovea import evaluate
from fovea.migrate import command as migrate
from fovea.policy import find
from fovea.report import command as report
from fovea.scripts import module_name
from fovea.show import views

RELEASES = sorted(file.parent for file in (ROOT / "tests/released").glob("*/runs.json"))
RETIRED = ("eagle_keypoints", "eagle_other_flags", "eagle_redrawing")
RETIRED += ("d3a_keypoints", "dda_fine", "svea_glimpse")


def recorded(release):
    return json.loads((release / "runs.json").read_text())


def each(section, wanted=lambda name, promised: True):
    """A test for every wanted entry of that section, in every release."""
    entries = [
        pytest.param(release, name, promised, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, promised in recorded(release)[section].items()
        if wanted(name, promised)
    ]
    return pytest.mark.parametrize(("release", "name", "promised"), entries)


def unpack(release, name):
    with tarfile.open(release / f"{name}.tar.xz") as tar:
        tar.extractall(filter="data")


def assert_holds(found, wanted, path="results"):
    """All that the release reported is still reported. There may be more."""
    if isinstance(wanted, dict):
        for key in wanted.keys() - {"seconds", "versions", "renderer"}:
            assert key in found, f"{path} lacks {key}"
            assert_holds(found[key], wanted[key], f"{path}.{key}")
    elif np.asarray(wanted).dtype == float:
        assert found == pytest.approx(wanted, rel=0.01, abs=0.002), path
    else:
        assert found == wanted, path


def skip_unless_drawn_alike():
    if "llvmpipe" not in envs.renderer():
        pytest.skip("The release's frames were drawn by Mesa's llvmpipe, and other frames lead elsewhere.")


def migrated(folder):
    """The script that goes on with a run, and the run's settings."""
    assert migrate.cli([str(folder)]) == 0
    script = importlib.import_module(module_name(json.loads((folder / "config.json").read_text())["algo"]))
    eager = ["--no-compile"] if hasattr(script.Args, "compile") else []
    return script, script.parse_args(["--run-dir", str(folder), "--device", "cpu", *eager])


@each("stopped")
def test_a_migrated_run_goes_on_from_its_step_and_a_retired_one_is_left_whole(release, name, promised, capsys):
    unpack(release, name)
    folder = Path(promised["folder"])
    before = files_in(folder)
    with pytest.raises(envs.UserError, match="fovea migrate"):
        freeze.run(f"{promised['command'].split()[0]} --run-dir {folder}")
    if name in RETIRED:
        assert migrate.cli([str(folder)]) == 1 and "Commit 72cf974" in capsys.readouterr().err
        assert files_in(folder) == before
        return
    script, args = migrated(folder)
    if hasattr(args, "overlay_count") and not args.overlay_dir:
        args.overlay_count = 8  # the preset's take most of a minute to draw
    script.main(args)
    assert f"from step {promised['step']}," in capsys.readouterr().out
    found, wanted = results(folder), promised["results"]
    assert found["steps"] == wanted["steps"] and found.keys() >= wanted.keys() & {"eval", "iou", "held_out"}
    assert abs(found.get("updates", found["steps"]) - wanted["updates"]) <= 1  # an update followed a step, or led it


def sorted_values(tensors):
    return torch.cat([torch.as_tensor(each).flatten().float() for each in tensors]).sort().values


def moments(state):
    optimizers = [part for part in state.values() if isinstance(part, dict) and "param_groups" in part]
    return [value for each in optimizers for weight in each["state"].values() for value in weight.values()]


@each("stopped", lambda name, promised: name not in RETIRED)
def test_a_migrated_run_keeps_its_weights_its_replay_and_adams_moments(release, name, promised):
    unpack(release, name)
    folder = Path(promised["folder"])
    old = checkpoint(folder)
    pieces = sorted(folder.glob("replay/*.pt"), key=lambda file: int(file.stem))
    columns = [torch.load(file)["columns"] for file in pieces]
    _, args = migrated(folder)
    new = checkpoint(folder)

    assert torch.equal(sorted_values(moments(new)), sorted_values(moments(old)))
    images = [each for each in moments(new) if torch.as_tensor(each).ndim == 4]
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in images)
    kept = [set(weight.flatten().tolist()) for weight in new["networks"].values()]
    assert all(set(weight.flatten().tolist()) in kept for weight in old["networks"].values() if weight.ndim > 1)
    if not pieces:  # it learns from a set
        return
    first = int(pieces[0].stem)
    ((start, end),) = new["progress"]["pieces"]
    assert end >= old["rows"] - 1 and start == max(0, old["rows"] - min(args.buffer_size, args.total_steps))
    for column, found in torch.load(folder / f"replay_{start}.pt").items():
        if column != "format":
            wanted = torch.cat([piece[column] for piece in columns])[start - first :]
            wanted = wanted[1:] if column == "action" else wanted  # it now stands beside the state that it follows
            assert torch.equal(found[: len(wanted)], wanted[: end - start]), column


def test_a_migration_may_be_killed_at_any_write_and_repeated(monkeypatch):
    folder = Path(recorded(RELEASES[1])["stopped"]["eagle_reduced"]["folder"])
    unpack(RELEASES[1], "eagle_reduced")
    shutil.copytree(folder, "whole")
    migrated(Path("whole"))
    for survived in range(3):
        copy, writes = Path(shutil.copytree(folder, f"killed{survived}")), iter(range(survived + 1))

        def replace(*paths, real=os.replace, writes=writes, last=survived):
            real(*paths)
            if next(writes) == last:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", replace)
            migrated(copy)
        migrated(copy)
        found, wanted = ({path.name: data for path, data in files_in(run).items()} for run in (copy, "whole"))
        assert found | {"config.json": 0} == wanted | {"config.json": 0}  # it holds a random id


def student_outputs(script, args, weights, frames, sizes):
    """As `freeze.student_outputs`."""
    redraws = script.NAME == "eagle_redraw"
    size, actions = sizes.values()
    agent = (script.Redraw if redraws else script.Eagle)(size, 0, actions, torch.empty(0), args)
    agent.load_state_dict(weights)
    batch = freeze.student_batch(**sizes)
    obs, mask = batch["obs"].unflatten(1, (3, 3)) / 255, batch["mask"][:, :, None]
    batch["frames"] = torch.cat([batch["obs"], batch["next_frame"]], dim=1).unflatten(1, (4, 3))

    agent.eval()
    found = {"actions": agent.student(batch["obs"]), "mask": agent.mask_model.encode(obs.flatten(0, 1))[1]}
    if redraws:
        found["drawings"] = agent.student.draw(obs.flatten(1, 2)).sigmoid()
        found["actions_on_true_drawings"] = agent.student.act(F.avg_pool2d((mask * obs).flatten(1, 2), 2), None)
        kept, seen = agent.colors
        means = (kept / (seen + 1))[script.color_bins(frames / 255)].view(4, 1, *frames.shape[2:])
        found["tight_mask"] = means * (agent.mask_model(frames / 255) > 0.2)

    args.tilt = 0
    for prefix, count in ("losses", 4), ("half_clean/losses", 2):
        agent.augment = lambda batch, count=count: (obs, mask, obs[:count] if redraws else obs)
        losses = agent.mask_losses(batch) | agent.student_losses(batch)
        losses |= {"mask_total": losses["mask"], "student_total": losses["student"]}
        found |= {f"{prefix}/{name}": loss for name, loss in ({"distillation": losses["student"]} | losses).items()}
    return found


def expert_outputs(script, args, weights, sizes):
    """As `freeze.expert_outputs`."""
    expert = script.Expert(*sizes.values(), args)
    expert.load_state_dict(weights)
    batch = freeze.expert_batch(**sizes) | {"std": 0}
    losses = expert.critic_losses(batch) | expert.actor_losses(batch)
    losses["actor"] -= args.action_penalty * losses["action"]  # it was logged without the penalty
    return {
        "actions": expert.actor(batch["state"]),
        "values": expert.critic(batch["state"], batch["action"]),
        "target_values": expert.target(batch["state"], batch["action"]),
        "charts/target_q": losses["target_q"],
        **{f"losses/{name}": loss for name, loss in losses.items()},
    }


@each("stopped", lambda name, promised: "computed" in promised)
@torch.no_grad()
def test_a_migrated_runs_networks_compute_what_they_did(release, name, promised, monkeypatch):
    unpack(release, name)
    folder, sizes = Path(promised["folder"]), promised["computed"]["sizes"]
    columns = freeze.stored_columns(folder)
    script, args = migrated(folder)
    weights = checkpoint(folder)["networks"]
    if "frame" in columns:
        monkeypatch.setattr(script, "random_shift", lambda images: images)
        found = student_outputs(script, args, weights, columns["frame"][:4], sizes)
    else:
        found = expert_outputs(script, args, weights, sizes)
    for output, wanted in promised["computed"]["outputs"].items():
        assert freeze.digest(found[output]) == pytest.approx(wanted, rel=1e-4, abs=1e-5), output


def test_an_expert_of_the_first_release_goes_on_with_its_own_settings():
    shutil.copytree(ROOT / "tests/released/expert_997daa1", "run")
    wanted = json.loads((ROOT / "tests/released/expert_997daa1_results.json").read_text())
    script, args = migrated(Path("run"))
    script.main(args)
    assert (results("run")["steps"], results("run")["updates"]) == (wanted["steps"], wanted["updates"])


@each("finished")
def test_a_finished_run_opens_and_is_scored_again(release, name, promised, capsys):
    unpack(release, name)
    folder = Path(promised["folder"])
    before = results(folder)
    assert freeze.actions(folder / "policy.pt2") == pytest.approx(promised["actions"], abs=1e-4)

    report.cli(["runs"])
    assert f"{before['eval']['train']['returns'][0]:.0f}" in capsys.readouterr().out

    evaluate.main(evaluate.Args(str(folder), ("train",), episodes=2, workers=1))
    after = results(folder)
    assert len(after["eval"]["train"]["returns"]) == 2
    for mode in before["eval"].keys() - {"train"}:
        assert_holds(after["eval"][mode], before["eval"][mode])
    assert freeze.actions(folder / "policy.pt2") == pytest.approx(promised["actions"], abs=1e-4)
    skip_unless_drawn_alike()
    assert_holds(after["eval"]["train"]["returns"][:1], before["eval"]["train"]["returns"])


@pytest.mark.parametrize("name", ["sgqn", "vai", "d3a"])
def test_the_mask_of_a_run_in_format_1_is_shown_as_it_is(name):
    """A stopped run's networks stand for a finished one's, beside a policy of the same shapes."""
    folder = Path(recorded(RELEASES[1])["stopped"][name]["folder"])
    unpack(RELEASES[1], name)
    script, args = migrated(Path(shutil.copytree(folder, "finished")))
    args.overlay_count = 8
    script.main(args)
    shutil.copy("finished/policy.pt2", folder)
    policy = find(str(folder))
    with policy.open("train") as env:
        pixels = env.reset()[0]["pixels"]
    assert views.mask_view(policy, None)(pixels).shape == (*pixels.shape[1:], 3)
    assert checkpoint(folder)["format"] == 1
