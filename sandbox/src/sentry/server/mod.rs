//! The Sentry's side of [the control protocol](ravelin_control).
//!
//! Most calls get a thread, and a kernel task that acts for the user that they name. The client
//! bounds their number. The guest sees nothing of this.

mod accounts;
mod context;
mod files;
mod jobs;
mod layer;
mod login;
mod pods;
mod snapshots;
mod socket;
mod standard_user;
mod tree;
mod tunnel;
mod upload;
mod watch;

use std::fmt::Display;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock, mpsc};

use ravelin_abi::fs::Mode;
use ravelin_abi::{Errno, Gid, Uid};
use ravelin_control::{FileRequest, Request, Usage};
use ravelin_sentry::freezer::Presence;
use ravelin_sentry::fs::in_one_epoch;
use ravelin_sentry::limits::{Enforcer, ResourceKind};
use ravelin_sentry::load::MemoryUse;
use ravelin_sentry::snapshot::Restored;
use ravelin_sentry::sync::Mutex;
use ravelin_sentry::task::Job;
use ravelin_sentry::{CurrentTask, Kernel};
use ravelin_spec::accounts::USER;
use ravelin_spec::failure::{Attempt, Cause, Failure};
use ravelin_spec::{Process, ResolvedSpec, SandboxKind};
use ravelin_wire::{Channel, frame};
use serde::Serialize;

use self::context::UserContext;
use self::jobs::Jobs;
use self::socket::CallSocket;
use self::upload::Uploads;
use super::changes::{Keeper, Restorer};
use super::restore::grant_names;
use super::{prepare, spawn};

type Outcome<T> = Result<T, Failure>;

/// More than a program's arguments and environment can be.
const MAX_REQUEST: usize = 64 << 20;

/// The Sentry's end of the control socket.
pub type Requests = Channel<(), Request>;

pub struct Server {
    kernel: Arc<Kernel>,
    defaults: Defaults,
    jobs: Jobs,
    uploads: Uploads,
    /// Present if the sandbox's changes are kept.
    keeper: Option<Arc<Keeper>>,
    /// Set once the files are mounted.
    booted: Arc<OnceLock<()>>,
    /// What a snapshot calls each of the gofer's grants.
    grants: Vec<String>,
    hide_rules: Vec<String>,
    /// Present while a restored sandbox waits to be resumed.
    restored: Mutex<Option<Restored>>,
}

/// The settings of a call that does not give its own.
struct Defaults {
    /// The user, the working folder and the environment.
    process: Process,
    /// The home folder of the default user. Other users' homes come from `/etc/passwd`.
    home: String,
    has_standard_user: bool,
}

impl Server {
    /// Mounts the sandbox's files. No guest runs before that is done.
    pub fn boot(
        kernel: Arc<Kernel>,
        spec: ResolvedSpec,
        restorer: Option<Restorer>,
        requests: &Requests,
    ) -> Outcome<Arc<Self>> {
        // A container's `/proc` must show the pid namespace of its main command.
        let main = kernel.command();
        let task = main.kernel_task();
        let has_main = !matches!(spec.kind, SandboxKind::Service { .. });
        let jobs = Jobs::new(has_main.then(|| main.clone()));
        let server = Self::new(kernel, &spec, jobs, restorer.as_ref());
        // The first request is for the main command, whose threads and stub can start meanwhile.
        if has_main && let Some((request, files)) = requests.receive_with() {
            server.take(request, files)?;
        }

        server.set_up(task, &spec, restorer)?;
        (!has_main).then(|| main.withdraw());
        server.booted.get_or_init(|| ());
        Ok(server)
    }

    fn set_up(
        &self,
        task: CurrentTask,
        spec: &ResolvedSpec,
        restorer: Option<Restorer>,
    ) -> Outcome<()> {
        in_one_epoch(&task, || prepare::sandbox(&task, spec, restorer)).map_err(Failure::new)?;
        if self.defaults.has_standard_user {
            accounts::add_standard_user(&task, spec);
            standard_user::equip(&task, spec);
        }
        // This is safe only while no guest runs, which could put a symlink in the way. In a pod, the
        // symlink could lead only to the container's own files.
        let Process { cwd, uid, gid, .. } = &spec.command;
        prepare::make_folder(&task, cwd.as_ref(), Mode::new(0o755), (Uid(*uid), Gid(*gid)))
            .map(drop)
            .to(format_args!("start in {}", cwd.display()))
    }

