"""The plain encoder and the one base agent that `quick` gives SVEA, DDA and D3A."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F

import d3a
import dda
import svea


@pytest.mark.parametrize(("size", "side"), [(48, 5), (84, 11), (86, 11), (128, 18)])
def test_it_is_three_plain_convolutions_of_centred_pixels(size, side):
    torch.manual_seed(0)
    critic, _ = svea.critic_and_actor(size, 2, svea.Args(encoder="small", hidden_dim=8, device="cpu"))
    first, first_bias, second, second_bias, third, third_bias = critic.convs.parameters()
    images = torch.rand(2, 9, size, size)
    hidden = F.conv2d(images - 0.5, first, first_bias, stride=3).relu()
    wanted = F.conv2d(F.conv2d(hidden, second, second_bias, stride=2).relu(), third, third_bias)
    assert wanted.shape == (2, 32, side, side) and critic.features == 32 * side**2
    assert torch.allclose(critic.convs(images), wanted.flatten(1), atol=1e-5)


@pytest.mark.parametrize("task", ["cartpole_swingup", "walker_walk", "finger_spin", "rmdb_push", "dogb_drawer"])
def test_the_methods_share_the_base_agents_settings(task):
    base, *others = (asdict(script.SCRIPT.preset("quick", task)) for script in (svea, dda, d3a))
    del base["aug"]
    assert base["encoder"] == "small"
    for other in others:
        assert {name: other[name] for name in base} == base
