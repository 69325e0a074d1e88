"""A private folder is private on any file system, and is removed only on a definite answer."""

import os
import shutil
import subprocess
import time

import pytest

from jobqueue_core import JobqueueError, make_cluster
from jobqueue_core.host.folder import Folder, make_private_folder
from jobqueue_core.host.remote_folder import RemoteFolder
from jobqueue_core.host.ssh import Ssh

SSH = 'while [ "$1" != -- ]; do shift; done; shift 2; exec /bin/sh -c "$*"'
# Composed from OpenAFS 1.8's manual and the strings of its fs. Folders under one named afs are on
# AFS, and those whose ACL was set are listed in $ACLS.
FS = r"""
case $PWD in */afs/*) ;; *)
    echo "fs: Invalid argument; it is possible that . is not in AFS." >&2; exit 1 ;;
esac
case $* in
"whichcell -path .") echo "File . lives in cell 'example.com'" ;;
"setacl -dir . -acl "*" all -clear") %s ;;
"listacl -path .")
    printf 'Access list for . is\nNormal rights:\n'
    grep -s "^$PWD " "$ACLS" | awk '{ print "  " $2 " rlidwka" } END { exit !NR }' ||
        printf '  system:anyuser rl\n  pat rlidwka\nNegative rights:\n  smith rl\n' ;;
*) exit 2 ;;
esac
"""
SETS = 'echo "$PWD $5" $(ls -A) >> "$ACLS"'
DENIED = """echo "fs: You don't have the required access rights on '.'" >&2; exit 1"""
PTS = """
[ "$*" = "examine -nameorid $(id -u) -cell example.com" ] || exit
echo "Name: pat, id: $3, owner: system:administrators, creator: admin,"
echo "  membership: 9, flags: S----, group quota: 15."
"""


@pytest.fixture
def afs(tmp_path, program, monkeypatch):
    monkeypatch.setenv("ACLS", str(tmp_path / "acls"))
    program("fs", FS % SETS)
    program("pts", PTS)
    (tmp_path / "afs").mkdir()
    return tmp_path / "afs"


@pytest.fixture
def remote(program, tmp_path):
    program("ssh", SSH)
    return lambda path: RemoteFolder(path, Ssh("login1"), Folder(tmp_path / "here"))


@pytest.fixture(params=["create", "move", "remote"])
def make(request, remote, tmp_path):
    def make(path):
        if request.param == "move":
            old = Folder(tmp_path / "old")
            old.create(old.logs)
            old.move_to(Folder(path))
        else:
            (remote if request.param == "remote" else Folder)(path).create(path / "logs")

    return make


def test_on_afs_the_acl_is_cut_to_its_user_while_the_folder_is_empty(afs, make, tmp_path):
    make(afs / "new")
    assert (tmp_path / "acls").read_text() == f"{afs}/new pat\n"
    assert (afs / "new/run/inputs").is_dir()


@pytest.mark.parametrize(
    ("setacl", "cause"), [(DENIED, "required access rights"), (":", r"not pat alone \(system:any")]
)
def test_an_acl_that_stays_open_is_refused(afs, make, program, setacl, cause):
    program("fs", FS % setacl)
    with pytest.raises(PermissionError, match=f"closed to other accounts: it is on AFS.*{cause}"):
        make(afs / "new")
    assert not list(afs.iterdir())


def test_afs_is_known_without_its_commands_and_the_error_says_what_to_set(program, tmp_path):
    program("stat", "echo k-afs")
    with pytest.raises(JobqueueError, match=r"it is on AFS.*fs: .*not found.*XDG_STATE_HOME"):
        make_cluster("local", dashboard_address=None)


def test_a_folder_that_exists_can_be_closed_too(afs, tmp_path):
    (afs / "old").mkdir()
    with pytest.raises(FileExistsError):
        make_private_folder(afs / "old")
    make_private_folder(afs / "old", exist_ok=True)
    assert (tmp_path / "acls").read_text() == f"{afs}/old pat\n"


def test_a_projects_folder_with_an_odd_name_and_a_setgid_bit_serves(make, tmp_path):
    project = tmp_path / "-it's $a *\nproject"
    project.mkdir()
    project.chmod(0o2777)
    make(project / "new")
    assert (project / "new").stat().st_mode & 0o777 == 0o700


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("bindfs") or not os.path.exists("/dev/fuse"),
    reason="needs root and bindfs",
)
@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--perms=a+rX", "ignores modes.*drwxr-xr-x"), ("--force-user=65534", "another user, 65534")],
)
def test_a_file_system_that_keeps_nothing_private_is_refused(make, tmp_path, flag, cause):
    real, mount = tmp_path / "real", tmp_path / "mount"
    real.mkdir()
    mount.mkdir()
    subprocess.run(["bindfs", flag, real, mount], check=True)
    try:
        with pytest.raises(PermissionError, match=cause):
            make(mount / "new")
    finally:
        subprocess.run(["umount", "-l", mount], check=True)
    assert not list(real.iterdir())


def make_old(path):
    os.utime(path, (0, time.time() - 20 * 86400), follow_symlinks=False)


def test_remote_logs_are_pruned_only_if_their_cluster_is_known_to_have_closed(
    remote, program, tmp_path
):
    for name in ("11111111/logs", "22222222/run", "33333333/logs"):
        (tmp_path / f"jobqueue-{name}").mkdir(parents=True)
        make_old((tmp_path / f"jobqueue-{name}").parent)
    fails = 'case $* in *33333333*) echo "Stale file handle" >&2; exit 2 ;; esac'
    program("ls", f'{fails}; exec {shutil.which("ls")} "$@"')
    remote(tmp_path / "jobqueue-00000000").prune_neighbours()
    assert {path.name[9:] for path in tmp_path.glob("jobqueue-*")} == {"22222222", "33333333"}


def test_a_link_into_a_file_system_that_is_away_is_not_pruned(tmp_path):
    for name, target in [("11111111", "deleted"), ("22222222", "unmounted/folder")]:
        (tmp_path / f"jobqueue-{name}").symlink_to(tmp_path / target)
        make_old(tmp_path / f"jobqueue-{name}")
    Folder(tmp_path / "jobqueue-00000000").prune_neighbours()
    assert [path.name for path in tmp_path.iterdir()] == ["jobqueue-22222222"]


@pytest.mark.parametrize("rm", ['/bin/rm "$@"; exit 1', "exit 1"])
def test_a_remote_status_file_is_taken_once_whatever_becomes_of_its_removal(
    remote, program, tmp_path, rm
):
    folder = remote(tmp_path / "far")
    folder.create(folder.logs)
    (folder.status_files / "a-1-1.exit.3.").touch()
    program("rm", rm)
    assert [[each.number for each in folder.take_status_files()] for _ in "abc"] == [[3], [], []]


def test_a_move_that_cannot_leave_its_link_changes_nothing(tmp_path, monkeypatch):
    old = Folder(tmp_path / "old")
    old.create(old.logs)

    def full(*arguments, **keywords):
        raise OSError("No space left on device")

    monkeypatch.setattr(type(tmp_path), "symlink_to", full)
    with pytest.raises(OSError, match="No space"):
        old.move_to(Folder(tmp_path / "new"))
    assert (list(tmp_path.iterdir()), old.inputs.is_dir()) == ([old.path], True)
