"""The conversions of drqv2.py, pieg.py and the baselines that have an expert."""

from fovea.migrate.parts import Conversion, State, joined, renamed


def drqv2(config: State, old: State, new: State) -> None:
    """The encoder and the critic now have one Adam."""
    new["networks"] = renamed(new["networks"], {r"encoder\.layers\.": "encoder."})
    new["critic"] = joined(new.pop("encoder"), new["critic"])


CONVERSIONS: dict[str, Conversion] = {"drqv2": drqv2}
