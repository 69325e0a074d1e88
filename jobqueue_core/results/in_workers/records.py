"""Values as records in the store's files.

A record is a value's frames, as Dask would send them, and then a keyed hash of them and of a label
that says which value it is. So a record that is torn, misplaced or written by somebody else is
never unpickled. One can be read without its neighbours.
"""

# Dask's protocol has no annotations.
# mypy: allow-untyped-calls

import asyncio
import errno
import hmac
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Parts = Sequence[bytes | memoryview]
_Value = TypeVar("_Value")

SEAL_BYTES = 32
# Its file system may only be unmounted for a moment.
FOLDER_IS_AWAY = errno.ENODEV
# From this size on, it pays to hash a record while it is being written.
_LARGE = 2**22
# Seconds between the attempts to read, and for all of them, beside a second for each megabyte.
_BETWEEN_READS, _PATIENCE = 1, 120
# Seconds that each further read gets, once one has waited for all of that in vain.
_IN_AN_OUTAGE = 0.5
_WRITE_ATTEMPTS, _MAY_PASS = 4, (errno.ESTALE, errno.EIO, errno.EMFILE, errno.ENFILE, errno.EAGAIN)


class DamagedError(OSError):
    """The file no longer holds what was written to it."""

    def __init__(self) -> None:
        super().__init__(errno.EBADMSG, "it has been damaged")


def why_of(error: OSError) -> tuple[int, str]:
    """In a form that can be sent. ``OSError(*why)`` makes an error of it again."""
    return error.errno or 0, error.strerror or str(error)


def is_final(error: OSError) -> bool:
    """Whether another attempt to read would be in vain."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EBADMSG)


def no_answer() -> OSError:
    return OSError(errno.ETIMEDOUT, "its file system does not answer")


def patience(size: int) -> float:
    return _PATIENCE + size / 1e6


class Patience:
    """For the reads of one process. An outage is waited for once, and not once for each of them."""

    def __init__(self) -> None:
        self._gave_up_at = 0.0

    async def read(self, read: Callable[[], Awaitable[_Value]], size: int) -> _Value:
        """Raises only if the answer is final, or if there has been none for minutes."""
        trouble = no_answer()

        async def again_and_again() -> _Value:
            nonlocal trouble
            while True:
                try:
                    return await read()
                except OSError as error:
                    if is_final(error):
                        raise
                    trouble = error
                await asyncio.sleep(_BETWEEN_READS)

        is_known = time.time() - self._gave_up_at < _BETWEEN_READS
        try:
            seconds = _IN_AN_OUTAGE + size / 1e7 if is_known else patience(size)
            return await asyncio.wait_for(again_and_again(), seconds)
        except asyncio.TimeoutError:
            self._gave_up_at = time.time()
            raise trouble from None


def packed(value: object) -> Parts:
    """Large buffers are not copied. Raises if it cannot be pickled."""
    from distributed.protocol.core import dumps
    from distributed.protocol.serialize import to_serialize
    from distributed.protocol.utils import pack_frames_prelude
    from distributed.utils import ensure_memoryview

    frames = dumps([to_serialize(value)], on_error="raise", context={"compression": None})
    return [pack_frames_prelude(frames), *map(ensure_memoryview, frames)]


def unpacked(payload: memoryview, *, deserialize: bool = True) -> Any:
    from distributed.protocol.core import loads
    from distributed.protocol.utils import unpack_frames

    return loads(unpack_frames(payload), deserialize=deserialize)[0]


def size_of(payload: Parts) -> int:
    """Of its record."""
    return sum(map(len, payload)) + SEAL_BYTES


class Files:
    """The store's folder. Every method blocks."""

    def __init__(self, folder: str, secret: bytes) -> None:
        self.folder, self.secret = folder, secret

    def write(self, name: str, offset: int, parts: Iterable[bytes | memoryview]) -> None:
        descriptor = os.open(f"{self.folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.seek(offset)
            file.writelines(parts)
            file.flush()
            os.fsync(descriptor)  # Or it would fail with the node, and a quota might not show.

    def read(self, name: str, offset: int, size: int) -> bytearray:
        try:
            with open(f"{self.folder}/{name}", "rb") as file:
                file.seek(offset)
                if file.readinto(data := bytearray(size)) < size:
                    raise DamagedError
        except FileNotFoundError:
            if os.path.isdir(self.folder):
                raise
            raise OSError(FOLDER_IS_AWAY, "the whole folder is missing") from None
        return data

    def write_records(
        self, name: str, offset: int, records: Sequence[tuple[str, Parts]], head: bytes = b""
    ) -> None:
        """Each is a label and a payload."""

        def parts(hashing: ThreadPoolExecutor) -> Iterable[bytes | memoryview]:
            yield head
            for label, payload in records:
                is_large = size_of(payload) >= _LARGE
                seal = hashing.submit(self._seal, label, payload) if is_large else None
                yield from payload
                yield seal.result() if seal else self._seal(label, payload)

        for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
            try:
                with ThreadPoolExecutor(1) as hashing:
                    return self.write(name, offset, parts(hashing))
            except OSError as error:
                if not attempts_left or error.errno not in _MAY_PASS:
                    raise
            time.sleep(_BETWEEN_READS)

    def read_record(self, name: str, offset: int, size: int, label: str) -> memoryview:
        record = memoryview(self.read(name, offset, size))
        payload = record[:-SEAL_BYTES]
        if not hmac.compare_digest(record[-SEAL_BYTES:], self._seal(label, [payload])):
            raise DamagedError
        return payload

    def read_result(self, name: str, offset: int, size: int) -> memoryview:
        return self.read_record(name, offset, size, result_label(name, offset))

    def _seal(self, label: str, payload: Parts) -> bytes:
        seal = hmac.new(self.secret, f"{label}\n".encode(), "sha256")
        for part in payload:
            seal.update(part)
        return seal.digest()


def result_label(name: str, offset: int) -> str:
    return f"{name} at {offset}"
