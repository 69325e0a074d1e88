"""The conformance kit must catch faulty plugins, and say what to change."""

from pathlib import Path

import pytest

from jobqueue_core import ConfigError, Result
from jobqueue_core.batch.configure import detected
from jobqueue_core.testing import Bench, Conformance, Samples

ROOT = Path(__file__).parents[2]
TEMPLATES = ROOT / "jobqueue_core/cli/templates/scheduler"
ARRAYS = """
from jobqueue_core import Variables
@hookimpl
def job_variables():
    return Variables(array_index="$INDEX")
"""
# The scaffold's plugin, with every option, a search and directives that the core can read.
FULLER = [
    ('("project", "account", "gpus")', '("project",)'),
    (
        '        f"--cores',
        """        job.gpus and f"--gpus {job.gpus}",
        job.account and f"--account {quote(job.account, 'account')}",
        f"--cores""",
    ),
    (
        "STATES = {",
        """@hookimpl
def find_submission(job):
    result = yield Command(["toystat", "--names"])
    rows = [line.split() for line in result.checked().stdout.splitlines()]
    if any(len(row) != 2 for row in rows):
        raise result.unexpected()
    return [job_id for job_id, name in rows if name.endswith(job.tag)]

STATES = {""",
    ),
]
SYNTAX = """
from jobqueue_core import Syntax
@hookimpl
def directive_syntax():
    return Syntax(prefix={!r}, settings={{"walltime": Syntax.flag("--time")}}, bare_walltimes="M")
"""
AS_FLAGS = ('f"#TOY {line}"', "line", "STATES = {", SYNTAX.format("") + "STATES = {")
LAUNCHER = ("STATES = {", "@hookimpl\ndef build_launcher():\n    return 'toyrun'\nSTATES = {")
WARNING = (
    "    lines = [",
    '    __import__("warnings").warn("Mind your cores, memory, walltime and gpus.")\n    lines = [',
)
# By the part of the kit that is to catch them, which is all that is run.
FAULTS = {}
FAULTS["in_full and cores"] = {
    "cores dropped": ('f"--cores {job.cores}"', "None", "Ask for job.cores"),
    "one core, with a warning": ("{job.cores}", "1", *WARNING, "Ask for job.cores"),
    "half the cores": ("{job.cores}", "{job.cores // 2 or 1}", "Ask for job.cores on each node"),
    "cores capped": ("{job.cores}", "{min(job.cores, 128)}", "cores=251 is asked for as 128"),
    "cores only choose a queue": ("--cores {job.cores}", "--big {job.cores > 8}", "cores=2 is"),
}
FAULTS["in_full and memory"] = {
    "memory dropped": ("job.memory and", "False and", "Ask for job.memory"),
    "bytes as mebibytes": ("{job.memory_mib}M", "{job.memory}M", "job.memory is in bytes"),
    "half the memory, bare": ("{job.memory_mib}M", "{job.memory_mib // 2}", "asked for as 750"),
    "memory rounded down": ("{job.memory_mib}M", "{job.memory >> 30}G", "asked for as 1G"),
    "memory capped": ("{job.memory_mib}M", "{min(job.memory_mib, 64000)}M", *WARNING, "as 64000M"),
}
FAULTS["in_full and walltime"] = {
    "walltime dropped": ("job.walltime and", "False and", "Ask for job.walltime"),
    "minutes as hours": ("{job.walltime_clock}", "{job.walltime_minutes}:00:00", "Check its unit"),
    "seconds as minutes": ("{job.walltime_clock}", "{job.walltime.seconds}m", "Check its unit"),
    "days left out": ("{job.walltime_clock}", "{job.walltime.seconds}s", "asked for as 82800s"),
    "walltime capped": ("{job.walltime_clock}", "{min(job.walltime_minutes, 2880)}", "as 2880"),
    "bare seconds where minutes are meant": (
        *("{job.walltime_clock}", "{job.walltime.seconds}"),
        *("STATES = {", SYNTAX.format("#TOY") + "STATES = {"),
        "Check its unit",
    ),
}
FAULTS["in_full and gpus"] = {
    "GPUs dropped": ("job.gpus and", "False and", "Ask for job.gpus"),
    "GPUs dropped, with a warning": ("job.gpus and", "False and", *WARNING, "Ask for job.gpus"),
    "one GPU for three": ("{job.gpus}", "1", "gpus=2 is asked for as 1"),
}
FAULTS["in_full and nodes"] = {
    "nodes dropped": (*LAUNCHER, "Ask for job.nodes"),
    "nodes capped": (
        *LAUNCHER,
        *("{job.cores}", "{job.cores} --nodes {min(job.nodes, 2)}"),
        "nodes=3 is asked for as 2",
    ),
}
FAULTS["in_full and (account or queue or project)"] = {
    "account dropped": ("job.account and", "False and", "Ask for job.account"),
    "queue dropped": ("job.queue and", "False and", "Ask for job.queue"),
    "queue cut short": ("quote(job.queue,", "quote(job.queue[:15],", "Ask for job.queue"),
    "project dropped": ('("project",)', "()", "Ask for job.project"),
}
FAULTS["not in_full"] = {
    "header not passed on": (*AS_FLAGS, "must take header"),
    "header split at every space": (
        *AS_FLAGS,
        *("script: Path)", "script, header)"),
        *('"toysub", ', '"toysub", *" ".join(header).split(), '),
        "shlex.split",
    ),
    "search finds nothing": ("if name.endswith(job.tag)", "if False", "could be doubled or leaked"),
    "search finds all": (" if name.endswith(job.tag)", "", "another cluster's job for its own"),
    "search takes a prefix": ("name.endswith(job.tag)", "job.tag in name", "a later job for its"),
    "name without the tag": ("job.unique_name", "job.name", "Give the scheduler job.unique_name"),
    "an account is needed": (
        "    lines = [",
        "    if not job.account:\n        raise ConfigError('Give an account.')\n    lines = [",
        "options = {'account'",
    ),
    "no prefix": ('f"#TOY {line}"', "line", "Start each line"),
    "None in the header": ('job.memory and f"--memory', 'f"--memory', "Leave a directive out"),
    "no quoting": ("quote(job.queue, 'queue')", "job.queue", "Use quote"),
    "naive quoting": ("quote(job.queue, 'queue')", "chr(34) + job.queue + chr(34)", "Use quote"),
    "script left out": (", str(script)]", "]", "must pass on the script"),
    "through a shell": (
        '["toysub", str(script)]',
        '["sh", "-c", f"toysub {script}"]',
        "starts a shell",
    ),
    "first number": (
        'result.job_id(r"Submitted job (\\d+)")',
        're.search(r"\\d+", result.stdout)[0]',
        "own line",
    ),
    "exit code ignored": (
        "result.checked().stdout.splitlines():",
        "result.stdout.splitlines():",
        "would die",
    ),
    "nonsense ignored": (
        "            raise result.unexpected()",
        "            continue",
        "would die",
    ),
    "wrong key": ("statuses[row[1]]", "statuses[int(row[1])]", "as parse_job_id spells it"),
    "first id only": ('"toydel", *job_ids', '"toydel", job_ids[0]', "cover all of job_ids"),
    "own I/O": (
        "    lines = [",
        '    __import__("subprocess").run("true")\n    lines = [',
        "ran a program itself",
    ),
    "array not asked for": (
        "    return statuses\n",
        f"    return statuses\n{ARRAYS}",
        "must ask for job.array_size",
    ),
    "refusal retried": ('"cannot reach the server"', '""', "retried for ever"),
    "outage fatal": ('"cannot reach the server"', '"never said"', "Give Failure.OUTAGE"),
}
PART_FOR = {fault: part for part, faults in FAULTS.items() for fault in faults}


