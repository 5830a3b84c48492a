//! Sandboxes that are started on a real terminal.

use crate::harness::Site;
use crate::window::Window;

const PROMPT: &str = "ready> ";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const CTRL_Z: &str = "\x1a";

impl Window {
    /// Runs a script in the host's shell, in which `sandbox` is `ravelin do --`.
    fn open(site: &Site, script: &str) -> Self {
        let platform = format!("{:?}", site.platform).to_lowercase();
        let script = format!(r#"sandbox() {{ "$0" do --platform {platform} -- "$@"; }}; {script}"#);
        let binary = site.binary.to_str().unwrap();
        Self::new(site.native(&["setsid", "--wait", "--ctty", "sh", "-c", &script, binary]))
    }

    /// An interactive `bash` in a sandbox, at its prompt.
    fn bash(site: &Site) -> Self {
        let mut window = Self::open(site, &format!("sandbox env PS1='{PROMPT}' bash --norc"));
        window.expect(PROMPT);
        window
    }

    /// Types a command at the prompt, and waits for `output` and then the next prompt.
    #[track_caller]
    fn run(&mut self, command: &str, output: &str) {
        self.press(command).press("\r").expect(&format!("{command}\r\n"));
        let shown = self.expect(PROMPT);
        assert!(shown.contains(output), "{command} showed {shown:?}");
    }
}

sandbox_tests! {
    fn bash_interrupts_stops_and_resumes_jobs(site: &Site) {
        let mut window = Window::bash(site);
        window.run("tty", "/dev/pts/0");

        // A job answers first, so that the keys cannot come before it has the terminal.
        window.press("sed -u y/i/o/\rping\n").expect("pong");
        window.press(CTRL_Z).expect("Stopped");
        window.expect(PROMPT);
        window.run("bg; wait %1; echo status $?", "status 149");
        window.press("fg\r").expect("y/i/o/\r\n");
        window.press("pinx\x7fg it\r").expect("pong ot");
        window.press(CTRL_C).expect(PROMPT);
        window.run("echo status $?", "status 130");

        window.press("sh -c 'echo spin''ning; while :; do :; done'\r").expect("spinning");
        window.press(CTRL_C).expect(PROMPT);
        window.run("(exit 3)", "");
        window.press(CTRL_D);
        assert_eq!(window.close(), 3);
    }

    fn a_command_that_no_shell_could_resume_goes_on(site: &Site) {
        let mut window = Window::open(site, "sandbox sh -c 'echo started; exec sed -u y/i/o/'");
        window.expect("started");
        window.press(CTRL_Z).press("ping\r").expect("pong");
        window.press(CTRL_C);
        assert_eq!(window.close(), 130);
    }

    fn stopping_the_command_gives_the_terminal_back_to_the_hosts_shell(site: &Site) {
        let job = r#""$0" do -- sh -c 'echo started; exec sed -u y/i/o/'"#;
        let mut window = Window::open(site, &format!("set -m; {job}; echo status $?; read _; echo on we go; fg"));
        window.expect("started");
        window.press(CTRL_Z).expect("status 148");
        window.press("\r").expect("on we go");
        window.press("ping\r").expect("pong");
        window.press(CTRL_C);
        window.close();
    }

    fn resizing_the_window_reaches_the_foreground_job(site: &Site) {
        let script = "trap 'stty size; exit' WINCH; stty size; while :; do sleep 1 & wait; done";
        let mut window = Window::open(site, &format!("sandbox bash -c \"{script}\""));
        window.expect("24 80");
        window.resize(50, 132);
        window.expect("50 132");
        window.close();
    }

    fn vi_edits_a_file_and_top_shows_the_sandbox(site: &Site) {
        site.write("notes", "first line\n");
        let mut window = Window::bash(site);
        window.press("vi notes\r").expect("first line");
        window.press("cwonly\x1b:wq\r").expect(PROMPT);
        window.run("cat notes", "only line");

        window.press("top\r").expect("COMMAND");
        window.expect("bash");
        window.press("q").expect(PROMPT);
        window.press("exit\r");
        assert_eq!(window.close(), 0);
    }

    fn all_output_is_shown_before_the_sandbox_ends(site: &Site) {
        let mut window = Window::open(site, "sandbox seq 20000; echo ended");
        let expected: String = (1..=20000).map(|number| format!("{number}\r\n")).collect();
        assert!(window.expect("ended") == expected, "output was lost or changed");
        window.close();
    }

    fn in_a_pipeline_the_host_still_edits_lines(site: &Site) {
        let mut window = Window::open(site, "sandbox sh -c 'test -t 0 && cat' | tr a-z A-Z; echo ended");
        window.press("onx\x7fe\r").press(CTRL_D);
        assert_eq!(window.expect("ended"), "onx\x08 \x08e\r\nONE\r\n");
        window.close();
    }

    fn a_guest_that_does_not_read_leaves_typed_input_alone(site: &Site) {
        let script = "read go; sandbox echo hi | cat; read line; echo got $line";
        let mut window = Window::open(site, script);
        window.press("\rahead\r").expect("got ahead");
        window.close();
    }

    fn closing_the_window_ends_the_sandbox(site: &Site) {
        // The host's shell ignores the hang-up, so that it can say how the sandbox ended.
        let script = "trap : HUP; sandbox sh -c 'echo started; read line; exit 7'; echo $? > status";
        let mut window = Window::open(site, script);
        window.expect("started");
        window.hang_up();
        assert_eq!(std::fs::read_to_string(site.work.join("status")).unwrap(), "129\n");
    }
}
