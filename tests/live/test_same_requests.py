"""The real scheduler takes our job wherever it takes dask-jobqueue's, and reads the same totals."""

import json
import re
import subprocess

import pytest
from compat import differences, generated, totals

from jobqueue_core.batch.configure import configure
from jobqueue_core.jobscript.script import Contact

CASES = 12


def run(*argv, **more):
    return subprocess.run(argv, capture_output=True, text=True, **more)


def held_on_slurm(argv, script):
    done = run(*argv, "--hold", input=script)
    if done.returncode:
        return None
    job_id = done.stdout.strip()
    shown = run("scontrol", "show", "job", "--oneliner", job_id).stdout
    run("scancel", job_id)
    job = dict(re.findall(r"(\S+?)=(\S*)", shown))
    # For a job that waits, this is only an estimate, which may even exceed its tasks.
    nodes = min(int(job["NumNodes"].partition("-")[0]), int(job["NumTasks"].replace("N/A", "1")))
    per_node = job.get("MinMemoryNode")
    return totals.Totals(
        cores=(job["NumCPUs"].partition("-")[0], job["MinCPUsNode"]),
        memory=totals.size(per_node) * nodes if per_node else job["MinMemoryCPU"],
        nodes=nodes,
        time=job["TimeLimit"],
    )


def held_on_grid_engine(argv, script):
    """-w e refuses what no queue could ever run."""
    done = run(*argv, "-terse", "-h", "-w", "e", input=script)
    if done.returncode:
        return None
    job_id = re.match(r"\d+", done.stdout)[0]
    shown = run("qstat", "-j", job_id).stdout
    run("qdel", job_id)
    lines = [f"#$ -l {found}" for found in re.findall(r"hard resource_list: +(.*)", shown)]
    lines += [f"#$ -pe {n} {c}" for n, c in re.findall(r"environment: +(\S+) range: (\d+)", shown)]
    return totals.sge("\n".join(lines))


@pytest.mark.testbed("slurm", "sge")
def test_the_scheduler_takes_ours_wherever_it_takes_theirs(scheduler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    submit, argv = {
        "slurm": (held_on_slurm, ["sbatch", "--parsable"]),
        "sge": (held_on_grid_engine, ["qsub"]),
    }[scheduler]
    cases, compared, faults = generated.generate(scheduler, CASES), 0, []
    for case, script in zip(cases, generated.their_scripts(cases, tmp_path), strict=True):
        template = differences.ours(case, lambda name, **options: configure(name, options))
        if template and script and (theirs := submit(argv, script)):
            compared += 1
            we = submit(argv, template.script(template.job(), Contact()))
            if we is None or differences.unlisted(case, theirs, we):
                faults.append(f"{json.dumps(case)}\n  theirs {theirs}\n  ours   {we}")
    print(f"Compared {compared} of {len(cases)} set-ups on {scheduler}.")
    assert not faults, f"{len(faults)} differ:\n" + "\n".join(sorted(faults, key=len)[:5])
    assert compared > CASES / 2
