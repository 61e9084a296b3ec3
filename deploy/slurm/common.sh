# What the prolog and the epilog share. Slurm runs them as root, and shows their output to nobody.
# shellcheck shell=bash

complain() {
  local message="job ${SLURM_JOB_ID:-?}: $*"
  echo "commpool-slurm: $message" >&2
  logger --tag commpool-slurm --priority daemon.err -- "$message" 2>/dev/null || true
}

# commpoolctl, with the patience to outlast a restart of the daemon. Leaves its output in $said.
ask() {
  until said=$(timeout 10 commpoolctl "$@" 2>&1); do
    # Status 1 means that the daemon is out of reach. No other failure passes with time.
    if (($? != 1 || SECONDS >= 5)); then
      complain "commpoolctl $* failed: ${said:-it gave no answer}"
      return 1
    fi
    sleep 0.2
  done
}

if [[ ! ${SLURM_JOB_UID:-} =~ ^[0-9]+$ || ! ${SLURM_JOB_ID:-} =~ ^[0-9]+$ ]]; then
  complain "SLURM_JOB_UID and SLURM_JOB_ID must be numbers. This script is for slurmd to run."
  exit 2
fi
# shellcheck disable=SC2034
tenant=uid:$SLURM_JOB_UID/slurm:$SLURM_JOB_ID
