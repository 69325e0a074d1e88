jq_positive() { case $1 in '' | *[!0-9]* | 0*) return 1 ;; esac; [ "$1" -gt 0 ] 2>/dev/null; }
jq_positive "$jq_cores" || jq_cores=0
jq_positive "$jq_nodes" || jq_nodes=$jq_nodes_asked
[ -z "$jq_gpus" ] || export CUDA_VISIBLE_DEVICES="$jq_gpus"
jq_gpus=$(echo "$jq_gpus" | awk -F, '{ print NF }')
# Cores and GPUs in all, or 0 if the scheduler does not say. The workers pass it on too.
export JOBQUEUE_GRANTED="$((jq_cores * jq_nodes))+$((${jq_gpus:-0} * jq_nodes))"
