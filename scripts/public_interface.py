"""Lists all that programs and plugins may rely on, one promise to a line.

``tests/public_interface.txt`` is its output. A test fails if the two differ.
"""

import enum
import importlib
import inspect
from pathlib import Path

import jobqueue_core
from jobqueue_core import hookspecs
from jobqueue_core.cli.main import main
from jobqueue_core.detached.handle import RunningCluster
from jobqueue_core.options.old_names import RENAMED
from jobqueue_core.options.settings import Schema
from jobqueue_core.plugins import registry
from jobqueue_core.plugins.chain import Plugins

PLUGINS = sorted(path.name for path in Path(__file__).parents[1].glob("plugins/jobqueue_*"))


def signature(function):
    """Without annotations, which can be reworded. A default that is an object shows as "..."."""
    whole = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty, default=_plain(each.default))
        for each in whole.parameters.values()
    ]
    bare = whole.replace(parameters=parameters, return_annotation=whole.empty)
    return str(bare).replace("Ellipsis", "...")


def _plain(default):
    simple = isinstance(default, str | int | float | tuple | None)
    return default if simple or default is inspect.Parameter.empty else ...


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jobqueue_")]
    names = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    for member in sorted(names):
        value = inspect.getattr_static(cls, member, None)
        if not member.startswith(("_", "test_", "pytestmark")):
            is_method = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
            yield f"{name}.{member}{signature(getattr(cls, member)) if is_method else ''}"


def exported(module):
    for name in module.__all__:
        value, dotted = getattr(module, name), f"{module.__name__}.{name}"
        if not isinstance(value, type):
            yield dotted + (signature(value) if inspect.isfunction(value) else "")
            continue
        made = not issubclass(value, enum.Enum) and inspect.isfunction(value.__init__)
        yield dotted + (signature(value) if made else "")
        if module.__name__ not in PLUGINS or name == "SLURMCluster":  # The others are alike.
            yield from members(dotted, value)


def promises():
    for name in ("jobqueue_core", "jobqueue_core.testing", *PLUGINS):
        yield from exported(importlib.import_module(name))
    yield from members("jobqueue_core.connect()", RunningCluster)
    for name, hook in vars(hookspecs).items():
        if hasattr(hook, "jobqueue_spec") and inspect.isfunction(hook):
            yield f"hook {name}{signature(hook)}"
    common = Schema().fields
    yield from (f"option {name}" for name in (*common, *RENAMED, "config_name", "plugins"))
    for scheduler, (entry, *_) in registry.installed().items():
        if entry.module.partition(".")[0] in (jobqueue_core.__name__, *PLUGINS):
            yield f"scheduler {scheduler}"
            own = sorted(Plugins(scheduler).schema().fields.keys() - common.keys())
            yield from (f"scheduler {scheduler} option {name}" for name in own)
    for name in main.list_commands(None):
        command = main.get_command(None, name)
        yield f"command {name}"
        yield from (f"command {name} {word}" for each in command.params for word in each.opts)


if __name__ == "__main__":
    print(*promises(), sep="\n")
