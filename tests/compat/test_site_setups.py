"""Set-ups as dask-jobqueue's users have them, and what the script must and must not hold."""

import importlib
import json
import re
from pathlib import Path

import pytest

FILES = [Path(__file__).with_name(f"{kind}-setups.jsonl") for kind in ("site", "migrating")]
SETUPS = [json.loads(line) for path in FILES for line in path.read_text().splitlines()]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup["case"])
def test_a_setup_renders_rightly(setup, load_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if setup["yaml"]:
        load_config(setup["yaml"])
    package = importlib.import_module(f"jobqueue_{setup['scheduler']}")
    (name,) = (name for name in package.__all__ if name.lower() == f"{setup['scheduler']}cluster")
    here = {"scheduler_options": {"host": "127.0.0.1"}}  # A set-up may name a host of its site.
    with getattr(package, name)(**setup["kwargs"] | here) as cluster:
        script = cluster.job_script()
    assert not [pattern for pattern in setup["must_contain"] if not re.search(pattern, script)]
    assert not [pattern for pattern in setup["must_not_contain"] if re.search(pattern, script)]
