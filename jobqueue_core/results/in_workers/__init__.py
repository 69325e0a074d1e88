"""The workers' side of the store. These modules are sent as one text, and need only Dask."""

import re
from pathlib import Path

# Each may use the names of those before it.
_MODULES = ("records", "writing", "shuffling", "scattering", "plugin")


def source(**settings: object) -> str:
    """Python code that defines ``StorePlugin``, with these settings for it."""
    texts = [Path(__file__).with_name(f"{name}.py").read_text() for name in _MODULES]
    code = re.sub(r"(?m)^from jobqueue_core\S* import (?:\([^)]*\)|.*)", "", "\n".join(texts))
    return f"{code}\nStorePlugin.settings = {settings!r}\n"
