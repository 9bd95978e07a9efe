"""The released name of fovea.report.curves."""

from fovea.checkout import forward

forward(__name__, "fovea.report.curves")
