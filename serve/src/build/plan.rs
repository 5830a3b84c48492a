//! What a client asks a build to do, checked before any of it is done.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ravelin_images::{Credentials, Reference};
use ravelin_sandbox::Command;
use ravelin_spec::accounts::USER;
use serde::Deserialize;

use super::uploads;
use crate::config::clean_path;
use crate::error::{Kind, Result};
use crate::http;
use crate::starter::Recipe;
use crate::template::BASE;
use crate::tenant::Tenant;

/// What the SDK builds on unless it is told otherwise. The template `base` stands in for it.
const DEFAULT_IMAGE: &str = "e2bdev/base";
const MOST_STEPS: usize = 500;
const MAX_VARIABLES: usize = 128 << 10;

pub struct Plan {
    pub(super) source: Source,
    pub(super) steps: Vec<Step>,
    pub(super) skips_cache: bool,
    pub(super) start: Option<String>,
    pub(super) ready: Option<String>,
}

pub(super) enum Source {
    Image(Reference, Credentials),
    Template(String),
}

pub(super) struct Step {
    pub action: Action,
    /// For the log.
    pub text: String,
    pub skips_cache: bool,
}

pub(super) enum Action {
    Run { script: String, user: Option<String> },
    Copy(Copy),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

pub(super) struct Copy {
    /// Its names start at the client's context folder, and it has only what `source` matches.
    pub archive: PathBuf,
    pub source: String,
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

impl Copy {
    /// For a source that is missing. By default, the SDK uploads a symlink without its target.
    pub const ADVICE: &str = "if it is a symlink, pass resolve_symlinks=True";
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    force: Option<bool>,
    steps: Option<Vec<StepRequest>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Login {
    Registry { username: String, password: String },
    Gcp { service_account_json: String },
    Aws {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StepRequest {
    r#type: String,
    args: Option<Vec<String>>,
    files_hash: Option<String>,
    force: Option<bool>,
}

fn given(text: Option<&String>) -> Option<String> {
    text.filter(|it| !it.is_empty()).cloned()
}

impl Plan {
    pub fn parse(tenant: &Tenant, body: &[u8]) -> Result<Self> {
        let asked: Request = http::parse_json(body)?;
        let source = match (given(asked.from_image.as_ref()), given(asked.from_template.as_ref())) {
            (Some(image), None) if image == DEFAULT_IMAGE => Source::Template(BASE.into()),
            (Some(image), None) => {
                Source::Image(image.parse()?, credentials(asked.from_image_registry)?)
            }
            (None, Some(template)) => Source::Template(template),
            _ => return Kind::Invalid.fail("a build needs either fromImage or fromTemplate"),
        };
        if asked.start_cmd.iter().chain(&asked.ready_cmd).any(|it| it.contains('\0')) {
            return Kind::Invalid.fail("a start or ready command cannot have a NUL");
        }
        let steps = asked.steps.unwrap_or_default();
        if steps.len() > MOST_STEPS {
            return Kind::Invalid.fail(format!("a build may have at most {MOST_STEPS} steps"));
        }
        Ok(Self {
            source,
            steps: steps.into_iter().map(|it| Step::new(tenant, it)).collect::<Result<_>>()?,
            skips_cache: asked.force.unwrap_or_default(),
            start: given(asked.start_cmd.as_ref()),
            ready: given(asked.ready_cmd.as_ref()),
        })
    }
}

fn credentials(login: Option<Login>) -> Result<Credentials> {
    let (user, password) = match login {
        // The operator's own credentials are not for clients.
        None => return Ok(Credentials::Anonymous),
        Some(Login::Registry { username, password }) => (username, password),
        Some(Login::Gcp { service_account_json }) => ("_json_key".into(), service_account_json),
        Some(Login::Aws {}) => {
            return Kind::Invalid.fail(
                "AWS keys are not served; pass the user AWS, and the password from `aws ecr get-login-password`",
            );
        }
    };
    Ok(Credentials::Password { user, password })
}

impl Step {
    fn new(tenant: &Tenant, asked: StepRequest) -> Result<Self> {
        let (kind, args) = (asked.r#type.to_ascii_uppercase(), asked.args.unwrap_or_default());
        let invalid =
            |cause: &str| Kind::Invalid.because(format!("cannot use the step {kind:.20}: {cause}"));
        let action = match (&*kind, &args[..]) {
            _ if args.iter().any(|it| it.contains('\0')) => return Err(invalid("it has a NUL")),
            ("RUN", [script, rest @ ..]) => {
                Action::Run { script: script.clone(), user: given(rest.first()) }
            }
            ("COPY", [source, destination, rest @ ..]) => {
                let source = in_archive(source)
                    .ok_or_else(|| invalid("its source must lie in the context folder"))?;
                let mode = given(rest.get(1))
                    .map(|it| u32::from_str_radix(&it, 8).ok().filter(|&it| it <= 0o7777));
                Action::Copy(Copy {
                    archive: uploads::find(
                        tenant,
                        asked.files_hash.as_deref().unwrap_or_default(),
                    )?,
                    source,
                    destination: destination.clone(),
                    owner: given(rest.first()),
                    mode: mode
                        .map(|it| it.ok_or_else(|| invalid("its mode must be octal")))
                        .transpose()?,
                })
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                let pairs =
                    Vec::from_iter(pairs.chunks(2).map(|it| (it[0].clone(), it[1].clone())));
                pairs.iter().try_for_each(|(name, value)| Command::check_variable(name, value))?;
                Action::Env(pairs)
            }
            ("WORKDIR", [path]) => Action::Workdir(path.clone()),
            ("USER", [user]) => Action::User(user_name(user)?),
            ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER", _) => {
                return Err(invalid("it has the wrong number of arguments"));
            }
            _ => return Err(invalid("only RUN, COPY, ENV, WORKDIR and USER are served")),
        };
        // The values of variables may be secrets.
        let shown = args.iter().step_by(if kind == "ENV" { 2 } else { 1 }).map(String::as_str);
        let text = format!("{kind} {}", Vec::from_iter(shown).join(" ").trim_end());
        Ok(Self { action, text, skips_cache: asked.force.unwrap_or_default() })
    }
}

/// What to copy from the archive that was uploaded for `source`, unless that leads out of the context.
fn in_archive(source: &str) -> Option<String> {
    let mut names = Vec::new();
    for name in source.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()?),
            _ => names.push(name),
        }
    }
    // The archive has only the matches, so to copy the folder above them keeps their paths apart.
    if names.contains(&"**") {
        names.truncate(names.iter().position(|it| it.contains(['*', '?', '[', '{']))?);
    }
    (!source.starts_with('/')).then(|| format!("./{}", names.join("/")))
}

/// Sandboxes know a user by its name, which brings its own group, or as `UID[:GID]`.
fn user_name(text: &str) -> Result<String> {
    let name = text.split_once(':').filter(|(user, group)| user == group).map_or(text, |it| it.0);
    match name.parse::<u32>() {
        Ok(0) => Ok("root".into()),
        Ok(id) if id == USER.id => Ok(USER.name.into()),
        _ if text.splitn(2, ':').all(|it| it.parse::<u32>().is_ok()) => Ok(text.into()),
        _ if !name.is_empty() && !name.contains(':') => Ok(name.into()),
        _ => Kind::Invalid
            .fail(format!("USER cannot be '{text:.100}': give a user's name, UID or UID:GID")),
    }
}

impl Recipe {
    /// The absolute path that `path` stands for in the working folder.
    pub(super) fn locate(&self, path: &str) -> String {
        let start =
            if path.starts_with('/') { "" } else { self.cwd.as_deref().unwrap_or(USER.home) };
        clean_path(&format!("{start}/{path}"))
    }

