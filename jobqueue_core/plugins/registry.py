"""Finds installed scheduler plugins, and imports only those that are asked for."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass

from importlib_metadata import EntryPoint, entry_points

from jobqueue_core.errors import PluginError, suggest

GROUP = "jobqueue.schedulers"


@dataclass(frozen=True)
class Provider:
    """A plugin, and the words that name it in an error."""

    plugin: object
    label: str
    name: str | None = None
    """None for an object that was passed in."""


def installed() -> dict[str, list[EntryPoint]]:
    return _installed_in(tuple(map(_state_of, sys.path)))


def _state_of(folder: str) -> object:
    """It changes when a package is installed there or removed, as from a running notebook."""
    try:
        facts = os.stat(folder or ".")
    except (OSError, ValueError):
        return None
    return facts.st_ino, facts.st_mtime_ns, facts.st_nlink


@functools.lru_cache(maxsize=1)
def _installed_in(folders: tuple[object, ...]) -> dict[str, list[EntryPoint]]:
    """A search reads a file of every package, which is slow on a parallel file system."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=GROUP):
        found.setdefault(entry.name, []).append(entry)
    return dict(sorted(found.items()))


def load(name: str) -> Provider:
    known = installed()
    if name not in known:
        raise PluginError(
            f"No scheduler named {name!r} is installed."
            f"{suggest(name.lower(), known)} Installed: {', '.join(known) or 'none'}. "
            f"Install the plugin that provides it; by convention that is jobqueue-{name.lower()}."
        )
    entry, *rivals = known[name]
    if rivals:
        names = " and ".join(sorted(map(_distribution, known[name])))
        raise PluginError(f"The scheduler {name!r} is provided by {names}. Uninstall all but one.")
    label = f"The plugin {name!r} of {_distribution(entry)}"
    try:
        plugin = entry.load()
        return Provider(plugin() if isinstance(plugin, type) else plugin, label, name)
    except (Exception, SystemExit) as error:
        raise PluginError(f"{label} cannot be loaded: {type(error).__name__}: {error}") from error


def _distribution(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
