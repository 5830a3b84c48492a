//! Changes that would act on the host later, without anybody choosing to run them.
//!
//! It is a list of well-known places and no more. Any source file runs once it is built.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use crate::changes::entry::{Content, Entry};
use crate::changes::manifest::Manifest;
use crate::changes::name::Name;

/// Parts of a path in lower case, at any depth. One that ends in a slash stands for all below it.
const PLACES: [(&str, &[&str]); 7] = [
    (
        "a git hook, which would run later on the host",
        &["/.githooks/", "/.husky/", "/.pre-commit-config.yaml", "/lefthook.yml", "/.lefthook.yml"],
    ),
    (GIT_SETTINGS, &["/.git", "/.gitattributes", "/.gitmodules", "/.gitconfig", "/.hg/hgrc"]),
    (
        "settings of a shell, which would run later on the host",
        &[
            "/.envrc",
            "/.bashrc",
            "/.bash_profile",
            "/.profile",
            "/.zshrc",
            "/.zshenv",
            "/.gdbinit",
            "/mise.toml",
            "/.mise.toml",
            "/.ssh/",
        ],
    ),
    (
        "settings of an editor, which can run programs later on the host",
        &[
            "/.vscode/",
            "/.idea/",
            "/.zed/",
            "/.devcontainer/",
            "/.dir-locals.el",
            "/.exrc",
            "/.nvim.lua",
        ],
    ),
    (
        "settings of a coding agent, which can run programs later on the host",
        &["/.mcp.json", "/.claude/", "/.cursor/", "/.codex/", "/.gemini/"],
    ),
    (
        "settings of a build tool or an interpreter, which can run programs later on the host",
        &[
            "/.cargo/config",
            "/.cargo/config.toml",
            "/.npmrc",
            "/.yarnrc",
            "/.yarnrc.yml",
            "/sitecustomize.py",
            "/usercustomize.py",
        ],
    ),
    (
        "settings of CI, which would run later with its secrets",
        &["/.github/workflows/", "/.github/actions/", "/.gitlab-ci.yml", "/.circleci/"],
    ),
];
const GIT_SETTINGS: &str = "settings of git, which can run programs later on the host";

pub fn warning(manifest: &Manifest, path: &Name, entry: &Entry) -> Option<&'static str> {
    let new = entry.new.as_ref().filter(|new| !new.is_folder())?;
    let short = manifest.short(path);
    let leads_out = |target| !manifest.is_system(path) && leaves(short, target);
    by_place(&format!("/{}", String::from_utf8_lossy(short).to_lowercase())).or(
        match &new.content {
            _ if !new.can_be_applied() => {
                Some("a device or socket, which ravelin apply does not make")
            }
            _ if new.permissions() != new.safe_permissions() => {
                Some("set-uid or set-gid, which ravelin apply drops")
            }
            Content::Target(target) if leads_out(target) => {
                Some("a symlink that leads out of the working folder")
            }
            _ => None,
        },
    )
}

/// A symlink in the place of one of the folders is as good as what would be in it.
fn by_place(path: &str) -> Option<&'static str> {
    let is_at = |place: &&str| match place.strip_suffix('/') {
        Some(folder) => path.contains(place) || path.ends_with(folder),
        None => path.ends_with(place),
    };
    let listed = || PLACES.iter().find(|(_, places)| places.iter().any(is_at)).map(|(why, _)| *why);
    let is_python = path.ends_with(".pth") && path.contains("-packages/");
    in_git_folder(path).or_else(listed).or(is_python.then_some(PLACES[5].0))
}

/// That of a submodule, a worktree or a bare repository too.
fn in_git_folder(path: &str) -> Option<&'static str> {
    let parts: Vec<_> = path.split_once(".git/")?.1.split('/').collect();
    match parts[..] {
        ["refs" | "logs" | "objects", ..] => None,
        _ if parts.contains(&"hooks") && !path.ends_with(".sample") => Some(PLACES[0].0),
        [.., "config" | "config.worktree" | "commondir" | "attributes" | "git-rebase-todo"] => {
            Some(GIT_SETTINGS)
        }
        _ => None,
    }
}

/// Whether a symlink at this relative path may lead above where the path starts. A `..` after a name
/// counts, since that name may be a symlink too.
fn leaves(path: &[u8], target: &[u8]) -> bool {
    let depth = path.iter().filter(|&&byte| byte == b'/').count();
    let steps = Path::new(OsStr::from_bytes(target)).components();
    let steps: Vec<_> = steps.filter(|step| *step != Component::CurDir).collect();
    let up = steps.iter().take_while(|step| **step == Component::ParentDir).count();
    up > depth || steps[up..].iter().any(|step| !matches!(step, Component::Normal(_)))
}

#[test]
fn what_runs_by_itself_is_known_at_any_depth() {
    let runs = [
        "/.git/hooks/pre-commit",
        "/.git/hooks",
        "/.git/config",
        "/vendor/x/.git",
        "/.git/modules/a/hooks/post-checkout",
        "/.git/modules/a/config",
        "/.vscode",
        "/a/.envrc",
        "/venv/lib/python3/site-packages/x.pth",
    ];
    runs.iter().for_each(|path| assert!(by_place(path).is_some(), "{path}"));
    let rests = ["/.git/index", "/.git/refs/heads/config", "/src/hooks/config", "/model.pth"];
    rests.iter().for_each(|path| assert!(by_place(path).is_none(), "{path}"));

    assert!(leaves(b"a", b"/etc") && leaves(b"a/b", b"../..") && leaves(b"a/b", b"c/../d"));
    assert!(!leaves(b"a/b", b"./../c") && !leaves(b"a", b"b/c"));
}
