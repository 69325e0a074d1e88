"""What releases saved must resume in every later one. Never rewrite ``campaigns/``."""

import shutil
from pathlib import Path

import pytest
from distributed import Client

from jobqueue_core import make_cluster
from jobqueue_core.detached import status_of
from jobqueue_core.detached.campaign.journal import FORMAT
from jobqueue_core.detached.files import ClusterFiles
from jobqueue_core.testing import wait_until

STORED = sorted(Path(__file__).parent.glob("campaigns/*"))


def test_every_format_is_kept():
    assert {int(path.name) for path in STORED} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_campaign_goes_on(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Its store has a relative path.
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    (files := ClusterFiles.of("stored")).create()
    Path(shutil.move("campaign.journal", files.journal)).chmod(0o600)
    options = {"resources": {"seat": 1}, "dashboard_address": "127.0.0.1:0"}
    cluster = make_cluster("local", name="stored", detach=True, **options)
    try:
        with Client(cluster) as client:
            assert client.get_dataset("plain") == {"answer": 42}
            assert client.get_dataset("finished").result() == 7
            assert client.get_dataset("waiting").result() == 7 + 5
            with pytest.raises(ZeroDivisionError):
                client.get_dataset("failed").result()
        wait_until(Path("made-by-a-detached-task").is_dir)
        assert (cluster.max_core_hours, cluster.report().tasks["abs"].runs) == (9, 1)
        assert status_of("stored")["failed"] == 1
    finally:
        cluster.shutdown()
