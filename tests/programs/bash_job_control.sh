set -m
# When a shell reports on its jobs is a matter of timing.
exec 2>/dev/null
await() { until [[ $(ps -o state= -p "$1") == "$2" ]]; do sleep 0.01; done; }

sleep 1000 | cat &
last=$!
leader=$(jobs -p %1)
[[ $(ps -o pgid= -p $last) -eq $leader && $leader != "$$" ]] && echo "the job has its own group"
kill -STOP %1
await "$leader" T
await $last T
until [[ $(jobs -s) ]]; do sleep 0.01; done
echo stopped
bg %1 >/dev/null
await "$leader" S
echo "running: $(jobs -r | wc -l)"
kill -TERM %1
wait $last || echo "terminated: $?"

sh -c 'kill -STOP $$; echo resumed; exit 7' || echo "suspended: $?"
fg >/dev/null || echo "foreground: $?"

trap 'echo trapped' USR1
kill -USR1 $$
timeout 0.05 sleep 1000 || echo "timed out: $?"
