//! The places that are recognized by name. docs/reference/held-back.md lists them for users.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use super::{Format, Place};

pub(super) const GIT_HOOK: Place = opaque("a git hook");
pub(super) const GIT_SETTINGS: Place = Place { what: "settings of git", format: Format::GitConfig };
pub(super) const GIT_COMMAND: Place = opaque("a program that git's settings name");

/// Path suffixes. Each matches a file, or a folder with everything in it.
pub(super) const KNOWN: &[(Place, &[&str])] = &[
    (
        GIT_HOOK,
        &[
            ".githooks",
            ".husky",
            ".lefthook",
            ".lefthook.yml",
            ".lefthook-local.yml",
            ".pre-commit-config.yaml",
            "lefthook.yml",
            "lefthook-local.yml",
        ],
    ),
    (GIT_SETTINGS, &["config.worktree", ".gitconfig", ".config/git/config"]),
    (Place { what: "the steps of a git rebase", format: Format::RebaseTodo }, &["git-rebase-todo"]),
    (opaque("settings of version control"), &[".hg/hgrc", ".hgrc", ".jj/repo/config.toml"]),
    (
        opaque("settings of a shell"),
        &[
            ".bash_aliases",
            ".bash_login",
            ".bash_logout",
            ".bash_profile",
            ".bashrc",
            ".bashrc.d",
            ".config/autostart",
            ".config/direnv",
            ".config/environment.d",
            ".config/fish",
            ".config/mise",
            ".config/systemd",
            ".cshrc",
            ".direnv",
            ".envrc",
            ".gdbinit",
            ".kshrc",
            ".lldbinit",
            ".mise.toml",
            ".oh-my-zsh",
            ".profile",
            ".ssh",
            ".tcshrc",
            ".tmux.conf",
            ".xinitrc",
            ".xprofile",
            ".zlogin",
            ".zlogout",
            ".zprofile",
            ".zshenv",
            ".zshrc",
            "mise.local.toml",
            "mise.toml",
        ],
    ),
    (
        opaque("settings of an editor"),
        &[
            "*.code-workspace",
            ".config/Code/User",
            ".config/nvim",
            ".config/zed",
            ".devcontainer",
            ".devcontainer.json",
            ".dir-locals.el",
            ".dir-locals-2.el",
            ".emacs",
            ".emacs.d",
            ".exrc",
            ".helix",
            ".idea",
            ".lazy.lua",
            ".nvim.lua",
            ".nvimrc",
            ".vim",
            ".vimrc",
            ".vscode",
            ".zed",
        ],
    ),
    (
        opaque("settings of a coding agent"),
        &[
            ".aider.conf.yml",
            ".amazonq",
            ".claude",
            ".claude.json",
            ".codex",
            ".config/opencode",
            ".continue",
            ".cursor",
            ".gemini",
            ".github/hooks",
            ".kiro",
            ".mcp.json",
            ".opencode",
            ".roo",
            ".windsurf",
            "opencode.json",
            "opencode.jsonc",
        ],
    ),
];

/// Folders inside places, in which agents check out projects. Their contents are not settings.
pub(super) const CHECKOUTS: [&str; 3] =
    [".claude/worktrees", ".codex/worktrees", ".cursor/worktrees"];

/// The names in githooks(5).
pub const HOOKS: [&str; 28] = [
    "applypatch-msg",
    "commit-msg",
    "fsmonitor-watchman",
    "p4-changelist",
    "p4-post-changelist",
    "p4-pre-submit",
    "p4-prepare-changelist",
    "post-applypatch",
    "post-checkout",
    "post-commit",
    "post-index-change",
    "post-merge",
    "post-receive",
    "post-rewrite",
    "post-update",
    "pre-applypatch",
    "pre-auto-gc",
    "pre-commit",
    "pre-merge-commit",
    "pre-push",
    "pre-rebase",
    "pre-receive",
    "prepare-commit-msg",
    "proc-receive",
    "push-to-checkout",
    "reference-transaction",
    "sendemail-validate",
    "update",
];

/// Each suffix in [`KNOWN`], with its place.
pub(super) fn all() -> impl Iterator<Item = (&'static Path, Place)> {
    KNOWN.iter().flat_map(|(place, ends)| ends.iter().map(|end| (Path::new(*end), *place)))
}

/// The few of [`all`] that `path` may end with. Every write to a host folder tries each of its
/// parent folders, so the suffixes are grouped by their last two bytes.
pub(super) fn ending_like(path: &Path) -> &'static [(&'static Path, Place)] {
    const GROUPS: usize = 256;
    fn group(path: &Path) -> usize {
        let last = path.as_os_str().as_bytes().last_chunk().copied().unwrap_or([0; 2]);
        let [first, second] = last.map(|byte| usize::from(byte.to_ascii_lowercase()));
        (first * 31 + second) % GROUPS
    }
    static BY_GROUP: LazyLock<Vec<Vec<(&Path, Place)>>> = LazyLock::new(|| {
        let mut groups = vec![Vec::new(); GROUPS];
        all().for_each(|known| groups[group(known.0)].push(known));
        groups
    });
    &BY_GROUP[group(path)]
}

const fn opaque(what: &'static str) -> Place {
    Place { what, format: Format::Opaque }
}

#[test]
fn every_suffix_is_in_the_group_of_the_paths_that_end_with_it() {
    for known in all() {
        let path = Path::new("/p").join(known.0.as_os_str().to_ascii_uppercase());
        assert!(ending_like(&path).contains(&known), "{path:?}");
    }
}
