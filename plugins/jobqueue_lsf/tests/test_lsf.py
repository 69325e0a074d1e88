import re
from datetime import timedelta
from pathlib import Path

import pytest
from transcripts import load_transcripts

from jobqueue_core import CommandError, ConfigError, Failure, JobState, Result, Status, make_cluster
from jobqueue_core.testing import Bench, Conformance, Samples

SEEN = load_transcripts(Path(__file__).with_name("transcripts.jsonl"))
VOLCLAVA = {"lsid": SEEN["lsid on volclava"]}
LSF_10 = {"lsid": SEEN["lsid on LSF 10"]}
LSF_9 = {"lsid": "IBM Platform LSF Standard 9.1.1.1, Jun 21 2013\n"}


def seen(start):
    (result,) = (result for case, result in SEEN.items() if case.startswith(start))
    return result


def header(site=None, **options):
    return [line.removeprefix("#BSUB ") for line in Bench("lsf", site=site, **options).header]


def test_header():
    options = {"cores": 4, "memory": "8GiB", "queue": "general", "project": "Gene Library"}
    assert header(LSF_10, **options, walltime="01:00:00", gpus=2, log_directory="/logs") == [
        "-J dask-worker-00000000-1",
        "-q general",
        '-P "Gene Library"',
        "-n 4",
        "-M 8192MB",
        "-W 01:00",
        '-gpu "num=2/host"',
        "-o /logs/dask-worker-00000000-1-1.out",
        '-R "select[mem>=8192MB] span[hosts=1] rusage[mem=8192MB/host]"',
    ]


def test_gpus_are_a_bare_number_before_fix_pack_9():
    assert '-gpu "num=2"' in header(lsf_version="10.1.0.8", gpus=2)


def test_a_jobs_memory_limit_covers_all_its_hosts():
    options = {"cores": 4, "memory": "8GiB", "nodes": 3}
    requirement = '-R "select[mem>=8192MB] span[ptile=4] rusage[mem=8192MB/host]"'
    assert {"-M 24576MB", requirement} <= set(header(LSF_10, **options))
    assert "-M 2048MB" in header(LSF_10, **options, limit_memory_per="slot")


def test_one_core_needs_no_span():
    assert not [line for line in header() if line.startswith("-R")]


@pytest.mark.parametrize(("text", "minutes"), [("00:30", 30), ("1:30", 90), (90, 90), ("61s", 2)])
def test_walltime(text, minutes):
    assert Bench("lsf", walltime=text).walltime == timedelta(minutes=minutes)


@pytest.mark.parametrize(
    ("site", "conf", "limit", "reserved"),
    [
        (LSF_9, "", "8388608", "8192"),
        (VOLCLAVA, "", "8192", "8192"),
        (LSF_10, "", "8192MB", "8192MB"),
        (LSF_10, "LSF_UNIT_FOR_LIMITS=GB", "8", "8"),
        (LSF_9, "LSF_UNIT_FOR_LIMITS=KB", "8388608", "8388608"),
        (LSF_9, 'LSF_UNIT_FOR_LIMITS=KB\nLSF_UNIT_FOR_LIMITS = "G" # since May', "8", "8"),
        (LSF_9, "\ufeffLSF_UNIT_FOR_LIMITS='mb'\r\n#LSF_UNIT_FOR_LIMITS=GB\r\n", "8192", "8192"),
    ],
)
def test_memory_is_the_same_under_any_unit(site, conf, limit, reserved):
    lines = header({**site, "/bin/sh": conf}, memory="8GiB")
    assert f"-M {limit}" in lines
    assert re.fullmatch(rf'-R "select\[mem>={reserved}\b.*\] rusage\[mem={reserved}\]"', lines[-1])


def test_a_coarse_unit_is_avoided_or_rounded_up():
    assert "-M 1536MB" in header(LSF_10, memory="1.5GiB", lsf_units="GB")
    assert "-M 2" in header(LSF_9, memory="1.5GiB", lsf_units="GB")


def test_lsf_conf_is_sought_in_order(tmp_path, monkeypatch):
    def limit():
        with make_cluster("lsf", memory="8GiB", lsf_version="9", scheduler_host="127.0.0.1") as c:
            return next(line for line in c.job_header.split("\n") if " -M " in line)

    for variable, unit in (("LSF_ENVDIR", "GB"), ("LSF_CONFDIR", "MB")):
        (tmp_path / unit).mkdir()
        (tmp_path / unit / "lsf.conf").write_text(f"LSF_UNIT_FOR_LIMITS={unit}\n")
        monkeypatch.setenv(variable, str(tmp_path / unit))
    assert limit() == "#BSUB -M 8"
    (tmp_path / "GB/lsf.conf").unlink()
    assert limit() == "#BSUB -M 8192"


