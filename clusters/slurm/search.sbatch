#!/usr/bin/env bash
# Runs `lottery search`, and requeues the job before each time limit until the search is done.
#
#   sbatch [options] search.sbatch leaves --time 20h --out runs/leaves
#
#SBATCH --job-name=lottery
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

log_message() { echo "[$(date '+%F %T')] $*" >&2; }

# Starts a Ray node, which ends with this shell.
start_ray() {
  local gpus
  IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES-}"
  # Not under TMPDIR: Ray puts sockets here, whose paths may have 107 bytes at most.
  scratch=$(mktemp -d "${RAY_TMPDIR:-/tmp}/lottery-XXXXXX") || exit 1
  # Unless this file in its HOME names a provider, Ray asks the clouds' metadata addresses.
  echo 'provider: {type: local}' >"$scratch/ray_bootstrap_config.yaml"
  # Ray sizes its object store as 30% of the host's memory. Slurm gives the job's in MiB.
  local job_memory=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-0}))}
  ((job_memory)) && export RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=$((job_memory * 2 ** 20 * 3 / 10))
  HOME=$scratch RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 ray start --block "$@" \
    --num-cpus="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --num-gpus="${#gpus[@]}" \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 \
    --temp-dir="$scratch" &>"$scratch/start.log" &
  ray=$!
  trap stop_ray EXIT
}

# shellcheck disable=SC2317  # A trap calls it.
stop_ray() {
  trap '' TERM USR1 # Either signal would interrupt `wait`.
  kill "$ray" 2>/dev/null || cat "$scratch/start.log" >&2
  wait
  rm -rf "$scratch"
}

# Starts a Ray head on this node and a worker on each other node, and sets `address`.
start_cluster() {
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
  # The client server is the one part that can neither be left out nor find a free port itself.
  start_ray --head --port=0 --include-dashboard=false \
    --ray-client-server-port=$((20000 + SLURM_JOB_ID % 10000))
  until [[ -s $scratch/ray_current_cluster ]]; do
    kill -0 "$ray" 2>/dev/null || exit 1
    sleep 0.2
  done
  address=$(<"$scratch/ray_current_cluster")
  # Workers end when their input does, with the head. Killing srun would skip their clean-up.
  local worker_count=$((SLURM_JOB_NUM_NODES - 1))
  tail -f -s 0.2 --pid="$ray" /dev/null |
    srun --nodes="$worker_count" --ntasks="$worker_count" --exclude="$SLURMD_NODENAME" \
      --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
      bash -c "$(declare -f start_ray stop_ray); start_ray --address=$address; read -r || true" &
}

# Succeeds if the run had the same results at three of this job's time limits.
is_stalled() {
  local progress directory=$run
  if [[ $run == *://* ]]; then
    progress=$(lottery front "$run" --all --csv | wc -l) directory=$LOTTERY_CACHE
  else
    progress=$(stat -c %s -- "$run/journal.log" 2>/dev/null)
  fi
  mkdir -p -- "$directory" && echo "$SLURM_JOB_ID $progress" >>"$directory/.requeues"
  (($(grep -cxF -- "$SLURM_JOB_ID $progress" "$directory/.requeues") >= 3))
}

run='' previous=''
for argument; do
  [[ $previous == --out ]] && run=$argument
  [[ $argument == --out=* ]] && run=${argument#--out=}
  if [[ $argument == --detach ]]; then
    log_message "Error: --detach would end the job, and its search, at once. Omit it."
    exit 2
  fi
  previous=$argument
done
if [[ -z $run ]]; then
  log_message "Error: the run directory is missing." \
    "Set --out to a directory on storage that all nodes share, or to an s3:// or gs:// URI."
  exit 2
fi
[[ $run == \~/* ]] && run=$HOME/${run:2}
[[ $run == *://* ]] && LOTTERY_CACHE=${LOTTERY_CACHE:-$PWD/lottery-cache}
export LOTTERY_CACHE=${LOTTERY_CACHE:-$(dirname -- "$run")/lottery-cache}
# Slurm leaves this unset in a job without GPUs, and Ray would take all that the node has.
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-}

# USR1 warns of the time limit. TERM is scancel or a preemption, where Slurm decides what follows.
signal='' search='' address=''
trap 'signal=${signal:-USR1}; kill "$search" 2>/dev/null' USR1
trap 'signal=TERM; kill "$search" 2>/dev/null' TERM

log_message "Job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST."
((SLURM_JOB_NUM_NODES > 1)) && start_cluster
# This `timeout` sets no limit. It passes TERM on, and kills a search that outlives that by 60 s.
timeout --foreground --kill-after=60 0 lottery search ${address:+"--address=$address"} "$@" &
search=$!
[[ $signal ]] && kill "$search"
while kill -0 "$search" 2>/dev/null; do wait "$search"; done # A signal interrupts `wait`.
wait "$search"
status=$? search=''

if [[ $signal == USR1 ]] && ((status > 128)); then
  if is_stalled; then
    log_message "Error: $run has no new result after two whole jobs. Give sbatch a longer --time."
    exit 1
  fi
  log_message "The time limit is near. Requeueing."
  # Without Incomplete, this would revive a job that was cancelled a moment ago.
  scontrol requeue Incomplete "$SLURM_JOB_ID" ||
    log_message "Not requeued. Submit it again to resume."
fi
exit "$status"
