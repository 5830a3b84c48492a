//! The overlay and host mounts: they behave as Linux's file systems do, and follow the host.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use crate::harness::{Run, Site, share};

const RANDOM_FILES: &str = include_str!("../programs/random_files.py");

/// Files at most of the paths that the random changes pick, with symlinks and hard links.
const TREE: &str = "umask 022; mkdir -p {a,b,c}/{a,b}
    for file in d {a,b,c}/{d,a/a,a/d,b/e}; do echo $file > $file; done
    ln a/d b/e; ln a/d c/a/e; ln b/a/a e; ln -s b a/c; ln -s d b/c";

/// The current folder as an overlay, and as a host mount.
const WRITABLE: [&[&str]; 2] = [&[], &["--rw", "."]];

/// The subjects that ask nothing of a file system that a host mount lacks.
static CASES: LazyLock<[PathBuf; 4]> =
    LazyLock::new(|| ["contents", "descriptors", "inotify", "paths"].map(build));

fn build(subject: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(subject);
    // Test runners with a process for each test build it several times at once.
    let partial = program.with_extension(std::process::id().to_string());
    Command::new("gcc")
        .args(["-O1", "-pthread", &format!("{subject}.c"), "-lm", "-o"])
        .arg(&partial)
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/conformance/suite"))
        .stderr(Stdio::piped())
        .succeeds();
    fs::rename(partial, &program).unwrap();
    program
}

/// A shell in a sandbox that runs one line at a time.
struct Shell(Child);

impl Shell {
    fn new(site: &Site, options: &[&str]) -> Self {
        Self(site.sandbox(options, &["sh"]).stdin(Stdio::piped()).spawn().unwrap())
    }

    /// The words that `line` prints.
    fn run(&mut self, line: &str) -> String {
        writeln!(self.0.stdin.as_mut().unwrap(), "echo $({line} 2>/dev/null)").unwrap();
        let mut answer = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
        answer.trim_end().into()
    }
}

#[track_caller]
fn assert_same_lines(actual: &str, expected: &str, context: &str) {
    for (actual, expected) in actual.lines().zip(expected.lines()) {
        assert_eq!(actual, expected, "{context}");
    }
    assert_eq!(actual.len(), expected.len(), "{context}");
}

/// Edits `folder` in every way, and checks that the guest sees each edit at once.
fn follow_edits(site: &Site, shell: &mut Shell, folder: &Path) {
    let look = |shell: &mut Shell, line| shell.run(&format!("cd {} && {line}", folder.display()));
    let file = folder.join("file");
    assert_eq!(look(shell, "{ cat file; ls; }"), "");
    site.write(&file, "one");
    assert_eq!(look(shell, "{ ls; stat -c %s file; cat file; }"), "file 3 one");
    fs::write(&file, "longer").unwrap();
    assert_eq!(look(shell, "{ stat -c %s file; cat file; }"), "6 longer");
    fs::rename(site.write(folder.join("saved"), "replaced"), &file).unwrap();
    assert_eq!(look(shell, "{ ls; cat file; }"), "file replaced");
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    assert_eq!(look(shell, "stat -c %a file"), "640");
    fs::remove_file(&file).unwrap();
    site.write(file.join("inner"), "deep");
    assert_eq!(look(shell, "cat file/inner"), "deep");
    fs::rename(&file, folder.join("moved")).unwrap();
    symlink("moved/inner", &file).unwrap();
    assert_eq!(look(shell, "{ ls moved; cat file/inner; cat file; }"), "inner deep");
    fs::remove_dir_all(folder.join("moved")).unwrap();
    site.write(folder.join("moved/other"), "");
    assert_eq!(look(shell, "{ cat file; ls moved; }"), "other");
}

