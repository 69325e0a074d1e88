"""A nanny plugin. It is sent as text, and runs where only Dask may be installed."""

import multiprocessing.util
import tempfile
from typing import Any

from distributed import NannyPlugin

_LONGEST_TMPDIR = 70


class ShortSocket(NannyPlugin):
    """The user's ``python`` may set a ``$TMPDIR`` that is too long for a fork server's socket."""

    def setup(self, nanny: Any) -> None:
        if len(own := tempfile.gettempdir()) > _LONGEST_TMPDIR:
            tempfile.tempdir = "/tmp"
            try:
                multiprocessing.util.get_temp_dir()  # Python keeps to it from here on.
            finally:
                tempfile.tempdir = own
