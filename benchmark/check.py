"""`fovea check`, in a checkout that need not be installed."""

from fovea.checkout import forward

forward(__name__, "fovea.check.command")
