//! A count of the requests that are under way, for whoever must wait until there are none.

use tokio::sync::watch;

#[derive(Default)]
pub struct Visits(watch::Sender<State>);

#[derive(Default)]
struct State {
    count: usize,
    /// How many have begun since the mark, if there is one.
    recent: Option<usize>,
    is_shut: bool,
}

/// Counts until it is dropped.
pub struct Visit {
    all: watch::Sender<State>,
    is_recent: bool,
}

impl Visits {
    /// Returns `None` once they have been shut.
    pub fn enter(&self) -> Option<Visit> {
        let mut visit = None;
        self.0.send_if_modified(|state| {
            if !state.is_shut {
                state.count += 1;
                state.recent = state.recent.map(|it| it + 1);
                visit = Some(Visit { all: self.0.clone(), is_recent: state.recent.is_some() });
            }
            false
        });
        visit
    }

    /// All visits from now on are recent.
    pub fn mark(&self) {
        self.0.send_modify(|it| _ = it.recent.get_or_insert(0));
    }

    pub fn shut(&self) {
        self.0.send_modify(|it| it.is_shut = true);
    }

    pub async fn until_idle(&self) {
        let _ = self.0.subscribe().wait_for(|it| it.count == 0).await;
    }

    pub async fn until_no_recent(&self) {
        let _ = self.0.subscribe().wait_for(|it| it.recent.unwrap_or(0) == 0).await;
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.all.send_modify(|state| {
            state.count -= 1;
            state.recent = state.recent.map(|it| it - usize::from(self.is_recent));
        });
    }
}
