mkdir -p tree/folder unpacked
seq 1 300000 >tree/folder/numbers
cp /bin/ls tree/program
ln -s folder/numbers tree/link
ln tree/program tree/twin
tar --sort=name --mtime=@1000000000 --owner=0 --group=0 -cf tree.tar tree
xz -1 -T2 --block-size=512KiB --keep tree.tar
sha256sum tree.tar tree.tar.xz
tar -xJf tree.tar.xz -C unpacked
diff -r tree unpacked/tree
find unpacked/tree ! -type d -printf '%p %y %m %n %T@\n' | sort
tar -cz tree | tar -tz | sort
