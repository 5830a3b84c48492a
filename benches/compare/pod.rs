//! A pod, as an engine starts it: a first container that only waits, and one that joins it and runs `cat`.
//! Each gets a `create` and a `start`.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::bench::Bench;
use crate::samples::Sample;
use crate::target::Target;
use crate::{container, density};

/// Dropping it deletes its containers.
struct Pod<'a> {
    target: &'a Target,
    folder: &'a Path,
    name: String,
    /// Each container's id, the process that stands for it, and its input.
    containers: Vec<(String, u32, PipeWriter)>,
}

/// Seconds until the second container has answered. The cgroups are the runtime's, so no processor
/// time is known.
pub fn start_time(bench: &Bench, target: &Target) -> io::Result<Sample> {
    let began = Instant::now();
    let _pod = Pod::start(bench, target, 0)?;
    Ok(began.elapsed().as_secs_f64().into())
}

/// Megabytes for each of `count` pods.
pub fn memory(bench: &Bench, target: &Target, count: usize) -> io::Result<Sample> {
    let all =
        (0..count).map(|index| Pod::start(bench, target, index)).collect::<io::Result<Vec<_>>>()?;
    thread::sleep(density::SETTLE);
    let processes = all.iter().flat_map(|pod| &pod.containers).map(|it| it.1);
    Ok((processes.map(density::tree_megabytes).sum::<io::Result<f64>>()? / count as f64).into())
}

impl<'a> Pod<'a> {
    fn start(bench: &'a Bench, target: &'a Target, index: usize) -> io::Result<Self> {
        let (folder, name) = (bench.folder(), format!("compare-{}-{index}", std::process::id()));
        let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
        config["root"]["path"] = json!(folder.join("rootfs"));
        config["process"]["args"] = json!(["cat"]);
        let annotations = |kind| json!({"io.kubernetes.cri.container-type": kind, "io.kubernetes.cri.sandbox-id": name});
        let (first, second) = (annotations("sandbox"), annotations("container"));
        let mut pod = Self { target, folder, name: name.clone(), containers: Vec::new() };
        config["annotations"] = first;
        let pid = pod.add(name.clone(), &config)?;

        let join = |kind, file| json!({"type": kind, "path": format!("/proc/{pid}/ns/{file}")});
        config["linux"]["namespaces"] = json!([
            {"type": "pid"}, {"type": "mount"}, join("network", "net"), join("ipc", "ipc"), join("uts", "uts")
        ]);
        (config["annotations"], config["hostname"]) = (second, json!(""));
        pod.add(format!("{name}-cat"), &config).map(|_| pod)
    }

    /// Returns once the container's `cat` has answered. Gives the process that stands for it.
    fn add(&mut self, id: String, config: &Value) -> io::Result<u32> {
        let bundle = self.folder.join(&self.name);
        fs::create_dir_all(&bundle)?;
        fs::write(bundle.join("config.json"), config.to_string())?;
        let ((its_input, mut input), (output, its_output)) = (io::pipe()?, io::pipe()?);
        input.write_all(b"up\n")?;
        let mut create = self.command(&["create", "--pid-file", "pid", &id]);
        create.current_dir(&bundle).stdin(its_input).stdout(its_output);
        succeed(create)?;
        let pid = fs::read_to_string(bundle.join("pid"))?.parse().map_err(io::Error::other)?;
        self.containers.push((id.clone(), pid, input));
        succeed(self.command(&["start", &id]))?;
        match BufReader::new(output).lines().next().transpose()? {
            Some(line) if line == "up" => Ok(pid),
            _ => Err(io::Error::other("the container has not answered")),
        }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = container::runtime(self.target, self.folder);
        command.args(args).stdin(Stdio::null());
        command
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        for (id, ..) in self.containers.iter().rev() {
            let _ = self.command(&["delete", "--force", id]).status();
        }
    }
}

fn succeed(mut command: Command) -> io::Result<()> {
    let status = command.status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other(status.to_string()))
}
