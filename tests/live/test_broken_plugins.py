"""The live suite must fail plugins whose mistakes only a real scheduler shows."""

import pytest

pytestmark = pytest.mark.testbed("slurm")

BASE = """
from jobqueue_core import Command, hookimpl
@hookimpl
def extends():
    return "slurm"
"""
EDIT = """
@hookimpl
def edit_header(lines):
    return [line.replace({!r}, {!r}) for line in lines]
"""
CLAIMS_ALL = """
@hookimpl
def find_submission(job):
    return (yield Command(["squeue", "--me", "-h", "-o", "%i"])).stdout.split()
"""
CANCELS_ALL = """
@hookimpl
def cancel():
    return Command(["scancel", "--me"])
"""
BILLS_ONE_CORE = """
from dataclasses import replace
@hookimpl(wrapper=True)
def query_status():
    statuses = yield
    return {job_id: replace(status, cores=1) for job_id, status in statuses.items()}
"""
# Each submission changes with the options as it should, so that its text shows no fault.
FAULTS = {
    "cores": (EDIT.format("--cpus-per-task=", "--comment="), "cores_and", "was granted 1."),
    "memory": (EDIT.format("--mem=", "--comment="), "cores_and", "Check the unit in"),
    "bill": (BILLS_ONE_CORE, "cores_and", "has Status.cores=1"),
    "walltime": (EDIT.format("-t 00:01:00", "-t 60"), "granted_its_walltime", "was given 3"),
    "search": (CLAIMS_ALL, "bystander", "Return just the jobs whose name ends"),
    "cancel": (CANCELS_ALL, "bystander", "cancel must name only job_ids"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_plugin_is_told_what_to_change(install, pytester, fault, tmp_path, monkeypatch):
    source, test, advice = FAULTS[fault]
    install(BASE + source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    pytester.makepyfile(
        "from jobqueue_core.testing import LiveSuite\n"
        "class TestIt(LiveSuite):\n"
        "    scheduler = 'toy'\n"
    )
    outcome = pytester.runpytest_subprocess("--tb=line", "-k", test)
    assert outcome.parseoutcomes()["failed"] == 1
    assert advice in outcome.stdout.str()
