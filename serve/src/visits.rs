//! A count of the requests that are under way, for whoever must wait until there are none.

use tokio::sync::watch;

#[derive(Default)]
pub struct Visits(watch::Sender<State>);

#[derive(Default)]
struct State {
    count: usize,
    is_shut: bool,
}

/// Counts until it is dropped.
pub struct Visit(watch::Sender<State>);

impl Visits {
    /// Returns `None` once they have been shut.
    pub fn enter(&self) -> Option<Visit> {
        let mut is_open = false;
        self.0.send_if_modified(|state| {
            is_open = !state.is_shut;
            state.count += usize::from(is_open);
            false
        });
        is_open.then(|| Visit(self.0.clone()))
    }

    pub fn shut(&self) {
        self.0.send_modify(|it| it.is_shut = true);
    }

    pub async fn until_idle(&self) {
        let _ = self.0.subscribe().wait_for(|it| it.count == 0).await;
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.send_if_modified(|state| {
            state.count -= 1;
            state.count == 0
        });
    }
}
