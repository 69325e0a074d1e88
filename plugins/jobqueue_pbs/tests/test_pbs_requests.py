"""What PBS, Torque and Moab are asked for: the everyday options, beside the user's own words."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from jobqueue_pbs import nodes
from transcripts import load_transcripts

from jobqueue_core import ConfigError
from jobqueue_core.batch.configure import configure_pools
from jobqueue_core.options.sources import Config
from jobqueue_core.testing import Bench, wait_until

GIB = 2**30


def header(scheduler, own=(), **options):
    bench = Bench(scheduler, job_extra_directives=list(own), **options)
    return [line.removeprefix("#PBS ") for line in bench.header]


def requests(scheduler, own=(), **options):
    """The values of -l, less the default walltime."""
    lines = header(scheduler, own, **options)
    return [x[3:] for x in lines if x.startswith("-l ") and x != "-l walltime=00:30:00"]


def test_an_array_is_rerunnable_whatever_the_sites_default():
    seen = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
    accepted, bench = seen["-r n by default: an array with -r y"], Bench("pbs")
    assert bench.submit(accepted, jobs=2).ids == ("0[1].node1", "0[2].node1")
    assert bench.commands[0].argv[-5:-1] == accepted.command.argv[-4:]
    bench.submit("1.node1\n")
    assert "-r" not in bench.commands[0].argv


def test_a_users_own_r_n_is_kept_by_submitting_singly():
    assert not Bench("pbs", job_extra_directives="-r n").has_arrays
    assert Bench("pbs", job_extra_directives="-r y").has_arrays


@pytest.mark.parametrize("scheduler", ["pbs", "torque", "moab"])
def test_a_users_error_file_is_not_joined_away(scheduler):
    assert "-j oe" not in header(scheduler, ["-o a.out", "-e a.err"])


@pytest.mark.parametrize("scheduler", ["pbs", "torque", "moab"])
def test_a_variable_is_not_taken_for_a_resource(scheduler):
    own = ["-v nodes=3,mem=4,walltime=5"]
    assert header(scheduler, own, memory="1GiB") == header(scheduler, memory="1GiB") + own


@pytest.mark.parametrize(
    ("spec", "own", "left"),
    [
        ("ncpus=4,mem=8gb,walltime=1:00:00", "walltime=2:00:00", "ncpus=4,mem=8gb"),
        ("select=1:ncpus=4,place=free", "place=excl", "select=1:ncpus=4"),
        ("select=1:ncpus=4:ngpus=1", "ngpus=2", "select=1:ncpus=4"),
        ("select=1:ncpus=4,filesystems=home", "select=1:ncpus=8", "filesystems=home"),
    ],
)
def test_a_directive_replaces_only_its_own_part_of_resource_spec(spec, own, left):
    assert requests("pbs", [f"-l {own}"], resource_spec=spec) == [left, own]


def test_a_soft_walltime_is_no_limit():
    assert "-l walltime=00:30:00" in header("pbs", resource_spec="ncpus=1,soft_walltime=60")


def test_a_skipped_select_does_not_come_back_in_parts():
    options = {"cores": 48, "memory": "4GiB", "job_directives_skip": ["select"]}
    assert requests("pbs", ["-l ncpus=48"], **options) == ["ncpus=48"]


def test_a_users_place_keeps_the_select_that_it_needs():
    own = ["-l ngpus=1", "-l place=excl"]
    assert requests("pbs", own, cores=2) == ["select=1:ncpus=2", "ngpus=1", "place=excl"]


def test_amounts_outside_select_are_for_all_the_nodes():
    assert requests("pbs", ["-l mem=8gb"], nodes=2, cores=4) == ["ncpus=8", "mem=8gb"]
    script = Bench("pbs", nodes=2, job_extra_directives="-l mem=8gb").script
    assert f'jq_memory="{4 * GIB}"' in script


@pytest.mark.parametrize(
    ("scheduler", "spec"),
    [
        ("pbs", "select=2:ncpus=4:mem=4gb"),
        ("pbs", "ncpus=8,mem=8gb"),
        ("torque", "nodes=2:ppn=4,mem=8gb"),
    ],
)
def test_workers_share_their_nodes_part_of_resource_spec(scheduler, spec):
    script = Bench(scheduler, nodes=2, processes=1, resource_spec=spec).script
    assert f"--nthreads 4 --memory-limit {4 * GIB} " in script


@pytest.mark.parametrize(
    ("spec", "added"),
    [
        ("select=2:ncpus=128:mpiprocs=128", ["place=scatter"]),
        ("select=4:ncpus=64", []),
        ("select=2:ncpus=4,place=pack", []),
    ],
)
def test_chunks_are_spread_only_if_there_is_one_for_each_node(spec, added):
    assert requests("pbs", nodes=2, resource_spec=spec) == [spec, *added]


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("-l procs=4", ["mem=1024mb", "procs=4"]),
        ("-l pmem=1gb", ["nodes=1:ppn=4", "pmem=1gb"]),
        ("-L tasks=1:lprocs=4", []),
    ],
)
def test_torques_other_ways_to_ask_replace_ours(own, expected):
    assert requests("torque", [own], cores=4, memory="1GiB") == expected


def test_a_users_gpus_leave_torques_cores():
    assert requests("torque", ["-l gpus=2"], cores=4, gpus=1) == ["nodes=1:ppn=4", "gpus=2"]


@pytest.mark.parametrize("scheduler", ["pbs", "torque", "moab"])
def test_the_account_may_come_from_the_environment(scheduler):
    site = {"printenv PBS_ACCOUNT": "P123\n"}
    assert "-A P123" in header(scheduler, site=site)
    assert "-A mine" in header(scheduler, site=site, account="mine")


def test_everyday_options_of_pbs():
    options = {"constraint": "model=rome:big=True", "exclusive": True, "nodes": 2}
    assert requests("pbs", **options) == [
        "select=2:ncpus=1:model=rome:big=True",
        "place=scatter:excl",
    ]
    assert header("pbs", queue="workq", reservation="R12.node1")[1] == "-q R12"


@pytest.mark.parametrize("scheduler", ["torque", "moab"])
def test_everyday_options_of_torque_and_moab(scheduler):
    assert requests(scheduler, constraint="fast:big", qos="high", reservation="me.7") == [
        "nodes=1:ppn=1:fast:big",
        "qos=high",
        "advres=me.7",
    ]
    assert "-n" in header(scheduler, exclusive=True)


@pytest.mark.parametrize(
    ("scheduler", "options", "words"),
    [
        ("pbs", {"qos": "high"}, "Unknown option 'qos'"),
        ("pbs", {"constraint": "rome"}, "like 'model=rome"),
        ("pbs", {"constraint": "a=b,walltime=1"}, "constraint="),
        ("pbs", {"constraint": "a=b", "resource_spec": "select=1"}, "Write ':a=b' there"),
        ("pbs", {"exclusive": True, "resource_spec": "select=1,place=free"}, "':excl'"),
        ("pbs", {"exclusive": True, "job_extra_directives": "-l mem=1gb"}, "in a select"),
        ("pbs", {"gpus": "a100:1"}, "type of GPU"),
        ("torque", {"gpus": "a100:1"}, "type of GPU"),
        ("torque", {"qos": "a -q b"}, "qos="),
        ("torque", {"constraint": "a", "job_extra_directives": "-l nodes=1"}, "Write ':a' there"),
    ],
)
def test_what_cannot_be_asked_for_is_refused(scheduler, options, words):
    with pytest.raises(ConfigError, match=words):
        Bench(scheduler, **options)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Inside a job of two hosts with three lines each. It puts a shell script on the PATH."""
    (tmp_path / "nodefile").write_text("node1\n" * 3 + "node2\n" * 3)
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodefile"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, code):
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o700)

    return install


