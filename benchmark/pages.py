"""The released name of fovea.report.pages."""

from fovea.checkout import forward

forward(__name__, "fovea.report.pages")
