"""Tells whether a call asks for the cluster that already runs under its name."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.errors import ConfigError
from jobqueue_core.options.fields import Gpus
from jobqueue_core.options.sources import Layer

# They say how the cluster is reached, which may differ from one caller to the next.
_NOT_COMPARED = ("name", "detach", "submit_host")
UNSET = "unset"


def as_text(options: UserOptions) -> dict[str, str]:
    """Every option once it is checked, so that ``"1GiB"`` and ``2**30`` are the same."""
    settings = options.schema.resolve(options.layers(), {})
    pools = {str(name): options.layers(str(name))[-1] for name in settings.cluster.pools}
    values = _checked(options, settings.origins)
    values |= {"scheduler": options.scheduler, "plugins": options.passed_plugins}
    values["pools"] = {name: _checked(options, own) for name, own in pools.items()}
    if (own := options.scheduler_job_layer()) is not None:
        values["scheduler_job"] = _checked(options, own)
    return {name: _text(value) for name, value in values.items()}


def differences(running: Mapping[str, str], asked: Mapping[str, str]) -> list[str]:
    """An option that only one of two releases has is no difference."""
    return [option for option in asked if running.get(option, asked[option]) != asked[option]]


def refuse_differences(name: str, running: Mapping[str, str], asked: Mapping[str, str]) -> None:
    differing = differences(running, asked)
    if "scheduler" in differing:  # Its defaults differ too, which is beside the point.
        differing = ["scheduler"]
    if differing:
        lines = [f"\n    {o} is {running[o]:.200}, not {asked[o]:.200}" for o in differing]
        raise ConfigError(
            f"The cluster {name!r} is running with other options:{''.join(lines)}\n"
            f"Attach to it as it is with connect({name!r}), end it with "
            "`jobqueue stop`, or give this one another name=."
        )


def _checked(options: UserOptions, values: Layer) -> dict[str, Any]:
    return {
        name: None if given.value == "" else options.schema.check(name, given)
        for name, given in values.items()
        if name not in _NOT_COMPARED
    }


def _text(value: object) -> str:
    """The same in every process. Of an object, that leaves only its class."""
    if value is None:
        return UNSET
    if isinstance(value, Gpus) and value.type:
        return f"{value.type}:{int(value)}"
    if isinstance(value, str | Path):
        return repr(str(value))
    if isinstance(value, int | float | timedelta | range):
        return str(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{k}: {_text(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    return str(getattr(value, "__name__", f"a {type(value).__name__}"))
