"""Where the cluster's messages go, and which of Dask's are hidden."""

import contextvars
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from jobqueue_core.testing import wait_until


def test_a_warning_does_not_belong_to_the_notebook_cell_that_made_the_cluster(start, caplog):
    cell, seen = contextvars.ContextVar("cell", default="the latest"), []  # As in ipykernel.

    def note_the_cell(record):
        if record.name == "jobqueue" and record.levelname == "WARNING":
            seen.append(cell.get())
        return True

    caplog.handler.addFilter(note_the_cell)

    def first_cell():
        cell.set("the first")
        return start(job_script_prologue="exit 1", n_workers=1)

    try:
        contextvars.copy_context().run(first_cell)
        assert wait_until(lambda: seen)[0] == "the latest"
    finally:
        caplog.handler.removeFilter(note_the_cell)


def test_dasks_log_stays_quiet_until_the_last_cluster_closes(start, request):
    def shows(name, level):
        record = logging.LogRecord(name, level, "", 0, "text", (), None)
        return level >= handler.level and bool(handler.filter(record))

    handler, logger = logging.StreamHandler(), logging.getLogger("distributed")
    logger.addHandler(handler)
    request.addfinalizer(lambda: logger.removeHandler(handler))
    first, second = start(), start()
    first.close()
    assert not shows("distributed.core", logging.INFO)
    assert shows("distributed.core", logging.WARNING)
    assert shows("jobqueue.commands", logging.DEBUG)  # The user may have one handler for both.
    second.close()
    assert shows("distributed.core", logging.INFO)
    assert not [*logger.getChild("scheduler").filters, *logger.getChild("comm.tcp").filters]


def test_clusters_that_start_at_once_do_not_blame_dask_for_a_half_imported_dashboard(
    start, caplog, monkeypatch
):
    class SlowlyWithoutBokeh:
        def find_spec(self, name, *details):
            if name == "bokeh":
                time.sleep(0.5)
                raise ModuleNotFoundError(name)

    monkeypatch.setattr(sys, "meta_path", [SlowlyWithoutBokeh(), *sys.meta_path])
    with ThreadPoolExecutor() as threads:
        list(threads.map(start, ["local"] * 3))
    assert "it lacks" not in caplog.text
