"""A plugin that fails while the cluster runs."""

import sys

import pytest

from jobqueue_core import Command, PluginError, hookimpl
from jobqueue_core.testing import wait_until

NEVER_STARTS = {"job_script_prologue": "sleep 600"}


def raising(error):
    raise error


@pytest.mark.parametrize(
    "misdeed",
    [
        lambda: ["scancel", "1"],
        lambda: Command(["scancel"], env={"A": 1}),
        lambda: sys.exit(1),
        lambda: raising(KeyboardInterrupt()),
        lambda: raising(UserWarning("an error, by the user's filter")),
    ],
    ids=["words", "env", "exit", "interrupt", "warning"],
)
@pytest.mark.parametrize("hook", ["cancel", "query_status"])
def test_no_exception_of_a_plugin_ends_polling_and_cancelling(start, hook, misdeed):
    calls = []

    def once():
        calls.append(hook)
        return misdeed() if len(calls) == 1 else None

    site = type("Site", (), {hook: staticmethod(hookimpl(once))})
    cluster = start(plugins=site, n_workers=1, **NEVER_STARTS)
    wait_until(lambda: cluster.jobs and (calls or hook == "cancel"))
    cluster.scale(0)
    wait_until(lambda: cluster.jobs[0].ended_at)
    assert calls


def test_a_malformed_answer_is_raised_where_the_user_waits(start):
    class Site:
        @hookimpl
        def query_status(self):
            yield Command(["true"], env={"A": 1})

    cluster = start(plugins=Site, n_workers=1, **NEVER_STARTS)
    with pytest.raises(PluginError, match=r"Site failed in query_status: .*env\['A'\]"):
        cluster.wait_for_workers(2)
