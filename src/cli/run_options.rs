//! The options of `ravelin do`, and the sandbox that they describe.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueHint};

use super::IsolationOptions;
use crate::failure::{Attempt, Result};
use crate::launch::ignored_signals;
use crate::policy::{Caller, Settings};
use crate::spec::SandboxSpec;

#[derive(Args)]
pub struct DoOptions {
    /// Take these same settings from a TOML file; flags add to it or override it
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    policy: Vec<PathBuf>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,

    #[command(flatten)]
    settings: Settings,
}

impl DoOptions {
    pub fn into_spec(self, isolation: IsolationOptions) -> Result<SandboxSpec> {
        let cwd = env::current_dir().to("find the current folder")?;
        let caller = Caller { cwd, shows_cwd: true, home: env::var_os("HOME").map(PathBuf::from) };
        let mut settings = Settings { platform: isolation.platform, ..self.settings };
        for path in self.policy.iter().rev() {
            settings = settings.over(Settings::load(path, caller.home.as_deref())?, &caller);
        }
        let (mut spec, notices) = settings.into_spec(self.command, &caller)?;
        notices.iter().for_each(|notice| crate::tell(notice));
        spec.command.ignored = ignored_signals().0;
        spec.allow_weak_confinement = isolation.allow_weak_confinement;
        Ok(spec)
    }
}
