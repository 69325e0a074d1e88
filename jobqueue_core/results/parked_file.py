"""One private file of parked results, with a checksum that tells whether it is still whole."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Generator
from pathlib import Path


class TornFileError(OSError):
    """The file no longer holds what was written to it."""


class ParkedFile:
    """Written once, piece by piece. Every method blocks."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self._checksum = 0

    def append(self, piece: bytes | bytearray) -> None:
        # It is closed each time, since a network file system may report a full disk only then.
        with open(self.path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(piece)
        self._checksum = zlib.crc32(piece, self._checksum)

    def pieces(self, most_bytes: int) -> Generator[bytes]:
        """The last piece is given only if the whole file is right, so no wrong one is completed."""
        checksum, left = 0, self.size
        with self.path.open("rb") as file:
            while left:
                piece = file.read(min(left, most_bytes))
                checksum, left = zlib.crc32(piece, checksum), left - len(piece)
                if not piece or (not left and checksum != self._checksum):
                    raise TornFileError(f"{self.path} has been damaged")
                yield piece

    def read(self) -> bytes:
        return b"".join(self.pieces(self.size))

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
