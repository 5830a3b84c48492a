//! Takes a build's steps with the image builder. All of this blocks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use ravelin_builder::{Base, Build, Copy, Event, Options, Origin, Program, Run, Step};
use ravelin_images::{Image, PullOptions, Store};
use ravelin_sandbox::Notices;
use ravelin_spec::accounts::USER;
use ravelin_spec::failure::Cause;

use super::Job;
use super::plan::{self, Action, Source};
use crate::config::Config;
use crate::config::DEFAULT_TENANT;
use crate::error::{Error, Kind, Result};
use crate::script::{printable, shell, with_last_line};
use crate::starter::Recipe;
use crate::template::Template;

/// Gives the steps what a sandbox gets at its start, and all of `/usr/local` as E2B does.
const ADD_USER: &str = include_str!("add_user.sh");

/// Returns `recipe` with the new image, and with what the steps have set.
pub fn build(job: &Arc<Job>, mut recipe: Recipe) -> Result<Recipe> {
    let (template, log) = (job.server.template(&recipe.policy)?, &job.build.log);
    let mut config = Config::default();
    recipe.complete(&mut config);
    let pull = PullOptions {
        registries: Some(Vec::new()),
        // Another tenant may have pulled an image with a password that this one lacks.
        needs_proof: job.server.options.keys.is_some(),
        cancel: job.build.cancel.clone(),
        ..Default::default()
    };
    let base = base_image(job, &recipe, &template, pull.clone())?;
    let options = Options {
        ceiling: job.server.spec(&job.tenant, &template, &config)?,
        pull,
        notices: Notices::Discarded,
        cache_scope: match &*job.tenant.name {
            DEFAULT_TENANT => format!("serve {}", recipe.policy),
            // No policy's name has a slash.
            name => format!("serve {name}/{}", recipe.policy),
        },
    };
    let last_line = RefCell::new(String::new());
    let mut build = Build::new(options, |event| match event {
        Event::Output(line) => {
            if let Some(line) = printable(line) {
                log.info(&line);
                last_line.replace(line);
            }
        }
        Event::Cached => log.info("CACHED"),
        Event::Warning(text) => log.info(text),
        Event::Instruction { .. } => {}
    })?;
    build.uses_cache = !job.plan.skips_cache;
    build.begin(&Base::Image(base.id.to_string()))?;
    let defaults = base.config.defaults.iter().flat_map(|it| &it.env).flatten();
    let mut inherited = super::on_files::standard_variables();
    inherited.extend(
        defaults
            .filter_map(|it| it.split_once('='))
            .map(|(name, value)| (name.into(), value.into())),
    );

    build.apply(&run(ADD_USER, Some("0"))).map_err(|failure| {
        let cause = with_last_line(&failure.message, &last_line.take());
        Kind::Invalid.because(format!("cannot add the user '{}' to the image: {cause}", USER.name))
    })?;
    let user = recipe.user.as_ref().unwrap_or(&template.owner);
    if recipe.user.is_none() && *user != format!("{0}:{0}", USER.id) {
        // As in its sandboxes, the policy's user has the home.
        build.apply(&run(&format!("chown {user} {}", USER.home), Some("0")))?;
    }
    build.apply(&Step::User(user.clone()))?;
    build.apply(&Step::Workdir(recipe.locate("")))?;
    for (number, step) in (1..).zip(&job.plan.steps) {
        job.begin(&u32::to_string(&number), &step.text);
        build.uses_cache &= !step.skips_cache;
        for step in translate(&step.action, &mut recipe, &template, &inherited)? {
            last_line.take();
            build.apply(&step).map_err(|failure| {
                let message = match (&step, failure.cause) {
                    (Step::Copy(_), Cause::Missing) => {
                        format!("{}; {}", failure.message, plan::Copy::ADVICE)
                    }
                    _ => with_last_line(&failure.message, &last_line.take()),
                };
                Error { message, ..failure.into() }
            })?;
        }
    }
    let image = build.finish(None)?;
    ravelin_images::keep_for(&image, &job.tenant.catalog.marker(&job.build.id))?;
    Ok(Recipe { image: Some(image.id.to_string()), ..recipe })
}

/// A stored image is given to a client only under a name that it could pull.
fn base_image(job: &Job, recipe: &Recipe, template: &Template, pull: PullOptions) -> Result<Image> {
    let store = Store::open()?;
    let Source::Image(reference, credentials) = &job.plan.source else {
        return Ok(store.find_or_pull(recipe.image.as_deref().unwrap_or_default(), &pull)?);
    };
    let (registry, allowed) = (&reference.registry, template.registries());
    if !allowed.iter().any(|it| it.eq_ignore_ascii_case(registry)) {
        return Kind::Denied.fail(format!(
            "the server allows no images from {registry}; add it to allow-registries in the server's base.toml, or build from a template"
        ));
    }
    let pull =
        PullOptions { registries: Some(allowed.into()), credentials: credentials.clone(), ..pull };
    let asks_again = job.plan.skips_cache || pull.needs_proof;
    // Only an image that was loaded or built here has no registry to ask again.
    match store.resolve(reference)?.filter(|_| !asks_again || registry == "localhost") {
        Some(image) => Ok(image),
        None => Ok(store.pull(reference, &pull)?),
    }
}

fn run(script: &str, user: Option<&str>) -> Step {
    Step::Run(Run { user: user.map(String::from), ..Run::new(Program::Exec(shell(script).into())) })
}

fn translate(
    action: &Action,
    recipe: &mut Recipe,
    template: &Template,
    inherited: &BTreeMap<String, String>,
) -> Result<Vec<Step>> {
    let step = match action {
        Action::Run { script, user } => run(script, user.as_deref()),
        Action::Copy(copy) => {
            let owner = copy.owner.as_ref().or(recipe.user.as_ref()).unwrap_or(&template.owner);
            let files =
                Copy::new(Origin::Archive(copy.archive.clone()), &copy.source, &copy.destination);
            Step::Copy(Copy { owner: Some(owner.clone()), mode: copy.mode, ..files })
        }
        Action::Env(pairs) => {
            let set = |(name, value): &(String, String)| {
                Ok(Step::Env(name.clone(), recipe.set_env(name, value, inherited)?))
            };
            return pairs.iter().map(set).collect();
        }
        Action::Workdir(path) => {
            recipe.cwd = Some(recipe.locate(path));
            Step::Workdir(recipe.locate(""))
        }
        Action::User(name) => Step::User(recipe.user.insert(name.clone()).clone()),
    };
    Ok(vec![step])
}
