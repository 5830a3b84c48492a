//! Starts the server, and ends it on a signal.

use std::net::{SocketAddr, TcpListener};
use std::num::NonZero;
use std::sync::Arc;
use std::{env, future, path, thread};

use ravelin_abi::signal::Signal;
use ravelin_host::signals::ignored_signals;
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::{Isolation, print, warn};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::catalog::MOST_BUILDS;
use crate::cluster::Cluster;
use crate::listener::Access;
use crate::options::{Command, Options};
use crate::room::Room;
use crate::sandbox::Registry;
use crate::server::{KEY_VARIABLE, Server};
use crate::store::Store;
use crate::template::Templates;
use crate::tenant::Keys;
use crate::{lifecycle, listener, secret, warm};

/// The server only moves bytes, and the guests want the processors.
const MOST_THREADS: usize = 8;

/// Serves until a signal asks for the end, and gives the exit status.
pub fn run(mut options: Options, isolation: Isolation) -> Result<u8> {
    if let Some(Command::AddInterpreter(options)) = options.command.take() {
        return options.install(isolation);
    }
    ravelin_host::raise_descriptor_limit();
    let given_key = given_key()?;
    let lacks_key = given_key.is_none() && options.keys.is_none();
    if lacks_key && options.cluster.is_some() {
        return Err(Failure::new(format_args!(
            "cannot use --cluster: all replicas need the same keys; set {KEY_VARIABLE}, or pass --keys"
        )));
    }
    // Some releases of the SDK take no key of another form.
    let new_key = lacks_key.then(|| format!("e2b_{}", secret::random_hex(20)));
    let keys = Keys::open(options.keys.as_deref(), given_key.or(new_key.clone()))?;
    let key_files = options.tls_key.iter().chain(&options.keys).flat_map(path::absolute);
    let templates =
        Templates::open(options.templates.as_deref(), key_files.map(Into::into).collect())?;
    let access = match options.tls_cert.clone().zip(options.tls_key.clone()) {
        Some((certificates, key)) => Access::Tls(listener::certificate(certificates, key)?),
        None => Access::Plain,
    };
    let mut listeners = vec![(listen("--listen", options.listen)?, access)];
    let address = listeners[0].0.local_addr().to("find the address that is listened on")?;
    let (store, cluster) = match options.cluster.zip(options.instance()) {
        Some((own, instance)) => {
            let listener = listen("--cluster", own)?;
            let own = listener.local_addr().to("find the address that is listened on")?;
            let join = |folder| Cluster::join(folder, own).map(|it| (it.replicas.own_folder(), it));
            let (store, cluster) = Store::share(&instance, options.max_saved, join)?;
            listeners.push((listener, Access::Replicas(cluster.acceptor.clone())));
            (Some(store), Some(cluster))
        }
        None => {
            let store = Store::open(options.instance().as_deref(), options.max_saved);
            let only_in_memory = "so there are no snapshots, and paused sandboxes stay in memory";
            (store.inspect_err(|it| warn(&format!("{}; {only_in_memory}", it.message))).ok(), None)
        }
    };
    let greeting = greeting(&options, address, new_key);
    let server = Arc::new(Server {
        sandboxes: Registry::new(options.max_sandboxes.get()),
        options,
        isolation,
        address,
        keys,
        tenants: Default::default(),
        templates,
        build_turns: Semaphore::new(MOST_BUILDS),
        store: store.map(Arc::new),
        cluster,
        requests: Default::default(),
        is_closing: Default::default(),
        room: Room::find(),
        metrics: Default::default(),
    });
    for name in server.keys.table().keys() {
        server.tenant(name).map_err(|it| Failure::new(it.message))?;
    }

    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(threads).enable_all().build().to("start threads")?;
    runtime.block_on(serve(server, listeners, &greeting))
}

/// The variables that a client needs.
fn greeting(options: &Options, address: SocketAddr, new_key: Option<String>) -> String {
    let key = new_key.map(|it| format!("E2B_API_KEY={it}\n")).unwrap_or_default();
    let url = format!("http://{address}");
    match options.tls_cert {
        Some(_) => format!("E2B_DOMAIN={}\n{key}", options.domain(address)),
        None => {
            format!("E2B_API_URL={url}\nE2B_SANDBOX_URL={url}\n{key}E2B_VOLUME_API_URL={url}\n")
        }
    }
}

async fn serve(
    server: Arc<Server>,
    listeners: Vec<(TcpListener, Access)>,
    greeting: &str,
) -> Result<u8> {
    let catch = |kind| signal(kind).to("catch signals");
    let (mut interrupt, mut terminate) =
        (catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
    // Under nohup, a hang-up is to change nothing.
    let is_ignored = ignored_signals().contains(Signal::SIGHUP);
    let mut hang_up = catch(SignalKind::hangup())?;
    lifecycle::recover(&server).await.map_err(|it| Failure::new(it.message))?;
    let mut accepting = JoinSet::new();
    for (listener, access) in listeners {
        let listener = tokio::net::TcpListener::from_std(listener).to("listen")?;
        accepting.spawn(listener::accept(server.clone(), listener, access));
    }
    print(greeting.as_bytes())?;
    tokio::spawn(warm::start_all(server.clone()));
    let expelled = async {
        match &server.cluster {
            Some(cluster) => cluster.watch(&server).await,
            None => future::pending().await,
        }
    };
    let terminated = async {
        terminate.recv().await;
        if let Some(cluster) = &server.cluster {
            cluster.drain(&server).await;
        }
    };
    let is_terminated = tokio::select! {
        _ = interrupt.recv() => Ok(false),
        () = terminated => Ok(true),
        _ = hang_up.recv(), if !is_ignored => Ok(false),
        failure = expelled => Err(failure),
    };
    drop(accepting);
    lifecycle::close_all(&server, matches!(is_terminated, Ok(true))).await;
    is_terminated.map(|_| 0)
}

fn given_key() -> Result<Option<String>> {
    match env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty()).map(|key| key.into_string()) {
        None => Ok(None),
        Some(Ok(key)) if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Some(key)),
        Some(_) => Err(Failure::new(format_args!(
            "cannot use {KEY_VARIABLE}: it goes in a header, so it must be ASCII with no spaces"
        ))),
    }
}

fn listen(flag: &str, address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let listener = TcpListener::bind(address)?;
        // The host cuts this down to its own limit. Clients come in hundreds at once.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    listen().to(format_args!("use {flag} {address}"))
}
