//! `install`: registering the runtime with container engines.

mod containerd;

use std::io;
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::Args;
use ravelin_spec::failure::{Attempt, Result};
use ravelin_spec::print;
use serde_json::{Map, Value, json};

use super::process::{if_found, replace_file};
use crate::runtime::Runtime;

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";

#[derive(Args)]
pub struct InstallOptions {
    /// Docker's configuration, which is made if it is missing
    #[arg(long, visible_alias = "config-file", value_name = "FILE")]
    #[arg(default_value = "/etc/docker/daemon.json")]
    config: PathBuf,

    /// Change containerd's configuration instead, for Kubernetes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["config", "flags"])]
    #[arg(num_args = 0..=1, default_missing_value = CONTAINERD_CONFIG)]
    containerd: Option<PathBuf>,

    /// The name that `docker run --runtime` or a RuntimeClass's handler is to take
    #[arg(long, value_name = "NAME", default_value = "ravelin")]
    runtime: String,

    /// Flags that Docker is to pass, such as --platform=ptrace [default: those that it has]
    #[arg(last = true, value_name = "FLAG")]
    flags: Vec<String>,
}

pub fn install(runtime: &Runtime, options: &InstallOptions) -> Result<u8> {
    let program = env::current_exe().to("find this program")?.display().to_string();
    let name = &options.runtime;
    let entry = containerd::Entry { name, program: &program, uses_systemd: runtime.uses_systemd };
    if let Some(path) = &options.containerd {
        let path = change(path, |text| entry.add_to(text))?;
        let advice = format!(
            "Registered {name} in {}. Restart containerd (systemctl restart containerd), and give a \
             RuntimeClass the handler {name}.\n",
            path.display()
        );
        return print(advice.as_bytes());
    }
    let path = change(&options.config, |text| add_to_docker(text, options, &program))?;
    let tables = entry.tables_for(&fs::read_to_string(CONTAINERD_CONFIG).unwrap_or_default());
    let tables: String = tables.lines().map(|line| format!("    {line}\n")).collect();
    let advice = format!(
        r#"Registered {name} in {}. Have Docker read it again (systemctl reload docker), then:

    docker run --rm --runtime={name} debian uname -a

For containerd, run `ravelin install --containerd`, or add to {CONTAINERD_CONFIG}:

{tables}
For Podman, add to containers.conf:

    [engine.runtimes]
    {name} = [{program:?}]
"#,
        path.display()
    );
    print(advice.as_bytes())
}

/// Replaces a file, which may be missing, with what `edit` makes of its text. Gives its real path.
fn change(path: &Path, edit: impl FnOnce(&str) -> io::Result<String>) -> Result<PathBuf> {
    // The file may be a symlink, which is to stay one.
    let path = path.canonicalize().unwrap_or(path.into());
    let write = || {
        let old = if_found(fs::read_to_string(&path))?.unwrap_or_default();
        let new = edit(old.trim_start_matches('\u{feff}'))?;
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        replace_file(&path, new.as_bytes())
    };
    write().to(format_args!("change {}", path.display())).map(|()| path)
}

fn add_to_docker(text: &str, options: &InstallOptions, program: &str) -> io::Result<String> {
    let mut config = if text.trim().is_empty() { json!({}) } else { serde_json::from_str(text)? };
    let runtimes = object(&mut config, "its contents")?.entry("runtimes").or_insert(Value::Null);
    let ours = object(runtimes, "`runtimes`")?.entry(&options.runtime).or_insert(Value::Null);
    let ours = object(ours, "the runtime's entry")?;
    ours.insert("path".into(), json!(program));
    if !options.flags.is_empty() {
        ours.insert("runtimeArgs".into(), json!(options.flags));
    }
    Ok(format!("{config:#}\n"))
}

/// The value as an object. Null becomes an empty object.
fn object<'a>(value: &'a mut Value, what: &str) -> io::Result<&'a mut Map<String, Value>> {
    if value.is_null() {
        *value = json!({});
    }
    value.as_object_mut().ok_or(io::Error::other(format!("{what} should be a JSON object")))
}
