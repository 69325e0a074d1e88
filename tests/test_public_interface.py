import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_public_interface_is_the_one_on_record():
    offered = set(runpy.run_path(str(ROOT / "scripts/public_interface.py"))["promises"]())
    promised = set((ROOT / "tests/public_interface.txt").read_text().splitlines())
    assert not promised - offered, "Programs and plugins rely on these. They may only be extended."
    assert not offered - promised, "If these are to be kept for good, add them to the record."
