"""What would be published."""

import email
import tarfile
import zipfile
from pathlib import Path

import pytest

import jobqueue_core

ROOT = Path(__file__).parents[2]
PACKAGES = {"jobqueue_core": ROOT, **{path.name: path for path in ROOT.glob("plugins/jobqueue_*")}}


@pytest.mark.parametrize("package", sorted(PACKAGES))
def test_a_distribution_holds_its_package_licence_and_metadata(dist, package):
    stem, source = f"{package}-{jobqueue_core.__version__}", PACKAGES[package]
    files = {
        str(path.relative_to(source))
        for path in (source / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(dist / f"{stem}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if not name.startswith(stem)} == files
        assert wheel.read(f"{stem}.dist-info/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        assert b"[jobqueue.schedulers]" in wheel.read(f"{stem}.dist-info/entry_points.txt")
        metadata = email.message_from_bytes(wheel.read(f"{stem}.dist-info/METADATA"))
    with tarfile.open(dist / f"{stem}.tar.gz") as sdist:
        assert {f"{stem}/LICENSE", f"{stem}/README.md"} <= set(sdist.getnames())
    assert f"{package}/py.typed" in files
    assert metadata["Name"] == package.replace("_", "-")
    assert metadata["License-Expression"] == "BSD-3-Clause"
    assert metadata["Requires-Python"] == ">=3.10"
    assert "Dask on" in metadata["Summary"]
    assert metadata.get_payload().startswith("# jobqueue")
    assert source == ROOT or "jobqueue-core<1,>=0.2" in metadata.get_all("Requires-Dist")
