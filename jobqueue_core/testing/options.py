"""Tests that each option reaches the scheduler in full, for `Conformance` and `LiveSuite`."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import pytest

from jobqueue_core import Command, CommandError, ConfigError, PluginError
from jobqueue_core.testing import amounts
from jobqueue_core.testing.bench import Bench

_MIB, _GIB, _MINUTE, _HOUR = 2**20, 2**30, 60, 3600
# From small to huge, so that a cap shows. They are not round, so that rounding down does too.
_AMOUNTS: dict[str, tuple[float, ...]] = {
    "cores": (1, 2, 3, 13, 47, 251, 10007),
    "memory": tuple(n * _MIB for n in (1500, 3100, 11_300, 47_000, 251_000, 7_001_000, 70_001_000)),
    "walltime": (650, 23 * _MINUTE, 47 * _MINUTE, *(n * _HOUR for n in (7, 23, 47, 167, 2203))),
    "gpus": (0, 1, 2, 3, 7, 67),
    "nodes": (1, 2, 3, 13, 1009),
}
_NAMES = dict.fromkeys(("queue", "account", "project"), ("alpha", "beta_with_a_rather_long_name"))
# How far a plugin may round up, as to whole nodes or hours.
_SLACK = {"cores": 256, "memory": 256 * _GIB, "walltime": _HOUR, "gpus": 8, "nodes": 8}
# These would follow the option, or it would be divided among them.
_HELD_STILL = {"gpus": {"cores": 4, "processes": 1}, "memory": {"cores": 1}, "nodes": {"cores": 1}}
_ADVICE = {
    "cores": "Ask for job.cores on each node.",
    "memory": "job.memory is in bytes: see memory_mib.",
    "walltime": "Check its unit: job.walltime_minutes, walltime_clock, walltime.total_seconds().",
    "gpus": "Ask for job.gpus on each node.",
    "nodes": "Ask for job.nodes.",
}


class OptionTests:
    """An option must be asked for in full, or be refused. A warning excuses nothing."""

    scheduler: ClassVar[str]
    """The installed plugin's name."""
    options: ClassVar[Mapping[str, Any]] = {}
    """What every job needs here, such as a queue and an account."""
    cannot_ask_for: ClassVar[Collection[str]] = ()
    """Options that the scheduler has no way to take, and that only bind the workers.

    Such are `memory` on Flux, and `cores` where a job always gets whole nodes.
    """

    def test_the_options_of_this_class_make_a_job(self) -> None:
        if self._missing_option:
            pytest.fail(self._missing_option, pytrace=False)

    @pytest.mark.parametrize("option", [*_AMOUNTS, *_NAMES])
    def test_an_option_is_asked_for_in_full_or_refused(self, option: str) -> None:
        if self._cannot_ask_for(option):
            pytest.skip(f"the scheduler cannot ask for {option}")
        benches = self._benches_for(option)
        sent = {value: " ".join(self._submission(bench)) for value, bench in benches.items()}
        otherwise = (
            "or refuse it with a ConfigError. If the scheduler has no such thing, set "
            f"cannot_ask_for = [{option!r}] in this class."
        )
        if option in _NAMES:
            is_dropped = any(name not in text.lower() for name, text in sent.items())
        else:
            is_dropped = len(sent) > 1 and len(set(sent.values())) == 1
        if is_dropped:
            self._fail_if_the_header_is_dropped()
            pytest.fail(
                f"{option}= is not in what is submitted. Ask for job.{option} in build_header or "
                f"submit_command, {otherwise}"
            )
        if option in _AMOUNTS and len(sent) > 1:
            for value, found in _wrong_amounts(option, sent, benches).items():
                pytest.fail(
                    f"{option}={_as_option(option, value)!r} is asked for as "
                    f"{' or '.join(found) or 'no more than a smaller request'}. {_ADVICE[option]} "
                    f"Round up and never down. Ask for all of it, {otherwise}"
                )

    def _new_bench(self, options: Mapping[str, Any]) -> Bench:
        raise NotImplementedError

    @functools.cached_property
    def _missing_option(self) -> str:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self._new_bench(self.options)
            except ConfigError as error:
                return f"Give this class what a job needs, as options = {{'account': 'a'}}. {error}"
        return ""

    def _bench(self, **options: Any) -> Bench:
        """A `ConfigError` is then about these options, and not about one that is missing."""
        if self._missing_option:
            pytest.skip(self._missing_option)
        if options.keys() & {"account", "project"}:  # Many schedulers take only one of the two.
            options = {"account": None, "project": None, **options}
        return self._new_bench({**self.options, **options})

    def _submit_commands(self, bench: Bench, jobs: int = 1) -> list[Command]:
        try:
            return bench._commands_to_submit(jobs)
        except (CommandError, PluginError) as error:
            if not bench.commands:
                raise
            pytest.skip(f"add the answer to `{bench.commands[-1]}` to Samples.site. {error}")

    def _submission(self, bench: Bench) -> list[str]:
        """Every word that the scheduler gets, but for the body of the script."""
        script = bench._script_file.split("\n")
        told = [line for line in bench.header if line in script]
        for command in self._submit_commands(bench):
            told += map(str, [*command.argv, command.stdin, *command.env.values()])
        # A request may carry the script, in any quoting. Its body has the workers' own numbers.
        return re.sub(r"(?s)jq_index=.*jq_status\W", "", " ".join(told)).split()

    def _cannot_ask_for(self, option: str) -> bool:
        is_local = self._bench()._template.plugins.providers[0].name == "local"
        return is_local or option in self.cannot_ask_for

    def _benches_for(self, option: str) -> dict[Any, Bench]:
        """One for each value that is not refused."""
        values: Sequence[Any] = _AMOUNTS.get(option) or _NAMES[option]
        benches = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for value in values:
                options = {**_HELD_STILL.get(option, {}), option: _as_option(option, value)}
                with contextlib.suppress(ConfigError):
                    benches[value] = self._bench(**options)
        return benches

    def _fail_if_the_header_is_dropped(self) -> None:
        syntax = self._bench()._template.syntax
        if not syntax or syntax.prefix:
            return  # The core writes it into the script.
        with contextlib.suppress(ConfigError):
            bench = self._bench(job_extra_directives=["--comment=mine"])
            assert "mine" in " ".join(self._submission(bench)), (
                "With Syntax(prefix=''), the script has no directives. submit_command must take "
                "header, and pass its lines on."
            )


