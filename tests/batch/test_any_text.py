"""Whatever a user types or a scheduler prints, the result is a right value or our own error."""

import contextlib
import functools
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transcripts import load_transcripts

from jobqueue_core import CommandError, ConfigError, Result
from jobqueue_core.options.units import parse_duration, parse_memory, parse_walltime
from jobqueue_core.testing import Bench

quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
SCHEDULERS = (
    "flux",
    "slurm",
    "lsf",
    "pbs",
    "sge",
    "cobalt",
    "torque",
    "moab",
    "oar",
    "htcondor",
    "drmaa",
)
SEEN = [
    result
    for path in sorted(Path(__file__).parents[2].glob("plugins/*/tests/transcripts.jsonl"))
    for result in load_transcripts(path).values()
]
assert SEEN
bench_of = functools.cache(Bench)


@st.composite
def outputs(draw):
    """Noise, or something that a real scheduler printed with a piece cut out or put in."""
    seen = draw(st.sampled_from(SEEN))
    start, end = sorted(draw(st.integers(0, len(seen.stdout))) for _ in range(2))
    noise = draw(st.text(max_size=20) | st.text('019|[]{}<>":;._- \n²', max_size=20))
    stdout = draw(st.sampled_from([noise, seen.stdout[:start] + noise + seen.stdout[end:]]))
    return Result(draw(st.sampled_from([0, 0, 1, seen.returncode])), stdout, seen.stderr)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@quick
@given(first=outputs(), second=outputs())
def test_parsers_never_stumble_or_invent_an_id(scheduler, first, second):
    bench = bench_of(scheduler)
    for outcome in (bench.submit(first), bench.find(first), bench.cancel(["1"], first)):
        assert " failed in " not in outcome.message
        assert all(re.match(r"[^.\[]*", job_id)[0] in first.stdout for job_id in outcome.ids)
    try:
        statuses = bench.status(["1", "2"], first, second)
    except CommandError as error:
        assert " failed in " not in str(error)  # noqa: PT017
    else:
        assert all(job_id.split("[")[0] in first.stdout + second.stdout for job_id in statuses)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@quick
@given(st.text(st.characters(categories=["L", "P", "Z"]), min_size=1).filter(str.strip))
def test_prose_is_never_an_id_nor_an_empty_queue(scheduler, prose):
    bench, banner = bench_of(scheduler), f"Note: 3 {prose} 4 left\n"
    assert bench.submit(banner).ids == ()
    with pytest.raises(CommandError):
        bench.status(["1"], banner, banner)


def read_back(scheduler, bench):
    """The queue as that scheduler's own rules of quoting would read it."""
    if scheduler == "flux":
        bench.submit()
        (word,) = (word for word in bench.commands[0].argv if word.startswith("--queue="))
        return word.removeprefix("--queue=")
    flag = "-p" if scheduler == "slurm" else "-q"
    lines = [line.split(" ", 2)[2] for line in bench.header if line.split()[1] == flag]
    if not lines or scheduler == "oar":
        bench.submit()
        return bench.commands[0].argv[bench.commands[0].argv.index(flag) + 1]
    if scheduler == "cobalt":
        (word,) = lines[0].split()
        return word
    lexer = shlex.shlex(lines[0], posix=True)
    lexer.whitespace_split = True
    lexer.escape = "\\" if scheduler == "slurm" else ""
    (word,) = lexer
    return re.sub(r"""#.*|["']""", "", word) if scheduler == "sge" else word


@pytest.mark.parametrize("scheduler", SCHEDULERS[:-2])  # The last two have no queue.
@settings(quick, max_examples=40)
@given(st.text("aé '\"#%$\\\n\r\t\u2028`;", min_size=1, max_size=4))
def test_a_value_arrives_intact_or_is_refused_by_name(scheduler, text):
    try:
        bench = Bench(scheduler, queue=text)
    except ConfigError as error:
        assert "queue" in str(error)  # noqa: PT017
    else:
        assert read_back(scheduler, bench) == text


@quick
@given(st.text() | st.text("0123456789:-. hmsdeGiB") | st.floats() | st.integers())
def test_units_give_a_positive_value_or_advice(value):
    for parse in (parse_memory, parse_duration, lambda text: parse_walltime(text, ("M", "H:M"))):
        with contextlib.suppress(ValueError):
            parsed = parse(value)
            assert parsed >= 0 * parsed
