//! Mounting inside the sandbox, and what it cannot undo.

use crate::harness::Run;

sandbox_tests! {
    fn no_mount_uncovers_or_unlocks_what_the_launcher_guards(site: &Site) {
        site.write("shown/file", "text");
        site.write("shown/secret", "key");
        let script = "cd /; mkdir /copy; mount --bind /shown /copy
            for folder in /shown /copy; do
                mount -o remount,rw $folder; mount -o remount,bind,rw $folder
                echo changed > $folder/file; cat $folder/file $folder/secret
            done
            umount /shown; ls /shown";
        let mut run = site.sandbox(&["--ro", "shown:/shown", "--hide", "shown/secret"], &["sh", "-c", script]);
        assert_eq!(run.succeeds(), "texttext");
    }

    fn an_ordinary_user_mounts_in_namespaces_of_its_own(site: &Site) {
        let script = "unshare -Urm sh -c 'mount -t tmpfs -o size=1m own /run && findmnt -no SOURCE,SIZE /run'
            findmnt -n own || echo private";
        let output = site.sandbox(&["--user", "1000"], &["sh", "-c", script]).succeeds();
        assert_eq!(output.split_whitespace().collect::<Vec<_>>(), ["own", "1M", "private"]);
    }
}
