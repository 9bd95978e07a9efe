"""The released name of fovea.speed.replay_cost."""

from fovea.checkout import forward

forward(__name__, "fovea.speed.replay_cost")
