# Starts Redis on $PORT, and returns once it answers.
start() {
    redis-server --port "$PORT" --bind 127.0.0.1 ::1 --unixsocket redis.sock --logfile redis.log &
    until [ "$(redis-cli -p "$PORT" ping 2>&1)" = PONG ]; do kill -0 $!; sleep 0.05; done
}

clients() {
    redis-cli -h ::1 -p "$PORT" set greeting hello
    redis-benchmark -p "$PORT" -c 50 -n 1000 -q incr counter >/dev/null
    redis-cli -s redis.sock get counter
    # A forked child writes the snapshot, from which a second server starts.
    redis-cli -p "$PORT" bgsave
    until [ -e dump.rdb ]; do sleep 0.05; done
    redis-cli -p "$PORT" shutdown nosave
    wait
    start
    redis-cli -p "$PORT" get greeting
    redis-cli -p "$PORT" shutdown nosave
    wait
}
