"""What a job would learn from today, by the hashes that its script would record."""

import functools

from envs import make_env, origins
from envs.data.fingerprints import fingerprint
from envs.data.locations import find_set, list_files
from envs.data.overlays import PICTURE_SUFFIXES
from envs.own import experts
from envs.own.labelling import find_program
from fovea.formats import UNKNOWN
from fovea.runs import Run
from fovea.sweep.launch import Job

NETWORKS = {"expert": "policy.pt2", "segmenter": "segmenter.pt2", "masker": "masker.pt2"}
FLAGS = ("data", *NETWORKS)  # their paths are no part of a run's identity


def changed(job: Job, run: Run) -> list[str]:
    """The inputs that the run recorded, and whose content is now another."""
    given = [name for name in FLAGS if job.settings.get(name) and run.config.get(f"{name}_sha1")]
    names = [f"--{name}" for name in given if _present(job, name) not in (None, run.config[f"{name}_sha1"])]
    if str(run.config.get("overlay")).startswith(("folder", "Places365")) and run.origin("overlay"):
        folder = job.settings.get("overlay_dir") or find_set("places365")
        if folder and run.origin("overlay") not in (UNKNOWN, _pictures(str(folder))):
            names.append("overlay pictures")
    return names


def forget() -> None:
    for remembered in _network, _callable, _pictures:
        remembered.cache_clear()


def _present(job: Job, name: str) -> str | None:
    settings = job.settings
    if name == "data":
        return settings.get("data_sha1")
    if name == "expert" and experts.is_importable(settings[name]):
        return _callable(settings[name], settings["env"])
    return _network(settings[name], NETWORKS[name])


@functools.cache
def _network(given: str, file: str) -> str:
    return origins.file_hash(find_program(given, file))


@functools.cache
def _callable(name: str, task: str) -> str:
    with make_env(task, pixels=False) as env:
        state = env.reset()[0]["state"]
    return experts.fingerprint(name, len(state))


@functools.cache
def _pictures(folder: str) -> str:
    return fingerprint(list_files(folder, PICTURE_SUFFIXES, "Give --overlay-dir a folder of pictures."))
