//! Ravelin inside a container of runc's with Docker's default profile, as an ordinary user with no
//! capability. There it has no namespaces and no `process_vm_readv`.

use std::fs;
use std::process::Command;

use crate::daemon::{Docker, docker_tests};
use crate::harness::{PATH, Run};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");

/// An image with no programs, for the host's to be mounted in.
const IMAGE: &str = "mkdir $0; cd $0; mkdir -m 1777 tmp work; mkdir -p var/tmp; chmod 1777 var/tmp
    for name in bin sbin lib lib64; do ln -s usr/$name $name; done
    tar -c . | docker import - $0";

/// Its process 1 reaps nothing, as in the containers of many CI services.
struct Container<'a> {
    docker: &'a Docker,
    name: &'a str,
    path: String,
}

impl<'a> Container<'a> {
    fn start(docker: &'a Docker, name: &'a str) -> Self {
        docker.node.command(&["sh", "-ec", IMAGE, name]).succeeds();
        let rust = Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
        let (rust, binary) = (String::from_utf8(rust).unwrap(), docker.node.site.binary.display());
        docker.says(&format!(
            "run -d --name {name} --runtime runc --user 65534:65534 --cap-drop ALL --network none \
             -w /work -e HOME=/tmp -e LANG=C.UTF-8 -v /usr:/usr:ro -v /etc:/etc:ro \
             -v {}:/opt/rust:ro -v {binary}:/ravelin:ro {name} sleep infinity",
            rust.trim(),
        ));
        Self { docker, name, path: format!("{}/bin:{PATH}", rust.trim()) }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = self.docker.command(&format!("exec -e PATH=/opt/rust/bin:{PATH}"));
        command.arg(self.name).args(args);
        command
    }

    /// Compares a script of `tests/programs` in a sandbox there with the same on the host.
    fn compare(&self, program: &str) {
        let script = fs::read_to_string(format!("{PROGRAMS}/{program}")).unwrap();
        let (site, shell) =
            (&self.docker.node.site, ["bash", "-euc", &format!("umask 022\n{script}")]);
        let folder = site.make_folder(format!("{}/{program}", self.name));
        let on_linux = site.native(&shell).current_dir(folder).env("PATH", &self.path).outcome();
        assert_eq!(on_linux.status, 0, "{program} fails on Linux: {on_linux:#?}");
        let inside =
            self.command(&["/ravelin", "do", "--platform", "seccomp"]).args(shell).outcome();
        assert_eq!(inside, on_linux, "{program}");
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        self.docker.command(&format!("rm -f {}", self.name)).outcome();
    }
}

docker_tests! {
    fn sandboxes_run_in_an_unprivileged_container_and_leave_nothing(docker: &Docker) {
        let container = Container::start(docker, "unprivileged");
        let report = container.command(&["/ravelin", "doctor"]).succeeds();
        assert!(report.ends_with("takes seccomp. The Sentry is confined by seccomp and Landlock.\n"), "{report}");
        let other = ["/ravelin", "do", "sh", "-c", "head -c 5 /proc/$$/cmdline; :"];
        assert_eq!(container.command(&other).succeeds(), "sh\0-c");
        container.compare("tar_and_xz.sh");
        assert_eq!(container.command(&["ps", "-eo", "comm="]).succeeds(), "sleep\nps\n");
    }

    #[ignore = "runs every real program once more"]
    fn real_programs_work_in_an_unprivileged_container(docker: &Docker) {
        let container = Container::start(docker, "programs");
        let names = fs::read_dir(PROGRAMS).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
        for name in names.filter(|name| name.ends_with(".sh")) {
            container.compare(&name);
            println!("{name} passes");
        }
    }
}