def from_template(name):
    text = (TEMPLATES / f"{name}.py.tmpl").read_text()
    return text.replace("${name}", "toy").replace("$name", "toy").replace("$NAME", "TOY")


def run_kit(install, pytester, *changes, test_changes=(), flags=()):
    """Each two of ``changes`` are a piece of the plugin's source, and what takes its place."""
    source, test = from_template("plugin"), from_template("test")
    for right, wrong in [*FULLER, *zip(changes[::2], changes[1::2], strict=True)]:
        assert right in source
        source = source.replace(right, wrong)
    install(source)
    more = 'array="Submitted job 5", found=["4711 w-00000000-1"], gone='
    for old, new in [("gone=", more), *test_changes]:
        test = test.replace(old, new)
    pytester.makepyfile(test)
    return pytester.runpytest("--tb=line", "-rs", "-p", "no:hypothesispytest", *flags)


@pytest.mark.parametrize("fault", PART_FOR)
def test_a_faulty_plugin_is_told_what_to_change(install, pytester, fault):
    *changes, advice = FAULTS[PART_FOR[fault]][fault]
    outcome = run_kit(install, pytester, *changes, flags=["--exitfirst", "-k", PART_FOR[fault]])
    assert outcome.parseoutcomes()["failed"]
    assert advice in outcome.stdout.str().partition("short test summary")[0]


@pytest.mark.parametrize(
    "changes",
    [
        (),
        (
            *AS_FLAGS,
            *("script: Path)", "script, header)"),
            *('"toysub", ', '"toysub", *__import__("shlex").split(" ".join(header)), '),
        ),
    ],
)
def test_a_right_plugin_passes(install, pytester, changes):
    assert run_kit(install, pytester, *changes).ret == 0


