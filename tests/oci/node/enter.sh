#!/bin/sh
# Runs a command in the namespaces and cgroups of a node's first process.
#
#   enter.sh PID COMMAND...
set -eu
node=$1
shift
while IFS=: read -r _ controllers path; do
    folder=${controllers#name=}
    [ -e /sys/fs/cgroup/cgroup.procs ] && folder=. || folder=${folder:-unified}
    procs=/sys/fs/cgroup/${folder%%,*}$path/cgroup.procs
    [ ! -e "$procs" ] || echo 0 >"$procs"
done <"/proc/$node/cgroup"
exec nsenter --target "$node" --pid --mount --net --uts --ipc --cgroup env --chdir "$PWD" "$@"
