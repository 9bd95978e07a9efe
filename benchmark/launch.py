"""The released name of fovea.sweep.launch."""

from fovea.checkout import forward

forward(__name__, "fovea.sweep.launch")
