"""Reads what real schedulers were seen to print, by the name of each case."""

import json

from jobqueue_core import Command, Result


def load_transcripts(path):
    records = map(json.loads, filter(str.strip, path.read_text("utf-8").split("\n")))
    return {
        r["case"]: Result(r["returncode"], r["stdout"], r["stderr"], Command(r["argv"]))
        for r in records
    }
