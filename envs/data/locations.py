"""Where data lies: the data root, the three data sets wherever they were unpacked in it, and a folder's files."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from envs.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz")


@dataclass(frozen=True)
class Layout:
    """How to know a data set that was unpacked or cloned by hand."""

    names: str  # a pattern for what its folders and archives are called
    signs: tuple[str, ...]  # the set's folder holds at least one of these
    inner: tuple[str, ...]  # where that folder lies inside a checkout or an unpacked archive


LAYOUTS = {
    "dmcgb": Layout(
        names=r"dmc[-_]?gb([-_]?data)?|dmcontrol[-_]generalization[-_]benchmark.*",
        signs=("video_hard", "video_easy", "color_hard.pt", "color_easy.pt"),
        inner=("src/env/data", "env/data", "data"),
    ),
    "places365": Layout(
        names=r".*places[-_ ]?365.*|data_(256|large)(_standard)?",
        signs=("train/airfield", "val/airfield", "a/airfield"),
        inner=("places365_standard",),
    ),
    "DAVIS": Layout(
        names=r"davis([-_ ]?(20)?17.*)?",
        signs=("JPEGImages/480p",),
        inner=("DAVIS",),
    ),
}


def expand(path: str | Path) -> Path:
    """With `~` as the home folder. `~nobody` stays as it is, to be refused like any other missing folder."""
    return Path(os.path.expanduser(path))


def printable(name: str) -> str:
    """A file's name as text that can be printed and stored, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def data_root(must_exist: bool = True) -> Path:
    """$FOVEA_DATA, or the user's cache folder."""
    if not os.environ.get("FOVEA_DATA"):
        root = expand(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fovea"
        refuse_broken_link(root)
        return root
    root = expand(os.environ["FOVEA_DATA"])
    refuse_broken_link(root)
    if not root.is_dir() and (must_exist or root.exists()):
        raise UserError(f"FOVEA_DATA={root} is not a folder. Correct it, or unset it to use the default.")
    if any(_holds(root, layout) for layout in LAYOUTS.values()) or (root / "JPEGImages").is_dir():
        raise UserError(f"FOVEA_DATA={root} is one data set. Set it to the folder above, which holds them all.")
    if whole := _enclosing_set(root):
        raise UserError(f"FOVEA_DATA={root} is part of a data set. Set it to {whole.parent}, which holds them all.")
    return root


def _enclosing_set(folder: Path) -> Path | None:
    """The data set that `folder` is a part of, as `video_hard` is of DMC-GB."""
    folder = folder.absolute()
    for layout in LAYOUTS.values():
        for sign in map(Path, layout.signs):
            if sign.parts[0] == folder.name and os.path.exists(folder.parent / sign):
                return folder.parent
    return None


def refuse_broken_link(path: Path) -> None:
    """Data behind a link to an unmounted disk is out of reach, not absent."""
    for link in (path, *path.parents):
        if os.path.islink(link) and not os.path.exists(link):
            target = os.readlink(link)
            raise UserError(f"{link} is a link to {target}, which is not there. Mount that disk, or remove the link.")


def find_set(name: str) -> Path | None:
    """The folder of one of LAYOUTS' data sets. None only if the data root shows no trace of it."""
    root, layout = data_root(), LAYOUTS[name]
    if os.path.lexists(root / name):
        refuse_broken_link(root / name)
        if name == "places365":  # all of it counts, at any depth
            return root / name
        return _inside(root / name, layout) or root / name

    copies = find_copies(name, root)
    if len(copies) > 1:
        raise UserError(f"Both {copies[0]} and {copies[1]} look like {name}. Link the one to use as {root / name}.")
    if copies:
        return copies[0]

    for entry in _entries(root):
        if _is_named(entry, layout):
            refuse_broken_link(entry)
            if os.path.isdir(entry):
                raise UserError(f"{entry} holds no {layout.signs[0]}. Link the data as {root / name}, or rename this.")
            if entry.suffix in ARCHIVE_SUFFIXES:
                raise UserError(f"{entry} is still packed. Unpack it there, or move it away to use generated data.")
    return None


def find_copies(name: str, root: Path) -> list[Path]:
    """The distinct folders in `root` that hold a data set, whatever they are called."""
    layout, copies = LAYOUTS[name], dict[Path, Path]()
    for entry in (root, *_entries(root)):
        folder = _inside(entry, layout)
        # Places365 comes in many layouts, and any will do for overlays, so its name is enough.
        if folder is None and name == "places365" and entry != root and _is_named(entry, layout):
            folder = entry if os.path.isdir(entry) else None
        if folder is not None:
            copies.setdefault(folder.resolve(), folder)
    return list(copies.values())


def _entries(root: Path) -> list[Path]:
    return sorted(root.glob("[!.]*"))


def _is_named(entry: Path, layout: Layout) -> bool:
    name = entry.name.partition(".")[0]
    return re.fullmatch(layout.names, name, re.IGNORECASE) is not None


def _holds(folder: Path, layout: Layout) -> bool:
    return any(os.path.lexists(folder / sign) for sign in layout.signs)


def _inside(folder: Path, layout: Layout) -> Path | None:
    for inner in ("", *layout.inner):
        if _holds(folder / inner, layout):
            return folder / inner
    return None


def list_files(folder: str | Path, suffixes: set[str], fix: str) -> list[str]:
    """The visible files of these kinds anywhere under `folder`, in natural order (clip2 before clip10).

    Runs' folders are left out: their films and panels are results, and show the test backgrounds.
    """
    folder = expand(folder)
    refuse_broken_link(folder)
    if not os.path.isdir(folder):
        raise UserError(f"{folder} is not a folder. {fix}")
    if is_run(folder):
        raise UserError(f"{folder} is a run's folder, whose films and pictures are not data. {fix}")

    def refuse_unreadable(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read ({error.strerror}). {fix}") from error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse_unreadable, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or is_run(Path(parent)):  # a link may lead back to a folder already seen
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted((name for name in folders if name[0] != "." and name != "lost+found"), key=_natural)
        for name in sorted((name for name in names if name[0] != "."), key=_natural):
            if name[name.rfind(".") :].lower() in suffixes:
                files.append(parent + os.sep + name)
            elif "." not in name:  # a broken link to a folder is listed as a file
                refuse_broken_link(Path(parent, name))
    if not files:
        raise UserError(f"{folder} holds no {'/'.join(sorted(suffixes))} file. {fix}")
    return files


def is_run(folder: Path) -> bool:
    """Other programs write files of these names too, so the content decides."""
    for name in "config.json", "results.json":
        try:
            stored = json.loads((folder / name).read_bytes())
        except (OSError, ValueError):
            continue
        if isinstance(stored, dict) and {"format", "algo"} <= stored.keys():
            return True
    return False


def _natural(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name), name