sandbox_tests! {
    fn threads_that_come_upon_a_host_folder_at_once_all_get_through_it(site: &Site) {
        for number in 0..200 {
            site.make_folder(number.to_string());
            site.write(format!("{number}/file"), "");
        }
        site.write("walks.c", include_str!("../programs/cold_walks.c"));
        site.native(&["gcc", "-pthread", "-o", "walks", "walks.c"]).succeeds();
        site.sandbox(&[], &["./walks"]).succeeds();
    }

    fn a_tree_that_was_read_ahead_follows_the_host(site: &Site) {
        for number in 0..120 {
            site.write(format!("{number}/inner/file"), "old");
        }
        let alias = site.make_folder("../elsewhere").join("alias");
        fs::hard_link(site.work.join("7/inner/file"), &alias).unwrap();
        let mut shell = Shell::new(site, &[]);
        assert_eq!(shell.run("grep -r old . | wc -l"), "120");
        site.write("5/inner/new", "old");
        fs::remove_file(site.work.join("6/inner/file")).unwrap();
        // No watched folder hears of these.
        fs::write(&alias, "longer").unwrap();
        fs::set_permissions(&alias, Permissions::from_mode(0o640)).unwrap();
        assert_eq!(shell.run("{ ls 5/inner 6/inner; stat -c '%s %a' 7/inner/file; }"), "5/inner: file new 6/inner: 6 640");
    }

    fn a_folder_that_the_guest_has_made_and_filled_follows_the_host(site: &Site) {
        let mut shell = Shell::new(site, &["--rw", "."]);
        // Enough changes for new folders to come with a watch.
        shell.run("{ mkdir $(seq 100) made; echo own > made/own; chmod 600 made/own; }");
        follow_edits(site, &mut shell, &site.work.join("99"));
        let own = site.work.join("made/own");
        fs::set_permissions(&own, Permissions::from_mode(0o640)).unwrap();
        assert_eq!(shell.run("stat -c '%a %s' made/own"), "640 4");
        shell.run("{ echo more >> made/own; chmod 600 made/own; }");
        fs::rename(site.write("other", "host"), &own).unwrap();
        assert_eq!(shell.run("{ ln made/own made/twin; cat made/twin; }"), "host");
        shell.0.succeeds();
    }

    fn a_file_that_was_only_written_keeps_its_permissions_until_the_host_changes_them(site: &Site) {
        let mut shell = Shell::new(site, &["--rw", "."]);
        shell.run("{ mkdir $(seq 100) made; echo own > made/own; }");
        assert_eq!(shell.run("{ test -x made/own || echo plain; }"), "plain");
        fs::write(site.work.join("made/own"), "longer").unwrap();
        assert_eq!(shell.run("{ test -x made/own || echo plain; }"), "plain");
        fs::set_permissions(site.work.join("made/own"), Permissions::from_mode(0o755)).unwrap();
        assert_eq!(shell.run("{ test -x made/own && stat -c %s made/own; }"), "6");
        shell.0.succeeds();
    }

    fn a_folder_that_is_listed_after_many_lookups_follows_the_host(site: &Site) {
        let [probed, kept] = [site.make_folder("probed"), site.write("probed/kept", "old")];
        let mut shell = Shell::new(site, &[]);
        let probe = "for name in $(seq 300) kept; do test -e probed/$name && cat probed/$name; done";
        assert_eq!(shell.run(probe), "old");
        site.write(probed.join("299"), "new");
        fs::remove_file(kept).unwrap();
        assert_eq!(shell.run(probe), "new");
        shell.0.succeeds();
    }

    fn files_that_are_opened_ahead_in_any_order_have_their_own_contents(site: &Site) {
        let names = (0..300).map(|number| format!("{}/{number:03}", number / 100));
        let all = String::from_iter(names.inspect(|name| _ = site.write(format!("tree/{name}"), name)));
        let by_listing = "tar -c tree | tar -x -C /tmp; cat /tmp/tree/*/*";
        for script in ["cat tree/*/*", "cp -r tree /tmp; cat /tmp/tree/*/*", by_listing] {
            assert_eq!(site.sandbox(&[], &["sh", "-c", script]).succeeds(), all, "{script}");
        }
    }

    fn many_small_files_that_are_mapped_stay_apart(site: &Site) {
        let script = "import mmap, tempfile
files = [tempfile.TemporaryFile(buffering=0, dir='/tmp') for _ in range(100)]
for number, file in enumerate(files): file.write(bytes([number]))
print([it[0] for it in [mmap.mmap(file.fileno(), 1) for file in files]] == list(range(100)))";
        assert_eq!(site.sandbox(&[], &["python3", "-c", script]).succeeds(), "True\n");
    }

    fn syscall_cases_pass_on_the_overlay_and_on_a_host_mount(site: &Site) is slow {
        for (index, program) in CASES.iter().enumerate() {
            let copy = site.work.join(index.to_string());
            share(program, &copy);
            let folder = format!("CHECK_DIR={}", site.work.display());
            for mount in WRITABLE {
                site.sandbox(&[mount, &["--env", &folder]].concat(), &[copy.to_str().unwrap()]).succeeds();
            }
        }
    }

    fn random_changes_to_a_host_tree_do_what_they_do_on_linux(site: &Site) {
        for seed in ["1", "2"] {
            let python = |seed, steps| ["python3", "-c", RANDOM_FILES, seed, steps];
            let [native, shown] = ["native", "shown"].map(|name| site.make_folder(name.to_owned() + seed));
            for folder in [&native, &shown] {
                site.native(&["bash", "-ec", TREE]).current_dir(folder).succeeds();
            }
            let expected = site.native(&python(seed, "800")).current_dir(&native).succeeds();
            for mount in WRITABLE {
                let inside = site.sandbox(mount, &python(seed, "800")).current_dir(&shown).succeeds();
                assert_same_lines(&inside, &expected, &format!("seed {seed} with {mount:?}"));
            }
            let tree = |folder| site.native(&python("0", "0")).current_dir(folder).succeeds();
            assert_same_lines(&tree(&shown), &tree(&native), "the host's tree");
        }
    }

    fn every_kind_of_host_edit_shows_at_once(site: &Site) is slow {
        for (index, mount) in WRITABLE.into_iter().chain([&["--ro", "."][..]]).enumerate() {
            let [early, late] = ["early", "late"].map(|name| site.make_folder(format!("{name}{index}")));
            let mut shell = Shell::new(site, mount);
            follow_edits(site, &mut shell, &early);
            // Enough lookups for the Sentry to start watching.
            shell.run("for name in $(seq 200); do test -e /usr/$name; done");
            follow_edits(site, &mut shell, &late);
            if mount.contains(&"--rw") {
                shell.run("{ touch undone redone; rm redone; }");
                fs::remove_file(site.work.join("undone")).unwrap();
                site.write("redone", "back");
                assert_eq!(shell.run("{ ls undone; cat redone; }"), "back");
            }
            shell.0.succeeds();
        }
    }

    fn a_copy_keeps_its_inode_number_and_stops_following_the_host(site: &Site) {
        let [changed, untouched] = ["changed", "untouched"].map(|name| site.write(format!("old/{name}"), "host "));
        let mut shell = Shell::new(site, &[]);
        let numbers = shell.run("stat -c %i old old/changed");
        shell.run("{ echo guest >> old/changed; mv old new; mkdir old; }");
        fs::write(changed, "lost").unwrap();
        fs::write(untouched, "edited").unwrap();
        assert_eq!(shell.run("stat -c %i new new/changed"), numbers);
        assert_eq!(shell.run("{ ls old; cat new/*; }"), "host guest edited");
        shell.0.succeeds();
    }

    fn open_files_show_the_same_owners_as_their_names(site: &Site) {
        site.write("own", "");
        let script = "for file in own /usr/bin/env; do stat -c %u:%g $file - < $file; done; stat -c %u:%g own 3>> own";
        for mount in WRITABLE {
            let owners = site.sandbox(&[mount, &["--user", "7:8"]].concat(), &["sh", "-c", script]).succeeds();
            assert_eq!(owners, "7:8\n7:8\n0:0\n0:0\n7:8\n");
        }
    }

    fn data_in_a_memfd_counts_against_tmpfs(site: &Site) {
        let script = "used() { df -m --output=used . | tail -1; }; truncate -s 64M file; echo $(($(used) / 8))
            dd if=/dev/zero of=file bs=1M count=8 conv=notrunc status=none; echo $(($(used) / 8))
            rm file; echo $(($(used) / 8))";
        assert_eq!(site.sandbox(&["--cwd", "/tmp/new"], &["sh", "-c", script]).succeeds(), "0\n1\n0\n");
    }

    fn a_single_file_can_be_mounted(site: &Site) {
        let file = site.write("../single", "host\n");
        let mount = format!("{}:/made/for/it", file.display());
        let script = "echo guest >> /made/for/it; rm /made/for/it 2>&1; cat /made/for/it";
        let output = site.sandbox(&["--rw", &mount], &["sh", "-c", script]).succeeds();
        assert!(output.ends_with("Device or resource busy\nhost\nguest\n"), "{output}");
        assert_eq!(fs::read_to_string(file).unwrap(), "host\nguest\n");
    }

    fn more_files_than_descriptors_can_be_read(site: &Site) is slowest {
        let script = "seq 2000 | split -l 1 -a 3 && ulimit -n 1024 && exec \"$0\" do -- sh -c 'cat x* | wc -l'";
        let mut command = site.native(&["sh", "-c", script, site.binary.to_str().unwrap()]);
        command.env("RAVELIN_PLATFORM", format!("{:?}", site.platform).to_lowercase());
        assert_eq!(command.succeeds(), "2000\n");
    }

    fn a_very_deep_tree_can_be_made_and_removed(site: &Site) is slowest {
        let script = "perl -e 'mkdir q(d) and chdir q(d) or die $! for 1..5000' && rm -r d && ls";
        assert_eq!(site.sandbox(&["--cwd", "/tmp/deep"], &["sh", "-c", script]).succeeds(), "");
    }
}
