"""What somebody who waits for workers is told, and when."""

from datetime import datetime
from types import SimpleNamespace

import pytest

from jobqueue_core import JobState
from jobqueue_core.cluster.explaining import Explainer
from jobqueue_core.fleet import WaitingJobs

NOON = datetime(2030, 1, 1, 12).timestamp()


def told(queue_at, seconds):
    """The warnings, by the second at which they came. ``queue_at`` gives a reason and a start."""
    said, second = {}, 0

    def waiting():
        reason, start = queue_at(second)
        expected = start and datetime.fromtimestamp(NOON + start)
        return [WaitingJobs(JobState.PENDING, reason, 2, "7_1", expected)]

    fleet = SimpleNamespace(waiting=waiting, summary=lambda: SimpleNamespace(closing=False))
    pool = SimpleNamespace(name="", target=2, adaptive=None, fleet=fleet)
    explainer = Explainer([pool], lambda message: said.update({second: message}))
    for second in range(seconds):
        explainer.review(NOON + second, waiting=True, has_workers=False)
    return said


def test_a_wait_is_explained_once():
    assert told(lambda second: ("PartitionDown", None), 3600) == {
        20: "Waiting for workers: job 7_1 and 1 more are pending (PartitionDown), "
        "with no estimated start."
    }


def test_a_new_reason_or_estimate_is_told_but_not_a_small_change():
    def queue_at(second):
        if second < 100:
            return "Priority", None
        return "Resources", 3600 + second if second < 200 else 7200

    said = told(queue_at, 600)
    assert list(said) == [20, 101, 200]
    assert said[200].endswith("(Resources), expected to start at 14:00:00.")


def test_a_queue_that_never_settles_gives_no_flood_of_warnings():
    assert list(told(lambda second: (f"Reason{second}", None), 180)) == [20, 65, 110, 155]


@pytest.mark.parametrize("closing", [False, True])
def test_a_cluster_that_is_closing_does_not_ask_for_scale(closing):
    fleet = SimpleNamespace(waiting=list, summary=lambda: SimpleNamespace(closing=closing))
    said = []
    explainer = Explainer([SimpleNamespace(target=0, adaptive=None, fleet=fleet)], said.append)
    for second in range(60):
        explainer.review(NOON + second, waiting=True, has_workers=False)
    assert ["Call scale()" in each for each in said] == ([] if closing else [True])
