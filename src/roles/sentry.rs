//! The Sentry's process.
//!
//! The order of its boot is forced. Stubs must be inside its namespaces and its Landlock domain but
//! outside its seccomp filter, so the platform starts between the two. Threads come last.

use std::sync::Arc;
use std::{panic, thread};

use ravelin_abi::signal::Signal;
use ravelin_abi::tty::WindowSize;
use ravelin_sentry::task::ExitStatus;
use ravelin_sentry::tty::Console;
use ravelin_sentry::{CurrentTask, Kernel, KernelConfig, Machine};

use super::prepare;
use crate::confine;
use crate::failure::{Attempt, Failure};
use crate::launch::channel::{Channel, Order, Report, Verdict};
use crate::launch::{self, RemoteMeter, Sockets, Streams};
use crate::spec::SandboxSpec;

/// The most characters of a failure that are sent, so that it fits in a message.
const MAX_FAILURE: usize = 2048;

type Launcher = Arc<Channel<Report, Order>>;

/// All that the launcher gives the Sentry.
pub struct Boot {
    pub spec: SandboxSpec,
    pub machine: Machine,
    pub streams: Streams,
    pub gofer: ravelin_gofer::Client,
    pub sockets: Sockets,
    pub meter: RemoteMeter,
}

/// Runs the sandbox, and tells the launcher how it ended.
pub fn run(boot: Boot, launcher: Channel<Report, Order>, in_namespaces: bool) -> u8 {
    let _ = rustix::thread::set_name(c"ravelin-sentry");
    launch::wipe_environment();
    let launcher = Arc::new(launcher);
    let witness = launcher.clone();
    panic::set_hook(Box::new(move |panic| {
        let text = panic.to_string().replace('\n', " ");
        conclude(&witness, Err(Failure::new(format_args!("a bug in the Sentry: {text}"))))
    }));
    conclude(&launcher, serve(boot, &launcher, in_namespaces))
}

fn conclude(launcher: &Launcher, verdict: Verdict) -> ! {
    launcher.write(&Report::Ended(verdict.map_err(|failure| {
        tracing::error!("{}", failure.message);
        Failure { message: failure.message.chars().take(MAX_FAILURE).collect(), ..failure }
    })));
    launch::exit(0)
}

fn serve(boot: Boot, launcher: &Launcher, in_namespaces: bool) -> Verdict {
    let Boot { spec, machine, streams, gofer, sockets, meter } = boot;
    let strace = spec.strace.then(|| rustix::stdio::stderr().try_clone_to_owned());
    let strace = strace.transpose().to("trace to standard error")?.map(Into::into);

    confine::sentry(in_namespaces, spec.allow_weak_confinement)?;
    let platform = ravelin_platform::start(spec.platform, Arc::new(meter)).map_err(Failure::new)?;
    tracing::info!(platform = %platform.kind(), "started the platform");
    let filter = confine::seccomp::sentry(&platform.host_syscalls(), platform.handover_socket());
    if sockets.is_empty() { filter } else { filter.with_sockets(sockets.listeners()) }.install()?;

    let (syscalls, hostname) = (ravelin_syscalls::dispatch, spec.hostname.into());
    let (outside, published) = sockets.into_parts();
    let config = KernelConfig { platform, gofer, outside, syscalls, machine, hostname, strace };
    let kernel = Kernel::new(config);
    kernel.network().publish(published).to("start a thread")?;
    let console = Arc::new(Console::default());
    streams.console.iter().for_each(|&(_, size)| console.resize(window(size)));
    let relay =
        Relay { launcher: launcher.clone(), kernel: kernel.clone(), console: console.clone() };
    thread::Builder::new().name("relay".into()).spawn(|| relay.run()).to("start a thread")?;

    let (owner, terminal) = ((spec.command.uid, spec.command.gid), console.clone());
    let prepare = move |task: &CurrentTask| {
        prepare::mount_all(task, &spec.mounts, owner)?;
        prepare::enter(task, &spec.cwd, owner)?;
        prepare::open_streams(task, streams, &terminal)
            .map_err(|errno| format!("cannot open the standard streams: {errno}"))
    };
    let status = kernel.run(spec.command, prepare, || {
        console.pause_input(true);
        launcher.write(&Report::Suspended);
    });
    console.finish();
    Ok(match status? {
        ExitStatus::Exited(code) => code,
        ExitStatus::Killed(signal) | ExitStatus::Dumped(signal) => 128 + signal.number() as u8,
    })
}

/// Carries out the launcher's orders.
struct Relay {
    launcher: Launcher,
    kernel: Arc<Kernel>,
    console: Arc<Console>,
}

impl Relay {
    /// The sandbox ends when there is no launcher any more.
    fn run(self) {
        while let Some(order) = self.launcher.receive() {
            match order {
                Order::Signal(number) => {
                    Signal::new(number).into_iter().for_each(|it| self.kernel.signal_command(it));
                }
                Order::SignalGroup(number) => {
                    Signal::new(number).into_iter().for_each(|it| self.kernel.signal_job(it));
                }
                Order::Suspend => {
                    self.console.pause_input(true);
                    self.kernel.signal_job(Signal::SIGSTOP);
                }
                Order::Resume => {
                    self.console.pause_input(false);
                    self.kernel.signal_job(Signal::SIGCONT);
                }
                Order::Resize(size) => self.console.resize(window(size)),
            }
        }
        launch::exit(Failure::OURS)
    }
}

fn window([rows, columns, width, height]: [u16; 4]) -> WindowSize {
    WindowSize { rows, columns, width, height }
}
