//! The templates that a tenant has built: their builds and tags, in memory and in `catalog.json`.
//!
//! A build can start sandboxes while it has a tag, or is the newest of its template that has succeeded.
//! For that long, a file with its id keeps its OCI image from being pruned.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use ravelin_images::Cancel;
use ravelin_spec::failure::{self, Failure};
use ravelin_spec::warn;
use serde::{Deserialize, Serialize};

use crate::error::{Kind, Result};
use crate::log::{Keep, Log};
use crate::snapshots::DEFAULT_TAG;
use crate::starter::{Recipe, Starter};
use crate::store::{Kept, Saved, Store, Subject, make_private, read_versioned, replace_file};
use crate::sync::lock;

/// How many templates are built at once. The others wait.
pub const MOST_BUILDS: usize = 2;

const VERSION: u32 = 1;
const FILE: &str = "catalog.json";
/// How many of a template's other builds are remembered, besides those that are in use.
const HISTORY: usize = 20;
/// How many of a template's builds may wait for their clients to start them. Some never will.
const MOST_WAITING: usize = 256;
const MOST_ENTRIES: usize = 5000;

pub struct Catalog {
    folder: Option<PathBuf>,
    /// Oldest first.
    builds: Mutex<Vec<Build>>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    builds: Vec<Build>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Build {
    pub id: String,
    /// That of its template.
    pub name: String,
    pub status: Status,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
    /// With the time at which each was given. They count only once the build is ready.
    pub tags: BTreeMap<String, DateTime<Utc>>,
    pub recipe: Recipe,
    /// Whether it needs a snapshot of files.
    pub has_files: bool,
    pub reason: Option<Reason>,
    /// In a cluster, the replica that has run it, and that has its log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    #[serde(skip)]
    pub starter: Option<Arc<Starter>>,
    #[serde(skip, default = "new_log")]
    pub log: Arc<Log>,
    #[serde(skip)]
    pub cancel: Cancel,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

/// Why a build has failed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reason {
    pub message: String,
    /// `base`, `finalize`, or the number of a step from 1.
    pub step: String,
}

fn new_log() -> Arc<Log> {
    Log::new(Keep::First(MOST_ENTRIES)).into()
}

impl Build {
    pub fn new(id: String, name: String, tags: &[String], recipe: Recipe) -> Self {
        let now = Utc::now();
        Self {
            id,
            name,
            status: Status::Waiting,
            created_at: now,
            updated_at: now,
            tags: tags.iter().map(|tag| (tag.clone(), now)).collect(),
            recipe,
            has_files: false,
            reason: None,
            replica: None,
            starter: None,
            log: new_log(),
            cancel: Cancel::default(),
        }
    }

    pub fn set_status(&mut self, status: Status) {
        (self.status, self.updated_at) = (status, Utc::now());
    }

    pub fn fail(&mut self, reason: Reason) {
        self.set_status(Status::Error);
        self.tags.clear();
        self.reason = Some(reason);
    }

