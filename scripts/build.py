"""Builds every distribution's sdist, and its wheel from that: ``build.py [FOLDER]``."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def build(project, target, dist):
    argv = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", dist]
    subprocess.run(argv, cwd=project, check=True)


if __name__ == "__main__":
    dist = Path(*sys.argv[1:2] or ["dist"]).absolute()
    for project in [ROOT, *ROOT.glob("plugins/jobqueue_*")]:
        with tempfile.TemporaryDirectory() as work:
            build(project, "sdist", work)
            (sdist,) = Path(work).iterdir()
            subprocess.run(["tar", "-xzf", sdist, "-C", work, "--strip-components=1"], check=True)
            build(work, "wheel", dist)
            shutil.copy(sdist, dist)
