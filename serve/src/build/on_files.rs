//! Takes a build's steps in one sandbox, and saves its files. This is for a root that is no image.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use ravelin_spec::STANDARD_PATH;

use super::Job;
use super::plan::{Action, Copy};
use crate::error::Result;
use crate::internal::Internal;
use crate::log::Log;
use crate::sandbox::{ProcessRequest, Purpose};
use crate::script::{Script, request, write_file};
use crate::starter::Recipe;
use crate::store::Saved;

const COPY: &str = concat!(include_str!("make_folder.sh"), include_str!("copy.sh"));
const MAKE_FOLDER: &str = concat!(include_str!("make_folder.sh"), r#"make_folder "$FOLDER""#);
const ARCHIVE: &str = "/tmp/.ravelin-upload";

/// What a step's `$NAME` can stand for in any root.
pub fn standard_variables() -> BTreeMap<String, String> {
    BTreeMap::from([("PATH".into(), STANDARD_PATH.into())])
}

/// Sets in `recipe` what the steps set.
pub async fn build(job: &Job, recipe: &mut Recipe, below: Option<Arc<Saved>>) -> Result<Saved> {
    let sandbox = Internal::start(&job.server, job.tenant.clone(), recipe, below).await?;
    let (policy, log) = (job.server.template(&recipe.policy)?, &*job.build.log);
    for (number, step) in (1..).zip(&job.plan.steps) {
        job.begin(&u32::to_string(&number), &step.text);
        let user = recipe.user.as_ref().unwrap_or(&policy.owner).clone();
        match &step.action {
            Action::Run { script, user } => {
                let context =
                    Recipe { user: user.clone().or(recipe.user.clone()), ..recipe.clone() };
                // As on an image, the step does not wait for what it leaves in the background.
                let request =
                    ProcessRequest { awaits_children: false, ..request(script, &context) };
                Script::start(&sandbox.0, request).await?.finish(Some(log)).await?;
            }
            Action::Copy(files) => copy(&sandbox, files, recipe, &user, log).await?,
            Action::Env(pairs) => {
                for (name, value) in pairs {
                    recipe.set_env(name, value, &standard_variables())?;
                }
            }
            Action::Workdir(path) => {
                let (folder, owner) = (recipe.locate(path), with_group(&user));
                let arguments = [("FOLDER", &*folder), ("OWNER", &owner)];
                run_as_root(&sandbox, MAKE_FOLDER, &arguments, log).await?;
                recipe.cwd = Some(folder);
            }
            Action::User(name) => recipe.user = Some(name.clone()),
        }
    }
    sandbox.save(Purpose::Snapshot { has_memory: false }).await
}

async fn copy(
    sandbox: &Internal,
    copy: &Copy,
    recipe: &Recipe,
    user: &str,
    log: &Log,
) -> Result<()> {
    write_file(&sandbox.0, ARCHIVE, File::open(&copy.archive)?).await?;
    let is_folder = matches!(copy.destination.rsplit('/').next(), Some("" | "." | ".."));
    let arguments = [
        ("COPY_ARCHIVE", ARCHIVE),
        ("COPY_SOURCE", &copy.source),
        (
            "COPY_DESTINATION",
            &(recipe.locate(&copy.destination) + if is_folder { "/" } else { "" }),
        ),
        ("COPY_ADVICE", Copy::ADVICE),
        ("OWNER", &with_group(copy.owner.as_deref().unwrap_or(user))),
        ("COPY_MODE", &copy.mode.map(|it| format!("{it:o}")).unwrap_or_default()),
    ];
    run_as_root(sandbox, COPY, &arguments, log).await
}

/// For chown, a bare colon stands for the user's own group, and a number must have its group too.
fn with_group(owner: &str) -> String {
    match owner.parse::<u32>() {
        Ok(id) => format!("{id}:{id}"),
        Err(_) if owner.contains(':') => owner.into(),
        Err(_) => format!("{owner}:"),
    }
}

async fn run_as_root(
    sandbox: &Internal,
    script: &str,
    variables: &[(&str, &str)],
    log: &Log,
) -> Result<()> {
    let mut env = standard_variables();
    env.extend(variables.iter().map(|&(name, value)| (name.into(), value.into())));
    let context =
        Recipe { user: Some("root".into()), cwd: Some("/".into()), env, ..Recipe::default() };
    sandbox.spawn(script, &context).await?.finish(Some(log)).await
}
