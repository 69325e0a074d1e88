"""Tests that hold for every plugin, and need no scheduler. Each failure says what to change."""

from __future__ import annotations

import dataclasses
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

import pytest

from jobqueue_core import CommandError, ConfigError, Failure, Result
from jobqueue_core.plugins.samples import Answer, Samples, as_result
from jobqueue_core.testing.bench import Bench
from jobqueue_core.testing.options import OptionTests

_Sample = TypeVar("_Sample")
_BANNER = "Note: 3 days left on project 2024\n"


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
class Conformance(OptionTests):
    """Subclass it as ``TestSomething``, and set `scheduler` and `samples`."""

    samples: ClassVar[Samples]
    """What the scheduler prints."""

    @pytest.fixture(autouse=True)
    def _no_programs(self, monkeypatch: pytest.MonkeyPatch) -> None:
        def refuse(*arguments: object, **options: object) -> NoReturn:
            pytest.fail("A hook ran a program itself. Return or yield a Command instead.")

        monkeypatch.setattr(subprocess.Popen, "__init__", refuse)

    def test_the_header_is_made_of_directives(self) -> None:
        bench = self._bench(cores=2, memory="2GiB", walltime="2h")
        script = bench.script[bench.script.index("#!") :].split("\n")
        for line in bench.header:
            assert line.startswith("#") or line not in script, (
                f"The shell would run {line!r}. Start each line of build_header with its prefix."
            )
        assert not [line for line in self._bench().header if "None" in line], (
            "The header holds 'None'. Leave a directive out when its value is not set."
        )

    def test_the_header_reaches_the_scheduler(self) -> None:
        self._fail_if_the_header_is_dropped()

    @pytest.mark.parametrize("option", ["queue", "project", "account", "job_name"])
    @pytest.mark.parametrize("text", ["gene library", 'gene"library'])
    def test_a_value_is_quoted_or_refused(self, option: str, text: str) -> None:
        try:
            self._bench(**{option: "genes"})
        except ConfigError:
            return  # It is refused whatever it holds.
        try:
            bench = self._bench(**{option: text})
        except ConfigError as error:
            named = re.search("queue|project|account|job_name", str(error))
            assert named, f"Name {option} in the error, as quote() does."
            return
        for word in map(str, self._submit_commands(bench)[-1].argv):
            assert not word.endswith("gene") and "genelibrary" not in word, (  # noqa: PT018
                f"The submit command has {word!r} for {option}={text!r}. Quote the value in "
                "build_header, and split each line of the header with shlex.split."
            )
        for line in bench.header:
            if line.startswith("#") and text in line:
                # It is whole in quotes that it does not hold, or bare if it has no space.
                whole = rf"'[^']*{text}[^']*'|" + (
                    rf'"[^"]*{text}[^"]*"' if " " in text else rf"\s{text}"
                )
                assert re.search(whole, line), (
                    f"{line!r} does not keep {text!r} whole. Use quote(value, {option!r})."
                )

    def test_the_script_is_submitted_without_a_shell(self) -> None:
        bench = self._bench()
        *_, command = commands = self._submit_commands(bench)
        assert any(f"{bench.TAG}.sh" in f"{each} {each.stdin}" for each in commands), (
            "submit_command must pass on the script, as an argument or as stdin=script."
        )
        assert not (Path(command.argv[0]).name in ("sh", "bash") and "-c" in command.argv), (
            "submit_command starts a shell, where a path can become code. Give stdin= or env=."
        )
        if bench.has("find_submission"):
            words = self._submission(bench)
            assert any(bench.TAG in w and "/" not in w for w in words), (
                "find_submission needs a name to find. Give the scheduler job.unique_name."
            )

    @pytest.mark.parametrize("layout", ["{}", _BANNER + "{}", "{}\n" + _BANNER])
    def test_the_id_is_found_even_beside_a_banner(self, layout: str) -> None:
        outcome = self._bench().submit(_edited(self.samples.accepted, layout.format))
        assert outcome.ids == (self.samples.job_id,), (
            f"parse_job_id gave {outcome}. Match the scheduler's own line, with result.job_id()."
        )

    @pytest.mark.parametrize("banner", ["", _BANNER])
    def test_a_refusal_gives_no_id(self, banner: str) -> None:
        refusal = _edited(self._sample(self.samples.refused, "refused"), banner.__add__)
        outcome = self._bench().submit(refusal)
        assert outcome.ids == (), "parse_job_id took an id from a refusal. Raise SubmitError."
        assert outcome.failure is Failure.REFUSED, (
            "A refusal would be retried for ever. Narrow the patterns of classify_failure."
        )

    def test_an_outage_is_no_refusal_and_no_death(self) -> None:
        outage, bench = self._sample(self.samples.outage, "outage"), self._bench()
        self._expect_no_answer(bench, outage, "while the scheduler is down")
        assert bench.cancel([self.samples.job_id], outage).failure, (
            "A cancel during an outage counts as done. Narrow GONE in classify_failure."
        )
        if bench.has("classify_failure"):
            assert bench.submit(outage).failure is Failure.OUTAGE, (
                "An outage would stop the cluster. Give Failure.OUTAGE from classify_failure."
            )

    @pytest.mark.parametrize("answer", ["Welcome to the cluster\n", Result(-9, "", "timed out")])
    def test_nonsense_is_no_empty_queue(self, answer: Answer) -> None:
        self._expect_no_answer(self._bench(), answer, f"for {answer!r}")

    def test_a_live_job_is_reported_and_an_unknown_one_is_not(self) -> None:
        bench, job_id = self._bench_with("query_status"), self.samples.job_id
        status = bench.status([job_id], *self._sample(self.samples.alive, "alive")).get(job_id)
        assert status and not status.state.ended, (  # noqa: PT018
            f"query_status must give a live Status under {job_id!r}, as parse_job_id spells it."
        )
        try:
            status = bench.status([job_id], *self._sample(self.samples.gone, "gone")).get(job_id)
        except CommandError as error:
            pytest.fail(f"An unknown id is an answer: leave it out, and do not raise. {error}")
        assert not status or status.state.ended, "query_status must not report an ended job alive."

    def test_a_submission_is_found_by_its_tag(self) -> None:
        bench, samples = self._bench_with("find_submission"), self.samples
        outcome = bench.find(*self._sample(samples.found, "found= and tag"), tag=samples.tag)
        assert outcome.ids == (samples.job_id,), (
            f"find_submission gave {outcome}, so a job could be doubled or leaked. Return "
            f"[{samples.job_id!r}], the job whose name ends in job.tag, here {samples.tag!r}."
        )

    @pytest.mark.parametrize("kinship", ["another cluster's", "a later"])
    def test_a_search_passes_over_other_jobs(self, kinship: str) -> None:
        bench, samples = self._bench_with("find_submission"), self.samples
        if kinship == "a later":
            tag, found = samples.tag, self._sample(samples.found, "found= and tag")
            answers = [_edited(each, lambda text: text.replace(tag, f"{tag}2")) for each in found]
        else:
            tag = "0ddba11f-1"
            answers = [*map(as_result, self._sample(samples.found or samples.alive, "found"))]
        outcome = bench.find(*answers, tag=tag)
        if any(tag in f"{command} {command.stdin}" for command in bench.commands):
            pytest.skip("the scheduler picks the jobs by name, which only LiveSuite can check")
        assert not outcome.ids, (
            f"find_submission takes {kinship} job for its own, and a clean-up would cancel it. "
            "Return only jobs whose name ends in job.tag."
        )

    def test_every_id_is_cancelled_and_one_that_has_ended_is_no_failure(self) -> None:
        bench, job_id = self._bench(), self.samples.job_id
        # A plugin may leave out the rest of an id, such as the name of the server.
        core = (re.findall(r"\d+", job_id) or [job_id])[0]
        job_ids = [job_id, job_id.replace(core, "98765", 1)]
        bench.cancel(job_ids, "", "")
        words = " ".join(f"{command} {command.stdin}" for command in bench.commands)
        assert core in words and "98765" in words, (  # noqa: PT018
            "cancel must cover all of job_ids, in one Command or in a list of them."
        )
        if self.samples.cancel_gone is not None and bench.has("classify_failure"):
            assert not bench.cancel([job_id], self.samples.cancel_gone).failure, (
                "Cancelling an ended job would be retried. Give Failure.GONE from classify_failure."
            )

    def test_an_array_is_asked_for_and_its_elements_differ(self) -> None:
        bench = self._bench(arrays=True)
        if not bench.has_arrays:
            pytest.skip("job_variables gives no array_index")
        assert self._submit_commands(bench, 2) != self._submit_commands(bench), (
            "submit_command must ask for job.array_size jobs."
        )
        sample = self._sample(self.samples.array, "array")
        answers = [sample] if isinstance(sample, Result | str) else sample
        outcome = bench.submit(*answers, jobs=2, tag=self.samples.array_tag)
        assert len(set(outcome.ids)) == 2 and not outcome.failure, (  # noqa: PT018
            f"An array of two gave {outcome}. Return every id from parse_job_id, or give each "
            "element its own in name_array_elements."
        )

    def _new_bench(self, options: Mapping[str, Any]) -> Bench:
        return Bench(self.scheduler, site=self.samples.site, **options)

    def _bench_with(self, hook: str) -> Bench:
        bench = self._bench()
        if not bench.has(hook):
            pytest.skip(f"there is no {hook} hook")
        return bench

    def _expect_no_answer(self, bench: Bench, answer: Answer, when: str) -> None:
        if bench.has("find_submission"):
            assert bench.find(answer).failure, (
                f"find_submission answers {when}, so a job could be doubled. Raise CommandError."
            )
        if bench.has("query_status"):
            try:
                bench.status([self.samples.job_id], *[answer] * 3)
            except CommandError:
                return
            pytest.fail(f"query_status answers {when}, so jobs would die. Raise CommandError.")

    @staticmethod
    def _sample(sample: _Sample | None, name: str) -> _Sample:
        if sample is None or sample == ():
            pytest.skip(f"add {name}= to the samples: `jobqueue record` saves it")
        return sample


def _edited(answer: Answer, edit: Callable[[str], str]) -> Result:
    result = as_result(answer)
    return dataclasses.replace(result, stdout=edit(result.stdout))
