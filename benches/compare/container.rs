//! The start-up of an OCI container: `run` of `true`, with namespaces and a cgroup.

use std::path::Path;
use std::process::Command;
use std::{fs, io};

use serde_json::{Value, json};

use crate::target::{self, Target};

/// Makes a bundle in `folder` as `ravelin spec` has it, with the host's system folders.
pub fn prepare(folder: &Path) -> io::Result<()> {
    fs::create_dir(folder.join("rootfs"))?;
    Command::new(env!("CARGO_BIN_EXE_ravelin")).arg("spec").current_dir(folder).status()?;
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

/// Gives milliseconds.
pub fn measure(target: &Target, folder: &Path) -> io::Result<f64> {
    let (program, flag) = match target {
        Target::Ravelin(platform) => {
            (env!("CARGO_BIN_EXE_ravelin").as_ref(), Some(format!("--platform={platform}")))
        }
        Target::Runsc(path) => (path.as_path(), None),
        _ => ("runc".as_ref(), None),
    };
    let mut command = Command::new(program);
    command.args(flag).arg("--root").arg(folder.join(format!("state-{}", target.name())));
    command.args(["run", &format!("compare-{}", std::process::id())]);
    Ok(target::time(command, folder)?.elapsed.as_secs_f64() * 1e3)
}
