"""What the hook reference promises, for plugins that build on others."""

import dataclasses
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

import pytest

from jobqueue_core import (
    Command,
    CommandError,
    ConfigError,
    JobState,
    PluginError,
    Result,
    Status,
    Syntax,
    hookimpl,
)
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure, configure_pools
from jobqueue_core.fleet import Cancel
from jobqueue_core.options.sources import Config
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.testing import Bench

PENDING = "15|PENDING|0|Priority\n"


def plugin(**hooks):
    """An object with these functions as its hooks."""

    def marked(function):
        return staticmethod(function if hasattr(function, "jobqueue_impl") else hookimpl(function))

    return type("Site", (), {name: marked(function) for name, function in hooks.items()})()


def cancel_range(*plugins, scheduler="slurm"):
    ran = []
    template = configure(scheduler, {"plugins": plugins}, lambda c, _: ran.append(c) or Result(0))
    assert BatchClient(template).cancel(Cancel((), (("15", 2, 4),))) is None
    return str(ran[-1])


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (["scancel", "15"], "it gave 'scancel', not a Command"),
        (Command(["scancel"], env={"A": 1}), "it gave 1, not text or None, as Command.env['A']"),
        (Command("scancel 15"), "not a list of words"),
        (Command([]), "not a list of words"),
        (Command(["scancel", "1\0"]), "not a list of words"),
        (Command(["scancel"], stdin=b"15"), "Command.stdin"),
        (Command(["scancel"], keep_env=[1]), "Command.keep_env"),
    ],
)
def test_a_malformed_command_is_a_plugin_error(answer, words):
    def asking():
        yield answer

    for hook in (lambda: answer, asking):
        template = configure("slurm", {"plugins": plugin(cancel=hook)})
        problem = BatchClient(template).cancel(Cancel(("15",)))
        assert problem.bug is PluginError
        assert "The plugin Site failed in cancel: " in problem.message
    assert words in Bench("slurm", plugins=plugin(cancel=lambda: answer)).cancel(["15"]).message


@pytest.mark.parametrize("answer", [["15"], {"15": "running"}, {"15": Status("running")}])
def test_a_malformed_status_is_a_plugin_error(answer):
    with pytest.raises(CommandError, match="Site failed in query_status: it gave"):
        Bench("slurm", plugins=plugin(query_status=lambda: answer)).status(["15"])


def test_a_generator_defers_after_its_commands():
    def look_first():
        yield Command(["site-tool"])

    site = plugin(find_submission=look_first, query_status=look_first, cancel=look_first)
    bench = Bench("slurm", plugins=site)
    assert bench.find("", f"15|c|w-{Bench.TAG}\n").ids == ("15",)
    assert bench.status(["15"], "", PENDING)["15"].reason == "Priority"
    bench.cancel(["15"], "", "")
    assert list(map(str, bench.commands)) == ["site-tool", "scancel 15"]


def test_a_wrapper_is_handed_the_answer_and_may_run_commands_around_it():
    @hookimpl(wrapper=True)
    def query_status():
        yield Command(["renew-token"])
        statuses = yield
        note = yield Command(["site-note"])
        return {i: dataclasses.replace(s, reason=note.stdout) for i, s in statuses.items()}

    bench = Bench("slurm", plugins=plugin(query_status=query_status))
    statuses = bench.status(["15"], "", PENDING, "maintenance")
    assert statuses == {"15": Status(JobState.PENDING, "maintenance")}
    assert [command.argv[0] for command in bench.commands] == ["renew-token", "squeue", "site-note"]


def test_a_wrapper_can_catch_the_error_of_what_it_wraps():
    @hookimpl(wrapper=True)
    def find_submission():
        try:
            return (yield)
        except CommandError:
            return ["16"]

    assert Bench("slurm", plugins=plugin(find_submission=find_submission)).find().ids == ("16",)


def test_pluggys_older_wrappers_work_too():
    @hookimpl(hookwrapper=True)
    def query_status():
        outcome = yield
        outcome.force_result({"16": outcome.get_result()["15"]})

    bench = Bench("slurm", plugins=plugin(query_status=query_status))
    assert list(bench.status(["15"], PENDING)) == ["16"]


def test_the_plugin_at_fault_is_named_and_not_its_wrapper():
    class Outer:
        @hookimpl(wrapper=True)
        def build_header(self):
            return (yield)

    for broken in (lambda: "#X", lambda: 1 / 0):
        with pytest.raises(PluginError, match=r"^The plugin Site failed in build_header: (?!The)"):
            Bench("slurm", plugins=[plugin(build_header=broken), Outer()])


def test_a_plugin_can_say_that_there_are_no_ranges():
    def name_array_elements(job_id, first, last):
        return f"{job_id}.{first}" if first == last else None

    assert cancel_range() == "scancel '15_[2-4]'"
    site = plugin(name_array_elements=name_array_elements)
    assert cancel_range(site) == "scancel 15.2 15.3 15.4"


