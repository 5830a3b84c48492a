//! The start-up of an OCI container: `run` of `true`, with namespaces and a cgroup.

use std::path::Path;
use std::process::Command;
use std::{fs, io};

use serde_json::{Value, json};

use crate::target::Target;

/// Makes a bundle in `folder` as `ravelin spec` has it, with the host's system folders.
pub fn prepare(folder: &Path, ravelin: &Path) -> io::Result<()> {
    fs::create_dir(folder.join("rootfs"))?;
    Command::new(ravelin).arg("spec").current_dir(folder).status()?;
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    config["process"]["terminal"] = json!(false);
    config["process"]["args"] = json!(["true"]);
    let system = ["/usr", "/lib", "/lib64", "/bin"].into_iter().filter(|it| Path::new(it).exists());
    let binds =
        system.map(|it| json!({"destination": it, "source": it, "options": ["rbind", "ro"]}));
    config["mounts"].as_array_mut().ok_or(io::ErrorKind::InvalidData)?.extend(binds);
    fs::write(path, config.to_string())
}

pub fn command(target: &Target, folder: &Path) -> Command {
    let mut command = runtime(target, folder);
    command.args(["run", &format!("compare-{}", std::process::id())]).current_dir(folder);
    command
}

/// The target's program, up to its subcommand.
pub fn runtime(target: &Target, folder: &Path) -> Command {
    let (program, flag) = match target {
        Target::Ravelin { program, platform, .. } => {
            (program.as_path(), Some(format!("--platform={platform}")))
        }
        Target::Runsc(path) => (path.as_path(), Some("--network=none".into())),
        _ => ("runc".as_ref(), None),
    };
    let mut command = Command::new(program);
    command.args(flag).arg("--root").arg(folder.join(format!("state-{}", target.name())));
    command
}
