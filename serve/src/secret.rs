//! Keys and tokens.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// A key or a token, which cannot be printed or compared by mistake.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    pub fn random() -> Self {
        Self(random_hex(32))
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Compares in constant time.
    pub fn is(&self, claim: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(claim).into()
    }

    /// The SDK's signature for a file's URL: a digest of `before`, this secret and `after`.
    pub fn sign(&self, before: &Sha256, after: &str) -> Self {
        let digest = before.clone().chain_update(&self.0).chain_update(after).finalize();
        Self(format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// Twice as many digits as `bytes`.
pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    // The host gives up to 256 bytes whole.
    rustix::io::retry_on_intr(|| getrandom(&mut random[..], GetRandomFlags::empty()))
        .expect("every Linux that runs Ravelin has getrandom");
    ravelin_spec::inert::hex(&random)
}

/// Of version 4.
pub fn random_uuid() -> String {
    let hex = random_hex(16);
    format!("{}-{}-4{}-a{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