    fn new(
        kernel: Arc<Kernel>,
        spec: &ResolvedSpec,
        jobs: Jobs,
        restorer: Option<&Restorer>,
    ) -> Arc<Self> {
        Arc::new(Self {
            kernel,
            defaults: Defaults::new(spec),
            jobs,
            uploads: Uploads::default(),
            keeper: restorer.and_then(|it| it.keeper.clone()),
            booted: Arc::default(),
            grants: grant_names(spec, true),
            hide_rules: spec.hide_rules.clone(),
            restored: Mutex::default(),
        })
    }

    /// Returns when every client has closed the control socket.
    pub fn serve(self: &Arc<Self>, requests: &Requests) -> Outcome<()> {
        while let Some((request, files)) = requests.receive_with() {
            self.take(request, files)?;
        }
        Ok(())
    }

    /// Carries a request out, or starts the thread that does.
    fn take(self: &Arc<Self>, request: Request, mut files: Vec<OwnedFd>) -> Outcome<()> {
        match (request, files.pop().map(File::from)) {
            (Request::Order(job, order), call) => {
                let server = self.clone();
                let carry_out = move |_: Presence| {
                    let outcome = server.jobs.order(&server.kernel, job, order);
                    call.inspect(|call| reply(call, outcome));
                };
                // This thread must stay free for the request that ends a freeze.
                match (self.kernel.try_enter(), self.kernel.clone()) {
                    (Some(presence), _) => carry_out(presence),
                    (None, kernel) => _ = spawn("order", move || carry_out(kernel.enter())),
                }
            }
            (Request::SetLimits(limits), call) => {
                match self.jobs.container() {
                    Some(container) => self.kernel.limit_container(container, limits),
                    None => self.kernel.limits().set_group(limits),
                }
                self.watch_for_kills();
                call.inspect(|call| reply(call, Ok(())));
            }
            (Request::Start, Some(call)) => self.jobs.start_main(call),
            (request, Some(call)) => {
                let server = self.clone();
                // The call stays here until the thread exists, so that it can be refused.
                let (sender, receiver) = mpsc::sync_channel(1);
                let answer = move || _ = receiver.recv().map(|it| server.answer(request, it));
                match spawn("call", answer) {
                    Ok(()) => drop(sender.send(call)),
                    Err(failure) => reply(&call, Outcome::<()>::Err(failure)),
                }
            }
            // The host drops a call for which the Sentry has no descriptor.
            (_, None) if self.jobs.awaits_main() => {
                return Err(Errno::EMFILE).to("receive the command");
            }
            (_, None) => {}
        }
        Ok(())
    }

    /// Without the enforcer's thread, a sleeper that the host has killed is missed until it wakes.
    fn watch_for_kills(&self) {
        let _ = self.kernel.enforce_limits(Enforcer::Host);
    }