def test_a_plugin_can_omit_an_inherited_hook():
    bench = Bench("slurm", plugins=plugin(omit_hooks=lambda: ["find_submission"]))
    assert (bench.has("find_submission"), bench.has("query_status")) == (False, True)
    bench.submit(Result(1, "", "refused"))
    assert len(bench.commands) == 1
    own = plugin(omit_hooks=lambda: ["cancel"], cancel=lambda: None)
    assert "gave no answer" in Bench("slurm", plugins=own).cancel(["15"], "").message
    with pytest.raises(PluginError, match="lacks the required hook cancel"):
        Bench("slurm", plugins=plugin(omit_hooks=lambda: ["cancel"]))
    with pytest.raises(PluginError, match="Did you mean 'query_status'"):
        Bench("slurm", plugins=plugin(omit_hooks=lambda: ["query_state"]))


def test_any_hook_that_lacks_its_decorator_is_named():
    class Forgetful:
        def build_launcher(self):
            return "mine"

    with pytest.raises(PluginError, match="build_launcher lacks the @hookimpl"):
        Bench("slurm", plugins=Forgetful(), nodes=2)


def test_the_launcher_follows_the_final_job():
    site = plugin(adjust_job=lambda job: dataclasses.replace(job, nodes=4))
    script = Bench("slurm", plugins=site).script
    assert "#SBATCH -N 4\n" in script
    assert "--nodes=4 --ntasks=4 " in script


def test_the_launcher_is_the_users_or_else_that_of_the_plugin_that_extends():
    by_site = plugin(inspect_site=lambda: {"launcher": "from-site"})
    by_hook = plugin(build_launcher=lambda: "from-hook")

    def script(*plugins, **options):
        return Bench("slurm", plugins=plugins, nodes=2, **options).script

    assert "\nfrom-site " in script(by_hook, by_site)
    assert "\nfrom-hook " in script(by_site, by_hook)
    assert "\nmine " in script(by_site, by_hook, launcher="mine")
    with pytest.raises(ConfigError, match="no way to start a command on every node"):
        script(plugin(build_launcher=lambda: ""))


def declaring(options):
    return plugin(declare_options=lambda: options)


def test_an_option_that_the_core_has_stays_in_the_plugins_options():
    @dataclass
    class Options:
        queue: str = "batch"
        walltime: str = "1h"

    job = configure("slurm", {"plugins": declaring(Options), "walltime": "2h"}).job()
    assert (job.options.queue, job.options.walltime) == ("batch", timedelta(hours=2))
    assert (job.queue, job.walltime) == ("batch", timedelta(hours=2))


@pytest.mark.parametrize(
    ("name", "default", "given", "values"),
    [
        ("max_core_hours", 100, 5, (100, 5)),
        ("park_limit", "1GiB", "3GiB", (2**30, 3 * 2**30)),
        ("idle_limit", "1h", "2h", (timedelta(hours=1), timedelta(hours=2))),
        ("park_directory", "/site", "/mine", (Path("/site"), Path("/mine"))),
    ],
)
def test_a_field_sets_the_default_of_a_core_option_and_the_users_value_holds(
    name, default, given, values
):
    site = declaring(dataclasses.make_dataclass("Options", [(name, object, default)]))
    for options, value in zip(({}, {name: given}), values, strict=True):
        template = configure("slurm", {"plugins": site, **options})
        assert getattr(template.settings.cluster, name) == value
        assert getattr(template.job().options, name) == value


def test_a_field_sets_the_default_pools():
    pools = dataclasses.field(default_factory=lambda: {"big": {"cores": 8}})
    site = declaring(dataclasses.make_dataclass("Options", [("pools", dict, pools)]))
    assert configure_pools("slurm", {"plugins": site}, Config(), "0000aaaa")["big"].job().cores == 8


def test_the_ledger_keeps_a_plugins_own_options():
    @dataclass
    class Options:
        door: Literal["front", "rear"] = "front"

    template = configure("slurm", {"plugins": declaring(Options), "door": "rear"})
    ledger = Ledger.of(template.pool_id)
    ledger.create(template, "mine")
    assert ledger.request().job().options.door == "rear"


@pytest.mark.parametrize(("own", "seconds"), [([], 300), (["-t 60s"], 60)])
def test_a_flag_is_found_at_the_start_of_a_line_with_no_prefix(own, seconds):
    site = plugin(
        directive_syntax=lambda: Syntax(prefix="", settings={"walltime": Syntax.flag("-t")}),
        build_header=lambda: ["-t 300s"],
    )
    bench = Bench("local", plugins=site, job_extra_directives=own)
    assert (bench.walltime, bench.header) == (timedelta(seconds=seconds), [f"-t {seconds}s"])
