#!/bin/bash
# Runs a command beside a one-node Slurm of its own: slurm_cluster.sh COMMAND...
# The daemons live in new network and process namespaces, so they see only loopback and end with the command.
# It needs root, and Debian's slurmctld, slurmd and slurm-client.
set -euo pipefail

if [[ $$ != 1 ]]; then
    for program in slurmctld slurmd sbatch; do
        command -v $program >/dev/null || { echo "$program is missing: apt-get install slurmctld slurmd slurm-client"; exit 1; }
    done
    exec unshare --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm's look-ups want an address beside 127.0.0.1

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
NodeName=localhost CPUs=4
PartitionName=all Nodes=localhost Default=YES
END

slurmctld -D >"$state/slurmctld.log" 2>&1 &
slurmd -D -N localhost >"$state/slurmd.log" 2>&1 &
for _ in $(seq 60); do
    [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]] && break
    sleep 0.5
done

code=0
"$@" || code=$?
[[ $code == 0 ]] || tail -n 20 "$state"/*.log
scontrol shutdown
exit $code
