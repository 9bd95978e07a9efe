"""The conversions of the baselines that are built on SAC."""

from fovea.migrate.parts import Conversion, State, joined, renamed, sac


def without(networks: State, *prefixes: str) -> State:
    return {name: weight for name, weight in networks.items() if not name.startswith(prefixes)}


def pad(config: State, old: State, new: State) -> None:
    sac(config, old, new)
    new["networks"] = renamed(new["networks"], {r"inverse\.convs\.(layers\.)?": "inverse.encoder."})


def soda(config: State, old: State, new: State) -> None:
    """The auxiliary task's networks are now the agent's own. Its first was the critic's convolutions again."""
    sac(config, old, new)
    rules = {r"consistency\.online\.1": "projector", r"consistency\.online\.2": "predictor"}
    rules |= {r"consistency\.slow\.0\.(layers\.)?": "slow_encoder.", r"consistency\.slow\.1": "slow_projector"}
    new["networks"] = without(renamed(new["networks"], rules), "consistency.online.0.")


def vai(config: State, old: State, new: State) -> None:
    """The first two stages share an optimiser, and are counted whole, so one that was cut short is played again."""
    sac(config, old, new)
    new["networks"] = without(new["networks"], "view.", "pretrained")  # the view held the masker again
    new["stages"] = joined(new.pop("transporter"), new.pop("masker"))
    new["progress"]["stage"] = 1 + int(old["networks"]["pretrained"]) // config["stage_updates"]


CONVERSIONS: dict[str, Conversion] = {"rad": sac, "pad": pad, "soda": soda, "sgqn": sac, "tlda": sac, "vai": vai}
