"""Where values come from: keywords, and the Dask config with the files behind it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
import yaml

from jobqueue_core.errors import ConfigError, suggest


@dataclass(frozen=True)
class Given:
    value: Any
    origin: str


Layer = Mapping[str, Given]


def layer(values: Mapping[str, Any], origin: str) -> dict[str, Given]:
    return {name: Given(value, origin) for name, value in values.items()}


def config_layer(*path: str, required: bool = False) -> dict[str, Given]:
    """The values under ``jobqueue.<path>``, by option name."""
    values, section = dask.config.get("jobqueue", None) or {}, ".".join(path)
    # Importing dask-jobqueue fills these sections with its defaults, which are nobody's choice.
    presets = dask.config.merge(*(d for d in dask.config.defaults if "jobqueue" in d)).get(
        "jobqueue"
    )
    for name in path:
        inner = {_plain(key): value for key, value in _mapping(values, section).items()}
        if required and _plain(name) not in inner:
            hint = suggest(name, inner)
            raise ConfigError(f"The Dask config has no jobqueue.{section}.{hint}")
        values, presets = inner.get(_plain(name)) or {}, (presets or {}).get(name)
    presets = {_plain(key): value for key, value in (presets or {}).items()}
    typed = list(_as_typed(*map(_plain, path))) if _mapping(values, section) else []
    found = {}
    for spelling, value in values.items():
        name = _plain(spelling)
        given = untraced = Given(value, f"jobqueue.{section}.{spelling} in the Dask config")
        for typed_name, loaded, text, origin in typed:
            if typed_name == name and loaded == value:
                # YAML makes 43200 of 12:00:00, and 83 of the project 0123.
                keep_text = text is not None and isinstance(value, int | float)
                given = Given(text if keep_text else value, origin)
        if name not in presets or presets[name] != value or given is not untraced:
            found[name] = given
    return found


def warn_of_strays(sections: Sequence[str]) -> None:
    """What was surely meant for one of these sections, but would never be read."""
    for key, value in (dask.config.get("jobqueue", None) or {}).items():
        if key in sections or key == "default" or value is None:
            continue
        if not isinstance(value, Mapping):
            advice = f"Indent it under a scheduler, as jobqueue.{sections[-1]}.{key}."
        elif str(key).lower() in sections:
            advice = f"Spell it {str(key).lower()}."
        else:
            continue
        warnings.warn(f"Ignoring jobqueue.{key} in the Dask config. {advice}", stacklevel=2)


def _mapping(values: object, section: str) -> Mapping[Any, Any]:
    if not isinstance(values, Mapping):
        raise ConfigError(f"jobqueue.{section} in the Dask config must be a mapping of options.")
    return values


def _plain(key: object) -> str:
    return str(key).replace("-", "_")


def _as_typed(*keys: str) -> Iterator[tuple[str, Any, str | None, str]]:
    """Name, loaded value, typed text and origin of each entry, in Dask's order of precedence."""
    for path in _config_files():
        try:
            loader = yaml.SafeLoader(path.read_bytes())
            for name, node in _entries(loader, loader.get_single_node(), "jobqueue", *keys):
                text = node.value if isinstance(node, yaml.ScalarNode) else None
                yield name, loader.construct_object(node, deep=True), text, str(path)
        except (OSError, yaml.YAMLError):
            continue  # Dask has already skipped or reported it.
    prefix = f"DASK_JOBQUEUE__{'__'.join(keys).upper()}__"
    for variable, text in os.environ.items():
        if variable.upper().startswith(prefix):
            name = variable[len(prefix) :].lower()
            yield name, dask.config.collect_env({"DASK_X": text})["x"], text, f"${variable}"


def _entries(
    loader: yaml.SafeLoader, node: yaml.Node | None, *keys: str
) -> Iterator[tuple[str, yaml.Node]]:
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)  # Follows "<<: *anchor".
        for key, value in node.value:
            if not keys:
                yield _plain(key.value), value
            elif _plain(key.value) == keys[0]:
                yield from _entries(loader, value, *keys[1:])


def _config_files() -> Iterator[Path]:
    # DASK_CONFIG may have been set since Dask was imported.
    for place in map(Path, filter(None, [*dask.config.paths, os.environ.get("DASK_CONFIG")])):
        if os.path.isdir(place) and os.access(place, os.R_OK):
            names = sorted(place.iterdir())
            yield from (p for p in names if p.suffix.lower() in (".yaml", ".yml", ".json"))
        elif os.path.isfile(place):
            yield place
