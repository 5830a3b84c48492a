//! TLS, which clients need if they find the server by `E2B_DOMAIN`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ravelin_spec::failure::{Failure, Result};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{Error, ServerConfig};

use crate::transport::provider;
use crate::watched::Watched;

/// The files are read again once either has changed. Connections that are open go on as they are.
pub fn certificate(certificates: PathBuf, key: PathBuf) -> Result<Watched<TlsAcceptor>> {
    Watched::new(vec![certificates.clone(), key.clone()], move || acceptor(&certificates, &key))
}

/// The parser would skip the first section after a byte-order mark.
fn read(path: &Path) -> Result<Vec<u8>, pem::Error> {
    let bytes = fs::read(path).map_err(pem::Error::Io)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn acceptor(certificates: &Path, key: &Path) -> Result<TlsAcceptor> {
    let refuse = |flag: &str, path: &Path, cause: &dyn std::fmt::Display| {
        Failure::new(format_args!("cannot use {flag} {}: {cause}", path.display()))
    };
    let chain = read(certificates)
        .and_then(|it| CertificateDer::pem_slice_iter(&it).collect::<Result<Vec<_>, _>>());
    let chain = chain.map_err(|it| refuse("--tls-cert", certificates, &it))?;
    if chain.is_empty() {
        return Err(refuse("--tls-cert", certificates, &"it has no certificate in PEM form"));
    }
    let secret = read(key).and_then(|it| PrivateKeyDer::from_pem_slice(&it));
    let secret = secret.map_err(|error| match error {
        pem::Error::NoItemsFound => {
            refuse("--tls-key", key, &"it has no private key in PEM form, or an encrypted one")
        }
        _ => refuse("--tls-key", key, &error),
    })?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_no_client_auth().with_single_cert(chain, secret))
        .map_err(|error| match error {
            Error::InconsistentKeys(_) => refuse(
                "--tls-key",
                key,
                &"it is not the key of the first certificate in --tls-cert",
            ),
            _ => refuse("--tls-cert", certificates, &error),
        })?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
