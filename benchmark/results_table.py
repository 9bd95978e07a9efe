"""The released name of fovea.report.tables."""

from fovea.checkout import forward

forward(__name__, "fovea.report.tables")
