"""The rules that keep the core small and the plugins free."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jobqueue_core

ROOT = Path(__file__).parents[1]
CORE = sorted((ROOT / "jobqueue_core").rglob("*.py"))
PLUGINS = sorted(
    [*ROOT.glob("plugins/*/jobqueue_*/**/*.py"), *ROOT.glob("jobqueue_core/local/*.py")]
)
LAYERS = ["errors", "model", "hookspecs", "options", "fleet", "batch", "cluster", "testing", "cli"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_imports_no_plugin():
    named = {name for path in CORE for name in imports(path)}
    assert not [
        name for name in named if re.match(r"jobqueue_(?!core\b|core\.)|jobqueue_core\.local", name)
    ]


def test_plugins_use_only_public_names():
    public = {f"jobqueue_core.{name}" for name in jobqueue_core.__all__}
    used = {name for path in PLUGINS for name in imports(path) if name.startswith("jobqueue_core")}
    assert used
    assert used <= public
    assert not [path for path in PLUGINS if re.search(r"\bself\._[a-z]", path.read_text())]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_below(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    banned = tuple(f"jobqueue_core.{name}" for name in above) + ("distributed",) * (
        "cluster" in above
    )
    paths = [path for path in CORE if path.relative_to(ROOT).parts[1].removesuffix(".py") == layer]
    assert not [
        (path.name, name) for path in paths for name in imports(path) if name.startswith(banned)
    ]


def test_importing_the_core_does_not_import_dask():
    code = "import sys, jobqueue_core; print({'dask', 'distributed'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
