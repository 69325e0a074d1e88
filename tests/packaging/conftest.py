import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "scripts/build.py", folder], check=True
    )
    return folder
