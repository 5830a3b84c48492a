# shellcheck shell=bash
# Times a command in the manner of stopwatch.h. It does one unit of work, unless it sets `units`.
stopwatch() {
    local start units=1
    echo ready
    read -r
    start=${EPOCHREALTIME/./}
    "$@" </dev/null >/dev/null
    echo "$((${EPOCHREALTIME/./} - start))e-6 $units"
    read -r
}
