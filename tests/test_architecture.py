"""The rules that keep the core small and the plugins free."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

from distributed import Scheduler
from distributed.deploy import Adaptive, Cluster
from private_names import FEATURES

import jobqueue_core
from jobqueue_core import hookspecs
from jobqueue_core.plugins.answers import CHECKS

ROOT = Path(__file__).parents[1]
CORE = sorted((ROOT / "jobqueue_core").rglob("*.py"))
PLUGINS = sorted(
    [*ROOT.glob("plugins/*/jobqueue_*/**/*.py"), *ROOT.glob("jobqueue_core/local/*.py")]
)
# The modules that may use private or undocumented names of Dask and tornado.
MAY_USE_PRIVATE_NAMES = {
    ".": ["on_import"],
    "cluster": ["cluster", "histories", "silence", "workers"],
    "costs": ["bill", "meter", "worker_metrics"],
    "detached": [
        "handle",
        "lifetime",
        "link",
        "owner",
        "relay",
        "service",
        *(f"campaign/{name}" for name in ("besides", "campaign", "graph", "restoring", "tally")),
        "campaign/lost_values",
        "campaign/restarts",
    ],
    "on_nodes": [
        "import_path",
        "overhead",
        "shipping",
        "users_code",
        "versions",
        "worker_launcher",
    ],
    "results": [
        *("departures", "drainer", "insurance", "losses", "parking", "pausing", "results"),
        *("iterators", "lasting", "retiring", "serving", "shuffles", "sources", "tokens"),
        *("in_workers/plugin", "in_workers/records", "in_workers/shuffling"),
        *("in_workers/scattering", "resubmissions"),
    ],
    "security": ["http_guard", "http_ports", "tls", "tls_errors"],
    "tasks": [
        *("blame", "deaths", "hopeless", "lessons", "lines", "moves", "offers", "parents"),
        *("placement", "progress", "queues", "scattering", "tasks", "useless", "walltimes"),
        *("given_up", "in_worker", "locks", "workload"),
    ],
    "views": ["dashboard", "notebook"],
}
LISTED = [
    ROOT / "jobqueue_core" / folder / f"{name}.py"
    for folder, names in MAY_USE_PRIVATE_NAMES.items()
    for name in names
]
# All that the other modules may import.
PUBLIC_DASK = {
    "distributed.Client",
    "distributed.NannyPlugin",
    "distributed.Scheduler",
    "distributed.WorkerPlugin",
    "distributed.deploy.adaptive.Adaptive",
    "distributed.exceptions.WorkerStartTimeoutError",
    "distributed.security.Security",
}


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


def test_a_layer_imports_only_from_below_and_in_no_cycle():
    """The rules are in pyproject.toml."""
    argv = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def names_in(path):
    """Every attribute that a module reads, sets or overrides, and every part of an import."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.FunctionDef):
            yield node.name
    for name in imports(path):
        yield from name.split(".")


def private_names_of_dask():
    found = {"_core", "_signals", "_expects_comm"}
    for kind in (Cluster, Adaptive, Scheduler):
        for base in kind.__mro__[:-1]:
            found |= set(vars(base))
    for kind in (Cluster, Adaptive):  # Their attributes too, since we subclass them.
        found |= set(re.findall(r"self\.(\w+) =", inspect.getsource(kind)))
    # _repr_html_ is IPython's protocol.
    return {name for name in found if re.fullmatch(r"_[a-z]\w*[a-z]", name)}


def listed_names():
    tables = [feature.names for feature in FEATURES.values()]
    return {part for table in tables for name in table for part in re.split("[:.]", name)}


def test_dasks_private_names_stay_in_the_listed_modules():
    outside = [path for path in (*CORE, *PLUGINS) if path not in LISTED]
    imported = {name for path in outside for name in imports(path)}
    assert {name for name in imported if name.startswith(("distributed", "tornado"))} <= PUBLIC_DASK
    private = private_names_of_dask()
    assert not [(path.name, n) for path in outside for n in names_in(path) if n in private]
    # Of the Dask scheduler itself, the rest of the core reads only where it listens.
    read = {
        n
        for path in outside
        for n in re.findall(r"(?<!tls\.)\bscheduler\.([a-z_]+)", path.read_text())
    }
    assert read <= {"address", "contact_address"}


def test_each_private_name_that_is_used_is_listed_with_its_reason():
    used = {n for path in LISTED for n in names_in(path)}
    assert "_start" in used
    assert used & private_names_of_dask() <= listed_names()


def test_only_the_table_of_transitions_changes_a_phase():
    changes = [path.name for path in CORE if re.search(r"\.phase\b[\w., ]* = ", path.read_text())]
    assert changes == ["table.py"]


def test_every_module_and_class_says_what_it_is_for():
    undescribed = [
        (path.name, getattr(node, "name", "the module"))
        for path in CORE
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert not undescribed


def test_each_hook_documents_its_parameters_and_has_its_answer_checked():
    hooks = {n: f for n, f in vars(hookspecs).items() if inspect.isfunction(f) and n[0] != "_"}
    for name, hook in hooks.items():
        documented = re.findall(r":param (\w+):", hook.__doc__)
        assert documented == list(inspect.signature(hook).parameters), name
    assert CHECKS.keys() == hooks.keys() - {"extends"}


def test_importing_the_core_does_not_import_dask():
    code = "import sys, jobqueue_core; print({'dask', 'distributed'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
