"""The released name of fovea.speed.baseline."""

from fovea.checkout import forward

forward(__name__, "fovea.speed.baseline")
