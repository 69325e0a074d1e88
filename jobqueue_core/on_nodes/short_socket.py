"""A nanny plugin. It is sent as text, and runs where only Dask may be installed."""

import multiprocessing.util
import os
import tempfile
from typing import Any

from distributed import NannyPlugin

# Bytes. The path of a Unix socket has at most 107, and Python adds 32 of its own.
_LONGEST_TMPDIR = 70


class ShortSocket(NannyPlugin):
    """Puts a fork server's socket in ``/tmp`` if the job's temporary folder has too long a path."""

    def setup(self, nanny: Any) -> None:
        if len(os.fsencode(own := tempfile.gettempdir())) > _LONGEST_TMPDIR:
            tempfile.tempdir = "/tmp"
            try:
                multiprocessing.util.get_temp_dir()  # Python keeps to it from here on.
            finally:
                tempfile.tempdir = own
