"""Rewrites the generated parts of the docs from the code. A test checks that they are current."""

import ast
import importlib
import re
from datetime import timedelta
from pathlib import Path

from jobqueue_core import hookspecs
from jobqueue_core.options.fields import fields_of
from jobqueue_core.options.schema import GROUPS
from jobqueue_core.plugins import registry

ROOT = Path(__file__).parents[1]
# Members of the report that only its own views use.
INTERNAL = ("cells", "history", "headline", "rows", "task_rows", "after", "plot")
# Their other members repeat those of JobqueueCluster.
ONLY_DOCUMENTED = ("HostedCluster", "RunningCluster")


def table(title, fields):
    def default(value):
        if isinstance(value, timedelta):
            seconds = value.total_seconds()
            value = f"{seconds:g}s" if seconds % 3600 else f"{seconds / 3600:g}h"
        elif isinstance(value, int) and value >= 2**30:
            value = f"{value / 2**30:g}GiB"
        return "" if value in (None, (), {}) else f"`{value}`"

    rows = [f"| `{f.name}` | {default(f.default)} | {f.help} |" for f in fields if f.help]
    head = [f"## {title}", "", "| Option | Default | Meaning |", "|---|---|---|"]
    return "\n".join([*head, *rows, ""]) if rows else ""


def own_options(package):
    for name, (entry, *_) in registry.installed().items():
        if entry.module.split(".")[0] == package:
            declare = getattr(importlib.import_module(entry.module), "declare_options", None)
            yield table(f"Options of `{name}`", fields_of(declare()) if declare else [])


def documented(path, wanted, heading=True):
    """Signature and docstring of each function or class, and a class's fields, from the source."""
    source = ast.parse((ROOT / "jobqueue_core" / path).read_text())
    for node in source.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and wanted(node.name):
            if not heading:  # A base class, whose members continue the list above.
                yield "".join(members(node))
                continue
            yield f"### `{node.name}`\n"
            text = ast.get_docstring(node)
            if isinstance(node, ast.FunctionDef):
                yield f"```python\n{signature(node)}\n```\n"
            text = re.sub(r"\n {4}", " ", re.sub(r"(?m)^:param (\w+):", r"- `\1`:", text))
            yield f"{text}\n"
            if isinstance(node, ast.ClassDef):
                yield "".join(members(node))


def signature(node):
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    return f"{node.name}({arguments}) -> {ast.unparse(node.returns)}"


def members(node):
    for member, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(member, ast.AnnAssign | ast.Assign):
            name = re.sub(r"ClassVar\[(.*)\]", r"\1", ast.unparse(member).partition(" = ")[0])
            text = following.value.value if isinstance(following, ast.Expr) else ""
        elif isinstance(member, ast.FunctionDef):
            decorators = " ".join(map(ast.unparse, member.decorator_list))
            if member.name.startswith("test_") or re.search("fixture|setter", decorators):
                continue
            is_property = "property" in decorators
            name, text = (
                member.name if is_property else signature(member),
                ast.get_docstring(member),
            )
        else:
            continue
        if not text and node.name in ONLY_DOCUMENTED:
            continue
        if not name.startswith("_") and name.partition("(")[0].partition(":")[0] not in INTERNAL:
            yield f"- `{name}` {' '.join((text or '').split())}".rstrip() + "\n"


def hook_reference():
    yield f"{hookspecs.__doc__}"
    yield "## Hooks\n"
    yield from documented("hookspecs.py", lambda name: True)
    yield "## Values\n"
    yield from documented("model.py", lambda name: name not in ("JobRecord", "without_secrets"))
    yield "## Testing\n"
    yield from documented("plugins/samples.py", "Samples".__eq__)
    yield from documented("testing/bench.py", {"Bench", "Outcome"}.__contains__)
    yield from documented("testing/conformance.py", "Conformance".__eq__)
    yield from documented("testing/options.py", "OptionTests".__eq__, heading=False)
    yield from documented("testing/live.py", "LiveSuite".__eq__)
    yield from documented("testing/live_site.py", "LiveSite".__eq__, heading=False)
    yield from documented("testing/granted.py", "GrantTests".__eq__, heading=False)


def api_reference():
    yield "## Functions\n"
    yield from documented("__init__.py", lambda name: not name.startswith("_"))
    yield from documented("compat/replace.py", "replace_dask_jobqueue".__eq__)
    yield from documented("compat/classes.py", "cluster_classes".__eq__)
    yield "## Clusters\n"
    yield from documented("cluster/cluster.py", "JobqueueCluster".__eq__)
    yield from documented("detached/handle.py", "RunningCluster".__eq__)
    yield "## What they return\n"
    yield from documented("model.py", {"JobRecord", "JobState"}.__contains__)
    yield from documented("costs/report.py", lambda name: True)
    yield "## Errors\n"
    yield from documented("errors.py", lambda name: name.endswith("Error"))


def pages():
    parts = {ROOT / "docs/options.md": [table(g.__doc__, fields_of(g)) for g in GROUPS]}
    parts |= {path: own_options(path.parent.name) for path in ROOT.glob("plugins/*/README.md")}
    parts[ROOT / "docs/hooks.md"] = hook_reference()
    parts[ROOT / "docs/api.md"] = api_reference()
    for path, tables in parts.items():
        before, after = re.split(
            r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", path.read_text()
        )
        yield path, before + "\n".join(filter(None, tables)) + after


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
