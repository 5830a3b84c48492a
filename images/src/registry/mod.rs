//! Pulls images from OCI registries.
//!
//! A registry is not believed: each answer is bounded, and checked against the digest that led to it.
//! The tag is written last, so a pull that fails or is killed leaves only whole layers behind.

mod authorities;
mod cancel;
mod credentials;
mod download;
mod http;
mod layers;
mod manifest;
mod proxy;
mod resolver;
mod session;
mod url;

use ravelin_spec::failure::{Cause, Failure, Result};
use ravelin_spec::image::{Config, Image};
use ravelin_spec::print;

pub use self::cancel::Cancel;
pub use self::credentials::Credentials;
use self::manifest::Manifest;
use self::session::Session;
use crate::reference::Reference;
use crate::store::{self, Store};

/// How to pull. The default is anonymous and silent, and may contact any registry.
#[derive(Clone, Default)]
pub struct PullOptions {
    pub credentials: Credentials,
    /// The only registries that may be contacted, each as a [`Reference`] has it. A registry chooses
    /// its own token server and redirects.
    pub registries: Option<Vec<String>>,
    /// Whether to download and check even what the store has. Otherwise a manifest gets any stored
    /// layer by naming its digest, whoever has pulled that.
    pub needs_proof: bool,
    /// Whether to draw progress bars, if standard error is a terminal.
    pub shows_progress: bool,
    pub cancel: Cancel,
}

impl PullOptions {
    /// As the person who runs `ravelin`: with Docker's credentials, and with progress bars.
    pub fn for_user() -> Self {
        Self { credentials: Credentials::FromDocker, shows_progress: true, ..Self::default() }
    }
}

impl Store {
    /// Asks the registry what `reference` stands for now, stores that image, and tags it.
    pub fn pull(&self, reference: &Reference, options: &PullOptions) -> Result<Image> {
        fetch(self, reference, options).map_err(|Failure { cause, message, .. }| {
            cause.because(format_args!("cannot pull {}: {message}", reference.short()))
        })
    }

    /// As [`Self::find`], and pulls an image that is not stored. One that is stored is given to any
    /// caller, whatever its credentials and registries.
    pub fn find_or_pull(&self, text: &str, options: &PullOptions) -> Result<Image> {
        match self.find(text)? {
            Some(image) => Ok(image),
            // An id names nothing in a registry.
            None if text.starts_with("sha256:") => self.get(text),
            None => self.pull(&text.parse()?, options),
        }
    }
}

/// `ravelin image pull`, which prints the image's name and its id.
pub fn pull(text: &str) -> Result<u8> {
    let (reference, store) = (text.parse::<Reference>()?, Store::open()?);
    let id = store.pull(&reference, &PullOptions::for_user())?.id;
    print(format!("{} {id}\n", reference.short()).as_bytes())
}

fn fetch(store: &Store, reference: &Reference, options: &PullOptions) -> Result<Image> {
    let Reference { registry, repository, .. } = reference;
    if let Some(allowed) = &options.registries
        && !allowed.iter().any(|it| it.eq_ignore_ascii_case(registry))
    {
        let allowed = allowed.join(", ");
        let why = format_args!("the registry {registry} is not among those allowed: [{allowed}]");
        return Err(Cause::Denied.because(why));
    }
    let (credentials, cancel) = (options.credentials.clone(), options.cancel.child());
    let session = Session::open(registry, repository, credentials, cancel)?;
    let manifest = Manifest::fetch(&session, reference)?;
    let image = match store.image(manifest.config.digest)?.filter(|_| !options.needs_proof) {
        Some(image) => image,
        None => {
            let json = manifest.fetch_config(&session)?;
            let config = Config::parse(&json)?;
            store::check(&config)?;
            if config.diff_ids().len() != manifest.layers.len() {
                let why = "its manifest and its configuration differ in the number of layers";
                return Err(Cause::Invalid.because(why));
            }
            let layers = config.diff_ids().iter().copied().zip(&manifest.layers).collect();
            layers::fetch(store, &session, layers, options)?;
            store.add_image(&json)?
        }
    };
    store.tag(reference, &image).and(Ok(image))
}
