# Closes the working directory to other accounts and prints "private", or says on stderr why not.
PATH=$PATH:/usr/bin:/bin:/usr/local/bin:/usr/afsws/bin
export LC_ALL=C
refuse() { printf '%s\n' "$*" >&2; exit 1; }

is_on_afs() {
    case $(pwd -P) in /afs/*) return ;; esac
    case $(stat -f -c %T . 2>/dev/null) in afs | k-afs | auristor*) return ;; esac
    case $(fs listacl -path . 2>/dev/null) in "Access list for"*) return ;; esac
    return 1
}

chmod 700 . 2>/dev/null
facts=$(ls -ldn .) || exit
set -f
# shellcheck disable=SC2086 # It is split into its columns.
set -- $facts
mode=$1 owner=$3

if is_on_afs; then
    # AFS ignores modes, and a new folder inherits its parent's ACL. The folder's owner is the AFS
    # ID of whoever made it, whose name there need not be that of the Unix account.
    cell=$(fs whichcell -path . 2>/dev/null | sed -n "s/.* lives in cell '\(.*\)'.*/\1/p")
    user=$(pts examine -nameorid "$owner" -cell "$cell" 2>/dev/null |
        sed -n 's/^Name: \([^,]*\), id: .*/\1/p')
    [ -n "$user" ] || [ "$owner" != "$(id -u)" ] || user=$(id -un)
    [ -n "$user" ] || refuse "it is on AFS, where pts cannot name its owner, $owner"
    said=$(fs setacl -dir . -acl "$user" all -clear 2>&1) ||
        refuse "it is on AFS, and its ACL cannot be set ($said)"
    acl=$(fs listacl -path . | sed -n 's/^  *\([^ ]*\) .*/\1/p' | paste -s -d ' ' -)
    [ "$acl" = "$user" ] || refuse "it is on AFS, and its ACL is not $user alone ($acl)"
else
    case $mode in
        d???--[-S]--[-T]*) ;;
        *) refuse "its file system ignores modes, and leaves it $mode" ;;
    esac
    [ "$owner" = "$(id -u)" ] || refuse "its file system gives it to another user, $owner"
fi
echo private
