import asyncio
import inspect
import json
import subprocess
import sys
import warnings

import dask.config
import pytest
from distributed import Client
from distributed.utils import import_term
from jobqueue_slurm import SLURMCluster, SLURMJob

from jobqueue_core import ConfigError, cluster_classes
from jobqueue_core.options.old_names import RENAMED
from jobqueue_core.plugins.chain import Plugins
from jobqueue_core.testing import Bench

CLASSES = {
    "slurm": "jobqueue_slurm.SLURMCluster",
    "lsf": "jobqueue_lsf.LSFCluster",
    "pbs": "jobqueue_pbs.PBSCluster",
    "moab": "jobqueue_pbs.MoabCluster",
    "sge": "jobqueue_sge.SGECluster",
    "htcondor": "jobqueue_htcondor.HTCondorCluster",
    "oar": "jobqueue_oar.OARCluster",
}
HERE = {"scheduler_host": "127.0.0.1"}
# In a process of its own, because importing it writes a file and changes the Dask config.
THEIRS = """
import inspect, json, sys, dask, dask_jobqueue
assert dask_jobqueue.__version__ == "0.9.0"
found = {}
for name in sys.argv[1:]:
    cluster = getattr(dask_jobqueue, name)
    ours = [c for c in cluster.__mro__ + cluster.job_cls.__mro__ if "dask_jobqueue" in c.__module__]
    parameters = [p for c in ours for p in inspect.signature(c.__init__).parameters.values()]
    section = cluster.job_cls.config_name
    keywords = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    found[section] = {"keywords": keywords, "config": dask.config.get(f"jobqueue.{section}")}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    names = [dotted.partition(".")[2] for dotted in CLASSES.values()]
    environment = {"HOME": str(tmp_path_factory.mktemp("home"))}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", THEIRS, *names], env=environment)
    )


@pytest.mark.parametrize("scheduler", CLASSES)
def test_no_keyword_or_key_is_missing(theirs, scheduler):
    ours = {*Plugins(scheduler).schema().fields, *RENAMED, "config_name"}
    ours |= {*inspect.signature(SLURMCluster).parameters, "asynchronous", "loop"}
    internal = {"self", "scheduler", "host"}  # It fills in the first two, and refuses the last.
    assert len(theirs[scheduler]["keywords"]) > 40
    assert set(theirs[scheduler]["keywords"]) - internal <= ours
    assert {key.replace("-", "_") for key in theirs[scheduler]["config"]} <= ours


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", CLASSES)
def test_its_defaults_are_ours(theirs, scheduler):
    plain = Bench(scheduler).script
    with dask.config.set({f"jobqueue.{scheduler}": theirs[scheduler]["config"]}):
        assert Bench(scheduler).script == plain


def test_side_by_side_its_defaults_do_not_beat_a_sites(theirs, monkeypatch):
    defaults = {"jobqueue": {"slurm": theirs["slurm"]["config"]}}
    monkeypatch.setattr(dask.config, "defaults", [*dask.config.defaults, defaults])
    with dask.config.set(
        jobqueue={"slurm": {**theirs["slurm"]["config"], "job-extra": ["--qos=a"]}}
    ):
        with pytest.warns(FutureWarning, match="job_extra_directives"):
            bench = Bench("slurm")
    assert "#SBATCH --qos=a" in bench.header
    assert bench._template.settings.origins["walltime"].origin == "the defaults of jobqueue_slurm"


@pytest.mark.parametrize(
    ("old", "value", "new", "text"),
    [
        ("extra", ["--nthreads", "3"], "worker_extra_args", "--nthreads 3"),
        ("env_extra", ["ml x"], "job_script_prologue", "\nml x\n"),
        ("job_extra", ["--qos=low"], "job_extra_directives", "#SBATCH --qos=low"),
        ("header_skip", ["-N"], "job_directives_skip", "-1\n#SBATCH -n 1"),
        ("project", "ab12", "account", "#SBATCH -A ab12"),
    ],
)
def test_an_old_name_works_with_one_warning(old, value, new, text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with SLURMCluster(**{old: value}, **HERE) as cluster:
            assert text in cluster.job_script()
    (warning,) = (w for w in caught if w.category is FutureWarning)
    assert f"now called {new}" in str(warning.message)


def test_help_lists_the_options():
    assert "job_cpu : optional\n    CPUs to ask for" in SLURMCluster.__doc__
    assert SLURMCluster.__doc__.startswith("``SLURMCluster(...)`` is the same as")


def test_the_new_name_wins():
    with pytest.warns(FutureWarning):
        header = Bench(
            "slurm", project="old", account="new", job_extra="-C old", job_extra_directives="-C new"
        ).header
    assert not [line for line in header if line.endswith("old")]


def test_a_directive_in_the_prologue_still_counts():
    bench = Bench("slurm", job_script_prologue=["#SBATCH -t 5", "ml x"])
    assert bench.walltime.total_seconds() == 300
    assert bench.script.count("#SBATCH -t") == 1


def test_what_a_job_class_sets_is_an_option_and_a_method_is_refused(monkeypatch):
    def commands(kind=SLURMCluster, **options):
        with kind(**options, **HERE) as cluster:
            given = cluster._pools[0].template.settings.commands
            return given.submit_command, given.cancel_command

    class Mine(SLURMJob):
        submit_command = "ssh login sbatch"

    class MyCluster(SLURMCluster):
        job_cls = Mine

    class Parsing(Mine):
        def _job_id_from_submit_output(self, out):
            pass

    assert commands() == (None, None)
    assert commands(job_cls=Mine) == commands(MyCluster) == ("ssh login sbatch", None)
    assert commands(job_cls=Mine, submit_command="mine")[0] == "mine"
    with pytest.raises(ConfigError, match=r"_job_id_from_submit_output.* the hook parse_job_id"):
        commands(job_cls=Parsing)
    monkeypatch.setattr(SLURMCluster.job_cls, "cancel_command", "scancel --full")
    assert commands() == (None, "scancel --full")


def test_a_leftover_lifetime_gives_way_to_our_drain():
    flags = ["--lifetime", "30s", "--lifetime-stagger='4 s'", "--nthreads", "3"]
    bench = Bench("slurm", walltime="1m", worker_extra_args=flags)
    assert ("--lifetime" in bench.script, bench._template.policy.drain) == (False, True)
    assert "--nthreads 3" in bench.script
    restarting = Bench("slurm", walltime="1m", worker_extra_args=[*flags, "--lifetime-restart"])
    assert "--lifetime 30s" in restarting.script


def test_importing_a_plugin_does_not_import_distributed():
    modules = ", ".join({dotted.partition(".")[0] + ".plugin" for dotted in CLASSES.values()})
    code = f"import sys, {modules}; print('distributed' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    "dotted", [*CLASSES.values(), "jobqueue_cobalt.CobaltCluster", "jobqueue_flux.FluxCluster"]
)
def test_as_dask_labextension_calls_them(dotted):
    async def session():
        cluster = await import_term(dotted)(cores=1, asynchronous=True, name="mine", **HERE)
        adaptive = cluster.adapt(minimum=0, maximum=3)
        cluster.scale(0)
        seen = (
            cluster.scheduler_info["workers"],
            adaptive.minimum,
            adaptive.maximum,
            repr(cluster),
        )
        assert cluster.dashboard_link.startswith("http://")
        await cluster.close()
        return seen

    *facts, shown = asyncio.run(session())
    assert facts == [{}, 0, 3]
    assert shown.startswith(f"{dotted.partition('.')[2]}(mine, 'tls://127.0.0.1:")


def test_as_prefect_dask_calls_them():
    async def session():
        kind = cluster_classes(__name__, Cluster="local")("Cluster")
        async with kind(asynchronous=True) as cluster:
            cluster.adapt(maximum=1)
            async with Client(cluster, asynchronous=True) as client:
                return await client.submit(abs, -3), len(cluster.workers)

    assert asyncio.run(session()) == (3, 1)


def test_an_old_name_is_reported_at_the_users_line_and_the_plan_holds_at_once():
    with pytest.warns(FutureWarning, match="job_extra is now called") as caught:
        cluster = SLURMCluster(job_extra=["--hold"], submit_command="false")
    with cluster:
        cluster.scale(jobs=2)
        assert (len(cluster.plan), caught[0].filename) == (2, __file__)


def test_more_arguments_by_position_are_refused_in_words():
    with pytest.raises(ConfigError, match="Name its other arguments"):
        SLURMCluster(0, None, None, "tcp")
