"""Conversions."""

from fovea.migrate.parts import Conversion

CONVERSIONS: dict[str, Conversion] = {}
