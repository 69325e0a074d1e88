"""Keeps a Dask that has dropped a private name from costing more than one feature.

A module that uses private or undocumented names of Dask or tornado lists them in a `Feature`, and
imports them only where it uses them. Its subject asks `Features.has` once, as it is set up, and
leaves that part out if a name is missing.

A name is written ``module:attribute``. In place of a module, ``scheduler`` and ``cluster`` stand
for the live objects. A step of the path may be a key of a mapping.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from importlib_metadata import version


@dataclass(frozen=True)
class Feature:
    """Something that we can do only while Dask has certain names."""

    without_it: str
    """What the user loses."""
    names: Mapping[str, str]
    """Each name, and why we need it."""


class Features:
    """Tells which features work with the installed Dask, and warns of each that does not."""

    def __init__(self, warn: Callable[[str], None], **live_objects: object) -> None:
        self._warn, self._live_objects = warn, live_objects

    def has(self, feature: Feature) -> bool:
        missing = [name for name in feature.names if not self._exists(name)]
        if missing:
            self._warn(
                f"With distributed {version('distributed')}, {feature.without_it}: it lacks "
                f"{missing[0].replace(':', '.')}. Upgrade jobqueue-core, or use an older Dask."
            )
        return not missing

    def _exists(self, name: str) -> bool:
        root, _, path = name.partition(":")
        try:
            found: Any = self._live_objects.get(root) or importlib.import_module(root)
            for step in path.split("."):
                found = found[step] if isinstance(found, Mapping) else getattr(found, step)
        except (ImportError, AttributeError, KeyError):
            return False
        return True
