"""The released name of fovea.report.command."""

from fovea.checkout import forward

forward(__name__, "fovea.report.command")
