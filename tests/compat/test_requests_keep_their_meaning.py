"""What we add to a job, and what we tolerate, beside a set-up that worked in dask-jobqueue."""

import re
import subprocess
import warnings
from datetime import timedelta

import pytest

from jobqueue_core import ConfigError
from jobqueue_core.testing import Bench

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # A warning must be true, and tested.

GRID_ENGINE = {
    "qconf -spl": "smp\n",
    "qconf -sp smp": "allocation_rule    $pe_slots\n",
    "qconf -sq all.q": "pe_list    make \\\n    smp\n",
    "qconf -sq serial.q": "pe_list    NONE\n",
    "qconf -sc": "h_vmem  h_vmem  MEMORY  <=  YES  NO  0  0\n"
    "mem_free  mf  MEMORY  <=  YES  YES  0  0\nh_rss  h_rss  MEMORY  <=  YES  JOB  0  0\n"
    "gpu  gpu  INT  <=  YES  YES  0  0\nnum_proc  p  INT  ==  YES  NO  0  0\n",
}


def header(scheduler, **options):
    site = GRID_ENGINE if scheduler == "sge" else {}
    return [re.sub(r"^#\S+ ", "", line) for line in Bench(scheduler, site=site, **options).header]


@pytest.mark.parametrize("scheduler", ["slurm", "sge", "oar", "pbs", "moab", "torque", "lsf"])
def test_a_null_walltime_asks_for_no_limit(scheduler, load_config):
    assert Bench(scheduler).walltime == timedelta(minutes=30)
    load_config(f"jobqueue: {{{scheduler}: {{walltime: null}}}}")
    bench = Bench(scheduler, walltime=None)
    assert bench.walltime is None
    assert not re.search(r"walltime|h_rt|-[tW] ", "\n".join(bench.header))
    assert Bench(scheduler, walltime="1h").walltime == timedelta(hours=1)


@pytest.mark.parametrize("word", ["UNLIMITED", "infinite", "0", 0, "00:00:00", "-1"])
@pytest.mark.parametrize(
    ("scheduler", "line"), [("slurm", "-t UNLIMITED"), ("sge", "-l h_rt=INFINITY")]
)
def test_an_unlimited_walltime_is_asked_for_in_so_many_words(scheduler, line, word):
    assert line in header(scheduler, walltime=word)


def test_a_directive_that_asks_for_no_limit_is_not_called_unreadable():
    with pytest.warns(UserWarning, match="asks for no time limit"):
        assert Bench("slurm", job_extra_directives="--time=0").walltime is None
    assert Bench("slurm", job_extra_directives="--time=0", walltime="unlimited").walltime is None


def test_braces_in_yaml_are_a_list(load_config):
    load_config(
        "jobqueue:\n"
        "  slurm: {job-extra-directives: {-C big, --qos=a}, job-script-prologue: {ml x}}\n"
        "  htcondor: {job-extra-directives: {getenv = True}}"
    )
    assert header("slurm")[-2:] == ["-C big", "--qos=a"]
    assert "\nml x\n" in Bench("slurm").script
    assert header("htcondor")[-1] == "getenv = True"
    with pytest.raises(ConfigError, match="write a list"):  # Its value would be lost.
        Bench("slurm", job_extra_directives={"--qos": "a"})


@pytest.mark.parametrize(
    "options",
    [
        {"job_extra_directives": "--ntasks=128"},
        {"job_extra_directives": "--nodelist=n[1-2]"},
        {"job_extra_directives": "--gpus=8", "job_directives_skip": "-n 1"},
    ],
)
def test_slurm_does_not_hold_the_users_tasks_to_one_node(options):
    assert "-N 1" in header("slurm")
    assert "-N 1" not in header("slurm", **options)


def test_slurm_counts_tasks_per_node_as_before():
    assert "-n 1" in header("slurm", job_extra_directives="--ntasks-per-node=4")
    lines = header("slurm", nodes=2, job_extra_directives="--ntasks-per-node=4")
    assert "-N 2" in lines
    assert "-n 2" not in lines


def test_slurm_warns_of_too_few_cores_only_if_they_are():
    for enough in ("--ntasks=4", "--exclusive"):
        assert "-c 1" in header("slurm", cores=4, job_extra_directives=["-c 1", enough])
    with pytest.warns(UserWarning, match="ask for 2 cores"):
        header("slurm", cores=4, job_extra_directives=["-c 1", "-n 2"])


