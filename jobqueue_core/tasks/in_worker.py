"""Worker and nanny plugins. They are sent as text, and run where only Dask may be installed."""

import logging
from typing import Any

from distributed import MultiLock, NannyPlugin, WorkerPlugin

OFFER = "jobqueue-offer"
SETUP_FAILED = "jobqueue-setup-failed"
HELD_BY = " of worker "


class Joining(WorkerPlugin):
    """Takes the resources that the owner says this worker has, and reports plugins that fail."""

    def setup(self, worker: Any) -> None:
        self._worker = worker
        worker.stream_handlers[OFFER] = self._take
        _name_worker_in_locks(MultiLock, worker.id)
        logging.getLogger("distributed.worker").addFilter(self._notice_failure)

    def _take(self, resources: dict[str, float]) -> None:
        """This comes before any task, and after all plugins are set up."""
        # From here on, the client that registers a plugin hears of its failure.
        logging.getLogger("distributed.worker").removeFilter(self._notice_failure)
        state = self._worker.state
        for name in resources.keys() - state.total_resources.keys():
            state.total_resources[name] = state.available_resources[name] = resources[name]

    def _notice_failure(self, record: logging.LogRecord) -> bool:
        _report_failure(self._worker, record)
        return True


class NannyJoining(NannyPlugin):
    """Reports the plugins that fail while a nanny starts, such as ``UploadDirectory``."""

    def setup(self, nanny: Any) -> None:
        self._nanny = nanny
        logging.getLogger("distributed.nanny").addFilter(self._notice_failure)

    def _notice_failure(self, record: logging.LogRecord) -> bool:
        if self._nanny.status.name != "running":
            _report_failure(self._nanny, record)
        return True


def _name_worker_in_locks(kind: Any, worker_id: str) -> None:
    """So that the owner can free them once this worker has gone."""
    make = kind.__init__

    def make_and_name(lock: Any, *args: Any, **kwargs: Any) -> None:
        make(lock, *args, **kwargs)
        lock.id = f"{lock.id.partition(HELD_BY)[0]}{HELD_BY}{worker_id}"

    kind.__init__ = make_and_name


def _report_failure(server: Any, record: logging.LogRecord) -> None:
    if str(record.msg).endswith("failed to setup") and record.exc_info:
        news = {"words": record.getMessage(), "error": repr(record.exc_info[1])[:500]}
        server.log_event(SETUP_FAILED, news)
