"""The image set's labels and filter, and the SegNet."""

import json
import math

import pytest
import torch
from conftest import ROOT
from released import fixed_sac

import segnet_pretrain as segnet


@pytest.mark.parametrize("invert", [False, True])
def test_the_smaller_colour_cluster_is_primary(invert):
    frame = torch.tensor([0, 10, 90, 99, 30, 101, 200, 20, 5], dtype=torch.uint8).view(1, 3, 3).expand(3, -1, -1)
    labels = segnet.color_labels(255 - frame if invert else frame)  # the centres are 0 and 200, not the clusters' means
    assert labels.flatten().tolist() == [0, 0, 0, 0, 0, 1, 1, 0, 0]


def test_the_filter_drops_labels_of_an_odd_size():
    labels = torch.arange(100).view(1, 10, 10) < torch.tensor([10, 0, 12, 49, 9, 11, 1])[:, None, None]
    assert sorted(segnet.plausible(labels, 4).tolist()) == [0, 2, 4, 5]


def test_updates_on_fixed_batches_have_the_released_losses():
    agent = segnet.Segmenter(segnet.Args(device="cpu", channels=4))
    fixed_sac.fill(dict(agent.network.named_parameters()))
    released = json.loads((ROOT / "tests/released/72cf974/losses_sac.json").read_text())["segnet_pretrain"]
    for step, wanted in enumerate(released, 1):
        data = fixed_sac.batch(step - 1)
        lr = torch.tensor(3e-3 * (1 + math.cos(math.pi * step / 4)) / 2)
        losses = agent.update({"frames": data["pictures"][:3], "labels": data["mask"][:, 0, 0], "lr": lr})
        assert losses["cross_entropy"].item() == pytest.approx(wanted, rel=1e-3)


def test_iou():
    assert segnet.iou(torch.tensor([1, 1, 1, 0, 0]).bool(), torch.tensor([0, 1, 1, 1, 0]).bool()) == 0.5


@pytest.mark.parametrize("size", [84, 128])
def test_seven_layers_each_way_give_a_mask_of_the_frames_size(size):
    network = segnet.SegNet(8)
    for half in network.encoder, network.decoder:
        assert sum(isinstance(layer, torch.nn.Conv2d) for layer in half.modules()) == 7
    mask = network(torch.zeros(2, 3, size, size, dtype=torch.uint8))
    assert mask.shape == (2, size, size) and mask.dtype == torch.bool


def test_crops_keep_frames_and_labels_together():
    torch.manual_seed(0)
    labels = torch.rand(16, 84, 84) < 0.1
    frames, cropped = segnet.random_crops(labels[:, None].expand(-1, 3, -1, -1).byte(), labels, 40)
    assert frames.shape == (16, 3, 40, 40) and torch.equal(frames[:, 1].bool(), cropped)


def test_labels_come_from_the_simulator_only_if_asked():
    for source in "color", "simulator":
        images = segnet.build_image_set(["walker_walk"], segnet.Args(images=4, keep=0.5, labels=source))
        assert len(images["frames"]) == 2 and segnet.iou(images["labels"], images["truths"]) > 0.6
        assert torch.equal(images["labels"], images["truths"]) == (source == "simulator")


def test_a_task_of_a_new_domain_joins_the_set():
    assert len(segnet.choose_tasks(segnet.Args(env="walker_stand", device="cpu"))) == 10
    assert segnet.choose_tasks(segnet.Args(env="fish_swim", device="cpu"))[10:] == ["fish_swim"]
