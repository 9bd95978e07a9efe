"""The released name of fovea.sweep.check_flags."""

from fovea.checkout import forward

forward(__name__, "fovea.sweep.check_flags")
