"""The released name of fovea.report.render."""

from fovea.checkout import forward

forward(__name__, "fovea.report.render")
