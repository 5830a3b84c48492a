//! The command line, and the rows and columns that it chooses.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use clap::Parser;

use crate::load::Load;
use crate::rows::{GROUPS, Group, Method, Row};
use crate::run::Run;
use crate::target::Target;
use crate::{about, folder};

const PLATFORMS: [&str; 3] = ["seccomp", "ptrace", "kvm"];

#[derive(Parser)]
#[command(about = "Compares Ravelin with native Linux and gVisor", after_help = row_names())]
pub struct Options {
    /// Measure this binary
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_ravelin"))]
    pub ravelin: PathBuf,
    /// Measure these platforms [default: all that work here, but only seccomp in the long tables]
    #[arg(long, value_delimiter = ',', value_parser = PLATFORMS)]
    platforms: Vec<String>,
    /// Also measure this other build of Ravelin, on seccomp
    #[arg(long, value_name = "PATH")]
    other: Option<PathBuf>,
    /// Also measure this gVisor binary
    #[arg(long, value_name = "PATH")]
    runsc: Option<PathBuf>,
    /// What else the machine does; each gives its own tables
    #[arg(long, value_delimiter = ',', default_value = "idle")]
    pub loads: Vec<Load>,
    /// How often each target runs each row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// Put the tables into this Markdown page, and the chart beside it
    #[arg(long, value_name = "PAGE")]
    pub update: Option<PathBuf>,
    /// Run only these: each is a TABLE, a ROW of any table, or TABLE/ROW
    rows: Vec<String>,
    /// Passed by `cargo bench`, but not by `cargo test`
    #[arg(long, hide = true)]
    pub bench: bool,
}

impl Options {
    /// Finds mistakes before they have cost a long run.
    pub fn check(&mut self) -> io::Result<()> {
        let is_in =
            |group: &Group, name| group.rows.iter().any(|(row, _)| group.matches(row, name));
        let is_known = |name| GROUPS.iter().any(|group| is_in(group, name));
        if let Some(name) = self.rows.iter().find(|name| !is_known(name.as_str())) {
            return Err(io::Error::other(format!("no row is named {name}; --help lists them")));
        }
        let optional = [&mut self.other, &mut self.runsc, &mut self.update];
        for path in optional.into_iter().flatten().chain([&mut self.ravelin]) {
            *path = path.canonicalize().map_err(about(path.display()))?;
        }
        Ok(())
    }

    /// The rows of `group` that were asked for.
    pub fn rows(&self, group: &Group) -> Vec<Row> {
        let wants = |row| self.rows.is_empty() || self.rows.iter().any(|it| group.matches(row, it));
        group.rows.iter().copied().filter(|(row, _)| wants(row)).collect()
    }

    /// What `guest/prepare.sh` must make for those rows.
    pub fn inputs(&self) -> BTreeSet<&'static str> {
        let of_group = |group: &'static Group| {
            self.rows(group).into_iter().map(|(name, _)| match group.method {
                Method::Folder(_) => folder::PROJECT,
                _ => name,
            })
        };
        GROUPS.iter().flat_map(of_group).collect()
    }

    pub fn names_platforms(&self) -> bool {
        !self.platforms.is_empty()
    }

    /// Every column but the baseline.
    pub fn sandboxes(&self, folder: &Path) -> io::Result<Vec<Target>> {
        let ravelin = |name: &str, program: &PathBuf, platform| Target::Ravelin {
            name: name.into(),
            program: program.clone(),
            platform,
        };
        let mut targets = Vec::new();
        for platform in PLATFORMS {
            let is_named = self.platforms.iter().any(|it| it == platform);
            if is_named || !self.names_platforms() {
                let target = ravelin(platform, &self.ravelin, platform);
                match Run::start(target.command(folder, &[], &["true"]))?.finish() {
                    Ok(()) => targets.push(target),
                    Err(error) if is_named => return Err(about(platform)(error)),
                    Err(error) => eprintln!("compare: no column for {platform} ({error})"),
                }
            }
        }
        targets.extend(self.other.iter().map(|program| ravelin("other", program, "seccomp")));
        targets.extend(self.runsc.clone().map(Target::Runsc));
        Ok(targets)
    }
}

fn row_names() -> String {
    let lines = GROUPS.iter().map(|group| {
        let rows = group.rows.iter().map(|&(row, _)| row).filter(|&row| row != group.name);
        format!("\n  {:<10} {}", group.name, rows.collect::<Vec<_>>().join(" "))
    });
    lines.fold("Tables and their rows:".into(), |text, line| text + line.trim_end())
}