def test_whole_nodes_on_lsf_are_not_taken_for_cores():
    assert header("lsf", cores=32, job_extra_directives="-nnodes 1")[-1] == "-nnodes 1"


def test_slurm_does_not_append_to_the_users_own_log():
    assert "--open-mode=append" not in header("slurm", job_extra_directives="-o mine.log")


def test_slurms_gpus_survive_another_generic_resource():
    assert (
        header("slurm", gpus=1, job_extra_directives="--gres=tmp:9G")[-1] == "--gres=gpu:1,tmp:9G"
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"resource_spec": "mem_free=32G"}, "mem_free=32G"),
        ({"resource_spec": "mf=32G"}, "mf=32G"),
        ({"resource_spec": "h_rt=60,gpu=1"}, "gpu=1"),
        ({"job_extra_directives": "-l h_vmem=32G"}, "h_vmem=32G"),
    ],
)
def test_grid_engine_adds_no_slots_that_would_multiply_the_users_amounts(options, named):
    with pytest.warns(UserWarning, match=f"not told of cores=16.*multiplied, so check {named}\\."):
        assert "-pe smp 16" not in header("sge", cores=16, **options)
    assert "-pe smp 16" in header("sge", cores=16, parallel_environment="smp", **options)


@pytest.mark.parametrize("spec", ["h_rss=32G", "num_proc=16", "arch=lx-amd64,h_rt=60"])
def test_grid_engine_adds_slots_where_nothing_is_multiplied(spec):
    assert "-pe smp 16" in header("sge", cores=16, resource_spec=spec, queue="all.q")


def test_grid_engine_adds_no_environment_that_the_queue_lacks():
    with pytest.warns(UserWarning, match="not told of cores=2"):
        assert "-pe smp 2" not in header("sge", cores=2, queue="serial.q")


def test_grid_engine_keeps_the_rest_of_a_resource_spec():
    own = {"resource_spec": "h_vmem=1G,mem_free=2G,gpu=1", "job_extra_directives": "-l h_vmem=3G"}
    requests = [line for line in header("sge", **own) if line.startswith("-l")]
    assert requests == ["-l mem_free=2G", "-l gpu=1", "-l h_rt=00:30:00", "-l h_vmem=3G"]


@pytest.mark.parametrize(
    ("scheduler", "shared", "apart"),
    [
        ("sge", "-o w.$JOB_ID", "-o w.$JOB_ID.$TASK_ID"),
        ("htcondor", "error = w.$(ClusterId)", "error = w.$(ClusterId).$(ProcId)"),
    ],
)
def test_no_array_where_its_jobs_would_share_the_users_log(scheduler, shared, apart):
    assert not Bench(scheduler, job_extra_directives=shared).has_arrays
    assert Bench(scheduler, job_extra_directives=apart).has_arrays


def test_htcondor_streams_only_if_asked():
    assert "stream" not in "\n".join(header("htcondor")).lower()
    assert "stream_output = True" in header(
        "htcondor", job_extra_directives={"stream_output": True}
    )


@pytest.mark.parametrize("attribute", ["+MaxRuntime", "MY.MaxRuntime", "+RequestRuntime"])
def test_htcondor_drains_before_a_sites_runtime(attribute):
    assert Bench("htcondor", job_extra_directives={attribute: 3600}).walltime == timedelta(hours=1)


@pytest.mark.parametrize("own", [{"+JobFlavour": '"workday"'}, {"+MaxRuntime": "8 * 3600"}])
def test_htcondor_says_what_to_set_for_a_limit_that_it_cannot_read(own):
    with pytest.warns(UserWarning, match=f"{re.escape(next(iter(own)))} stands for.*Set walltime="):
        Bench("htcondor", job_extra_directives=own)
    assert Bench("htcondor", job_extra_directives=own, walltime="8h").walltime == timedelta(hours=8)


def test_htcondor_defines_the_old_attributes_that_a_directive_uses():
    own = {"RequestMemory": "MY.DaskWorkerMemory / 500000", "log": "$(LogDirectory)/$F(MY.JobId)"}
    assert header("htcondor", memory="1GB", log_directory="/logs", job_extra_directives=own)[
        :3
    ] == [
        'MY.JobId = "$(ClusterId).$(ProcId)"',
        "MY.DaskWorkerMemory = 1000000000",
        "LogDirectory = /logs",
    ]


