"""Tests that each option reaches the scheduler. Both `Conformance` and `LiveSuite` have them."""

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
from jobqueue_core.options.units import parse_memory, parse_walltime
from jobqueue_core.testing.bench import Bench

# Some are far apart, so that a plugin which rounds up to whole nodes still tells them apart.
_VALUES: dict[str, tuple[Any, ...]] = {
    "cores": (1, 2, 1000),
    "memory": ("1GiB", "3GiB", "7000GiB"),
    "walltime": ("10m", "25m", "7h"),
    "gpus": (0, 1, 3),
    "nodes": (1, 2),
    "queue": ("alpha", "beta"),
    "account": ("alpha", "beta"),
    "project": ("alpha", "beta"),
}
# These have digits that nothing else in a submission is likely to have.
_WALLTIME, _MEMORY, _CORES = timedelta(minutes=47), 11 * 2**30, 13
_TIME = r"(?:[0-9]+-)?[0-9]+(?::[0-9]+)+|(?:[0-9.]+[dhms])+(?![a-z])|[0-9.]+"


class OptionTests:
    """An option must change what is submitted, or be refused. It must never be dropped."""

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

    @pytest.mark.parametrize("option", _VALUES)
    def test_an_option_changes_the_submission_or_is_refused(self, option: str) -> None:
        if self._is_dropped(option):
            self._skip_if_it_is_impossible(option)
            self._fail_if_the_header_is_dropped()
            pytest.fail(
                f"{option}= does not change what is submitted. Ask for job.{option} in "
                "build_header or submit_command, or refuse it with a ConfigError. If the scheduler "
                f"has no such thing, set cannot_ask_for = [{option!r}] in this class."
            )

    def test_the_walltime_is_the_one_asked_for(self) -> None:
        bench, words = self._words_for("walltime", "2h", _WALLTIME)
        syntax = bench._template.syntax
        forms = syntax.bare_walltimes if syntax else ()
        advice = "Check its unit: job.walltime_minutes, walltime_clock, walltime.total_seconds()."
        if syntax and "walltime" in syntax.settings:
            assert _is_near(bench.walltime, _WALLTIME), (
                f"walltime='47m' is asked for as {bench.walltime}, if directive_syntax reads "
                f"{words!r} rightly. {advice}"
            )
            return
        times = re.findall(_TIME, words)
        guesses = [forms] if forms else [("M", "H:M"), ("S", "M:S"), ("H",)]
        right = [t for t in times for g in guesses if _is_near(_read(t, g), _WALLTIME)]
        assert right or not times, f"walltime='47m' is asked for as {words!r}. {advice}"
        if not forms and not any(_read(text, ()) for text in right):
            pytest.skip(f"to check the unit of {words!r}, give bare_walltimes in directive_syntax")

    def test_the_memory_is_the_amount_asked_for(self) -> None:
        _, words = self._words_for("memory", "2GiB", _MEMORY, cores=1)
        amounts = re.findall(r"(?i)[0-9.]+ ?[kmgt]i?b?(?![a-z])", words)
        if not amounts:
            pytest.skip(f"{words!r} has no unit to check")
        assert any(0.9 <= parse_memory(amount) / _MEMORY <= 1.5 for amount in amounts), (
            f"memory='11GiB' is asked for as {words!r}. job.memory is in bytes: see memory_mib."
        )

    def test_the_cores_are_as_many_as_asked_for(self) -> None:
        _, words = self._words_for("cores", 2, _CORES)
        numbers = [int(number) for number in re.findall("[0-9]+", words)]
        assert not numbers or max(numbers) >= _CORES, (
            f"cores={_CORES} is asked for as {words!r}. Ask for job.cores on each node."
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

    def _is_dropped(self, option: str) -> bool:
        submissions, warned = self._try_values_of(option)
        return not warned and len(submissions) > 1 and all(s == submissions[0] for s in submissions)

    def _admits_dropping(self, option: str) -> bool:
        """Whether this class says so, or the plugin warns the user and submits the same."""
        submissions, warned = self._try_values_of(option)
        is_same = all(each == submissions[0] for each in submissions)
        return option in self.cannot_ask_for or (warned and is_same)

    def _try_values_of(self, option: str) -> tuple[list[list[str]], bool]:
        """What is submitted for each value that is not refused, and whether a warning named it."""
        others = {"cores": 4} if option == "gpus" else {}  # Otherwise the cores follow the GPUs.
        submissions = []
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            for value in _VALUES[option]:
                with contextlib.suppress(ConfigError):
                    submissions.append(self._submission(self._bench(**others, **{option: value})))
        warned = any(w.category is UserWarning and option in str(w.message) for w in heard)
        return submissions, warned

    def _skip_if_it_is_impossible(self, option: str) -> None:
        template = self._bench()._template
        if option in self.cannot_ask_for or template.plugins.providers[0].name == "local":
            pytest.skip(f"the scheduler cannot ask for {option}")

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

    def _words_for(self, option: str, other: Any, value: Any, **more: Any) -> tuple[Bench, str]:
        """The words that only ``value`` gives."""
        try:
            before, after = (self._bench(**more, **{option: each}) for each in (other, value))
        except ConfigError as error:
            pytest.skip(f"the plugin refuses it: {error}")
        known = set(self._submission(before))
        words = " ".join(word for word in self._submission(after) if word not in known)
        if not words:
            pytest.skip(f"{option}= does not change the submission")
        return after, words


def _read(text: str, bare_forms: Sequence[str]) -> timedelta | None:
    try:
        if re.fullmatch(r"[0-9]+\.[0-9]*", text) and bare_forms:  # A fraction needs its unit.
            text += bare_forms[0].lower()
        return parse_walltime(text, bare_forms)
    except ValueError:
        return None


def _is_near(walltime: timedelta | None, asked: timedelta) -> bool:
    """A plugin may round up, as to whole hours."""
    return walltime is not None and 0.98 * asked <= walltime <= 1.5 * asked
