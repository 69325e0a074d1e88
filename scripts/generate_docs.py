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


def table(title, fields):
    def default(value):
        value = f"{value.total_seconds():g}s" if isinstance(value, timedelta) else value
        return "" if value in (None, (), {}) else f"`{value}`"

    rows = [f"| `{f.name}` | {default(f.default)} | {f.help} |" for f in fields if f.help]
    head = [f"## {title}", "", "| Option | Default | Meaning |", "|---|---|---|"]
    return "\n".join([*head, *rows, ""]) if rows else ""


def own_options(package):
    for name, (entry, *_) in registry.installed().items():
        if entry.module.split(".")[0] == package:
            declare = getattr(importlib.import_module(entry.module), "declare_options", None)
            yield table(f"Options of `{name}`", fields_of(declare()) if declare else [])


def documented(path, wanted):
    """Signature and docstring of each function or class, and a class's fields, from the source."""
    source = ast.parse((ROOT / "jobqueue_core" / path).read_text())
    for node in source.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and wanted(node.name):
            yield f"### `{node.name}`\n"
            text = ast.get_docstring(node)
            if isinstance(node, ast.FunctionDef):
                yield f"```python\n{signature(node)}\n```\n"
            text = re.sub(r"\n {4}", " ", re.sub(r"(?m)^:param (\w+):", r"- `\1`:", text))
            yield f"{text}\n"
            if isinstance(node, ast.ClassDef):
                yield "".join(members(node))


def signature(node):
    return f"{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"


def members(node):
    for member, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(member, ast.AnnAssign | ast.Assign):
            name = ast.unparse(member).partition(" = ")[0]
            text = following.value.value if isinstance(following, ast.Expr) else ""
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith(
            ("_", "test_", "start")
        ):
            is_property = "property" in map(ast.unparse, member.decorator_list)
            name, text = (
                member.name if is_property else signature(member),
                ast.get_docstring(member),
            )
        else:
            continue
        yield f"- `{name}` {' '.join((text or '').split())}".rstrip() + "\n"


def hook_reference():
    yield f"{hookspecs.__doc__}"
    yield "## Hooks\n"
    yield from documented("hookspecs.py", lambda name: True)
    yield "## Values\n"
    yield from documented("model.py", lambda name: name not in ("JobRecord", "without_secrets"))
    yield "## Testing\n"
    for path in ("plugins/samples.py", "testing/bench.py", "testing/live.py"):
        yield from documented(path, {"Samples", "Bench", "Outcome", "LiveSuite"}.__contains__)


def pages():
    parts = {ROOT / "docs/options.md": [table(g.__doc__, fields_of(g)) for g in GROUPS]}
    parts |= {path: own_options(path.parent.name) for path in ROOT.glob("plugins/*/README.md")}
    parts[ROOT / "docs/hooks.md"] = hook_reference()
    for path, tables in parts.items():
        before, after = re.split(
            r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", path.read_text()
        )
        yield path, before + "\n".join(filter(None, tables)) + after


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
