//! Standard streams that are not terminals.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use rustix::fs::{CWD, Mode, OFlags, fcntl_getfl, mkfifoat};

use crate::harness::Run;

sandbox_tests! {
    fn a_standard_stream_counts_as_a_pipe_for_splice(site: &Site) {
        let script = "import os; f = os.memfd_create('f'); os.write(f, b'spliced'); os.splice(f, 1, 99, 0)";
        assert_eq!(site.sandbox(&[], &["python3", "-c", script]).succeeds(), "spliced");
    }

    fn a_stream_that_the_caller_has_closed_is_the_null_device(site: &Site) {
        let script = r#""$0" do --rw . sh -c 'cat && echo lost && echo lost >&2 && echo ran >file' <&- >&- 2>&-"#;
        site.native(&["sh", "-c", script, site.binary.to_str().unwrap()]).succeeds();
        assert_eq!(fs::read_to_string(site.work.join("file")).unwrap(), "ran\n");
    }

    fn a_file_keeps_one_position_with_the_host(site: &Site) {
        let mut input = File::open(site.write("../input", "one\ntwo\nthree\n")).unwrap();
        let mut output = File::create(site.write("../output", "")).unwrap();
        output.write_all(b"before\n").unwrap();
        let script = "head -n 1; echo error >&2; head -n 1";
        let mut command = site.sandbox(&[], &["sh", "-c", script]);
        let copy = |file: &File| file.try_clone().unwrap();
        command.stdin(copy(&input)).stdout(copy(&output)).stderr(copy(&output)).succeeds();
        output.write_all(b"after\n").unwrap();
        let written = fs::read_to_string(site.work.join("../output")).unwrap();
        assert_eq!(written, "before\none\nerror\ntwo\nafter\n");
        assert_eq!(input.stream_position().unwrap(), 8);
        // Busybox copies with `sendfile`.
        assert_eq!(site.sandbox(&[], &["busybox", "cat"]).stdin(input).succeeds(), "three\n");
    }

    fn streams_open_again_but_never_with_more_rights(site: &Site) {
        let input = site.write("../input", "text\n");
        let script = "cat /dev/stdin > /dev/stdout; echo more > /proc/self/fd/1; ! echo x > /dev/stdin";
        let mut command = site.sandbox(&[], &["sh", "-c", script]);
        assert_eq!(command.stdin(File::open(&input).unwrap()).succeeds(), "text\nmore\n");
        assert_eq!(fs::read_to_string(input).unwrap(), "text\n");
    }

    fn a_wait_for_a_pipe_or_fifo_can_be_interrupted_and_changes_no_flags(site: &Site) {
        let path = site.work.join("../fifo");
        mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        let fifo = File::options().read(true).write(true).open(path).unwrap();
        let (pipe, _writer) = io::pipe().unwrap();
        for input in [OwnedFd::from(fifo), pipe.into()] {
            let script = "timeout 0.1 cat; echo $?; perl -MFcntl -e 'fcntl STDIN, F_SETFL, O_NONBLOCK'";
            let mut command = site.sandbox(&[], &["sh", "-c", script]);
            assert_eq!(command.stdin(input.try_clone().unwrap()).succeeds(), "124\n");
            assert!(!fcntl_getfl(input).unwrap().contains(OFlags::NONBLOCK));
        }
    }

    fn a_socket_carries_both_directions(site: &Site) {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let end = || OwnedFd::from(theirs.try_clone().unwrap());
        let mut child = site.sandbox(&[], &["cat"]).stdin(end()).stdout(end()).spawn().unwrap();
        for message in [b"ping", b"pong"] {
            let mut answer = [0; 4];
            ours.write_all(message).unwrap();
            ours.read_exact(&mut answer).unwrap();
            assert_eq!(&answer, message);
        }
        ours.shutdown(Shutdown::Write).unwrap();
        assert_eq!(child.outcome().status, 0);
    }

    fn a_reader_that_leaves_breaks_the_pipe(site: &Site) {
        let mut child = site.sandbox(&[], &["yes"]).stdin(Stdio::null()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().take(100_000);
        assert_eq!(lines.filter(|line| line.as_ref().unwrap() == "y").count(), 100_000);
        assert_eq!(child.outcome().status, 128 + libc::SIGPIPE);
    }
}
