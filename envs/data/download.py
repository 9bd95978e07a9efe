"""Fetches a data set into $FOVEA_DATA. Nothing else in fovea touches the network.

All work happens in a hidden staging folder, which a later attempt continues from. A data set appears under its own
name only when it is whole.
"""

import http.client
import os
import shutil
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from envs import files
from envs.data.fingerprints import HASHES, git_hash, read_hashes
from envs.data.locations import data_root, expand, find_copies, find_set
from envs.errors import UserError

DMCGB = "nicklashansen/dmcontrol-generalization-benchmark"
RETRY_SECONDS = (1, 3, 10, 30)


@dataclass(frozen=True)
class Source:
    folder: str  # under the data root
    url: str
    terms: str
    top: str = ""  # the archive's top folder


SOURCES = {
    "dmcgb": Source(
        "dmcgb",
        f"https://raw.githubusercontent.com/{DMCGB}/ff9c0aa8d47685ed972414c67f1b7225e37ff85e/src/env/data",
        f"https://github.com/{DMCGB} (the hard clips come from RealEstate10K)",
    ),
    "places365": Source(
        "places365",
        "http://data.csail.mit.edu/places/places365/places365standard_easyformat.tar",
        "http://places2.csail.mit.edu",
        top="places365_standard",
    ),
    "davis": Source(
        "DAVIS",
        "https://data.vision.ee.ethz.ch/csergi/share/davis/DAVIS-2017-trainval-480p.zip",
        "https://davischallenge.org",
        top="DAVIS",
    ),
}


def download(name: str, url: str | None = None) -> Path:
    """Downloads a data set and returns its folder. `url` is a mirror, or the path of a copy on this machine."""
    source = SOURCES[name]
    root = data_root(must_exist=False)
    url = _as_url(url or source.url)
    print(f"{name} is not part of fovea and has its own terms. Read them before you use it: {source.terms}")
    root.mkdir(parents=True, exist_ok=True)
    staging = root / f".{name}.partial"
    with FileLock(root / f".{name}.lock"):
        target = _target(source.folder, root)
        staging.mkdir(exist_ok=True)
        if name == "dmcgb":
            _download_files(url, staging, target)
        elif not (target.is_dir() and any(target.iterdir())):
            if target.is_symlink() or target.is_file():  # the unpacked folder could not take its place
                raise UserError(f"{target} is in the way. Remove it. To download to another disk, set FOVEA_DATA.")
            fetch(url, staging / "archive", progress=True)
            _unpack(staging / "archive", staging / "unpacked", source.top).replace(target)
        shutil.rmtree(staging)
    print(f"{name} is in {target}")
    return target


def _as_url(url: str) -> str:
    if "://" in url or url.startswith("file:"):
        return url
    if not expand(url).exists():
        raise UserError(f"--url {url} is neither an address that starts with https:// nor a path that exists.")
    return expand(url).absolute().as_uri()


def _target(folder: str, root: Path) -> Path:
    """Where a set is or will be. A copy under another name is the user's own, and is never written to."""
    if os.path.lexists(root / folder):
        return find_set(folder) or root / folder
    copies = find_copies(folder, root)
    if len(copies) == 1 and any(copies[0].iterdir()) and not (folder == "dmcgb" and _missing_files(copies[0])):
        return copies[0]
    return root / folder


def _missing_files(folder: Path) -> dict[str, str]:
    """The hashes of DMC-GB's files that are absent or damaged in `folder`, by path."""
    return {path: digest for path, digest in read_hashes(HASHES).items() if git_hash(folder / path) != digest}


def _download_files(url: str, staging: Path, target: Path) -> None:
    """DMC-GB's files, one by one. Those already in place are checked and kept."""
    wanted = _missing_files(target)
    for path in tqdm(wanted, "dmcgb", unit="file"):
        for _ in range(2):  # a second try, from scratch, if the first arrives damaged
            fetch(f"{url}/{path}", staging / path)
            if git_hash(staging / path) == wanted[path]:
                break
            (staging / path).unlink()
        else:
            raise UserError(f"{url}/{path} does not match its known hash. Try again later, or give another --url.")
    for path in wanted:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(target / path, (staging / path).read_bytes())  # the target may be a link to another disk


def fetch(url: str, path: Path, progress: bool = False) -> None:
    """Makes `path` a whole copy of `url`. After a failure it waits, then continues from the bytes it has."""
    partial = path.with_name(path.name + ".part")
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = 0
    while not path.exists():
        have = _size(partial)
        try:
            _append(url, partial, progress)
            partial.replace(path)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            status = getattr(error, "code", 500)
            if status == 416:  # what we have is no prefix of the server's file
                partial.unlink(missing_ok=True)
            if failures == len(RETRY_SECONDS) or (status < 500 and status not in (408, 416, 429)):
                raise UserError(
                    f"Could not fetch {url} ({error}). Run this again to continue, or give --url."
                ) from error
            time.sleep(RETRY_SECONDS[failures])
            failures = 0 if _size(partial) > have + 2**20 else failures + 1  # a long download may break many times


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _append(url: str, partial: Path, progress: bool) -> None:
    have = _size(partial)
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(request, timeout=60) as response:
        have = have if response.status == 206 else 0  # the server may start over
        total = have + int(response.headers.get("Content-Length", 0))
        if (needed := 2 * total - have) > shutil.disk_usage(partial.parent).free:  # the archive and its contents
            raise UserError(f"This needs {needed / 1e9:.1f} GB free. Make room, or set FOVEA_DATA to a larger disk.")
        bar = tqdm(total=total or None, initial=have, unit="B", unit_scale=True, disable=not progress)
        with bar, partial.open("ab" if have else "wb") as file:
            while block := response.read(2**16):
                bar.update(file.write(block))
    if _size(partial) < total:
        raise ConnectionError("the connection closed early")


def _unpack(archive: Path, folder: Path, top: str) -> Path:
    """Writes an archive's plain files under `folder`. One with links, devices or paths that lead out is refused."""

    def place(name: str, plain: bool) -> Path:
        if not plain or Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"unsafe entry {name}")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    shutil.rmtree(folder, ignore_errors=True)
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                for entry in tqdm(zipped.infolist(), "unpacking", unit="file"):
                    if not entry.is_dir():
                        place(entry.filename, True).write_bytes(zipped.read(entry))
        else:
            with tarfile.open(archive) as tar:
                for member in tqdm(tar, "unpacking", unit="file"):
                    if not member.isdir():
                        place(member.name, member.isfile()).write_bytes(tar.extractfile(member).read())  # type: ignore[union-attr]
        if not (folder / top).is_dir():
            raise ValueError(f"it has no {top} folder")
    except (ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        archive.rename(archive.with_name("refused"))  # kept for a look, and out of the next attempt's way
        shutil.rmtree(folder, ignore_errors=True)
        reason = str(error).splitlines()[0]
        raise UserError(f"The archive was refused: {reason}. Run this again, or give another --url.") from error
    return folder / top