def _as_option(option: str, value: Any) -> Any:
    if option == "memory":
        return f"{value // _MIB}MiB"
    return f"{value}s" if option == "walltime" else value


def _wrong_amounts(
    option: str, sent: Mapping[float, str], benches: Mapping[float, Bench]
) -> dict[float, list[str]]:
    """The values that are not asked for in full, each with the amounts that stand in its place."""
    readers: list[amounts.Reader] = [float]
    if option == "memory":
        found = amounts.distinctive(sent, amounts.SIZES)
        readers = [functools.partial(amounts.read_size, unit) for unit in "mgkb"]
    elif option == "walltime":
        found, readers = _walltimes(sent, benches)
    else:
        found = amounts.distinctive(sent, amounts.COUNTS)
        # One core or node may go without saying, and a flag for one GPU needs no number.
        if option != "gpus" or sent.get(1) != sent.get(0):
            found.pop(1, None)
        found.pop(0, None)
    return {value: found[value] for value in amounts.unmet(found, readers, _SLACK[option])}


def _walltimes(
    sent: Mapping[float, str], benches: Mapping[float, Bench]
) -> tuple[dict[float, list[str]], list[amounts.Reader]]:
    found = amounts.distinctive(sent, amounts.TIMES)
    syntax = next(iter(benches.values()))._template.syntax
    if syntax and "walltime" in syntax.settings:  # The core can read the directive itself.
        limits = {value: (benches[value].walltime or timedelta()).total_seconds() for value in sent}
        found = {value: [f"{limits[value]:.0f}s"] if found[value] else [] for value in sent}
    forms = syntax.bare_walltimes if syntax else ()
    guesses = [forms] if forms else [("M", "H:M"), ("S", "M:S"), ("H",)]
    return found, [functools.partial(amounts.read_time, guess) for guess in guesses]