    /// Whether `reference`, which is `NAME`, `NAME:TAG` or `NAME:BUILD_ID`, stands for this build.
    pub fn answers_to(&self, reference: &str) -> bool {
        let (name, tag) = reference.split_once(':').unwrap_or((reference, DEFAULT_TAG));
        self.starter.is_some()
            && self.name == name
            && (self.tags.contains_key(tag) || self.id == tag)
    }
}

/// Gives `tags` to the build at `index`, and takes them from the finished builds of its template.
pub fn move_tags(builds: &mut [Build], index: usize, tags: &[String]) {
    let name = builds[index].name.clone();
    for other in builds.iter_mut().filter(|it| it.name == name && it.status == Status::Ready) {
        other.tags.retain(|tag, _| !tags.contains(tag));
    }
    builds[index].tags.extend(tags.iter().map(|tag| (tag.clone(), Utc::now())));
}

impl Catalog {
    /// Without a `folder`, it stays empty.
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, builds: Mutex::default() }
    }

    /// Takes up what another server has written. `images` are all that the tenant has in `store`.
    pub fn reload(&self, store: &Store, images: &[Arc<Kept>]) -> failure::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let stored: Option<Stored> = read_versioned(&folder.join(FILE), VERSION)?;
        let mut builds = stored.map_or(Vec::new(), |it| it.builds);
        let mut known =
            BTreeMap::from_iter(lock(&self.builds).iter().map(|it| (it.id.clone(), it.clone())));
        for build in &mut builds {
            if let Some(old) = known.remove(&build.id) {
                (build.starter, build.log, build.cancel) = (old.starter, old.log, old.cancel);
            }
            if build.status != Status::Ready || !fs::exists(self.marker(&build.id))? {
                build.starter = None;
            } else if build.starter.is_none() {
                let own = Subject::Build(build.id.clone());
                let files = images.iter().find(|it| it.subject() == Some(&own));
                let files = files.map(|it| store.open_image(it)).transpose()?.flatten();
                if files.is_some() == build.has_files {
                    build.starter = Some(Starter::new(build.recipe.clone(), files.map(Arc::new)));
                }
            }
        }
        // Their templates have been deleted.
        known.values().for_each(|it| it.cancel.cancel());
        *lock(&self.builds) = builds;
        Ok(())
    }

    /// Fails the unfinished builds that are `abandoned`, and frees the disk of all that are not in use.
    pub fn clean_up(
        &self,
        store: &Store,
        images: &[Arc<Kept>],
        abandoned: impl Fn(&Build) -> bool,
    ) -> failure::Result<()> {
        let (mut builds, mut has_changed) = (lock(&self.builds), false);
        for build in builds.iter_mut() {
            if matches!(build.status, Status::Waiting | Status::Building) && abandoned(build) {
                build.fail(Reason { message: "the server has ended".into(), step: "base".into() });
                has_changed = true;
            }
        }
        let is_in_use = |it: &&Build| it.starter.is_some() || it.status == Status::Building;
        builds.iter().filter(|it| !is_in_use(it)).for_each(|it| self.release(&it.id, None));
        for kept in images {
            if let Some(Subject::Build(id)) = kept.subject()
                && !builds.iter().filter(is_in_use).any(|it| it.id == *id)
            {
                self.release(id, store.open_image(kept)?.as_ref());
            }
        }
        if has_changed
            && let Err(error) = self.write(&Stored { version: VERSION, builds: builds.clone() })
        {
            warn(&error.message);
        }
        Ok(())
    }

    /// The file that exists for as long as the build is in use.
    pub fn marker(&self, id: &str) -> PathBuf {
        self.folder.clone().unwrap_or_default().join(id)
    }

    /// Frees the disk of a build that can start no more sandboxes.
    pub fn release(&self, id: &str, files: Option<&Saved>) {
        let _ = fs::remove_file(self.marker(id));
        files.iter().for_each(|it| it.image.discard_now());
    }

    pub fn find(&self, matches: impl Fn(&Build) -> bool) -> Option<Build> {
        lock(&self.builds).iter().rfind(|it| matches(it)).cloned()
    }

    /// Oldest first.
    pub fn builds_of(&self, name: &str) -> Vec<Build> {
        lock(&self.builds).iter().filter(|it| it.name == name).cloned().collect()
    }

    pub fn names(&self) -> BTreeSet<String> {
        lock(&self.builds).iter().map(|it| it.name.clone()).collect()
    }

    pub fn cancel_all(&self) {
        lock(&self.builds).iter().for_each(|it| it.cancel.cancel());
    }

    /// Nothing changes unless `change` succeeds, and its result has reached the disk.
    pub fn change<T>(&self, change: impl FnOnce(&mut Vec<Build>) -> Result<T>) -> Result<T> {
        let mut builds = lock(&self.builds);
        let mut new = builds.clone();
        let result = change(&mut new)?;
        let new = Stored { version: VERSION, builds: tidy(new) };
        self.write(&new)?;
        let old = std::mem::replace(&mut *builds, new.builds);
        let kept = builds.iter().filter(|it| it.starter.is_some()).map(|it| it.id.clone());
        let kept = BTreeSet::from_iter(kept);
        drop(builds);
        for Build { id, starter, .. } in old.iter().filter(|it| !kept.contains(&it.id)) {
            starter.iter().for_each(|it| self.release(id, it.files.as_deref()));
        }
        Ok(result)
    }

    fn write(&self, stored: &Stored) -> Result<()> {
        let Some(folder) = &self.folder else { return Kind::Internal.fail("there is no catalog") };
        make_private(folder)?;
        Ok(replace_file(&folder.join(FILE), &serde_json::to_vec(stored).map_err(Failure::new)?)?)
    }
}

/// Takes the starters from the builds that are no longer in use, and forgets the oldest of those.
fn tidy(mut builds: Vec<Build>) -> Vec<Build> {
    let (mut has_newer, mut counts) = (BTreeSet::new(), BTreeMap::<_, usize>::new());
    builds.reverse();
    builds.retain_mut(|build| {
        let is_newest = build.starter.is_some() && has_newer.insert(build.name.clone());
        build.starter.take_if(|_| build.tags.is_empty() && !is_newest);
        let is_waiting = build.status == Status::Waiting;
        let count = counts.entry((build.name.clone(), is_waiting)).or_default();
        let is_in_use = build.starter.is_some() || build.status == Status::Building;
        *count += usize::from(!is_in_use);
        is_in_use || *count <= if is_waiting { MOST_WAITING } else { HISTORY }
    });
    builds.reverse();
    builds
}

#[test]
fn builds_that_wait_do_not_count_as_history() {
    let build =
        |status| Build { status, ..Build::new("id".into(), "name".into(), &[], Recipe::default()) };
    let builds = [Status::Waiting, Status::Error].map(|status| vec![build(status); HISTORY + 1]);
    let kept = tidy(builds.concat());
    assert_eq!(kept.iter().filter(|it| it.status == Status::Waiting).count(), HISTORY + 1);
    assert_eq!(kept.iter().filter(|it| it.status == Status::Error).count(), HISTORY);
}
