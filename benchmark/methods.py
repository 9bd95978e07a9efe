"""The released name of fovea.report.methods."""

from fovea.checkout import forward

forward(__name__, "fovea.report.methods")
