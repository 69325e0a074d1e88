import errno
import os

import psutil
import pytest

from jobqueue_core import Command
from jobqueue_core.batch import client
from jobqueue_core.host import transport
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.testing import Bench


def sh(code, timeout=60, **more):
    return transport.run(Command(["/bin/sh", "-c", code], **more), timeout)


def test_streams_input_and_exit_code(tmp_path):
    (tmp_path / "in").write_text("file")
    result = sh(r"cat; printf '\377' >&2; exit 3", stdin=tmp_path / "in")
    assert (result.returncode, result.stdout, result.stderr) == (3, "file", "\ufffd")
    assert sh("cat", stdin="text").stdout == "text"


def test_environment_patterns(monkeypatch):
    for name in ("JQ_A", "JQ_KEPT"):
        monkeypatch.setenv(name, "1")
    result = sh(
        "echo $JQ_A,$JQ_KEPT,$JQ_NEW", env={"JQ_*": None, "JQ_NEW": "2"}, keep_env=["JQ_KEPT"]
    )
    assert result.stdout == ",1,2\n"


def test_a_missing_program_is_a_result():
    assert "no-such-qsub: command not found" in transport.run(Command(["no-such-qsub"]), 9).message


@pytest.mark.parametrize("entry", ["locked", "file", "loop", "."])
def test_a_bad_entry_on_the_path_is_not_blamed_for_a_missing_program(tmp_path, entry):
    (tmp_path / "locked").mkdir(0o600)
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "qsub").mkdir()
    result = transport.run(Command(["qsub"], env={"PATH": str(tmp_path / entry)}), 9)
    assert "qsub: command not found" in result.message


def test_a_program_that_may_not_be_run_is_not_called_missing(tmp_path):
    (tmp_path / "qsub").touch()
    for program in ("qsub", str(tmp_path / "qsub")):
        result = transport.run(Command([program], env={"PATH": str(tmp_path)}), 9)
        assert "Permission denied" in result.message


def test_the_time_limit_ends_the_command_and_keeps_what_it_said():
    result = sh("echo $$; exec sleep 600", timeout=2)
    assert result.cut_short
    assert "command_timeout" in result.message
    assert not psutil.pid_exists(int(result.stdout))


def test_endless_output_is_cut():
    result = sh("yes")
    assert result.cut_short
    assert len(result.message) < 3000


def test_a_daemon_left_behind_is_not_waited_for_and_is_out_of_our_session():
    pid = int(sh("sleep 600 & echo $!").stdout)
    assert os.getsid(pid) != os.getsid(0)
    psutil.Process(pid).kill()


def test_ids_are_split_among_commands():
    bench = Bench("slurm")
    bench.cancel([str(n) for n in range(client.MAX_IDS_PER_CANCEL + 1)], "", "")
    assert [len(command.argv) - 1 for command in bench.commands] == [1000, 1]


@pytest.mark.parametrize(
    ("profile", "line"),
    [(".bash_profile", "PATH=$HOME/site:$PATH"), (".profile", "p=(~/site); PATH=${p[0]}:$PATH")],
)
def test_a_remote_command_gets_the_path_of_the_users_own_login_shell(
    profile, line, tmp_path, monkeypatch
):
    programs = {
        "bin/ssh": 'while [ "$1" != -- ]; do shift; done; shift 2; exec "$SHELL" -c "$*"',
        "site/sbatch": "echo found",
    }
    for name, code in programs.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o700)
    (tmp_path / profile).write_text(f"echo Welcome\n{line}\n")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    assert Ssh("login1").run(Command(["sbatch"]), 60).stdout == "found\n"


def test_a_host_that_is_out_of_processes_gives_no_answer(monkeypatch):
    def fork(*args, **keywords):
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr("subprocess.Popen", fork)
    assert transport.run(Command(["true"]), 5).cut_short