@pytest.mark.parametrize(
    ("parameters", "options", "reserved"),
    [
        ("RESOURCE_RESERVE_PER_TASK = N", {}, 8192),
        ("RESOURCE_RESERVE_PER_TASK = Y", {}, 2048),
        ("RESOURCE_RESERVE_PER_SLOT = Y", {}, 2048),
        ("", {}, None),
        ("", {"reserve_memory_per": "slot"}, 2048),
        ("RESOURCE_RESERVE_PER_TASK = N", {"reserve_memory_per": "none"}, None),
    ],
)
def test_a_reservation_is_never_a_guess(parameters, options, reserved):
    lines = header({**LSF_9, "bparams": parameters}, cores=4, memory="8GiB", **options)
    requirement = "span[hosts=1]"
    if reserved:
        requirement = f"select[mem>={reserved}] {requirement} rusage[mem={reserved}]"
    assert [line for line in lines if line.startswith("-R")] == [f'-R "{requirement}"']


@pytest.mark.parametrize(
    ("own", "merged"),
    [
        (['-R "rusage[mem=4096]"'], "span[hosts=1] rusage[mem=4096]"),
        (["-R rusage[scratch=9]"], "select[mem>=1024] span[hosts=1] rusage[mem=1024:scratch=9]"),
        (["-R 'span[ptile=2]'"], "select[mem>=1024] rusage[mem=1024] span[ptile=2]"),
        (
            ["-R avx2", '-R "select[a || b]"'],
            "select[(avx2) && (a || b) && (mem>=1024)] span[hosts=1] rusage[mem=1024]",
        ),
        (['-R "2*{span[hosts=1]} + {gpu}"'], "2*{span[hosts=1]} + {gpu}"),
    ],
)
def test_a_users_requirement_merges_with_ours(own, merged):
    lines = header(
        LSF_9, cores=2, memory="1GiB", reserve_memory_per="host", job_extra_directives=own
    )
    assert [line for line in lines if line.startswith("-R")] == [f'-R "{merged}"']


def test_ncpus_and_mem_are_what_the_workers_share():
    script = Bench("lsf", site=VOLCLAVA, ncpus=4, mem=2**32, processes=2).script
    assert "#BSUB -n 4\n" in script
    assert "#BSUB -M 4096\n" in script
    assert f"--nthreads 2 --memory-limit {2**31} " in script


@pytest.mark.parametrize(
    "options",
    [{"project": 'a"b'}, {"project": "#1"}, {"job_name": "a[b]"}, {"job_name": "a" * 201}],
)
def test_what_lsf_cannot_take_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Bench("lsf", **options)


def test_the_script_goes_by_stdin_or_by_path_with_its_directives():
    bench = Bench("lsf")
    assert bench.submit(seen("submit an array"), jobs=2).ids == ("2[1]", "2[2]")
    assert bench.commands[0].argv == ["bsub", "-J", "dask-worker-00000000-1[1-2]"]
    script = bench.commands[0].stdin
    bench = Bench("lsf", use_stdin=False, project="Gene Library")
    bench.submit(seen("submit to a named"))
    assert bench.commands[0].stdin is None
    assert bench.commands[0].argv[:5] == ["bsub", "-P", "Gene Library", "-n", "1"]
    assert bench.commands[0].argv[-1] == str(script)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("submit to a named queue", "1"),
        ("submit with an esub banner", "1"),
        ("submit rejected: unknown queue", Failure.REFUSED),
        ("submit rejected: -W", Failure.REFUSED),
        ("submit rejected by esub", Failure.REFUSED),
        ("submit at the pending limit", Failure.LIMIT),
        ("submit with mbatchd down", Failure.OUTAGE),
        ("submit with mbatchd frozen", Failure.OUTAGE),
    ],
)
def test_submit(case, expected):
    outcome = Bench("lsf").submit(seen(case))
    assert (outcome.failure or outcome.ids[0]) == expected
    assert not outcome.failure or seen(case).stderr.strip() in outcome.message


