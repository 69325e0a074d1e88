from dataclasses import dataclass

import dask.config
import pytest

from jobqueue_core import Bytes, ConfigError, PluginError, Result, hookimpl, make_cluster
from jobqueue_core.batch.configure import default_scheduler
from jobqueue_core.testing import Bench

TOY = """
from jobqueue_core import Command, hookimpl

@hookimpl
def build_header(job):
    return [f"#TOY --cores {job.cores}"]

@hookimpl
def submit_command(script):
    return Command(["toysub", str(script)])

@hookimpl
def parse_job_id(result):
    return result.stdout.split()[-1]

@hookimpl
def cancel(job_ids):
    return Command(["toydel", *job_ids])
"""
SITE = """
from dataclasses import dataclass
from jobqueue_core import hookimpl

@dataclass
class Options:
    queue: str = "batch"
    rack: int = 1

@hookimpl
def extends():
    return "slurm"

@hookimpl
def declare_options():
    return Options

@hookimpl
def edit_header(job, lines):
    return [*lines, f"#SBATCH -C rack{job.options.rack}"]
"""
DETECTED = "\n@hookimpl\ndef detect():\n    return True\n"


def test_an_unknown_name_says_what_there_is_and_what_to_install():
    with pytest.raises(
        PluginError, match=r"Did you mean 'slurm'.*Installed: .*local.*jobqueue-slrum"
    ):
        make_cluster("slrum")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import not_there", "No module named 'not_there'"),
        ("raise SystemExit(1)", "SystemExit"),
        (TOY.split("@hookimpl\ndef cancel")[0], "lacks the required hook cancel"),
        (TOY.replace("build_header", "build_headers"), "Did you mean 'build_header'"),
        (TOY.replace("@hookimpl\ndef cancel", "def cancel"), "lacks the @hookimpl"),
        (TOY.replace("def cancel", "async def cancel"), "is async"),
        (TOY.replace("(job_ids)", "(ids)"), "ids"),
        (TOY.replace("(job_ids)", "(job_ids=())"), "has a default"),
        (TOY.replace("job.cores", "job.cpus"), "failed in build_header: AttributeError"),
        (TOY.replace('[f"#TOY --cores {job.cores}"]', '"#TOY"'), "failed in build_header"),
        (TOY.replace("--cores", "\\n"), "not one line"),
        (TOY.replace('Command(["toysub", str(script)])', '["toysub"]'), "not a Command"),
        (SITE.replace('"slurm"', '"nothing"'), "jobqueue-nothing"),
        (SITE.replace('"slurm"', '"toy"'), "in a circle"),
        (SITE.replace("@dataclass", ""), "as a dataclass"),
        (TOY + "@hookimpl(wrapper=True)\ndef adjust_job(): yield", "cannot be a wrapper"),
    ],
)
def test_a_broken_plugin_is_named_and_harms_no_other(install, source, words):
    install(source)
    with pytest.raises(PluginError, match=rf"(?s)acme_toy 1.2.*{words}"):
        make_cluster("toy")
    assert Bench("slurm").header


def test_a_shared_name_names_both(install):
    install(TOY)
    install(TOY, distribution="rival")
    with pytest.raises(PluginError, match=r"acme_toy 1\.2 and rival 1\.2"):
        make_cluster("toy")


def test_four_hooks_take_directives_and_refusals(install):
    install(TOY)
    bench = Bench("toy", cores=2, job_extra_directives=["--fast"])
    assert bench.header == ["#TOY --cores 2", "#TOY --fast"]
    assert (
        bench.submit(Result(1, "", "no such queue")).message
        == "toysub exited with 1: no such queue"
    )


def test_cancel_may_ask_first(install):
    asking = """state = yield Command(["toystat", *job_ids])
    return Command(["toykill" if "running" in state.stdout else "toydel", *job_ids])"""
    install(TOY.replace('return Command(["toydel", *job_ids])', asking))
    bench = Bench("toy")
    assert bench.cancel(["4"], "running", "").failure is None
    assert list(map(str, bench.commands)) == ["toystat 4", "toykill 4"]


def test_extending_inherits_hooks_options_and_config(install):
    install(SITE)
    with dask.config.set({"jobqueue.slurm.account": "a", "jobqueue.toy.rack": 7}):
        header = Bench("toy", job_cpu=3).header
    assert {f"#SBATCH {x}" for x in ("-p batch", "-A a", "--cpus-per-task=3", "-C rack7")} <= set(
        header
    )
    with pytest.raises(ConfigError, match="rack='top'"):
        Bench("toy", rack="top")


def test_an_object_can_be_passed_in_with_options_of_its_own():
    @dataclass
    class Options:
        scratch: Bytes

    class Scratch:
        @hookimpl
        def declare_options(self):
            return Options

        @hookimpl(wrapper=True)
        def build_header(self, job):
            return [*(yield), f"#SBATCH --tmp={job.options.scratch}"]

    assert (
        Bench("slurm", plugins=[Scratch()], scratch="1GB").header[-1] == "#SBATCH --tmp=1000000000"
    )
    with pytest.raises(ConfigError, match="'scratch' is required"):
        Bench("slurm", plugins=[Scratch()])


def test_with_no_name_the_config_decides_then_detection_and_never_local(install, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    install("import not_there", "broken", "acme_broken")
    with pytest.raises(ConfigError, match="None was detected"):
        make_cluster()
    install(TOY + DETECTED)
    assert default_scheduler() == "toy"
    install(SITE.replace('"slurm"', '"toy"') + DETECTED, "mysite", "acme_site")
    assert default_scheduler() == "mysite"
    with dask.config.set({"jobqueue.default": "lsf"}):
        assert default_scheduler() == "lsf"
