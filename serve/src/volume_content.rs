//! `/volumecontent`: the files of a volume, for whoever has its token.

use std::collections::VecDeque;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::DateTime;
use hyper::StatusCode;
use hyper::header::AUTHORIZATION;
use ravelin_host::remove_tree;
use ravelin_spec::accounts::USER;
use rustix::process::{getegid, geteuid};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::config::clean_path;
use crate::error::{Error, Kind, Result};
use crate::http::{self, Part, Query, Request, Response, Upload, header, not_served};
use crate::server::Server;
use crate::volumes::{Files, Place, Volume};

pub const ROUTE: &str = "/volumecontent/";
/// A folder with this many entries is not listed.
const MOST_ENTRIES: usize = 100_000;
/// The most bytes in the answer to a listing.
const MAX_LISTING: usize = 32 << 20;
const PIECE: u64 = 128 << 10;

/// One path in a volume.
struct Target {
    volume: Arc<Volume>,
    files: Files,
    path: PathBuf,
}

#[derive(Deserialize)]
struct Attributes {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

pub async fn answer(server: &Server, request: Request) -> Result<Response> {
    let (route, query) = (request.uri().path()[ROUTE.len()..].to_owned(), Query::of(&request));
    let (id, subject) = route.split_once('/').unwrap_or((&route, ""));
    let volume = find(server, id)?;
    let claim = header(&request, AUTHORIZATION).and_then(|it| it.strip_prefix("Bearer "));
    if !volume.token.is(claim.unwrap_or_default().as_bytes()) {
        return Kind::Unauthenticated
            .fail("this request needs the volume's token, which is missing or wrong");
    }
    let path =
        query.get("path").ok_or_else(|| Kind::Invalid.because("the request needs a path"))?;
    if path.contains('\0') || path.len() >= libc::PATH_MAX as usize {
        return Kind::Invalid.fail("a path must be shorter than 4096 bytes, and have no NUL");
    }
    let target =
        Target { files: Files::open(&volume.files)?, volume, path: clean_path(path).into() };
    let is_forced = query.parse("force")?.unwrap_or(false);
    let mode = Attributes {
        uid: query.parse("uid")?,
        gid: query.parse("gid")?,
        mode: query.parse("mode")?,
    }
    .checked()?;
    let status = match (request.method().as_str(), subject) {
        ("GET", "file") => return target.download(&request),
        ("PUT", "file") => {
            target.upload(server, request, mode, is_forced).await.map(|()| StatusCode::CREATED)?
        }
        ("GET", "dir") => {
            let depth = query.parse("depth")?.map_or(1, NonZero::get);
            let listing = http::whole(block_in_place(|| target.list(depth))?);
            return Ok(http::respond(StatusCode::OK, "application/json", listing));
        }
        ("POST", "dir") => target.make_folder(mode, is_forced).map(|()| StatusCode::CREATED)?,
        ("GET", "path") => StatusCode::OK,
        ("PATCH", "path") => {
            let asked: Attributes =
                http::parse_json(&http::read_all(request.into_body(), 4096).await?)?;
            target.set_mode(asked.checked()?).map(|()| StatusCode::OK)?
        }
        ("DELETE", "path") if target.path.parent().is_none() => {
            return Kind::Invalid.fail("the top of a volume cannot be removed; destroy the volume");
        }
        ("DELETE", "path") => {
            let place = target.place()?;
            block_in_place(|| remove_tree(&place.path())).map_err(|it| target.error(it))?;
            return Ok(http::no_content());
        }
        _ => return Err(not_served(Kind::NotServed, &request)),
    };
    let entry = describe(&target.place()?, &target.path).map_err(|it| target.error(it))?;
    Ok(http::json(status, &entry))
}

/// The request has no key, and so does not say whose the volume is.
fn find(server: &Server, id: &str) -> Result<Arc<Volume>> {
    server.require_store()?;
    for name in server.keys.table().keys() {
        // One tenant's damaged files are no reason to refuse another.
        if let Ok(volume) = server.tenant(name).and_then(|it| it.volumes()?.require(id)) {
            return Ok(volume);
        }
    }
    Kind::Missing.fail(format!("volume {id:.64} not found"))
}

impl Attributes {
    /// Returns the mode. An ordinary server cannot give files to other users.
    fn checked(self) -> Result<Option<u32>> {
        if [self.uid, self.gid].into_iter().flatten().any(|id| id != USER.id) {
            let why = "the files that clients write belong to the sandbox's user";
            return Kind::Invalid
                .fail(format!("a uid or gid other than {} is not served: {why}", USER.id));
        } else if self.mode.is_some_and(|it| it > 0o777) {
            return Kind::Invalid.fail("mode may have only the nine bits of permissions");
        }
        Ok(self.mode)
    }
}

impl Target {
    fn error(&self, error: io::Error) -> Error {
        let kind = match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Kind::Missing,
            ErrorKind::AlreadyExists | ErrorKind::IsADirectory => Kind::Conflict,
            ErrorKind::PermissionDenied => Kind::Denied,
            ErrorKind::StorageFull => Kind::NoSpace,
            _ => Kind::Invalid,
        };
        kind.because(format!("cannot use {:.300}: {error}", self.path.to_string_lossy()))
    }

