"""What is the same wherever a detached cluster runs: the choice of its place, and the wait."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Mapping
from typing import Any

from jobqueue_core.batch.configure import default_scheduler
from jobqueue_core.batch.user_options import UserOptions, without_none
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.detached.over_ssh import OverSsh
from jobqueue_core.errors import JobqueueError
from jobqueue_core.options.sources import Config
from jobqueue_core.plugins import registry

logger = logging.getLogger("jobqueue")

Place = OnThisHost | OverSsh

_DETACHING = ("detach", "scheduler_job")


def options_if_detached(scheduler: str | None, keywords: Mapping[str, Any]) -> UserOptions | None:
    """None for a cluster that is to run in this process."""
    config = Config()
    is_mentioned = without_none(keywords).keys() & _DETACHING or config.mentions(_DETACHING)
    if not (is_mentioned or _is_a_plugins_default(scheduler, keywords, config)):
        return None
    own = {name: value for name, value in keywords.items() if name not in ("asynchronous", "loop")}
    options = UserOptions(scheduler or default_scheduler(config), own, config)
    return options if options.detaches else None


def _is_a_plugins_default(
    scheduler: str | None, keywords: Mapping[str, Any], config: Config
) -> bool:
    """Detection runs commands, so with no name every installed plugin is asked."""
    named = scheduler or config.default_scheduler
    passed_in = keywords.get("plugins") or ()
    for name in [named] if named else registry.installed():
        with contextlib.suppress(JobqueueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Making the cluster says all that is wrong.
            if UserOptions(name, {"plugins": passed_in}, config).detaches:
                return True
    return False


def place_of(name: str) -> Place:
    here, there = OnThisHost(name), OverSsh.remembered(name)
    # The two hosts may share their files.
    return there if there and not here.answers() else here


def await_contact(place: Place) -> dict[str, Any]:
    """The cluster's ``contact``, or its ``ending``. Meanwhile the user hears why it waits."""
    known = ""
    advice = " It stays in the queue if you interrupt this wait; `jobqueue stop` cancels it."
    while "waiting" in (state := place.look(known)):
        if state["waiting"] not in ("", known):
            logger.warning("Waiting for the cluster %r. %s%s", place.name, state["waiting"], advice)
            advice = ""
        known = state["waiting"]
    return state


def stop_through_files(place: Place) -> bool | None:
    """Whether there was such a cluster. None if its files are of no use."""
    try:
        return place.stop()
    except JobqueueError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        return None
