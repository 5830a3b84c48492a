//! The runtime's tables in containerd's configuration, whose place depends on the file's `version`.

use std::io;

use toml_edit::{DocumentMut, Item, Table, TableLike, value};

const SHIM: &str = "io.containerd.runc.v2";
/// The version of a new file, which containerd 1 and 2 both read.
const COMMON_VERSION: i64 = 2;

pub struct Entry<'a> {
    pub name: &'a str,
    pub program: &'a str,
    /// If not, the entry uses systemd's cgroups if the default runtime does.
    pub uses_systemd: bool,
}

impl Entry<'_> {
    /// Keeps all else in the file, with its comments.
    pub fn add_to(&self, text: &str) -> io::Result<String> {
        let mut config = parse(text)?;
        let plugin = plugin_of(&config)?;
        let settings = settings_in(config.as_table_mut(), plugin)?;
        let default = default_runtime(settings);
        let uses_systemd = self.uses_systemd || uses_systemd(settings);
        let runtimes = table(settings, "runtimes")?;
        // In containerd 1, the file's list of runtimes replaces the built-in one.
        if runtimes.is_empty() && default == "runc" {
            table(runtimes, &default)?.insert("runtime_type", value(SHIM));
        }
        self.fill(runtimes, uses_systemd)?;
        Ok(config.to_string())
    }

    /// Only the entry's own tables, for a file that has `text`. One that cannot be read counts as new.
    pub fn tables_for(&self, text: &str) -> String {
        let tables = |text| -> io::Result<String> {
            let (mut config, mut new) = (parse(text)?, DocumentMut::new());
            let plugin = plugin_of(&config)?;
            let uses_systemd =
                self.uses_systemd || uses_systemd(settings_in(config.as_table_mut(), plugin)?);
            self.fill(table(settings_in(new.as_table_mut(), plugin)?, "runtimes")?, uses_systemd)?;
            Ok(new.to_string().replace("\n\n", "\n"))
        };
        tables(text).or_else(|_| tables("")).unwrap_or_default()
    }

    fn fill(&self, runtimes: &mut dyn TableLike, uses_systemd: bool) -> io::Result<()> {
        let ours = table(runtimes, self.name)?;
        ours.insert("runtime_type", value(SHIM));
        // A sandbox cannot open the host's devices.
        ours.insert("privileged_without_host_devices", value(true));
        let options = table(ours, "options")?;
        options.insert("BinaryName", value(self.program));
        // An earlier choice of systemd stays.
        let had_systemd = options.get("SystemdCgroup").and_then(Item::as_bool) == Some(true);
        options.insert("SystemdCgroup", value(uses_systemd || had_systemd));
        Ok(())
    }
}

fn parse(text: &str) -> io::Result<DocumentMut> {
    let mut config: DocumentMut = text.parse().map_err(io::Error::other)?;
    if config.is_empty() {
        config["version"] = value(COMMON_VERSION);
    }
    Ok(config)
}

/// The name of the plugin that has the runtimes. A file with no version has version 1.
fn plugin_of(config: &DocumentMut) -> io::Result<&'static str> {
    match config.get("version").map_or(Some(1), Item::as_integer) {
        Some(1) => Ok("cri"),
        Some(2) => Ok("io.containerd.grpc.v1.cri"),
        Some(3) => Ok("io.containerd.cri.v1.runtime"),
        _ => Err(io::Error::other(
            "Ravelin knows only `version` 1, 2 and 3; add the runtime by hand",
        )),
    }
}

fn settings_in<'a>(config: &'a mut Table, plugin: &str) -> io::Result<&'a mut dyn TableLike> {
    table(table(table(config, "plugins")?, plugin)?, "containerd")
}

fn default_runtime(settings: &dyn TableLike) -> String {
    settings.get("default_runtime_name").and_then(Item::as_str).unwrap_or("runc").into()
}

/// The kubelet has one driver for all runtimes, and the default runtime shows which.
fn uses_systemd(settings: &dyn TableLike) -> bool {
    let find = || {
        settings
            .get("runtimes")?
            .get(default_runtime(settings))?
            .get("options")?
            .get("SystemdCgroup")
    };
    find().and_then(Item::as_bool) == Some(true)
}

/// Makes the table if it is missing. One that holds only other tables gets no header.
fn table<'a>(parent: &'a mut dyn TableLike, name: &str) -> io::Result<&'a mut dyn TableLike> {
    if !parent.contains_key(name) {
        let mut new = Table::new();
        new.set_implicit(true);
        parent.insert(name, Item::Table(new));
    }
    let found = parent.get_mut(name).and_then(Item::as_table_like_mut);
    found.ok_or_else(|| io::Error::other(format!("`{name}` should be a table")))
}
