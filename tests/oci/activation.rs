//! What systemd hands a service, and the host's sockets: `LISTEN_FDS` and `NOTIFY_SOCKET`.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::process::Command;

use serde_json::json;

use crate::bundle::{Bundle, bundle_tests};
use crate::harness::{Run, Start, TIMEOUT};

/// `ravelin ARGS`, with `socket` as descriptor 3, as systemd would start it.
fn activated(bundle: &Bundle, socket: impl Into<OwnedFd>, args: &[&str]) -> Command {
    let ravelin = bundle.ravelin(args);
    let script = "LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=web exec \"$@\" 3<&2 2>&1";
    let mut command = bundle.site.native(&["sh", "-c", script, "sh"]);
    command.arg(ravelin.get_program()).args(ravelin.get_args()).stderr(socket.into());
    command
}

fn answer_from(mut client: impl Write + io::Read) -> String {
    client.write_all(b"hello").unwrap();
    io::read_to_string(client).unwrap()
}

/// A socket in the bundle's folder, and a function that gives its next message.
fn manager(bundle: &Bundle, name: &str) -> impl Fn() -> String + use<> {
    let socket = UnixDatagram::bind(bundle.path(name)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    move || {
        let mut buffer = [0; 256];
        let len = socket.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..len]).into()
    }
}

bundle_tests! {
    fn a_container_accepts_on_the_sockets_that_have_activated_it(bundle: &mut Bundle) {
        bundle.add_peer().script("test $LISTEN_PID/$LISTEN_FDS/$LISTEN_FDNAMES = $$/1/web && exec peer accept 3");
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(tcp.local_addr().unwrap()).unwrap();
        let mut first = activated(bundle, tcp, &["run", "tcp"]).start_until("listening");
        assert_eq!(answer_from(client), "hello from elsewhere\n");

        let unix = UnixListener::bind(bundle.path("socket")).unwrap();
        let mut second = activated(bundle, unix, &["run", "unix"]).start_until("listening");
        for _ in 0..2 {
            assert_eq!(answer_from(UnixStream::connect(bundle.path("socket")).unwrap()), "hello from elsewhere\n");
        }
        for (id, run) in [("tcp", &mut first), ("unix", &mut second)] {
            bundle.ravelin(&["kill", id, "KILL"]).succeeds();
            assert_eq!(run.outcome().status, 137);
        }

        // The variables are meant for another process.
        bundle.script("echo ${LISTEN_FDS-none}");
        assert_eq!(bundle.ravelin(&["run", "it"]).env("LISTEN_PID", "1").env("LISTEN_FDS", "1").succeeds(), "none\n");
    }

    fn a_container_says_when_it_is_ready(bundle: &mut Bundle) {
        let (next, path) = (manager(bundle, "manager"), bundle.path("manager"));
        let notify = "peer post $NOTIFY_SOCKET MAINPID=1; peer tell $NOTIFY_SOCKET STATUS=busy; peer post $NOTIFY_SOCKET READY=1";
        bundle.add_peer().script(notify).ravelin(&["run", "it"]).env("NOTIFY_SOCKET", &path).succeeds();
        assert_eq!([next(), next()], ["STATUS=busy", "READY=1"]);

        bundle.script(&format!("{notify}; sleep 600"));
        for (id, command) in [("a", &["run", "--detach"][..]), ("b", &["create"])] {
            let mut started = bundle.detached(id, command);
            assert_eq!(started.arg(id).env("NOTIFY_SOCKET", &path).outcome().status, 0);
            (id == "b").then(|| bundle.ravelin(&["start", id]).succeeds());
            let ready = format!("READY=1\nMAINPID={}", bundle.json(&["state", id])["pid"]);
            assert_eq!([next(), next()], ["STATUS=busy", &ready]);
        }
        let refused = bundle.ravelin(&["run", "it"]).env("NOTIFY_SOCKET", "relative").outcome();
        assert!(refused.stderr.contains("cannot use $NOTIFY_SOCKET relative"), "{refused:?}");
    }

    fn of_the_sockets_in_a_volume_only_the_engines_leads_to_the_host(bundle: &mut Bundle) {
        let folder = bundle.site.make_folder("notify");
        let (next, _other) = (manager(bundle, "notify/notify.sock"), manager(bundle, "notify/other"));
        bundle.add_peer().push("/mounts", json!({"destination": "/run/notify", "source": folder, "options": ["rbind"]}));
        bundle.push("/process/env", json!("NOTIFY_SOCKET=/run/notify/notify.sock"));
        let refusal = bundle.output_of("peer post $NOTIFY_SOCKET READY=1; ! peer post /run/notify/other text 2>&1");
        assert!(next() == "READY=1" && refusal.ends_with("Connection refused\n"), "{refusal}");
    }
}
