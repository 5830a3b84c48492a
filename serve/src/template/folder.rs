//! The folder of templates. A file is read again once it has changed, which no guest can bring about.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ravelin_spec::failure::{Attempt, Result};
use ravelin_spec::{Service, warn};

use super::{BASE, Template};
use crate::interpreter::{self, Installation};
use crate::sync::lock;
use crate::watched::{Stamp, stamp};

/// Those of a policy file and of the interpreter's record.
type Stamps = [Option<Stamp>; 2];

pub struct Templates {
    folder: Option<PathBuf>,
    /// The files with the server's keys, which no guest may see.
    key_files: Vec<OsString>,
    loaded: Mutex<BTreeMap<String, (Stamps, Arc<Template>)>>,
}

impl Templates {
    /// Fails if any file in `folder` cannot be used.
    pub fn open(folder: Option<&Path>, key_files: Vec<OsString>) -> Result<Self> {
        let action = format!("use --templates {}", folder.unwrap_or(Path::new("")).display());
        let folder = folder.map(Path::canonicalize).transpose().to(action)?;
        let templates = Self { folder, key_files, loaded: Mutex::default() };
        for name in templates.names()? {
            match templates.load(&name) {
                // A server that does not need the interpreter must not depend on it.
                Err(failure)
                    if name == interpreter::TEMPLATE && templates.file(&name).is_none() =>
                {
                    warn(&failure.message);
                }
                loaded => drop(loaded?),
            }
        }
        Ok(templates)
    }

    /// Those that there are at the moment.
    pub fn names(&self) -> Result<BTreeSet<String>> {
        let action =
            || format!("use --templates {}", self.folder.clone().unwrap_or_default().display());
        let mut names = BTreeSet::from([BASE.into()]);
        names.extend(self.has(interpreter::TEMPLATE).then(|| interpreter::TEMPLATE.into()));
        for entry in
            self.folder.as_ref().map(fs::read_dir).transpose().to(action())?.into_iter().flatten()
        {
            let file = entry.to(action())?.file_name();
            let name = file.to_str().and_then(|it| it.strip_suffix(".toml"));
            names.extend(name.filter(|it| self.has(it)).map(String::from));
        }
        Ok(names)
    }

    pub fn has(&self, name: &str) -> bool {
        name == BASE || self.file(name).is_some() || record_for(name).is_some()
    }

    /// The template as it was last read.
    pub fn known(&self, name: &str) -> Option<Arc<Template>> {
        lock(&self.loaded).get(name).map(|it| it.1.clone())
    }

    /// The template as its file is now. Reading it may take as long as pulling its image.
    pub fn load(&self, name: &str) -> Result<Option<Arc<Template>>> {
        if !self.has(name) {
            lock(&self.loaded).remove(name);
            return Ok(None);
        }
        let record = record_for(name);
        let file = self.file(name).or_else(|| record.as_ref().and(self.file(BASE)));
        let stamps = [&file, &record].map(|path| self.stamp(path.as_ref()?));
        if let Some((_, template)) = lock(&self.loaded).get(name).filter(|it| it.0 == stamps) {
            return Ok(Some(template.clone()));
        }
        let (templates, key_files) = (self.folder.clone().map(Into::into), self.key_files.clone());
        let service = Service { templates, key_files, ..Service::default() };
        let read = || {
            let interpreter = record.as_deref().map(Installation::read).transpose()?;
            Template::load(name, file.as_deref(), service, interpreter)
        };
        let new = (stamps, Arc::new(tokio::task::block_in_place(read)?));
        // Requests that have read it at the same time must share one run of its start command.
        let mut loaded = lock(&self.loaded);
        let entry = loaded.entry(name.into()).or_insert_with(|| new.clone());
        if entry.0 != stamps {
            *entry = new;
        }
        Ok(Some(entry.1.clone()))
    }

    /// A guest might change a file outside the folder, so for a symlink to one only the link counts.
    fn stamp(&self, path: &Path) -> Option<Stamp> {
        let is_inside =
            |real: &PathBuf| self.folder.as_ref().is_some_and(|it| real.starts_with(it));
        let real = path.canonicalize().ok().filter(is_inside);
        Some(stamp(&real.as_deref().unwrap_or(path).symlink_metadata().ok()?))
    }

    fn file(&self, name: &str) -> Option<PathBuf> {
        let is_plain = !name.is_empty() && !name.starts_with('.') && !name.contains('/');
        let path = self.folder.as_ref().filter(|_| is_plain)?.join(format!("{name}.toml"));
        path.symlink_metadata().is_ok().then_some(path)
    }
}

fn record_for(name: &str) -> Option<PathBuf> {
    (name == interpreter::TEMPLATE).then(Installation::path)?.filter(|it| it.exists())
}
