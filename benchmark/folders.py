"""The released name of fovea.runs."""

from fovea.checkout import forward

forward(__name__, "fovea.runs")