@pytest.mark.parametrize(
    ("option", "right", "also_right"),
    [
        ("walltime", "{job.walltime_clock}", "{job.walltime.total_seconds()}"),
        ("walltime", "{job.walltime_clock}", "{job.walltime.total_seconds() / 3600}h"),
        ("walltime", "{job.walltime_clock}", "{-(-job.walltime_minutes // 60)}:00:00"),
        ("memory", "{job.memory_mib}M", "{-(-job.memory // 10**9)}gb"),
        ("memory", "{job.memory_mib}M", "{job.memory // 1024}"),
        ("cores", "{job.cores}", "{-(-job.cores // 64) * 64}"),
        (
            "cores",
            "    lines = [",
            "    if job.cores > 32:\n        raise ConfigError('Too many cores.')\n    lines = [",
        ),
    ],
)
def test_other_units_rounding_up_and_refusing_pass(install, pytester, option, right, also_right):
    outcome = run_kit(install, pytester, right, also_right, flags=["-k", f"in_full and {option}"])
    outcome.assert_outcomes(passed=1)


def test_a_plugin_that_needs_an_account_fails_one_test_until_it_has_one(install, pytester):
    needs = FAULTS["not in_full"]["an account is needed"][:-1]
    counts = run_kit(install, pytester, *needs).parseoutcomes()
    assert (counts["failed"], counts.get("passed")) == (1, None)


def test_with_its_account_it_passes(install, pytester):
    needs, given = (
        FAULTS["not in_full"]["an account is needed"][:-1],
        ("options = {}", "options = {'account': 'a'}"),
    )
    assert run_kit(install, pytester, *needs, test_changes=[given]).ret == 0


def test_a_test_class_that_is_silent_on_memory_is_told_what_to_add(install, pytester):
    silent = ("cannot_ask_for = []", "")
    dropped, only = ("job.memory and", "False and"), ["-k", "in_full and memory"]
    outcome = run_kit(install, pytester, *dropped, test_changes=[silent], flags=only)
    assert outcome.ret == 1
    assert "set cannot_ask_for = ['memory']" in outcome.stdout.str()


class Example(Conformance):
    @pytest.fixture(autouse=True)
    def _install(self, install):
        package = f"jobqueue_{self.scheduler}"
        install((ROOT / "examples" / package / package / "plugin.py").read_text(), self.scheduler)


class TestToy(Example):
    scheduler = "toy"
    cannot_ask_for = ("memory", "walltime")
    samples = Samples(job_id="7", accepted="Queued as 7\n", refused=Result(1))


class TestMySite(Example):
    scheduler = "mysite"
    samples = Samples.load(ROOT / "plugins/jobqueue_slurm/tests/samples.json")


class TestSlurmRest(Example):
    scheduler = "slurmrest"
    samples = Samples.load(
        ROOT / "examples/jobqueue_slurmrest/samples.json",
        outage=Result(7, "", "curl: (7) Failed to connect to localhost port 6820"),
    )


class TestLocal(Conformance):
    scheduler = "local"
    samples = Samples(
        job_id="7",
        accepted="7\n",
        array="7\n8\n",
        alive=["/proc/7/environ\n"],
        gone=[Result(2)],
        refused=Result(1),
    )


def test_the_example_site(install, tmp_path, monkeypatch):
    install((ROOT / "examples/jobqueue_mysite/jobqueue_mysite/plugin.py").read_text(), "mysite")
    site = {"/opt/mysite/bin/default-account": "ab12\n"}
    bench = Bench(
        "mysite", site=site, cores=4, gpus=1, image="/a b.sif", stage="/data/x", preload="m"
    )
    wanted = ["-p gpu", "-A ab12", "--mem=16384M", "-t 01:00:00", "--comment=dask", "--preload m"]
    wanted += ["apptainer exec '/a b.sif' python -m", "cp /data/x", "--worker-port 10000:10100"]
    assert [text for text in wanted if text not in bench.script] == []
    assert "--open-mode" not in bench.script
    bench.submit("4")
    assert bench.commands[0].env["MYSITE_TOOL"] == "jobqueue"
    bench.cancel(["4"], "")
    assert str(bench.commands[0]) == "/opt/mysite/bin/cancel 4"
    with pytest.raises(ConfigError, match="at most 12 hours"):
        Bench("mysite", gpus=1, walltime="2d")
    for program, says in (("hostname", "login1.mysite.example.org"), ("sbatch", "slurm 22.05")):
        (tmp_path / program).write_text(f"#!/bin/sh\necho {says}\n")
        (tmp_path / program).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert detected() == ["mysite"]
