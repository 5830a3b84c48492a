#!/bin/sh
# Starts systemd as the first process of a node. It knows none of the host's units, only a bus, and the
# same again for the user `nobody`. What it would change outside the node is read-only or hidden.
set -eu
[ $$ = 1 ]

mount --bind /proc/sys/net /proc/sys/net
for place in /proc/sys /etc; do
    mount --rbind $place $place
    mount -o remount,bind,ro $place
done
for device in /dev/console /dev/kmsg /dev/tty0; do
    [ ! -e $device ] || mount --bind /dev/null $device
done

mkdir -p /run/units/system /run/units/user /run/units/none /run/user/65534
chown 65534 /run/user/65534
unit() {
    file=/run/units/$1
    shift
    printf '%s\n' '[Unit]' DefaultDependencies=no "$@" >"$file"
}
bus() {
    unit "$1/dbus.socket" '[Socket]' "ListenStream=$3"
    unit "$1/dbus.service" Requires=dbus.socket '[Service]' \
        "ExecStart=/usr/bin/dbus-daemon $2 --address=systemd: --nofork --nopidfile --systemd-activation"
}
bus system --system /run/dbus/system_bus_socket
bus user --session %t/bus
unit system/user@.service '[Service]' User=%i Delegate=yes Type=notify \
    'Environment=XDG_RUNTIME_DIR=/run/user/%i SYSTEMD_UNIT_PATH=/run/units/user' \
    'PassEnvironment=SYSTEMD_GENERATOR_PATH SYSTEMD_ENVIRONMENT_GENERATOR_PATH' \
    'ExecStart=/lib/systemd/systemd --user --unit=dbus.service'

exec env -i container=other SYSTEMD_UNIT_PATH=/run/units/system:/run/systemd/transient \
    SYSTEMD_GENERATOR_PATH=/run/units/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/units/none \
    setpriv --bounding-set -sys_boot,-sys_module,-sys_time \
    /lib/systemd/systemd --system --unit=dbus.service --log-target=null --show-status=no
