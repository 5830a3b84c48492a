//! `ravelin serve`: sandboxes over HTTP, in the protocol of E2B's SDK.
//!
//! ```text
//! client ──HTTP──▶ server ──exec──▶ launcher ──fork──▶ Sentry, gofers
//!                    └────── a socket for each call ──────┘
//! ```
//!
//! Each [`launcher`] is a fresh run of this program, so no Sentry has a copy of the server's memory
//! or descriptors, and it ends its sandbox when the server's pipe to it closes. The server believes
//! nothing that a Sentry says on the [`wire`], and bounds all that it reads there.

mod api;
mod call;
mod envd;
mod error;
mod http;
mod keeper;
mod launcher;
mod metrics;
mod options;
mod proxy;
mod registry;
mod router;
mod sandbox;
mod secret;
mod template;
pub mod wire;

use std::net::{SocketAddr, TcpListener};
use std::num::NonZero;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, thread};

use ravelin_abi::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};

use self::metrics::Metrics;
pub use self::options::Options;
use self::registry::Registry;
use self::secret::Secret;
use self::template::Templates;
pub use self::template::USER;
use crate::cli::{IsolationOptions, print};
use crate::failure::{Attempt, Failure, Result};
use crate::launch;

const KEY_VARIABLE: &str = "RAVELIN_API_KEY";
/// The server only moves bytes, and the guests want the processors.
const MOST_THREADS: usize = 8;

/// What all requests share.
struct Server {
    options: Options,
    address: SocketAddr,
    key: Secret,
    templates: Templates,
    sandboxes: Registry,
    metrics: Metrics,
}

/// Serves until a signal asks for the end, and gives the exit status.
pub fn run(options: Options, isolation: IsolationOptions, log: Option<RawFd>) -> Result<u8> {
    if options.as_launcher {
        return launcher::run(isolation, log);
    }
    launch::raise_descriptor_limit();
    let given_key = given_key()?;
    let templates = Templates::load(options.templates.as_deref())?;
    let listener = listen(options.listen)?;
    let address = listener.local_addr().to("find the address that is listened on")?;
    let mut greeting = format!("E2B_API_URL=http://{address}\nE2B_SANDBOX_URL=http://{address}\n");
    // Some releases of the SDK take no key of another form.
    let key = given_key.unwrap_or_else(|| {
        let key = Secret::from(format!("e2b_{}", secret::random_hex(20)));
        greeting += &format!("E2B_API_KEY={}\n", key.reveal());
        key
    });
    let (sandboxes, metrics) = (Registry::new(options.max_sandboxes.get()), Metrics::default());
    let server = Arc::new(Server { options, address, key, templates, sandboxes, metrics });

    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(threads).enable_all().build().to("start threads")?;
    runtime.block_on(serve(server, listener, &greeting))
}

async fn serve(server: Arc<Server>, listener: TcpListener, greeting: &str) -> Result<u8> {
    let listener = tokio::net::TcpListener::from_std(listener).to("listen")?;
    let catch = |kind| signal(kind).to("catch signals");
    let (mut interrupt, mut terminate) =
        (catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
    // Under nohup, a hang-up is to change nothing.
    let is_ignored = launch::ignored_signals().contains(Signal::SIGHUP);
    let mut hang_up = catch(SignalKind::hangup())?;
    print(greeting.as_bytes())?;
    let accepting = tokio::spawn(http::accept(server.clone(), listener));
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hang_up.recv(), if !is_ignored => {}
    }
    accepting.abort();
    server.sandboxes.close().await;
    Ok(0)
}

fn given_key() -> Result<Option<Secret>> {
    match env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty()).map(|key| key.into_string()) {
        None => Ok(None),
        Some(Ok(key)) if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Some(key.into())),
        Some(_) => Err(Failure::new(format_args!(
            "cannot use {KEY_VARIABLE}: it goes in a header, so it must be ASCII with no spaces"
        ))),
    }
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let listener = TcpListener::bind(address)?;
        // The host cuts this down to its own limit. Clients come in hundreds at once.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    listen().to(format_args!("use --listen {address}"))
}

/// A panic ends the process, so no lock is ever poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
