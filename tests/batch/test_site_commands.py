"""What plugins need for programs of two words, for tokens, and for a site's rules."""

from datetime import timedelta

import pytest

from jobqueue_core import Command, ConfigError, Failure, Result, hookimpl
from jobqueue_core.testing import Bench


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, "flux submit -N"),
        ({"submit_command": "flux submit"}, "flux submit -N"),
        ({"submit_command": "/opt/bin/flux"}, "/opt/bin/flux submit -N"),
        ({"submit_command": "sudo flux --parent"}, "sudo flux --parent submit -N"),
        ({"submit_command": "wrapper submit --quiet"}, "wrapper submit --quiet -N"),
        ({"submit_command": "/opt/bin/flux batch"}, "/opt/bin/flux batch -N"),
        ({"submit_command_extra": ["--flags=debug"]}, "flux submit --flags=debug -N"),
    ],
)
def test_a_subcommand_stays_once_and_before_further_arguments(options, start):
    bench = Bench("flux", **options)
    bench.submit()
    assert str(bench.commands[0]).startswith(start)


@pytest.mark.parametrize(
    ("scheduler", "expected"), [("flux", "flux cancel -q abc"), ("slurm", "scancel -q abc")]
)
def test_an_id_is_no_subcommand(scheduler, expected):
    bench = Bench(scheduler, cancel_command_extra=["-q"])
    bench.cancel(["abc"], "")
    assert str(bench.commands[0]) == expected


class WithToken:
    @hookimpl
    def submit_command(self, script_text):
        token = (yield Command(["get-token"])).checked().stdout
        return Command(["post", f"--token={token}"], stdin=script_text, secrets=[token])


def test_submit_command_yields_only_for_a_real_submission():
    bench = Bench("slurm", plugins=[WithToken()])
    script = bench.script
    assert bench.commands == []
    assert bench.submit("s3cret", "15").ids == ("15",)
    assert list(bench.commands[1].argv) == ["post", "--token=s3cret"]
    assert bench.commands[1].stdin == script


def test_a_secret_is_hidden_wherever_a_command_or_its_output_is_shown():
    bench = Bench("slurm", plugins=[WithToken()])
    outcome = bench.submit("s3cret", Result(1, "", "bad token s3cret"), "")
    assert "bad token ***" in outcome.message
    assert "s3cret" not in f"{bench.commands[1]} {bench.commands[1]!r}"


def test_a_secret_is_hidden_in_the_job_that_is_shown():
    class Fixed:
        @hookimpl
        def submit_command(self, script):
            return Command(["post"], stdin=f"token s3cret\nrun {script}", secrets=["s3cret"])

    assert Bench("slurm", plugins=[Fixed()]).script.startswith("token ***\nrun ")


@pytest.mark.parametrize(
    ("said", "failure"),
    [("Unable to contact slurm controller", Failure.OUTAGE), ("no such user", Failure.REFUSED)],
)
def test_a_command_before_the_submit_fails_as_the_submit_would(said, failure):
    bench = Bench("slurm", plugins=[WithToken()])
    outcome = bench.submit(Result(1, "", said))
    assert (outcome.failure, outcome.message) == (failure, f"get-token exited with 1: {said}")
    assert len(bench.commands) == 1


class Rule:
    @hookimpl
    def adjust_job(self, job):
        self.job = job


@pytest.mark.parametrize(
    ("scheduler", "directive", "field", "value"),
    [
        ("slurm", "--time=600", "walltime", timedelta(hours=10)),
        ("slurm", "-t 1-12", "walltime", timedelta(hours=36)),
        ("slurm", "--partition=gpu", "queue", "gpu"),
        ("slurm", '-A "gene lab"', "account", "gene lab"),
        ("slurm", "-c 8", "cores", 8),
        ("slurm", "--ntasks=4", "cores", 8),
        ("slurm", "-N 3", "nodes", 3),
        ("slurm", "--qos=long", "walltime", timedelta(hours=1)),
        ("lsf", "-W 10:00", "walltime", timedelta(hours=10)),
        ("lsf", "-n 8", "cores", 8),
        ("pbs", "-l walltime=10:00:00", "walltime", timedelta(hours=10)),
        ("torque", "-l walltime=36000", "walltime", timedelta(hours=10)),
        ("sge", "-l h_rt=36000", "walltime", timedelta(hours=10)),
        ("cobalt", "-t 600", "walltime", timedelta(hours=10)),
        ("flux", "-t 10h", "walltime", timedelta(hours=10)),
        ("oar", "-l /nodes=1/core=2,walltime=10", "walltime", timedelta(hours=10)),
    ],
)
def test_a_rule_sees_what_a_directive_sets(scheduler, directive, field, value):
    rule, options = Rule(), {"cores": 2, "walltime": "1h", "job_extra_directives": [directive]}
    if scheduler == "sge":
        options["cores"] = 1
    Bench(scheduler, plugins=[rule], **options)
    assert getattr(rule.job.effective, field) == value
    assert rule.job.walltime == timedelta(hours=1)


@pytest.mark.filterwarnings("ignore:A directive asks for no time limit")
@pytest.mark.parametrize("directive", ["--time=2-0", "--time=UNLIMITED"])
def test_a_directive_does_not_get_around_the_example_sites_rule(install, directive, request):
    example = request.config.rootpath / "examples/jobqueue_mysite/jobqueue_mysite/plugin.py"
    install(example.read_text(), "mysite")
    with pytest.raises(ConfigError, match="at most 12 hours"):
        Bench("mysite", gpus=1, job_extra_directives=[directive])


@pytest.mark.parametrize(("scheduler", "answer"), [("slurm", "4"), ("htcondor", "4.0 - 4.0")])
def test_commands_can_be_replaced_and_added_to(scheduler, answer):
    bench = Bench(
        scheduler,
        submit_command="'/my site/submit' -x",
        submit_command_extra=["-spool"],
        cancel_command="remove",
        cancel_command_extra="-now",
    )
    bench.submit(answer)
    assert bench.commands[0].argv[:3] == ["/my site/submit", "-x", "-spool"]
    bench.cancel(["4"], "")
    assert bench.commands[0].argv == ["remove", "-now", "4"]
