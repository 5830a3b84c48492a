//! The settings of TCP and TLS, for connections in both directions.

use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto;

const PROBE_TIME: Duration = Duration::from_secs(60);
/// How long the host keeps a connection whose client takes nothing, or has vanished.
const STALL_TIME: Duration = Duration::from_secs(300);

pub fn configure(stream: &TcpStream) {
    // These fail only for a connection that has been reset already.
    let _ = stream.set_nodelay(true);
    let _ = sockopt::set_socket_keepalive(stream, true);
    let _ = sockopt::set_tcp_keepidle(stream, PROBE_TIME);
    let _ = sockopt::set_tcp_user_timeout(stream, STALL_TIME.as_millis() as u32);
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster")]
pub fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}
