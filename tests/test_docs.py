import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from standins.install import install_standin

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]


def test_generated_parts_are_current():
    pages = runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["pages"]()
    stale = [str(path) for path, text in pages if path.read_text() != text]
    assert not stale, "Run scripts/generate_docs.py"


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^:)#]+)[)#]", page.read_text())
    ]
    assert links
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_the_manual_builds_without_a_warning(tmp_path):
    argv = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(argv, cwd=ROOT, check=True)
    for plugin in ROOT.glob("plugins/jobqueue_*"):
        name = plugin.name.removeprefix("jobqueue_")
        assert f"jobqueue-{name}" in (tmp_path / f"schedulers/{name}.html").read_text()


@pytest.mark.parametrize(("page", "printed"), [("README.md", "3"), ("docs/index.md", "16000000.0")])
def test_the_first_program_of_a_page_runs(page, printed, tmp_path):
    (tmp_path / "example.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())[1]
    )
    variables = install_standin("lsf", tmp_path)
    variables |= {
        "DASK_JOBQUEUE__LSF__SCHEDULER_HOST": "127.0.0.1",
        "DASK_JOBQUEUE__DEFAULT": "lsf",
    }
    output = subprocess.check_output(
        [sys.executable, "example.py"], cwd=tmp_path, env=os.environ | variables, text=True
    )
    assert output.splitlines()[0] == printed
