//! inotify tells the guest of the host's edits in a shown folder.

use std::fs;
use std::io::{Read, Write};
use std::process::Child;

use crate::harness::{Site, Start};

const WATCH: &str = include_str!("../programs/watch.py");

const MOUNTS: [&[&str]; 3] = [&[], &["--rw", "."], &["--ro", "."]];

struct Watcher(Child);

impl Watcher {
    fn new(site: &Site, options: &[&str], path: &str) -> Self {
        Self(site.sandbox(options, &["python3", "-c", WATCH, path]).start_until("ready"))
    }

    /// The events up to and with `last`.
    fn events_until(&mut self, last: &str) -> String {
        let (mut seen, mut byte) = (String::new(), [0]);
        while !seen.ends_with(&format!("{last}\n")) {
            self.0.stdout.as_mut().unwrap().read_exact(&mut byte).expect(&seen);
            seen.push(byte[0].into());
        }
        seen.trim_end().replace('\n', ", ")
    }

    #[track_caller]
    fn hears(&mut self, events: &str) {
        assert_eq!(self.events_until(events.rsplit(", ").next().unwrap()), events);
    }

    fn run(&mut self, line: &str) {
        self.0.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }
}

sandbox_tests! {
    fn a_watched_folder_reports_the_hosts_edits(site: &Site) {
        let [file, moved] = ["file", "moved"].map(|name| site.work.join(name));
        for mount in MOUNTS {
            let mut watcher = Watcher::new(site, mount, ".");
            fs::write(&file, "text").unwrap();
            watcher.hears("create file, modify file, close file");
            fs::rename(&file, &moved).unwrap();
            watcher.hears("from file, to moved");
            fs::remove_file(&moved).unwrap();
            watcher.hears("delete moved");
        }
    }

    fn a_watched_file_reports_that_an_editor_has_replaced_it(site: &Site) {
        for mount in MOUNTS {
            let [file, saved] = ["file", "saved"].map(|name| site.write(name, "old"));
            let mut watcher = Watcher::new(site, mount, "file");
            fs::OpenOptions::new().append(true).open(&file).unwrap().write_all(b"er").unwrap();
            watcher.hears("modify file, close file");
            fs::rename(saved, file).unwrap();
            watcher.hears("attrib file, gone file");
        }
    }

    fn the_guests_own_edits_are_reported_once(site: &Site) {
        let mut watcher = Watcher::new(site, &["--rw", "."], ".");
        watcher.run("echo text > file; chmod 600 file; mv file moved; rm moved");
        watcher.hears("create file, modify file, close file, attrib file, from file, to moved, delete moved");
        fs::create_dir(site.work.join("last")).unwrap();
        watcher.hears("create last");
    }

    fn edits_of_a_file_that_the_guest_has_its_own_copy_of_are_not_reported(site: &Site) {
        let file = site.write("file", "old");
        let mut watcher = Watcher::new(site, &[], ".");
        watcher.run("echo own >> file");
        watcher.hears("modify file, close file");
        fs::write(file, "new").unwrap();
        fs::create_dir(site.work.join("last")).unwrap();
        watcher.hears("create last");
    }

    fn a_folder_with_a_hidden_entry_reports_only_the_others(site: &Site) {
        let secret = site.write("secret", "key");
        let mut watcher = Watcher::new(site, &["--hide", "secret"], ".");
        fs::write(secret, "another key").unwrap();
        fs::create_dir(site.work.join("shown")).unwrap();
        watcher.hears("create shown");
        fs::remove_dir(site.work.join("shown")).unwrap();
        watcher.hears("delete shown");
    }
}
