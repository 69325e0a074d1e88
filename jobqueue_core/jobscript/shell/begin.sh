jq_signal= jq_workers= jq_warned= jq_copier=
jq_report() { [ -n "$jq_node" ] || touch "$jq_status_files/$jq_key.$1" 2>/dev/null || :; }
# Each cat goes on where the last one stopped, since they share the open file.
jq_copy() {
    case $jq_copy_log in *9*) cat <&7 >&9 2>/dev/null || : ;; esac
    case $jq_copy_log in *8*) cat <&6 >&8 2>/dev/null || : ;; esac
}
jq_finish() {
    jq_status=$?
    trap - EXIT
    jq_report "exit.$jq_status.$jq_signal"
    [ -z "$jq_copier" ] || kill "$jq_copier" 2>/dev/null || :
    jq_copy
    # Some schedulers take these two codes as an order to run the job again.
    case $jq_status in 99 | 100) jq_status=1 ;; esac
    exit "$jq_status"
}
jq_stop() {
    [ -z "$jq_signal" ] || return 0
    jq_signal=$1
    [ -n "$jq_workers" ] || exit 143
    if [ -n "${JOBQUEUE_OUTLAST_SIGTERM:-}" ]; then set -- KILL; else set -- TERM; fi
    kill -"$1" "$jq_workers" 2>/dev/null || :
}
jq_warn() {
    jq_warned=yes
    touch "$jq_status_files/$jq_key.warning.0.$1" 2>/dev/null || :
}
trap jq_finish EXIT
for jq_name in TERM INT HUP ALRM; do trap "jq_stop $jq_name" "$jq_name"; done
jq_hear_warnings

exec 9>&1 8>&2
[ -z "$jq_node" ] || jq_copy_log=
if touch "$jq_log" 2>/dev/null; then exec >>"$jq_log" 2>&1; else jq_copy_log=; fi
if [ -n "$jq_copy_log" ]; then
    exec 7<"$jq_log" 6<"$jq_log"
    # Not a child of this shell, so that a `wait` in the prologue does not wait for it.
    jq_copier=$(
        trap - EXIT
        while sleep 1 8>&- 9>&- && kill -0 $$; do jq_copy; done >/dev/null 2>&1 &
        echo $!
    )
fi
jq_host=$(printf %s "${jq_host:-$(uname -n)}" | tr -cd 'A-Za-z0-9_.-')
jq_report "start.$(date +%s).$jq_host+$JOBQUEUE_GRANTED"
# Only on a definite answer: the file system may have a fault, or the job another account.
if [ -x "$jq_folder" ] && [ ! -e "$jq_script" ] &&
    LC_ALL=C ls -d "$jq_script" 2>&1 | grep -q 'No such file'; then
    echo "The cluster no longer wants this job."
    exit 0
fi
