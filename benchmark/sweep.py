"""The released name of fovea.sweep.command."""

from fovea.checkout import forward

forward(__name__, "fovea.sweep.command")
