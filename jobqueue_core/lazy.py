"""Lets a package export names without importing their modules until they are used.

Importing distributed takes most of a second. Plugins, the watchdog and the quick commands have no
need of it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def on_first_use(package: str, **modules: str) -> Callable[[str], Any]:
    """A module ``__getattr__`` that takes each name from the given module of that package."""

    def attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return attribute
