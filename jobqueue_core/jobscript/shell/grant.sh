jq_positive() { case $1 in '' | *[!0-9]* | 0*) return 1 ;; esac; [ "$1" -gt 0 ] 2>/dev/null; }
jq_positive "$jq_cores" || jq_cores=0
jq_positive "$jq_nodes" || jq_nodes=$jq_nodes_asked
jq_devices=$jq_gpus jq_gpus=0
if [ -n "$jq_devices" ]; then
    # A site may write "2,3" as "gpu2 gpu3".
    jq_devices=$(echo "$jq_devices" | awk '{
        gsub(/,/, " ")
        for (i = 1; i <= NF; i++) if ($i ~ /^[A-Za-z_]+[0-9]+$/) sub(/^[^0-9]+/, "", $i)
        $1 = $1; gsub(/ /, ","); print }')
    jq_gpus=$(echo "$jq_devices" | awk -F, '{ print NF }')
    jq_first=$(awk -v n="$jq_gpus" 'BEGIN { for (i = 0; i < n; i++) printf (i ? ",%d" : "%d"), i }')
    # Where a cgroup hides the other jobs' GPUs, CUDA numbers the rest from 0.
    case $jq_devices in
        "$jq_first" | *[!0-9,]*) ;;
        *) [ "$(nvidia-smi -L 2>/dev/null | grep -c '^GPU')" != "$jq_gpus" ] || jq_devices=$jq_first ;;
    esac
    export CUDA_VISIBLE_DEVICES="$jq_devices"
fi
# Cores and GPUs in all, or 0 if the scheduler does not say. The workers pass it on too.
export JOBQUEUE_GRANTED="$((jq_cores * jq_nodes))+$((jq_gpus * jq_nodes))"
