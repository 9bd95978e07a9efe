"""DrQ-v2's equations on worked cases."""

import copy

import pytest
import torch

import drqv2_expert as drq


def test_the_noise_schedule():
    stds = [drq.noise_std(step, drq.Args()) for step in (0, 50_000, 100_000, 900_000)]
    assert stds == pytest.approx([1, 0.55, 0.1, 0.1])


def test_noise_is_clipped_and_the_gradient_passes_the_clamp():
    torch.manual_seed(0)
    mean = torch.full((500,), 0.9, requires_grad=True)
    action = drq.noisy_action(mean, std=5.0, clip=0.3)
    action.sum().backward()
    assert action.min().item() == pytest.approx(0.6) and 0.999 < action.max() < 1 and (mean.grad == 1).all()


def test_target_and_losses():
    q = torch.tensor([[1.0, 3.0], [4.0, 2.0]])
    assert drq.td_target(torch.tensor([1.0, 5.0]), torch.tensor([0.5, 0.0]), q).tolist() == [1.5, 5]
    assert drq.critic_loss(q, torch.tensor([1.0, 1.0])) == (0 + 9) / 2 + (4 + 1) / 2
    assert drq.actor_loss(q) == -1.5


@pytest.mark.parametrize("preset", ["paper", "quick"])
def test_updates_solve_a_bandit_and_the_target_trails(preset):
    torch.manual_seed(0)
    args = drq.parse_args(["--preset", preset, "--device", "cpu", "--hidden-dim", "32", "--lr", "3e-3"])
    expert = drq.Expert(1, 1, args)
    for _ in range(300):
        before = copy.deepcopy(expert.target.state_dict())
        state, action = 2 * torch.rand(2, 64, 1) - 1
        reward = -4 * (action - state / 2).square()[:, 0]
        batch = {"state": state, "action": action, "reward": reward, "discount": torch.zeros(64), "next_state": state}
        expert.update(batch, 0.1)
    assert (expert.actor(state) - state / 2).abs().mean() < 0.1
    for name, online in expert.critic.state_dict().items():
        assert torch.allclose(
            expert.target.state_dict()[name], (1 - args.tau) * before[name] + args.tau * online, atol=1e-6
        )


def test_standardising_gives_each_input_that_moves_the_same_spread():
    layer, e = drq.StandardSymLog(2), torch.e
    layer.fit(torch.tensor([[0, 0.1], [e - 1, 0.1], [e**2 - 1, 0.1]]))  # the first column's logarithms are 0, 1 and 2
    moved = 1.1 * e**0.1 - 1  # by 0.1 in the logarithm, which is two of the least deviation
    assert layer(torch.tensor([[1 - e, moved]]))[0].tolist() == pytest.approx([-2, 2], abs=1e-4)