@pytest.mark.parametrize(
    ("words", "failure"),
    [
        ("Pending job slots threshold reached", Failure.LIMIT),
        ("Contacting batch daemon: Communication timeout", Failure.OUTAGE),
        ("Timeout on connect call to server", Failure.OUTAGE),
    ],
)
def test_other_passing_failures(words, failure):
    assert Bench("lsf").submit(Result(255, "", f"{words}. Job not submitted.\n")).failure is failure


def test_zero_is_never_an_id():
    assert Bench("lsf").submit("Job <0> is submitted to queue <normal>.\n").ids == ()


def test_status_on_the_older_family_with_pending_reasons():
    bench = Bench("lsf", site=VOLCLAVA)
    asked = ["1", "2", "3", "4", "5", "9999"]
    statuses = bench.status(asked, seen("status, -w form"), seen("pending reasons"))
    assert {i: s.state.value for i, s in statuses.items() if i != "6"} == {
        **dict.fromkeys(("1", "2[1]", "2[2]"), "running"),
        **dict.fromkeys(("2[3]", "2[4]"), "pending"),
        "3": "held",
        "4": "completed",
        "5": "failed",
    }
    assert statuses["2[3]"].reason.startswith("The job array has reached its running element limit")


def test_status_on_lsf_10():
    statuses = Bench("lsf", site=LSF_10).status(
        ["4711", "4712", "4713"], seen("status on LSF 10, with exit")
    )
    assert statuses["4711[1]"] == Status(JobState.RUNNING)
    assert statuses["4711[2]"] == Status(JobState.PENDING, "New job is waiting for scheduling;")
    assert (statuses["4711[3]"].state, statuses["4711[3]"].exit_code) == (JobState.TIMEOUT, 140)
    assert statuses["4712"].reason.startswith("TERM_MEMLIMIT")
    assert statuses["4713"].state is JobState.COMPLETED


@pytest.mark.parametrize("reason", ["TERM_OWNER", "TERM_FORCE_ADMIN", "TERM_BUCKET_KILL"])
def test_every_kind_of_bkill_is_a_cancellation(reason):
    statuses = Bench("lsf", site=LSF_10).status(["7"], f"7|0|EXIT|-|{reason}: job killed|-\n")
    assert statuses["7"].state is JobState.CANCELLED


def test_an_unknown_version_falls_back():
    answers = seen("status: the LSF 10 form is refused"), seen("status, -w form"), ""
    assert Bench("lsf").status(["1"], *answers)["1"].state is JobState.RUNNING


@pytest.mark.parametrize("case", ["status with no jobs", "status on LSF 10 with no jobs"])
def test_no_jobs_is_an_answer(case):
    assert Bench("lsf").status(["7"], seen(case)) == {}
    assert Bench("lsf").find(seen(case)).failure is None


@pytest.mark.parametrize("answer", [seen("status, -json form, with mbatchd down"), Result(0)])
def test_an_outage_is_no_answer(answer):
    with pytest.raises(CommandError):
        Bench("lsf").status(["7"], answer)
    assert Bench("lsf").find(answer).failure is Failure.OUTAGE


def test_an_array_is_found_by_its_tag():
    listing = seen("status, -w form").stdout
    assert Bench("lsf").find(listing, jobs=2, tag="a1").ids == ("2[1]", "2[2]")


@pytest.mark.parametrize("case", [case for case in SEEN if case.startswith("cancel")])
def test_cancelling_what_has_ended_is_no_failure(case):
    assert Bench("lsf").cancel(["4"], SEEN[case]).failure is None


def test_one_real_complaint_fails_a_cancel():
    answer = Result(255, "", "Job <4>: Job has already finished\nJob <5>: User permission denied\n")
    assert Bench("lsf").cancel(["4", "5"], answer).failure is Failure.REFUSED


class TestConformance(Conformance):
    scheduler = "lsf"
    samples = Samples.load(
        Path(__file__).with_name("samples.json"), outage=seen("submit with mbatchd frozen")
    )


@pytest.mark.parametrize(("reserved", "limit"), [("20000", 20000), ("20GB", 20480), ("9", 19074)])
def test_the_limit_is_never_below_the_users_own_reservation(reserved, limit):
    own = f'-R "rusage[mem={reserved}]"'
    header = Bench("lsf", mem=20e9, lsf_units="mb", job_extra_directives=[own]).header
    assert f"#BSUB -M {limit}" in header
