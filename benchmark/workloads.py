"""The released name of fovea.speed.workloads."""

from fovea.checkout import forward

forward(__name__, "fovea.speed.workloads")
