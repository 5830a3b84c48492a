#!/bin/sh
# Makes a machine within this one, for daemons and programs that take themselves to own the host. It has
# its own processes, mounts, network, /run and cgroups, which last until standard input ends.
#
#   start.sh LAYOUT INIT...
#
# LAYOUT is `host` for the hierarchies that the host has, or `v2` for its cgroup2 tree alone. Once the
# node is ready, this prints the host's id for its first process. RAVELIN_ENGINES may name a folder whose
# `usr` is laid over the host's.
# shellcheck disable=SC2086 # Lists of paths are meant to be split.
set -eu

keep() {
    groups=
    for top in /sys/fs/cgroup /sys/fs/cgroup/*; do
        [ -e "$top/cgroup.procs" ] && [ ! -L "$top" ] || continue
        group=$top/ravelin-node-$$
        mkdir "$group"
        groups="$groups $group"
        [ "$top" != /sys/fs/cgroup ] || break
        for file in cpuset.cpus cpuset.mems; do
            [ ! -e "$group/$file" ] || cat "$top/$file" >"$group/$file"
        done
    done
    unshare --pid --mount --net --uts --ipc --kill-child "$0" join "$groups" "$@" </dev/null &
    exec >&2
    read -r _ || true

    kill -KILL $! || true
    for _ in $(seq 600); do
        # Under v1, what is frozen cannot die.
        find $groups -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} \; || true
        find $groups -depth -type d -delete || true
        [ -n "$(ls -d $groups)" ] || exit 0
        sleep 0.1
    done 2>/dev/null
    exit 1
}

join() {
    for group in $1; do
        echo 0 >"$group/cgroup.procs"
    done
    shift
    exec unshare --cgroup "$0" furnish "$@"
}

furnish() {
    read -r pid _ </proc/self/stat
    mounts=$(grep -E '^[^ ]+ /sys/fs/cgroup[^ ]* cgroup2? ' /proc/mounts)
    [ ! -e /sys/fs/cgroup/cgroup.procs ] && layout=$1 || layout=v2
    shift
    umount -R /sys/fs/cgroup
    mount -t proc proc /proc
    mount -t sysfs -o ro sysfs /sys
    if [ "$layout" = v2 ]; then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        # A group that has processes cannot hand controllers down.
        mkdir /sys/fs/cgroup/init.scope
        echo 0 >/sys/fs/cgroup/init.scope/cgroup.procs
    else
        mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
        echo "$mounts" | while read -r source place type options _; do
            mkdir "$place"
            mount -t "$type" -o "$options" "$source" "$place"
            for name in $(basename "$place" | grep , | tr , ' '); do
                ln -s "$place" "/sys/fs/cgroup/$name"
            done
        done
    fi
    for place in /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs $place
    done
    [ -z "${RAVELIN_ENGINES-}" ] || mount -t overlay -o "lowerdir=$RAVELIN_ENGINES/usr:/usr" overlay /usr
    ip link set lo up
    echo "$pid"
    exec "$@" >&2
}

case $1 in
join | furnish) "$@" ;;
*) keep "$@" ;;
esac
