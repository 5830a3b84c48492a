readelf -l "$(command -v busybox)" | grep -c INTERP || true
mkdir bin
cp "$(command -v busybox)" bin
bin/busybox --install -s bin
PATH=$PWD/bin bin/busybox sh -e <<'END'
seq 1 5000 | awk '{ sum += $1 } END { print sum }'
mkdir -p a/b
echo one >a/b/file
sed -i s/one/two/ a/b/file
tar -cz a | tar -xzO
find a | sort | xargs stat -c '%n %F'
sleep 1000 &
kill $!
wait $! 2>/dev/null || echo "killed: $?"
ps -o pid | grep -c "^ *$$\$"
END
