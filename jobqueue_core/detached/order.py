"""The order: all that another process needs to make the cluster as its caller would have."""

from __future__ import annotations

import base64
import contextlib
import os
import pickle
import re
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle
import dask.config

from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.errors import ConfigError, JobqueueError
from jobqueue_core.host.background import import_path
from jobqueue_core.jobscript.worker_config import changed_settings
from jobqueue_core.version import __version__

FORMAT = 1
# These name files or addresses of the caller's own machine.
_NOT_FOR_OTHER_HOSTS = ("distributed.comm.tls", "distributed.dashboard.link")
# A batch scheduler sets these for the owner's own job, and the workers' jobs must not inherit them.
_SET_FOR_ONE_JOB = (
    "TMPDIR",
    "TMP",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)
# These belong to one login, or are credentials that expire. Those of a later caller are better.
_OF_ONE_LOGIN = re.compile(
    r"(SSH_|XDG_|DBUS_|X509_|KRB5).*|DISPLAY|TMP(DIR)?"
    r"|(.*_)?(TOKEN|JWT|SECRET|PASSWORD|CREDENTIALS|(API|ACCESS)_KEY)(_FILE|_ID)?"
)
# Another Python may need other values of these.
_OF_ONE_PYTHON = re.compile(r"PATH|LD_.*|PYTHON.*|CONDA.*|VIRTUAL_ENV")


def pack(options: UserOptions, *, for_another_host: bool = False) -> dict[str, Any]:
    section, keywords = options.flattened()
    settings = changed_settings(_NOT_FOR_OTHER_HOSTS if for_another_host else ())
    try:
        pickled = cloudpickle.dumps((settings, section, keywords))
    except Exception as error:
        raise ConfigError(
            f"The options of a detached cluster must be picklable: {error}."
        ) from error
    return {
        "format": FORMAT,
        "version": __version__,
        "scheduler": options.scheduler,
        "python": sys.executable,
        "directory": os.getcwd(),
        "path": import_path(),
        "environment": None if for_another_host else dict(os.environ),
        "options": base64.b64encode(pickled).decode(),
    }


def unpack(order: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Make this process like the caller. Returns the scheduler's name and the keywords."""
    if order["format"] != FORMAT:
        raise JobqueueError(
            f"jobqueue-core {__version__} at {sys.executable} cannot run a cluster "
            f"for version {order['version']}. Install the same version in both places."
        )
    with contextlib.suppress(OSError):  # This host may not see it.
        os.chdir(order["directory"])
    if order["python"] == sys.executable:
        sys.path[:] = dict.fromkeys([*order["path"], *import_path()])
    same_files = order["environment"] is not None
    if same_files:
        _adopt_environment(order["environment"])
    try:
        settings, section, keywords = pickle.loads(base64.b64decode(order["options"]))
    except Exception as error:
        raise ConfigError(
            f"{sys.executable} cannot load the cluster's options: {error!r}. It needs the same "
            "version of Python, and the modules of any objects among them."
        ) from error
    dask.config.update(dask.config.config, settings)
    ours = {"jobqueue": {order["scheduler"]: section}}
    if same_files:  # The caller has read them already, and may have overruled them since.
        dask.config.config.update(ours)
    else:
        dask.config.update(dask.config.config, ours)
    return order["scheduler"], keywords


def environment_for(order: Mapping[str, Any]) -> dict[str, str]:
    """For its owner or monitor. A resume from another shell must not change what tasks see."""
    if (callers := order.get("environment")) is None:
        return dict(os.environ)
    kept = [_OF_ONE_LOGIN] if order["python"] == sys.executable else [_OF_ONE_LOGIN, _OF_ONE_PYTHON]
    ours = {n: v for n, v in os.environ.items() if any(names.fullmatch(n) for names in kept)}
    return {
        n: v for n, v in callers.items() if not any(names.fullmatch(n) for names in kept)
    } | ours


def _adopt_environment(callers: Mapping[str, str]) -> None:
    """A job gets little of it from some schedulers. What its own prologue has set stays."""
    for name in _SET_FOR_ONE_JOB:
        os.environ.pop(name, None)
    ours, theirs = (
        each.get("PATH", os.defpath).split(os.pathsep) for each in (os.environ, callers)
    )
    os.environ.update({name: value for name, value in callers.items() if name not in os.environ})
    # In the caller's order, or a /usr/bin/qstat would hide the one that the caller uses.
    os.environ["PATH"] = os.pathsep.join([*(each for each in ours if each not in theirs), *theirs])
