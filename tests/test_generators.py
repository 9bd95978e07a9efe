"""Generated overlay pictures come in versions, and a run keeps the one that it began with."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from conftest import train
from test_report import only, show, write  # noqa: F401

import svea
from envs import Overlays, UserError
from envs.data import generated
from envs.data import overlays

# ruff: noqa: F811
RUN = ("--env", "cartpole_swingup", "--aug", "overlay", "--eval-modes", "train", "--eval-every", 0, "--run-dir", "run")


@pytest.mark.parametrize(("generator", "digest"), [(1, "f4c0b127"), (2, "199bd234")])
def test_a_generator_never_changes(generator, digest):
    """The first digest is from release 2ca02ea. Coarse levels spare it another processor's rounding."""
    means = Overlays(None, 84, seed=3, pool_size=4, generator=generator).pool(1).mean(axis=(2, 3))
    assert hashlib.sha1((means // 8).astype(np.uint8).tobytes()).hexdigest()[:8] == digest


def test_the_second_generator_has_more_sharp_edges():
    def share_of_edges(generator):
        return (abs(np.diff(generated.pool(0, 0, 64, 84, generator).mean(axis=1))) > 60).mean()

    assert share_of_edges(2) > 2 * share_of_edges(1)


def test_a_run_keeps_its_generator_and_its_results_name_it(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(generated, "NEWEST", 1)
        earlier.setattr(svea, "final_evaluation", lambda run, *_: run.close())
        train(svea, *RUN)
    args = svea.parse_args(["--preset", "smoke", "--device", "cpu", *map(str, RUN)])
    source = overlays.overlay_source(args, 84)
    assert source.generator == 2
    monkeypatch.setattr(svea, "overlay_source", lambda *_: source)
    svea.main(args)
    assert np.array_equal(source.pool(0), generated.pool(0, 0, source.pool_size, 84, generator=1))
    assert json.loads(Path("run/results.json").read_text())["generator"] == 1


def test_a_later_releases_generator_is_refused():
    with pytest.raises(UserError, match="no picture generator 99"):
        Overlays(None, 16, 0, pool_size=1).use_generator(99)


def test_a_report_does_not_pool_two_generators(show):
    write([100], overlay="generated")
    write([200], overlay="generated", seed=1, origin={"generator": 1})
    write([400], overlay="generated", seed=2, origin={"generator": 2})
    cells = {name: column["a"] for name, column in only(show()[1]).items()}
    assert cells == {
        "toy quick, overlay=generated": "150 ± 71 (n=2, 1 ep)",
        "toy quick, overlay=generated, version 2": "400 (n=1, 1 ep)",
    }
