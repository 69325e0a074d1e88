"""``scale``, ``adapt``, ``budget``, ``resume`` and ``stop``: steer another process's cluster."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import click

from jobqueue_core import connect
from jobqueue_core.detached import place_of, stop_through_files

_pool_flag = click.option(
    "--pool",
    multiple=True,
    help="For this pool. Repeat it to give several one target, in order of preference.",
)
_COUNT = click.IntRange(0)
_UNITS = {"jobs": _COUNT, "cores": _COUNT, "memory": click.STRING}


def _amount_flags(prefix: str, words: str) -> Callable[[Any], Any]:
    def add(command: Any) -> Any:
        for unit, kind in reversed(_UNITS.items()):
            flag = click.option(f"--{prefix}{unit}", type=kind, help=f"{words}, in {unit}.")
            command = flag(command)
        return command

    return add


@click.command()
@click.argument("name")
@click.argument("workers", type=_COUNT, required=False)
@_amount_flags("", "The size")
@_pool_flag
def scale(name: str, workers: int | None, pool: tuple[str, ...], **amounts: Any) -> None:
    """Set the size of a running cluster."""
    if workers is None and all(amount is None for amount in amounts.values()):
        raise click.UsageError("Give a number of WORKERS, or --jobs, --cores or --memory.")
    with contextlib.closing(connect(name)) as cluster:
        cluster.scale(workers, pool=pool or None, **amounts)
        click.echo(f"{cluster.name} is scaled.")


@click.command()
@click.argument("name")
@click.option("--minimum", type=_COUNT, help="The least, in workers.")
@_amount_flags("minimum-", "The least")
@click.option("--maximum", type=_COUNT, help="The most, in workers.")
@_amount_flags("maximum-", "The most")
@_pool_flag
def adapt(name: str, pool: tuple[str, ...], **bounds: Any) -> None:
    """Let a running cluster scale with its load. Earlier bounds hold unless given again."""
    with contextlib.closing(connect(name)) as cluster:
        adapting = cluster.adapt(pool=pool or None, **bounds)
        click.echo(f"{cluster.name} adapts from {adapting.minimum} to {adapting.maximum} workers.")


@click.command()
@click.argument("name")
def stop(name: str) -> None:
    """End a cluster, with its jobs, and discard what it has saved."""
    # A detached one is stopped through its files, so it need not answer or have started.
    if not stop_through_files(place_of(name)):
        connect(name).shutdown()
    click.echo(f"{name} has ended.")


@click.command()
@click.argument("name")
@click.argument("core_hours", type=click.FloatRange(0, 1e15, min_open=True))
def budget(name: str, core_hours: float) -> None:
    """Set max_core_hours. Work that had stopped for it goes on."""
    if math.isnan(core_hours):
        raise click.UsageError("CORE_HOURS must be a number.")
    if not place_of(name).set_budget(core_hours):
        with contextlib.closing(connect(name)) as cluster:
            cluster.max_core_hours = core_hours
    click.echo(f"{name} may use {core_hours:.12g} core-hours in all.")


@click.command()
@click.argument("name")
def resume(name: str) -> None:
    """Let a campaign that rests go on."""
    connect(name).close()
    click.echo(f"{name} is running.")
