"""The released name of fovea.speed.command."""

from fovea.checkout import forward

forward(__name__, "fovea.speed.command")
