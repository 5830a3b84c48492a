//! `exec`: one more job in a container, and the host process that stands in for it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use clap::Args;
use oci_spec::runtime::{Capability, Hook, Process};
use ravelin_sentry::dev::StreamSource;
use rustix::event::{PollFd, PollFlags, poll};

use super::bundle::{self, Config};
use super::create::JobOptions;
use super::hooks::{self, memory_file};
use super::process::{take_title, write_pid_file};
use super::store::{Container, Status};
use super::{Runtime, console};
use crate::failure::{Attempt, Failure, Result};
use crate::launch::channel::{Channel, Errand, MAX_FILES, Order, Report, Verdict};
use crate::launch::{self, Child, News, Signals, StandIn, Streams};
use crate::spec;

/// The status of a job that has ended with its container.
const KILLED: u8 = 128 + libc::SIGKILL as u8;

#[derive(Args)]
pub struct ExecOptions {
    /// Take the whole process from FILE, which is like `process` in config.json
    #[arg(long, short, value_name = "FILE")]
    process: Option<PathBuf>,

    #[command(flatten)]
    pub job: JobOptions,

    /// Return once the process has started
    #[arg(long, short)]
    detach: bool,

    /// Give it a terminal
    #[arg(long, short)]
    tty: bool,

    /// Start in DIR
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,

    /// Set a variable
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,

    /// Run as this user
    #[arg(long, short, value_name = "UID[:GID]")]
    user: Option<String>,

    /// Add a supplementary group
    #[arg(long, short = 'g', value_name = "GID")]
    additional_gids: Vec<u32>,

    /// Add a capability
    #[arg(long, short, value_name = "CAP")]
    cap: Vec<String>,

    /// Keep it from gaining privileges
    #[arg(long)]
    no_new_privs: bool,

    /// Wait for a paused container to be resumed, and do not fail
    #[arg(long)]
    ignore_paused: bool,

    #[arg(long, hide = true)]
    apparmor: Option<String>,

    #[arg(long, hide = true)]
    process_label: Option<String>,

    id: String,

    /// The program and its arguments
    #[arg(
        trailing_var_arg = true,
        allow_hyphen_values = true,
        required_unless_present = "process"
    )]
    command: Vec<String>,
}

impl ExecOptions {
    /// The container's own process, but for what the flags say.
    fn process(&self, config: &Config) -> Result<Process> {
        if let Some(path) = &self.process {
            return bundle::read_json(path).map(|(_, process)| process);
        }
        let mut process = config.process()?.clone();
        process.set_args(Some(self.command.clone())).set_terminal(Some(self.tty));
        process.set_cwd(self.cwd.clone().unwrap_or(process.cwd().clone()));
        process.set_env(Some(process.env().iter().flatten().chain(&self.env).cloned().collect()));
        process.set_no_new_privileges(
            self.no_new_privs.then_some(true).or(process.no_new_privileges()),
        );
        process
            .set_apparmor_profile(self.apparmor.clone())
            .set_selinux_label(self.process_label.clone());
        let user = process.user_mut();
        if let Some(text) = &self.user {
            let number = |part: &str| {
                part.parse().map_err(|_| {
                    Failure::new(format_args!("cannot use --user {text}: it takes numbers"))
                })
            };
            let (uid, gid) =
                text.split_once(':').map_or((&text[..], None), |(uid, gid)| (uid, Some(gid)));
            let gid = gid.map(number).transpose()?.unwrap_or(user.gid());
            user.set_uid(number(uid)?).set_gid(gid);
        }
        let groups = user.additional_gids().iter().flatten().chain(&self.additional_gids);
        user.set_additional_gids(Some(groups.copied().collect()));
        Ok(process)
    }

    fn add_capabilities(&self, job: &mut spec::Process) -> Result<()> {
        for name in &self.cap {
            let known = serde_json::from_value::<Capability>(name.as_str().into());
            let bit = bundle::capability_bit(known.map_err(|_| {
                Failure::new(format_args!("cannot use --cap {name}: no such capability"))
            })?);
            let sets = job.capabilities.get_or_insert_default();
            for set in
                [&mut sets.bounding, &mut sets.permitted, &mut sets.effective, &mut sets.ambient]
            {
                *set |= bit;
            }
        }
        Ok(())
    }
}

