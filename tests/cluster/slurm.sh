#!/usr/bin/env bash
# A SLURM cluster of two nodes in the folder $1. Run it in namespaces of its own, where only local addresses exist.
set -euo pipefail
cd "$1"
hostname localhost
ip link set lo up
# Without an address besides 127.0.0.1, name lookups that ask for a configured family find nothing.
ip address add 10.99.0.1/32 dev lo
mkdir -p state small spool/n{1,2}
mount -t tmpfs -o size=4m tmpfs small
mount -t tmpfs -o mode=755 tmpfs /run

cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool/%n
SlurmctldPidFile=$PWD/ctld.pid
SlurmdPidFile=$PWD/%n.pid
SlurmctldLogFile=$PWD/ctld.log
SlurmdLogFile=$PWD/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=n1,n2 Default=YES State=UP
CONF
echo CgroupPlugin=cgroup/v1 >cgroup.conf
export SLURM_CONF=$PWD/slurm.conf

mungekey --create --keyfile=/run/munge.key
munged --force --key-file=/run/munge.key --socket=/run/munge.socket --pid-file=/run/munge.pid \
    --log-file=/run/munge.log --seed-file=/run/munge.seed
slurmctld
slurmd -N n1
slurmd -N n2
touch started
read -r || true  # The cluster ends with this process, which ends with its input.
