# shellcheck shell=bash disable=SC2034,SC2154
# What the job script needs of PBS.

job_id=$PBS_JOBID
node=$HOSTNAME
rank=${MUSTER_PBS_RANK:-0}
unset MUSTER_PBS_RANK

# Runs this script once on each node, with these arguments. The node file has a line for each chunk,
# or for each of a chunk's `mpiprocs`.
on_every_node() {
  local hosts each pid pids=() worst=0
  mapfile -t hosts <"$PBS_NODEFILE"
  for ((each = 0; each < ranks; each++)); do
    {
      pbs_tmrsh "${hosts[each * (${#hosts[@]} / ranks)]}" /usr/bin/env "MUSTER_PBS_RANK=$each" \
        "$BASH" "$dir/job.sh" "$@" && exit
      code=$?
      ring_every_node
      exit "$code"
    } &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || worst=$?; done
  return "$worst"
}

# PBS signals the script itself.
await_preemption() { :; }

ring_every_node() { qsig -s URG "$job_id"; }

end_as_cancelled() { qdel "$job_id"; }
