# Where the scheduler does not say, take this job's share of what it may use.
jq_at_most() { if jq_positive "$1" && [ "$1" -lt "$jq_memory" ]; then jq_memory=$1; fi; }
jq_cgroups() { # The folders of this job's cgroup for controller $1, and all above them.
    sed -n -e "s|^0::|/sys/fs/cgroup|p" \
        -e "s|^[0-9]*:\(.*,\)\{0,1\}$1\(,.*\)\{0,1\}:|/sys/fs/cgroup/$1|p" \
        /proc/self/cgroup 2>/dev/null | while read -r jq_group; do
        while [ "$jq_group" != /sys/fs ]; do echo "$jq_group"; jq_group=${jq_group%/*}; done
    done
}
jq_node_cpus=$(getconf _NPROCESSORS_ONLN)
jq_cpus=$(unset OMP_NUM_THREADS OMP_THREAD_LIMIT; nproc 2>/dev/null || echo "$jq_node_cpus")
if ! jq_positive "$jq_cores"; then
    jq_cores=$(jq_cgroups cpu | while read -r jq_group; do
        { cat "$jq_group/cpu.max" || paste "$jq_group/cpu.cfs_quota_us" "$jq_group/cpu.cfs_period_us"; } || :
    done 2>/dev/null | awk -v n="$jq_cpus" '
        $1 + 0 > 0 && $1 / $2 < n { n = $1 / $2 } END { print (n < 1 ? 1 : int(n)) }')
fi
if ! jq_positive "$jq_memory"; then
    jq_memory=$(($(getconf _PHYS_PAGES) * $(getconf PAGE_SIZE)))
    jq_memory=$(jq_cgroups memory | while read -r jq_group; do
        cat "$jq_group/memory.max" "$jq_group/memory.limit_in_bytes" | sed "s|\$| $jq_group|" || :
    done 2>/dev/null | awk -v all="$jq_memory" -v id="$jq_id" -v cores="$jq_cores" \
        -v cpus="$jq_cpus" -v node="$jq_node_cpus" -v asked="$jq_memory_asked" '
        function share(of, among) { return asked > 0 || cores >= among ? of : of * cores / among }
        $1 + 0 > 0 && $1 < all {
            own = id != "" && $2 ~ ("[^0-9]" id "([^0-9]|$)")
            limit = own ? $1 : share($1, cpus)
            if (!least || limit < least) least = limit
        }
        END { printf "%.0f\n", least ? least : share(all, node) }')
fi
# These limit each process, not the job.
for jq_limit in "$(ulimit -v)" "$(ulimit -m)"; do
    if jq_positive "$jq_limit"; then jq_at_most $((jq_limit * 1024 * jq_processes)); fi
done
jq_at_most "$jq_memory_asked"
