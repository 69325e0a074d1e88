"""The time that the fleets are told."""

import time

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """Like ``time.time()``, but it never jumps."""
    return _EPOCH + time.monotonic()
