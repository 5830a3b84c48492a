mkdir -p tree/a/b
seq 1 100000 >tree/numbers
ln tree/numbers tree/a/hard
ln -s ../numbers tree/a/soft
chmod 640 tree/numbers
touch -d '2001-02-03 04:05:06.7 UTC' tree/numbers
cp -a tree copy
mv copy/a/b copy/moved
find copy -printf '%p %y %m %l\n' | sort
TZ=UTC stat -c '%n %s %h %a %y' copy/numbers
realpath --relative-to=. copy/a/soft
sha256sum copy/a/hard
sort -rn --parallel=2 -S 64K copy/numbers | uniq | tail -n 2
split -n l/3 copy/numbers part-
wc part-*
cat part-* | cmp - tree/numbers
tac tree/numbers | sed -n 2p
dd if=/dev/zero of=sparse bs=1k seek=1000 count=1 status=none
truncate -s +5 sparse
stat -c %s sparse
head -c 3 sparse | od -An -tx1
head -c 1000 /dev/urandom | base64 | wc -c
install -D -m 750 /bin/true bin/tool
bin/tool
ls -1F bin tree/a
rmdir tree 2>&1 || true
cat missing 2>&1 || true
rm -r tree copy part-*
ls
nproc
df --output=target / | tail -1
env -i A=1 nice printenv
date -u -d @86400 +%F
