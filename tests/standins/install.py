import os
import shlex
import sys
from pathlib import Path

COMMANDS = {
    "lsf": "bsub bjobs bkill lsid bparams",
    "pbs": "qsub qstat qdel qselect",
    "cobalt": "qsub qstat qdel",
    "flux": "flux",
}


def install_standin(scheduler, folder):
    """Writes its commands to ``folder``, and returns the variables that put them to use."""
    script = Path(__file__).with_name("standin.py")
    program = shlex.join([sys.executable, "-S", str(script), scheduler])
    for command in COMMANDS[scheduler].split():
        (folder / command).write_text(f'#!/bin/sh\nexec {program} {command} "$@"\n')
        (folder / command).chmod(0o700)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "STANDIN_STATE": str(folder)}
