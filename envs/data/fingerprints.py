"""Data known by its content: short fingerprints of any files, and the hashes of DMC-GB's own."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

HASHES = Path(__file__).with_name("dmcgb_hashes.tsv")
SAMPLED_FILES = 512
SAMPLED_BLOCKS = 16
BLOCK_BYTES = 2**16


def fingerprint(files: Sequence[str | Path]) -> str:
    """Twelve hex digits that depend on the files' number, order and content, and not on their names or dates.

    It reads at most 512 files, evenly spaced in the list, and of each its size and at most 1 MiB in evenly spaced
    blocks. So it costs the same for Places365 as for 512 pictures, and misses an edit that falls between samples.
    """
    digest = hashlib.sha256(b"%d files" % len(files))
    for index in _evenly_spaced(len(files), SAMPLED_FILES):
        digest.update(_sample(files[index]))
    return digest.hexdigest()[:12]


def _evenly_spaced(total: int, most: int) -> list[int]:
    """All indices below `total`, or `most` of them that include the first and the last."""
    count = min(total, most)
    return (np.arange(count) * (total - 1) // max(count - 1, 1)).tolist()


def _sample(path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            blocks = [b"%d bytes" % size]
            for block in _evenly_spaced(size // BLOCK_BYTES + 1, SAMPLED_BLOCKS):
                file.seek(block * BLOCK_BYTES)
                blocks.append(file.read(BLOCK_BYTES))
    except OSError:  # whoever decodes the file reports it
        return b"unreadable"
    return b"".join(blocks)


def read_hashes(table: Path) -> dict[str, str]:
    """The git hash of each of DMC-GB's files, by its path in the benchmark's data folder."""
    return {path: digest for digest, path in map(str.split, table.read_text().splitlines()[1:])}


def git_hash(path: Path) -> str | None:
    if not path.is_file():
        return None
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def are_official(folder: Path, files: Sequence[str | Path]) -> bool:
    """Whether each file is, byte for byte, the one that DMC-GB has at that place in its data folder."""
    hashes = read_hashes(HASHES)
    names = [Path(file).relative_to(folder).as_posix() for file in files]
    return all(name in hashes and git_hash(folder / name) == hashes[name] for name in names)
