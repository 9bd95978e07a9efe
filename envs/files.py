"""Reads and writes files, so that a kill, a full disk or a second process damages nothing."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from filelock import BaseFileLock, FileLock, Timeout

from envs.errors import UserError
from envs.stopping import OUT_OF_MEMORY

FORMAT = 2  # of every file that fovea writes; earlier ones can be read
DRAFT = f".{'[0-9a-f]' * 16}.tmp"  # matches what follows a file's name in the name of its draft


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write, which takes the place of `path` only once it is whole and on the disk.

    Each writer has a draft of its own, so of two that write one file, the later wins.
    """
    draft = path.with_name(f"{path.name[:40]}.{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                with contextlib.suppress(OSError):  # some file systems have no permissions
                    shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        cause = f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else ""
        fix = "If the disk is full, free some space and run again."
        raise UserError(f"Could not write {path}{cause}. {fix}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def writable(path: Path, *suffixes: str, flag: str = "--out") -> Path:
    """Makes the folder of a file that a flag names, so that one which may not be written is refused before the work.

    A link is followed, so that it stays a link when the file is replaced.
    """
    if suffixes and (path.is_dir() or path.suffix.lower() not in suffixes):
        raise UserError(f"Cannot write {path}. Give {flag} the name of a file that ends in {' or '.join(suffixes)}.")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise UserError(f"{path} is read-only, or not a plain file. Choose another {flag}.")
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write in {path.parent}. Choose another {flag}.")
    return path


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file when its reader fails, which each reader does in its own ways."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if OUT_OF_MEMORY.search(str(error)):  # the file is not at fault
            raise
        raise UserError(f"{path} is missing, damaged or not from fovea. Restore it, or train it anew.") from error


def check_format(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']} and this script reads {FORMAT}. Upgrade fovea.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps(content, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return check_format(path, json.loads(path.read_bytes()))


def read_description(path: Path) -> dict[str, Any]:
    """What fovea stored beside an exported network, without torch. Somebody else's export has nothing."""
    with reading(path), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("/fovea.json")]
        return check_format(path, json.loads(archive.read(names[0]))) if names else {}


def lock(folder: Path, wait: bool = False) -> BaseFileLock:
    """Makes a run's folder and holds it for this process, until the lock is released or the process ends."""
    held = FileLock(folder / ".lock", thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held.acquire(timeout=0)
        except Timeout:
            if not wait:
                raise
            print(f"Waiting for another process, which is using {folder}.", file=sys.stderr)
            held.acquire()
        # Only the lock's holder writes networks and replays, so these drafts are those of a killed process.
        for name in "*.pt", "*.pt2":
            for draft in folder.glob(name + DRAFT):
                draft.unlink()
        return held
    except Timeout:
        raise UserError(f"Another process is using {folder}. Wait for it, or choose another --run-dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}). Choose another --run-dir.") from error
