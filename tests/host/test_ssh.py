"""What only a stand-in for ssh can show. tests/live/test_submit_host.py has the real one."""

from jobqueue_core.host.ssh import Ssh

# As OpenSSH 7.4 of RHEL 7, going by the release notes.
OLD_SSH = """
case $* in
-G*) printf 'batchmode no\\ncontrolmaster false\\ncontrolpersist no\\n'; exit ;;
*RemoteCommand* | *SessionType* | *StdinNull* | *ForkAfter*)
    echo "command-line: line 0: Bad configuration option" >&2; exit 255 ;;
esac
while [ "$1" != -- ]; do shift; done; shift 2; exec /bin/sh -c "$*"
"""


def test_an_old_ssh_is_given_no_option_that_it_lacks(program):
    program("ssh", OLD_SSH)
    assert Ssh("login1").must("echo works") == "works\n"
