"""A worker's reply to ``get_data``, moved between a connection and a file in small pieces.

The file holds the reply byte for byte as Dask's TCP and TLS connections carry it, so a result of
any size passes through this process without being unpickled or held in memory. Such a message is:

* 8 bytes that tell the reader how to lay out its buffers;
* 8 bytes for the number of frames, and 8 for the length of each;
* the frames.
"""

# Dask's protocol has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from distributed.comm.core import Comm, CommClosedError
from tornado.iostream import IOStream

# Encrypting this much holds the event loop for some milliseconds.
PIECE_BYTES = 4 * 2**20
_NUMBER = struct.Struct("Q")


async def read_start(comm: Comm) -> tuple[bytes, int]:
    """The bytes before the first frame of the next message, and how many follow."""
    with _stream_of(comm) as stream:
        start = await stream.read_bytes(2 * _NUMBER.size)
        (frames,) = _NUMBER.unpack_from(start, _NUMBER.size)
        lengths = await stream.read_bytes(frames * _NUMBER.size)
    return start + lengths, sum(length for (length,) in _NUMBER.iter_unpack(lengths))


async def read_pieces(comm: Comm, size: int) -> AsyncIterator[bytearray]:
    for done in range(0, size, PIECE_BYTES):
        piece = bytearray(min(PIECE_BYTES, size - done))
        with _stream_of(comm) as stream:
            await stream.read_into(piece)
        yield piece


async def write_piece(comm: Comm, piece: bytes) -> None:
    """Returns once it has been sent."""
    with _stream_of(comm) as stream:
        await stream.write(piece)


def decode(message: bytes) -> dict[str, Any]:
    """The reply, with each result still serialized."""
    from distributed.protocol.core import loads
    from distributed.protocol.utils import unpack_frames

    frames = unpack_frames(memoryview(message)[_NUMBER.size :])
    reply: dict[str, Any] = loads(frames, deserialize=False)
    return reply


def is_sound(header: dict[str, Any]) -> bool:
    """For a result that cannot be pickled, a worker sends the error in its place."""
    return header.get("serializer") != "error" and all(map(is_sound, header.get("sub-headers", ())))


@contextmanager
def _stream_of(comm: Any) -> Iterator[IOStream]:
    """It turns a broken connection into Dask's error, so that it is not taken for the disk's."""
    if comm.stream is None:
        raise CommClosedError
    try:
        yield comm.stream
    except OSError as error:
        raise CommClosedError(str(error)) from error