def test_htcondor_runs_our_script_whatever_was_meant_for_the_shell():
    own = {"arguments": "x", "transfer_executable": False}
    with pytest.warns(UserWarning, match="Ignoring executable and arguments"):
        description = Bench("htcondor", job_extra_directives=own).script.partition("\nqueue")[0]
    assert "arguments" not in description
    assert re.findall(r"transfer_executable = (\w+)", description)[-1] == "True"


@pytest.mark.parametrize(
    ("options", "warning", "text"),
    [
        ({"cores": 2, "processes": 4}, "will share cores=2", "--nworkers 4 --nthreads 1 "),
        ({"cores": 4, "worker_extra_args": ["--nworkers", 2]}, "as processes=2", "--nworkers 2 "),
        ({"worker_extra_args": "--name $(hostname -s) -x"}, "Ignoring '--name", "-dashboard -x &"),
        ({"shebang": "#!/bin/tcsh"}, "bash runs it", "#!/usr/bin/env bash\n"),
        ({"memory": "4GB", "job_directives_skip": "--mem=4G"}, "write '--mem='", "--mem=3815M"),
    ],
)
def test_what_dask_jobqueue_tolerated_works_with_one_warning(options, warning, text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert text in Bench("slurm", **options).script
    assert [warning in str(each.message) for each in caught] == [True]


def test_other_spellings_that_dask_jobqueue_took():
    assert header("slurm", job_extra_directives=["-C a\n#SBATCH -L b\n"])[-2:] == ["-C a", "-L b"]
    assert header("slurm", memory="0GB", silence_logs=True) == header("slurm")
    assert Bench("sge", walltime="1::").walltime == timedelta(hours=1)
    assert "-M 2" in header("lsf", memory="2GiB", lsf_units="G")
    assert "RequestDisk = 98K" in header("htcondor", disk="100kB")
    assert header("htcondor", disk="0GB") == header("htcondor")
    with pytest.raises(ConfigError, match="memory is only 100000 bytes"):
        Bench("slurm", memory="100kB")


def test_a_few_bytes_of_mem_on_lsf_ask_for_the_least_limit_and_reserve_nothing():
    with pytest.warns(UserWarning, match="less than the memory in use: 15 bytes"):
        lines = header("lsf", memory="15GB", mem=15)
    assert "-M 1" in lines
    assert "rusage" not in str(lines)
    with pytest.raises(ConfigError, match="give a unit"):  # It would be the workers' memory too.
        Bench("lsf", mem=15)


def test_a_name_that_lsf_takes_only_for_plain_jobs_rules_out_arrays():
    bench = Bench("lsf", job_name="run:1/a")
    assert (bench.header[0], bench.has_arrays) == (f"#BSUB -J run:1/a-{bench.TAG}", False)


@pytest.mark.parametrize("flag", ["-m", "-v"])
@pytest.mark.parametrize(("total", "each"), [("8GiB", 2**30), ("2GiB", 2**29)])
def test_a_limit_on_each_process_is_not_shared_out(flag, total, each):
    options = {"cores": 4, "memory": total, "job_mem": "8G", "python": "echo"}
    script = Bench("slurm", **options).script
    (helper,) = re.findall(r"(?m)^jq_positive\(\).*\n", script)
    end = script.index("export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD")
    budget = helper + script[script.index("jq_id=") : end]
    (limit,) = re.findall(r"--memory-limit (.*?) --", script)
    code = f"ulimit {flag} 1048576; SLURM_MEM_PER_NODE=8192\n{budget}\necho {limit}"
    assert subprocess.check_output(["bash", "-c", code], text=True) == f"{each}\n"


def test_srun_is_not_handed_one_tasks_share(tmp_path):
    """Slurm 23.11 and later set these in a job, and srun then ignores --whole."""
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@"; env | grep ^SLURM_\n')
    (tmp_path / "srun").chmod(0o755)
    (launcher,) = re.findall(r'(?m)^(.*srun .*) "\$jq_script"', Bench("slurm", nodes=2).script)
    job = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "SLURM_CPUS_PER_TASK": "2",
        "SLURM_TRES_PER_TASK": "cpu=2,gres/gpu=1",
        "SLURM_GPUS_PER_TASK": "1",
        "SLURM_GPUS_ON_NODE": "4",
    }
    flags, *left = subprocess.check_output(["sh", "-c", launcher], env=job, text=True).splitlines()
    assert {"--whole", "--gpus-per-node=4"} <= set(flags.split())
    assert left == ["SLURM_GPUS_ON_NODE=4"]
