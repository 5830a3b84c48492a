//! The certificate that all replicas show each other, in both directions. Whoever can read its key can
//! also read all that the cluster stores, so it is kept there, and nobody has to hand it out.

use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use ravelin_spec::failure::{Failure, Result};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::store::{read_versioned, replace_file};
use crate::transport::provider;

/// The name in the certificate.
pub const NAME: &str = "replica.ravelin.invalid";
const VERSION: u32 = 1;
const FILE: &str = "identity.json";

/// Both are DER, in base64.
#[derive(Serialize, Deserialize)]
struct Identity {
    version: u32,
    certificate: String,
    key: String,
}

/// The first replica makes it. The caller holds the cluster's lock.
pub fn open(folder: &Path) -> Result<(TlsAcceptor, TlsConnector)> {
    let path = folder.join(FILE);
    let identity = match read_versioned(&path, VERSION)? {
        Some(identity) => identity,
        None => {
            let new = rcgen::generate_simple_self_signed([NAME.into()]).map_err(Failure::new)?;
            let identity = Identity {
                version: VERSION,
                certificate: BASE64_STANDARD.encode(new.cert.der()),
                key: BASE64_STANDARD.encode(new.signing_key.serialize_der()),
            };
            replace_file(&path, &serde_json::to_vec(&identity).map_err(Failure::new)?)?;
            identity
        }
    };
    let refuse = |cause| Failure::new(format_args!("cannot use {}: {cause}", path.display()));
    configure(&identity).map_err(refuse)
}

fn configure(
    identity: &Identity,
) -> Result<(TlsAcceptor, TlsConnector), Box<dyn std::error::Error>> {
    let certificate = CertificateDer::from(BASE64_STANDARD.decode(&identity.certificate)?);
    let key = PrivateKeyDer::try_from(BASE64_STANDARD.decode(&identity.key)?)?;
    let mut trusted = RootCertStore::empty();
    trusted.add(certificate.clone())?;
    let trusted = Arc::new(trusted);
    let clients =
        WebPkiClientVerifier::builder_with_provider(trusted.clone(), provider()).build()?;
    let server = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(vec![certificate.clone()], key.clone_key())?;
    let client = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(trusted)
        .with_client_auth_cert(vec![certificate], key)?;
    Ok((Arc::new(server).into(), Arc::new(client).into()))
}
