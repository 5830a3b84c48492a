//! Downloads layers side by side, and unpacks each as it arrives.

use std::cmp::Reverse;
use std::sync::Mutex;
use std::thread;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use ravelin_spec::failure::{Failure, Result};
use ravelin_spec::image::Digest;

use super::PullOptions;
use super::download::Download;
use super::manifest::Descriptor;
use super::session::Session;
use crate::store::Store;
use crate::unpack::Expected;

const CONNECTIONS: usize = 4;
const BAR: &str = "{prefix} {wide_bar} {bytes:>10} of {total_bytes:10} {eta:>3}";

/// Adds `layers` to the store. Each comes with its diff id.
pub fn fetch(
    store: &Store,
    session: &Session,
    mut layers: Vec<(Digest, &Descriptor)>,
    options: &PullOptions,
) -> Result<()> {
    let is_needed = |diff_id| options.needs_proof || !store.has_layer(diff_id);
    layers.retain(|(diff_id, _)| is_needed(*diff_id));
    layers.sort_by_key(|(diff_id, _)| *diff_id);
    layers.dedup_by_key(|(diff_id, _)| *diff_id);
    // The largest decides how long the pull takes, so it starts first.
    layers.sort_by_key(|(_, blob)| Reverse(blob.size));
    // This target draws only on a terminal.
    let target = if options.shows_progress {
        ProgressDrawTarget::stderr()
    } else {
        ProgressDrawTarget::hidden()
    };
    let (bars, count) = (MultiProgress::with_draw_target(target), layers.len());
    let (queue, first_failure) = (Mutex::new(layers.into_iter()), Mutex::new(None));
    // Another pull may have added a layer meanwhile.
    let next = || queue.lock().expect("taking a layer does not panic").find(|it| is_needed(it.0));
    let work = || {
        while let Some((diff_id, blob)) = next() {
            if let Err(failure) = fetch_one(store, session, diff_id, blob, &bars) {
                first_failure.lock().expect("storing does not panic").get_or_insert(failure);
                return session.http.cancel.cancel();
            }
        }
    };
    thread::scope(|scope| {
        // With fewer threads, the pull is only slower.
        (1..count.min(CONNECTIONS))
            .for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
    first_failure.into_inner().expect("storing does not panic").map_or(Ok(()), Err)
}

fn fetch_one(
    store: &Store,
    session: &Session,
    diff_id: Digest,
    blob: &Descriptor,
    bars: &MultiProgress,
) -> Result<()> {
    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
    let bar = bars.add(ProgressBar::new(blob.size).with_style(style));
    bar.set_prefix(format!("{:.12}", blob.digest.hex()));
    let mut download = Download::new(session, blob.digest, blob.size);
    let expected = Expected { digest: Some(blob.digest), diff_id: Some(diff_id) };
    let added = store.add_layer(bar.wrap_read(&mut download), expected);
    bar.finish_and_clear();
    match download.failure {
        Some(Failure { cause, message, .. }) => {
            Err(cause.because(format_args!("cannot download the layer {}: {message}", blob.digest)))
        }
        None => added.map(drop),
    }
}