    fn answer(&self, request: Request, call: File) -> Outcome<()> {
        match request {
            Request::Spawn => self.run(call),
            Request::Join => self.serve_container(call),
            Request::AwaitEnd(id) => {
                self.kernel.await_containers(|it| it == id);
                reply(&call, Ok(()));
            }
            Request::ShowStubs => {
                let _presence = self.kernel.enter();
                let stubs = self.main().show_stubs();
                reply(&call, Ok(Vec::from_iter(stubs.into_iter().map(|it| it.0))));
            }
            Request::SetPaused(is_paused) => {
                self.kernel.set_paused_beside(self.main().process(), is_paused);
                reply(&call, if is_paused { Ok(()) } else { self.resume_restored() });
            }
            // The rest concern the whole kernel.
            _ if self.jobs.container().is_some() => {
                reply(
                    &call,
                    refuse::<()>(Cause::Invalid, "a pod's container does not take that request"),
                );
            }
            Request::Save => self.save(call)?,
            Request::Measure => reply(&call, Ok(self.usage())),
            Request::Edit => {
                let name: String = frame::read(&call, MAX_REQUEST)?;
                let begun =
                    self.keeper.as_ref().map(|it| it.begin(self.jobs.new_id(), &name, true));
                reply(&call, Ok(()));
                let _ = frame::read::<()>(&call, 0);
                reply(&call, begun.map_or(Ok(()), |it| it.end()));
            }
            Request::Terminate => {
                self.kernel.command().terminate_all();
                reply(&call, Ok(()));
            }
            Request::KillAll => reply(&call, self.kill_all()),
            Request::Connect { port, may_be_local } => {
                let task = self.kernel.kernel_task();
                let call = CallSocket::open(&task, call.into())?;
                call.conclude(tunnel::serve(&task, port, may_be_local, &call))?;
            }
            Request::File => {
                let task = self.kernel.kernel_task();
                let call = CallSocket::open(&task, call.into())?;
                let FileRequest { user, path, action } = call.receive()?;
                let context = UserContext::new(&task, &self.defaults, user.as_deref());
                let serve = |context| files::serve(&context, &self.uploads, &path, action, &call);
                call.conclude(context.and_then(serve))?;
            }
            Request::Order(..) | Request::SetLimits(_) | Request::Start => {}
        }
        Ok(())
    }

    /// The main command. A service has none, and gets the one that was withdrawn.
    fn main(&self) -> Job {
        self.jobs.main.clone().unwrap_or_else(|| self.kernel.command())
    }

    fn usage(&self) -> Usage {
        let (kernel, limits) = (&self.kernel, self.kernel.limits());
        let MemoryUse { private, files, .. } = kernel.memory_use();
        Usage {
            cpus: kernel.machine().cpus as u32,
            cpu_time: kernel.tasks().usage().cpu.total(),
            memory: limits.memory(),
            memory_used: private + files,
            memory_in_files: files,
            // What `df` shows.
            disk: limits.disk().unwrap_or(limits[ResourceKind::FileMemory].most()),
            disk_used: limits[ResourceKind::Disk].taken(),
        }
    }
}

impl Defaults {
    fn new(spec: &ResolvedSpec) -> Self {
        let has_standard_user = spec.kind == SandboxKind::Service { has_standard_user: true };
        let mut process = spec.command.clone();
        let home: String = match process.env.iter().find_map(|entry| entry.strip_prefix(b"HOME=")) {
            Some(home) if !has_standard_user => String::from_utf8_lossy(home).into(),
            _ if process.uid == 0 => "/root".into(),
            _ => USER.home.into(),
        };
        // A command that names another user gets that user's home.
        process.env.retain(|entry| entry.strip_prefix(b"HOME=") != Some(home.as_bytes()));
        Self { process, home, has_standard_user }
    }
}

/// Sends one frame on a call. A failure means that the client has gone, and is ignored.
fn reply(call: &File, outcome: Outcome<impl Serialize>) {
    let _ = frame::write(call, &outcome.map_err(Failure::shortened));
}

fn refuse<T>(cause: Cause, message: impl Display) -> Outcome<T> {
    Err(cause.because(message).shortened())
}

fn refuse_irregular<T>(action: &str, path: &[u8]) -> Outcome<T> {
    let path = String::from_utf8_lossy(path);
    refuse(Cause::Invalid, format_args!("cannot {action} '{path}': it is not a regular file"))
}

trait Explain<T> {
    /// Words an error as "cannot ACTION 'PATH': CAUSE".
    fn trying(self, action: &str, path: &[u8]) -> Outcome<T>;
}

impl<T> Explain<T> for ravelin_abi::Result<T> {
    fn trying(self, action: &str, path: &[u8]) -> Outcome<T> {
        self.to(format_args!("{action} '{}'", String::from_utf8_lossy(path)))
    }
}
