"""``new-plugin``: writes an installable package whose tests pass at once."""

from __future__ import annotations

import re
from pathlib import Path
from string import Template

import click

from jobqueue_core.errors import JobqueueError
from jobqueue_core.plugins import registry

_TEMPLATES = Path(__file__).with_name("templates")


@click.command("new-plugin")
@click.argument("name")
@click.option("--extends", metavar="SCHEDULER", help="Build on this one, as a site would.")
@click.option("--directory", type=click.Path(path_type=Path), help="By default, ./jobqueue_NAME.")
def new_plugin(name: str, extends: str | None, directory: Path | None) -> None:
    """Write a package for a new scheduler, or for a site's rules."""
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or name == "core":
        raise click.BadParameter(
            "use lower-case letters, digits and underscores", param_hint="NAME"
        )
    if name in registry.installed():
        raise JobqueueError(f"A scheduler named {name!r} is installed already.")
    requirements = ["jobqueue-core>=0.2,<1"]
    if extends:
        registry.load(extends)
        base = registry.installed()[extends][0].dist
        requirements += [base.name] if base and base.name != "jobqueue-core" else []
    values = {
        "name": name,
        "Name": name.title().replace("_", ""),
        "NAME": name.upper(),
        "base": extends,
        "requirements": ", ".join(f'"{each}"' for each in requirements),
    }
    kind = "site" if extends else "scheduler"
    files = {
        "pyproject.toml": "common/pyproject.toml",
        "README.md": "common/README.md",
        f"jobqueue_{name}/__init__.py": "common/init.py",
        f"jobqueue_{name}/plugin.py": f"{kind}/plugin.py",
        f"tests/test_{name}.py": f"{kind}/test.py",
        f"tests/test_{name}_live.py": "common/live.py",
    }
    directory = directory or Path(f"jobqueue_{name}")
    try:
        directory.mkdir(parents=True)
        for target, template in files.items():
            (directory / target).parent.mkdir(exist_ok=True)
            text = Template((_TEMPLATES / f"{template}.tmpl").read_text()).substitute(values)
            (directory / target).write_text(text)
    except OSError as error:
        raise JobqueueError(f"Cannot write {directory}: {error.strerror}.") from error
    click.echo(f"Wrote {directory}. Next:\n  cd {directory}\n  pip install -e '.[test]'\n  pytest")
