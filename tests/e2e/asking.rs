//! `--ask`, through a real terminal.

use crate::audit::{AUDIT, lines};
use crate::harness::{Run, Site};
use crate::hooks::Server;
use crate::policy::site;
use crate::window::Window;

const QUESTION: &str = "o once, a always, n no, b block: ";

/// Runs a line of the host's shell on a terminal. `ask SCRIPT` in it runs a sandbox.
fn open(site: &Site, flags: &str, line: &str) -> Window {
    let (ravelin, audit) = (site.binary.display(), AUDIT.join(" "));
    let ask = format!("ask() {{ {ravelin} do --ask {audit} {flags} -- bash \"$1\"; }}");
    Window::new(site.native(&[
        "setsid",
        "--wait",
        "--ctty",
        "bash",
        "-c",
        &format!("{ask}; {line}"),
    ]))
}

fn ask(site: &Site, script: &str) -> Window {
    site.write("script", script);
    open(site, "--ask-timeout 1h --rw .", "ask script")
}

sandbox_tests! {
    fn a_person_answers_once_no_or_always(site: &Site) is slow {
        let server = Server::start();
        let script = format!("for i in 1 2 3 4; do {}; done; read -r line; echo \"got $line.\"", server.call());
        let mut window = ask(site, &script);
        window.expect("bear the mark ");
        let mark = window.expect("\r");
        for (keys, result) in [("o", "hello"), ("no\r", "failed"), ("always\r", "hello")] {
            let shown = window.expect(QUESTION);
            assert!(shown.contains(&format!("{mark}: allow a connection to {}", server.address)));
            window.press(keys).expect(result);
        }
        assert!(!window.expect("hello").contains(QUESTION));
        window.press("keys\r").expect("got keys.");
        assert_eq!((window.close(), server.callers()), (0, 3));
        let rulings = ["allow person", "deny person", "allow person", "allow remembered"];
        assert_eq!(lines(site, "network", &["decision", "by"]), rulings);
    }
}

#[test]
fn the_guest_can_neither_answer_nor_listen_nor_write_over_the_question() {
    let (site, server) = (site(), Server::start());
    let script = format!(
        r#"stty raw -echo
python3 -Ic 'import fcntl, termios
for key in b"a\r": fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))'
cat /dev/tty > heard & printf 'allow it? \033[8m\033]0;'
until grep -q yes heard; do sleep 0.02; done
(until [ -e asked ]; do sleep 0.02; done; echo intruding; : > intruded) &
{}; wait $!; echo over"#,
        server.call()
    );
    let mut window = ask(&site, &script);
    // The answer to a forged question goes to the guest, and allows nothing.
    window.expect("allow it? ");
    let before = window.press("yes\r").expect(QUESTION);
    assert!(before.starts_with("\x1b[8m\x1b]0;\x18\x1b\\") && before.contains("\x1b[0m"));
    site.write("asked", "");
    while !site.work.join("intruded").exists() {
        std::thread::yield_now();
    }
    // What a terminal might be made to reply, and then Ctrl-C, which a raw guest takes as a key.
    window.press("X").expect("X");
    window.press("\x7f\x1b]lalways\r\x1b\\\x03");
    assert!(!window.expect("refused").contains("intruding"));
    window.expect("over");
    assert_eq!((window.close(), server.callers()), (0, 0));
    assert!(!std::fs::read_to_string(site.work.join("heard")).unwrap().contains(['X', '\x1b']));
}

#[test]
fn the_question_is_on_the_terminal_wherever_the_streams_lead_and_heeds_no_earlier_key() {
    let (site, server) = (site(), Server::start());
    site.write("script", format!("cat; {0}; {0}", server.call()));
    let line = "read -r go; echo a | ask script > out 2>&1; grep -v ravelin out";
    let mut window = open(&site, "--ask-timeout 1h", line);
    window.press("go\nalways\n").expect(QUESTION);
    window.press("\n").expect(QUESTION);
    window.press("y\n").expect("a\r\nfailed\r\nhello");
    assert_eq!((window.close(), server.callers()), (0, 1));
}

#[test]
fn ctrl_c_means_no_and_reaches_the_command() {
    let (site, server) = (site(), Server::start());
    site.write("script", format!("{0} & {0} & sleep 999; true", server.call()));
    // In a pipeline the host's terminal makes the signals, and otherwise the guest's.
    for line in ["ask script", "trap : INT; ask script > /dev/null"] {
        let mut window = open(&site, "--ask-timeout 1h", line);
        window.expect(QUESTION);
        window.press("\x03");
        assert_eq!((window.close(), server.callers()), (130, 0));
    }
}

#[test]
fn no_answer_and_no_terminal_mean_no() {
    let (site, server) = (site(), Server::start());
    site.write("script", server.call());
    let mut window = open(&site, "--ask-timeout 100ms", "ask script");
    window.expect("for want of an answer");
    window.expect("failed");
    assert_eq!(window.close(), 0);

    let detached = ["setsid", "--wait", site.binary.to_str().unwrap(), "do", "--ask"];
    let outcome = site.native(&[&detached[..], &AUDIT, &["sh", "script"]].concat()).outcome();
    assert!(outcome.stdout == "failed\n" && outcome.stderr.contains("no terminal"), "{outcome:?}");
    assert_eq!(lines(&site, "network", &["by"]), ["timeout", "no-terminal"]);
    assert_eq!(server.callers(), 0);
}

#[test]
fn a_hook_can_pass_a_question_on_to_the_person() {
    let (site, server) = (site(), Server::start());
    site.write("script", server.call());
    site.write("../hook", include_str!("../../examples/hooks/allow-registries"));
    let mut window = open(&site, "--hook ../hook --ask-timeout 1h", "ask script");
    window.expect(QUESTION);
    window.press("allow\r").expect("hello");
    assert_eq!(window.close(), 0);
}

#[test]
fn the_terminal_works_as_without_questions() {
    let site = site();
    let mut window =
        ask(&site, "trap 'stty size; exit 7' WINCH; seq 20000; while :; do sleep 0.02; done");
    assert_eq!(window.expect("\n20000\r\n").matches('\n').count(), 19_999);
    window.resize(31, 99);
    window.expect("31 99");
    assert_eq!(window.close(), 7);
}