def test_the_launcher_starts_one_task_on_each_host(install):
    install("pbsdsh", 'echo "$2 $4 ($5)"')
    assert nodes.ONCE_ON_EACH_HOST in Bench("pbs", nodes=2).script
    argv = [*shlex.split(nodes.ONCE_ON_EACH_HOST), "script", "a b"]
    started = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    assert sorted(started.splitlines()) == ["0 script (a b)", "3 script (a b)"]


def test_the_launcher_passes_sigterm_on(install):
    install("pbsdsh", "echo $$; exec sleep 60")
    with subprocess.Popen(shlex.split(nodes.ONCE_ON_EACH_HOST), stdout=subprocess.PIPE) as launcher:
        tasks = [int(launcher.stdout.readline()) for _ in range(2)]
        wait_until(lambda: psutil.Process(launcher.pid).status() == psutil.STATUS_SLEEPING)
        launcher.send_signal(signal.SIGTERM)
        launcher.wait(10)
    assert not any(map(psutil.pid_exists, tasks))


@pytest.mark.parametrize("scheduler", ["pbs", "torque", "moab"])
@pytest.mark.parametrize(
    ("size", "each"),
    [("4gb", 2 * GIB), ("4096MB", 2 * GIB), (f"{4 * GIB}b", 2 * GIB), ("", None)],
)
def test_in_an_allocation_workers_share_the_jobs_memory(install, scheduler, size, each):
    line = f"    Resource_List.mem = {size}" if size else ""
    install("qstat", f"echo '    resources_used.mem = 5196kb'; echo '{line}'")
    (template,) = configure_pools(scheduler, {"in_allocation": True}, Config(), "0" * 8).values()
    assert (template.spec.nodes, template.spec.memory) == (2, each)
    assert "qstat" not in Bench(scheduler).script
