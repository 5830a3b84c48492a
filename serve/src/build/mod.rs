//! Builds a client's template, within the policy of one of the operator's.
//!
//! | It starts from | Its steps run in | What is kept |
//! | --- | --- | --- |
//! | An image, or a template that has one | [The image builder](on_image) | An OCI image |
//! | A template on the host's system folders | [One sandbox](on_files) | A snapshot of files |

mod on_files;
mod on_image;
mod plan;
pub mod uploads;

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ravelin_spec::accounts::USER;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

pub use self::plan::Plan;
use self::plan::Source;
use crate::catalog::{Build, Reason, Status, move_tags};
use crate::error::{Kind, Result};
use crate::internal::{BUILD_TIME, Internal};
use crate::log::Level;
use crate::server::Server;
use crate::starter::{Recipe, Starter};
use crate::store::{Role, Saved};
use crate::sync::lock;
use crate::template::BASE;
use crate::tenant::Tenant;
use crate::warm;

/// How often a build looks at the flag that cancels it.
const TICK: Duration = Duration::from_millis(100);

const CHECK: &str =
    "[ -x /bin/bash ] || echo 'The template has no /bin/bash, so commands.run needs another shell'";

/// A build that is under way.
struct Job {
    server: Arc<Server>,
    tenant: Arc<Tenant>,
    build: Build,
    plan: Plan,
    /// What [`Reason::step`] would be if it failed now.
    step: Mutex<String>,
}

/// Carries `plan` out, and puts the outcome in the catalog.
pub async fn run(server: Arc<Server>, tenant: Arc<Tenant>, build: Build, plan: Plan) {
    let job = Arc::new(Job { server, tenant, build, plan, step: Mutex::new("base".into()) });
    let (Job { server, tenant, build, .. }, mut files) = (&*job, None);
    let cancelled = async {
        while build.cancel.check().is_ok() {
            sleep(TICK).await;
        }
    };
    let work = async {
        let _turns = (tenant.build_turns.acquire().await, server.build_turns.acquire().await);
        let (mut recipe, below) = job.base()?;
        server.check_allowed(tenant, &recipe.policy)?;
        let policy = server.template(&recipe.policy)?;
        policy.check_file(recipe.policy_file.as_deref())?;
        recipe.policy_file.clone_from(&policy.file);
        // A client's commands run for no longer in a build than they could in a sandbox.
        let limit = policy.lifetime().unwrap_or(BUILD_TIME).min(BUILD_TIME);
        let late = |_| Kind::Expired.fail(format!("the build has taken more than {limit:?}"));
        timeout(limit, job.make(recipe, below, &mut files)).await.unwrap_or_else(late)
    };
    let made = tokio::select! {
        made = work => made,
        () = cancelled => Kind::Unavailable.fail("the build was cancelled"),
    };
    let Err(error) = made.and_then(|it| job.publish(it)) else { return };
    build.cancel.cancel();
    block_in_place(|| tenant.catalog.release(&build.id, files.as_deref()));
    build.log.add(Level::Error, &error.message);
    let reason = Reason { message: error.message, step: lock(&job.step).clone() };
    let failed = tenant.change_builds(|builds| {
        builds.iter_mut().filter(|it| it.id == build.id).for_each(|it| it.fail(reason.clone()));
        Ok(())
    });
    if let Err(error) = failed {
        ravelin_spec::warn(&format!("build {}: {}", build.id, error.message));
    }
}

impl Job {
    /// `files` gets the snapshot as soon as that is on disk.
    async fn make(
        self: &Arc<Self>,
        mut recipe: Recipe,
        below: Option<Arc<Saved>>,
        files: &mut Option<Arc<Saved>>,
    ) -> Result<Arc<Starter>> {
        let (server, build) = (&self.server, &self.build);
        (recipe.memory, recipe.cpus) =
            (build.recipe.memory.or(recipe.memory), build.recipe.cpus.or(recipe.cpus));
        File::create(self.tenant.catalog.marker(&build.id))?;
        if recipe.image.is_some() || matches!(self.plan.source, Source::Image(..)) {
            let job = self.clone();
            recipe = tokio::task::spawn_blocking(move || on_image::build(&job, recipe)).await??;
        } else {
            let mut saved = on_files::build(self, &mut recipe, below).await?;
            saved.record.role = Role::Build { id: build.id.clone() };
            *files = Some(saved.keep().await?.into());
        }
        self.begin("finalize", "Starting the template");
        if self.plan.start.is_some() {
            (recipe.start, recipe.ready) = (self.plan.start.clone(), None);
        }
        recipe.ready = self.plan.ready.clone().or(recipe.ready);
        let starter = Starter::new(recipe, files.clone());
        // A missing user or shell should fail the build, and not each sandbox.
        let sandbox =
            Internal::start(server, self.tenant.clone(), &starter.recipe, files.clone()).await?;
        sandbox.spawn(CHECK, &starter.recipe).await?.finish(Some(&build.log)).await?;
        sandbox.end().await;
        warm::origin(server, &starter, Some(build.log.clone())).await?;
        Ok(starter)
    }

    fn base(&self) -> Result<(Recipe, Option<Arc<Saved>>)> {
        match &self.plan.source {
            Source::Image(name, _) => {
                self.begin("base", &format!("FROM {name}"));
                let user = Some(USER.name.into());
                Ok((Recipe { policy: BASE.into(), user, ..Recipe::default() }, None))
            }
            Source::Template(name) => {
                self.begin("base", &format!("FROM TEMPLATE {name}"));
                let starter = self.server.starter(&self.tenant, name)?;
                let starter = starter.ok_or_else(|| self.server.no_template(&self.tenant, name))?;
                let (mut recipe, files) = (starter.recipe.clone(), starter.files.clone());
                recipe.cwd.get_or_insert(self.server.template(&recipe.policy)?.cwd.clone());
                Ok((recipe, files))
            }
        }
    }

    fn begin(&self, step: &str, text: &str) {
        *lock(&self.step) = step.into();
        self.build.log.info(format_args!("[{step}] {text}"));
    }

    fn publish(&self, starter: Arc<Starter>) -> Result<()> {
        self.build.log.info("The template is ready");
        self.tenant.change_builds(|builds| {
            let index = builds.iter().position(|it| it.id == self.build.id);
            let index =
                index.ok_or_else(|| Kind::Missing.because("the template has been deleted"))?;
            move_tags(builds, index, &Vec::from_iter(self.build.tags.keys().cloned()));
            let build = &mut builds[index];
            (build.recipe, build.has_files) = (starter.recipe.clone(), starter.files.is_some());
            build.starter = Some(starter);
            build.set_status(Status::Ready);
            Ok(())
        })
    }
}