pub fn exec(runtime: &Runtime, options: &ExecOptions, files: Vec<OwnedFd>) -> Result<u8> {
    let container = runtime.store.open(&options.id)?;
    let allowed = [Status::Created, Status::Running, Status::Paused];
    container.expect("exec in", &allowed[..if options.ignore_paused { 3 } else { 2 }])?;
    let config = container.config()?;
    let process = options.process(&config)?;
    let socket = options.job.console_socket.as_deref();
    console::check(&process, socket, options.detach)?;
    let mut job = config.job(&process)?;
    options.add_capabilities(&mut job)?;
    let supervisor = container.connect()?;

    let begin = |supervisor: Channel<Order, Report>, files: Vec<OwnedFd>| {
        let signals = Signals::catch().to("catch signals")?;
        let terminal = console::open(&process, socket)?;
        let streams =
            Streams::take(terminal.as_ref(), &files).to("pass on the standard streams")?;
        let sentry = spawn(&supervisor, job.clone(), streams)?;
        let stand_in = StandIn { sentry, terminal, signals, has_job_control: false };
        await_start(&stand_in).map_err(|failure| super::in_engine_words(failure, &job.args))?;
        Ok(stand_in)
    };
    let announce =
        |pid| options.job.pid_file.as_ref().map_or(Ok(()), |path| write_pid_file(path, pid));
    if !options.detach {
        let stand_in = begin(supervisor, files)?;
        announce(std::process::id() as i32)?;
        launch::let_go_of_streams();
        return attend(&stand_in);
    }

    let (child, parent) = Channel::<(), Result<()>>::pair()?;
    let own = [supervisor.as_fd(), parent.as_fd()].into_iter().chain(files.iter().map(AsFd::as_fd));
    let keep = own.map(|fd| fd.as_raw_fd()).chain(0..3).chain(runtime.log).collect();
    let stand_in = Child::fork(&[], |_| {
        let detached =
            launch::close_all_but(keep).and_then(|()| Ok(rustix::process::setsid()?)).to("detach");
        let begun = detached.and_then(|_| begin(supervisor, files));
        parent.offer(&begun.as_ref().map(drop).map_err(Failure::clone));
        // If `exec` has died, nobody knows of this job.
        let (Ok(stand_in), Some(())) = (begun, parent.receive()) else { return Failure::OURS };
        take_title(&job.args);
        launch::let_go_of_all_streams();
        attend(&stand_in).unwrap_or_else(crate::report)
    });
    let stand_in = stand_in.to("start a process")?;
    drop(parent);
    child
        .receive()
        .unwrap_or_else(|| Err(Failure::new("the process that stands for it has ended")))?;
    // That is how engines find it, and what it costs is the container's to bear.
    if let Some(cgroup) = &container.record.cgroup {
        let _ = cgroup.add_if_present(stand_in.pid());
    }
    announce(stand_in.pid())?;
    child.offer(&());
    stand_in.release();
    Ok(0)
}

/// Has the Sentry run a job, and gives the channel to it. The job is killed when that is closed.
fn spawn(
    supervisor: &Channel<Order, Report>,
    process: spec::Process,
    streams: Streams,
) -> Result<Channel<Order, Report>> {
    let (ours, theirs) = Channel::pair()?;
    let errand =
        serde_json::to_vec(&Errand { process, layout: streams.layout() }).map_err(io::Error::from);
    let errand = errand.and_then(|text| memory_file(&text)).to("describe the process")?;
    let files: Vec<_> =
        [theirs.as_fd(), errand.as_fd()].into_iter().chain(streams.descriptors()).collect();
    match supervisor.offer_with(&Order::Spawn, &files) {
        true => Ok(ours),
        false if files.len() > MAX_FILES => {
            Err(Failure::new("cannot use --preserve-fds: there are too many"))
        }
        false => Err(not_running()),
    }
}

fn not_running() -> Failure {
    Failure::new("cannot exec in the container: container not running")
}

fn await_start(stand_in: &StandIn) -> Result<()> {
    loop {
        match stand_in.wait(&[])? {
            News::Report(Some(Report::Started)) => return Ok(()),
            News::Report(Some(Report::Ended(Err(failure)))) => return Err(failure),
            News::Report(_) => return Err(not_running()),
            News::Child | News::Readable(_) => {}
        }
    }
}

fn attend(stand_in: &StandIn) -> Verdict {
    loop {
        match stand_in.wait(&[])? {
            News::Report(Some(Report::Ended(verdict))) => return verdict,
            News::Report(None) => return Ok(KILLED),
            News::Report(Some(_)) => return Err(launch::out_of_turn()),
            News::Child | News::Readable(_) => {}
        }
    }
}

/// Runs a hook in the container, as its process would be. Gives what went wrong, if anything.
pub(super) fn run_hook(
    container: &Container,
    config: &Config,
    hook: &Hook,
    input: File,
    output: File,
) -> Result<Option<String>> {
    let mut process = config.process()?.clone();
    let rest = hook.args().iter().flatten().skip(1).cloned();
    process.set_args(Some([hook.path().display().to_string()].into_iter().chain(rest).collect()));
    process.set_env(hook.env().clone().or(process.env().clone()));
    let files = [input, output.try_clone().to("start")?, output];
    let plain = files.map(|file| Some(StreamSource { shared: file.into(), private: None })).into();
    let sentry =
        spawn(&container.connect()?, config.job(&process)?, Streams { plain, console: None })?;
    let patience = hooks::timeout(hook).and_then(|it| it.try_into().ok());
    loop {
        if poll(&mut [PollFd::new(&sentry, PollFlags::IN)], patience.as_ref()) == Ok(0) {
            return Ok(Some("ran past its timeout".into()));
        }
        match sentry.receive().ok_or_else(not_running)? {
            Report::Ended(verdict) => {
                return verdict.map(|status| {
                    (status != 0).then(|| format!("failed (exit status: {status})"))
                });
            }
            _ => continue,
        }
    }
}
