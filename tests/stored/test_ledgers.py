"""What releases wrote must open in every later one. Never rewrite ``ledgers/<format>/``."""

import json
import re
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from jobqueue_core import Result
from jobqueue_core.batch.request import JobRequest
from jobqueue_core.recovery.ledger import FORMAT, Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup

STORED = sorted(Path(__file__).parent.glob("ledgers/*/*"))


def facts_of(path):
    return json.loads((path / "cluster.json").read_text())


def test_every_format_is_kept():
    assert {facts_of(path)["format"] for path in STORED} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: facts_of(path)["scheduler"])
def test_a_stored_ledger_opens_whole_and_its_jobs_are_cancelled(stored, state_home, monkeypatch):
    shutil.copytree(stored, state_home / "ledger" / stored.name)
    (ledger,) = Ledger.all()
    assert (ledger.facts()["name"], ledger.owner()) == ("analysis", "elsewhere")
    job = ledger.request().job()
    assert (job.cores, job.memory, job.walltime) == (4, 8 * 2**30, timedelta(hours=2))
    answered, unanswered = ledger.entries()
    assert answered.ids[0].startswith(("15", "Moab.15", "f3VRP3DH"))
    assert (unanswered.tag, unanswered.ids) == (f"{stored.name}-2", ())

    words = set()
    monkeypatch.setattr(JobRequest, "run", lambda _, ran: words.update(ran.argv) or Result(0))
    OrphanCleanup(ledger).once(verify=False)
    in_sql = {
        number
        for word in words
        if " in (" in str(word).lower()
        for number in re.findall(r"\d+", word)
    }
    assert words | in_sql >= set(answered.ids)
    assert answered not in ledger.entries()