    fn place(&self) -> Result<Place> {
        self.files.place(&self.path).map_err(|it| self.error(it))
    }

    fn set_mode(&self, mode: Option<u32>) -> Result<()> {
        mode.map_or(Ok(()), |mode| self.files.set_mode(&self.path, mode))
            .map_err(|it| self.error(it))
    }

    fn make_folder(&self, mode: Option<u32>, is_forced: bool) -> Result<()> {
        let made = match is_forced {
            true => self.files.make_folders(&self.path),
            false => fs::create_dir(self.place()?.path()),
        };
        made.map_err(|it| self.error(it)).and_then(|()| self.set_mode(mode))
    }

    fn download(&self, request: &Request) -> Result<Response> {
        let file = self.files.read(&self.path).map_err(|it| self.error(it))?;
        let part = match Part::of(request, file.metadata()?.len()) {
            Ok(part) => part,
            Err(refusal) => return Ok(refusal.into()),
        };
        let range = part.range.clone();
        let body = http::streamed(|writer| async move {
            for start in range.clone().step_by(PIECE as usize) {
                let mut piece = vec![0; PIECE.min(range.end - start) as usize];
                block_in_place(|| file.read_exact_at(&mut piece, start))?;
                writer.send(piece).await;
            }
            Ok(())
        });
        Ok(part.label(http::download(body)))
    }

    /// The file appears whole or not at all. Only a forced upload replaces one, or makes its folders.
    async fn upload(
        &self,
        server: &Server,
        request: Request,
        mode: Option<u32>,
        is_forced: bool,
    ) -> Result<()> {
        let parent = self.path.parent().filter(|_| is_forced);
        parent.map_or(Ok(()), |it| self.files.make_folders(it)).map_err(|it| self.error(it))?;
        let place = self.place()?;
        if !is_forced && place.metadata().is_ok() {
            return Kind::Conflict
                .fail(format!("{} exists; pass force to replace it", self.path.display()));
        }
        let draft = self.volume.draft(server.require_store()?).map_err(|it| self.error(it))?;
        let upload = Upload::new(request, server.options.max_upload)?;
        server.require_store()?.receive(upload, draft.as_file()).await?;
        let old = place.metadata().ok().filter(|it| it.is_file()).map(|it| it.mode() & 0o777);
        draft.as_file().set_permissions(Permissions::from_mode(mode.or(old).unwrap_or(0o644)))?;
        let kept = if is_forced {
            draft.persist(place.path())
        } else {
            draft.persist_noclobber(place.path())
        };
        kept.map(drop).map_err(|it| self.error(it.error))
    }

    /// The entries as JSON, level by level.
    fn list(&self, depth: u32) -> Result<String> {
        let (mut found, mut pending) = (String::new(), VecDeque::from([(self.path.clone(), 1)]));
        while let Some((folder, level)) = pending.pop_front() {
            let entries = match self.files.entries(&folder, MOST_ENTRIES) {
                // A guest may have closed it, or have removed it meanwhile.
                Err(error) if level > 1 && error.kind() != ErrorKind::InvalidFilename => continue,
                entries => entries.map_err(|it| self.error(it))?,
            };
            let is_cut = entries.len() == MOST_ENTRIES;
            for place in entries {
                let path = folder.join(&place.name);
                let Ok(entry) = describe(&place, &path) else { continue };
                found.extend([if found.is_empty() { "" } else { "," }, &entry.to_string()]);
                if is_cut || found.len() > MAX_LISTING {
                    return Kind::TooLarge.fail("there are too many entries; list less at once");
                } else if entry["type"] == "directory" && level < depth {
                    pending.push_back((path, level + 1));
                }
            }
        }
        Ok(format!("[{found}]"))
    }
}

fn describe(place: &Place, path: &Path) -> io::Result<Value> {
    let about = place.metadata()?;
    let kinds =
        [(about.is_dir(), "directory"), (about.is_file(), "file"), (about.is_symlink(), "symlink")];
    // A guest can set any time, and clients know only years of four digits.
    let time = |seconds: i64, nanoseconds| {
        DateTime::from_timestamp(seconds.clamp(0, 253_402_300_799), nanoseconds as u32)
    };
    // Under a server that is root, a guest's root can give a file away.
    let shown = |id, own| if id == own { USER.id } else { id };
    let mut entry = json!({
        "name": path.file_name().unwrap_or_default().to_string_lossy(),
        "type": kinds.iter().find(|it| it.0).map_or("unknown", |it| it.1),
        "path": path.to_string_lossy(),
        "size": about.len(),
        "mode": about.mode() & 0o777,
        "uid": shown(about.uid(), geteuid().as_raw()),
        "gid": shown(about.gid(), getegid().as_raw()),
        "atime": time(about.atime(), about.atime_nsec()),
        "mtime": time(about.mtime(), about.mtime_nsec()),
        "ctime": time(about.ctime(), about.ctime_nsec()),
    });
    if about.is_symlink() {
        entry["target"] = fs::read_link(place.path())?.to_string_lossy().into();
    }
    Ok(entry)
}
