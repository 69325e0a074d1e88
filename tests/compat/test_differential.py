"""Generated set-ups ask for the same cores, memory, nodes and time as in dask-jobqueue 0.9.0."""

import functools
import json
from pathlib import Path

import pytest
from compat import differences, generated
from compat.totals import READERS, RefusedError

from jobqueue_core.testing import Bench

CASES = 30
SITE = {
    "qconf -spl": "smp\n",
    "qconf -sp smp": "allocation_rule    $pe_slots\n",
    "qconf -sc": "mem_free  mf  MEMORY  <=  YES  YES  0  0\n"
    "h_vmem  h_vmem  MEMORY  <=  YES  NO  0  0",
}


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    cases = [case for name in generated.SCHEDULERS for case in generated.generate(name, CASES)]
    scripts = generated.their_scripts(cases, tmp_path_factory.mktemp("theirs"))
    return list(zip(cases, scripts, strict=True))


@pytest.mark.parametrize("scheduler", generated.SCHEDULERS)
def test_we_ask_for_the_same_totals(scheduler, rendered):
    read, compared, faults = READERS[scheduler], 0, []
    for case, script in rendered:
        if case["scheduler"] != scheduler or script is None:
            continue
        try:
            theirs = read(script)
        except RefusedError:
            continue
        if bench := differences.ours(case, functools.partial(Bench, site=SITE)):
            compared += 1
            we = read(bench.script)
            if totals := differences.unlisted(case, theirs, we):
                faults.append(f"{totals} of {json.dumps(case)}\n  theirs {theirs}\n  ours   {we}")
    print(f"Compared {compared} set-ups on {scheduler}.")
    assert not faults, f"{len(faults)} differ:\n" + "\n".join(sorted(faults, key=len)[:5])
    assert compared > CASES / 2


def test_the_migration_page_lists_each_difference_that_is_allowed():
    page = " ".join((Path(__file__).parents[2] / "docs/migration.md").read_text().split())
    allowed = [*differences.REFUSALS.values(), *differences.TOTALS]
    assert not [words for words in allowed if words not in page]
