#!/bin/bash
# Runs a command on a real SLURM cluster of two nodes, n1 and n2, that lives and dies in namespaces of its own.
#   slurm_cluster.sh FOLDER COMMAND...     (as root, with Debian's slurmctld, slurmd, slurm-client, munge and iproute2)
set -euo pipefail
if [[ $$ != 1 ]]; then
    exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
folder=$1
shift
mkdir -p "$folder"/{state,n1,n2}
cd "$folder"

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, the resolver finds no usable address family
echo "127.0.0.1 localhost n1 n2" >hosts
mount --bind hosts /etc/hosts

head -c 1024 /dev/urandom >munge.key
chmod 600 munge.key
munged --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" --pid-file "$folder/munge.pid" \
    --log-file "$folder/munge.log" --seed-file "$folder/munge.seed"

echo "Name=gpu File=/dev/zero" >gres.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdSpoolDir=$folder/%n
SlurmdPidFile=$folder/%n.pid
SlurmdLogFile=$folder/%n.log
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
MessageTimeout=60
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=localhost Port=17001 CPUs=1 Gres=gpu:1
NodeName=n2 NodeHostname=localhost Port=17002 CPUs=1 Gres=gpu:1
PartitionName=all Nodes=n1,n2 Default=YES State=UP
CONF
export SLURM_CONF=$folder/slurm.conf
slurmctld
slurmd -N n1
slurmd -N n2
cd "$OLDPWD"
"$@"
exit # so that this shell stays process 1, and reaps the daemons' children