    /// Sets a variable. In `value`, `$NAME` and `${NAME}` stand for its own variables, or else for those
    /// of the root.
    pub(super) fn set_env(
        &mut self,
        name: &str,
        value: &str,
        root: &BTreeMap<String, String>,
    ) -> Result<String> {
        let (mut parts, is_word) =
            (value.split('$'), |it: char| it.is_ascii_alphanumeric() || it == '_');
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let braced = part.strip_prefix('{').and_then(|it| it.split_once('}'));
            let (other, rest) =
                braced.unwrap_or(part.split_at(part.find(|it| !is_word(it)).unwrap_or(part.len())));
            match self.env.get(other).or(root.get(other)) {
                Some(known) => expanded.extend([known, rest]),
                None => expanded.extend(["$", part]),
            }
            http::check_size(expanded.len() as u64, MAX_VARIABLES as u64)?;
        }
        self.env.insert(name.into(), expanded.clone());
        match self.env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() {
            ..=MAX_VARIABLES => Ok(expanded),
            _ => Kind::Invalid.fail("the template's variables are larger than 128K"),
        }
    }
}

#[test]
fn only_known_variables_are_expanded() {
    let (mut recipe, root) = (Recipe::default(), BTreeMap::from([("PATH".into(), "/bin".into())]));
    assert_eq!(recipe.set_env("PATH", "/a:$PATH", &root).unwrap(), "/a:/bin");
    assert_eq!(recipe.set_env("B", "${PATH}x $NO ${ $$", &root).unwrap(), "/a:/binx $NO ${ $$");
}
