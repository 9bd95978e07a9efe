"""How eagle_act.py's networks differ from those of format 1."""

from fovea.migrate.parts import Conversion, State, renamed


def eagle_act(config: State, old: State, new: State) -> None:
    """ACT now holds the scales of the state and the action. A step is an update, and is counted once."""
    new["networks"] = renamed(new["networks"], {"(state|action)_scale": r"act.\1_scale"})
    del new["progress"]["updates"]


CONVERSIONS: dict[str, Conversion] = {"eagle_act": eagle_act}
