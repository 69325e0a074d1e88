"""Batch schedulers that accept a job which excludes every node."""

import pytest

from jobqueue_core import Result
from jobqueue_core.batch.configure import configure
from jobqueue_core.fleet import Submit
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.recovery.recorded import RecordedClient

BHOSTS = "HOST_NAME STATUS JL/U MAX NJOBS\nnode1 ok - 64 0\nnode2 closed_Full - 64 64\n"


@pytest.mark.parametrize(
    ("scheduler", "program", "listing"),
    [
        ("sge", "qselect", "all.q@node1.site\nshort@node1.site\nall.q@node2.site\n"),
        ("htcondor", "condor_status", "node1.site\nnode1.site\nnode2.site\n"),
        ("lsf", "bhosts", BHOSTS),
    ],
)
@pytest.mark.parametrize(
    ("excluded", "code", "is_sent"),
    [(("node1",), 0, True), (("node1", "node2"), 0, False), (("node1", "node2"), 1, True)],
)
def test_it_is_not_sent_if_no_node_is_left(scheduler, program, listing, excluded, code, is_sent):
    ran = []

    def execute(command, timeout):
        ran.append(command.argv[0])
        return Result(code, listing) if ran[-1] == program else Result(1, "", "no")

    template = configure(scheduler, {}, execute, "0000aaaa")
    ran.clear()
    RecordedClient(template, Ledger.of("0000aaaa"), Contact()).send(
        Submit("0000aaaa-1", 1, excluded)
    )
    assert (ran[0], len(ran) > 1) == (program, is_sent)
