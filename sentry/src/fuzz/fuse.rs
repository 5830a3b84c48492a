//! FUSE: any replies of a server, to a client that does one of everything.

use std::sync::Arc;
use std::thread;

use ravelin_abi::fs::{AtFlags, FdFlags, Mode, MountFlags, OpenFlags, RenameFlags, TransferFlags};
use ravelin_abi::fuse::*;
use ravelin_abi::mount::UnmountFlags;
use ravelin_abi::{Errno, Result, raw};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::target::Target;
use super::task;
use crate::CurrentTask;
use crate::fs::fuse::Device;
use crate::vfs::mount::{self, Configuration};
use crate::vfs::{self, Anonymous, File, Path};

/// The input is a list of replies. Each is an opcode, an errno and a length, of one byte each, and
/// then its body. A request gets the first unused reply with its opcode, or else `ENOSYS`. A body
/// with opcode zero is written as it is before the first reply to an `OPEN`.
pub const FUSE: Target = Target { seeds, run };

struct Reply<'a> {
    opcode: u32,
    errno: i32,
    body: &'a [u8],
}

fn run(mut input: &[u8]) {
    let mut replies = Vec::new();
    while let [opcode, errno, len, rest @ ..] = input {
        let body;
        (body, input) = rest.split_at(rest.len().min(usize::from(*len)));
        replies.push(Reply { opcode: (*opcode).into(), errno: (*errno).into(), body });
    }
    let (task, here) = (task(), Path::new(b"/fuse"));
    let _ = vfs::make_directory(task, here, Mode::new(0o755));
    let device =
        File::anonymous(task, Anonymous::Other("fuse"), OpenFlags::RDWR, Device::open(task));
    let fd = task.files().install(task, device.clone(), FdFlags::empty()).unwrap();
    let mut configuration = Configuration::new(b"fuse").unwrap();
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", fd.0);
    configuration.parse(task, options.as_bytes()).unwrap();
    let place = vfs::resolve(task, here, AtFlags::empty()).unwrap();
    configuration.mount(task, &place, MountFlags::empty()).unwrap();
    task.files().close(task, fd).unwrap();

    let kernel = task.kernel().clone();
    thread::scope(|scope| {
        scope.spawn(move || serve(&kernel.kernel_task(), &device, replies));
        for name in ["file", "link", "folder", "folder/new"] {
            let _ = visit(task, Path::new(format!("/fuse/{name}").as_bytes()));
        }
        let _ = vfs::make_directory(task, Path::new(b"/fuse/made"), Mode::new(0o755));
        let (old, new) = (Path::new(b"/fuse/file"), Path::new(b"/fuse/folder/new"));
        let _ = vfs::rename(task, old, new, RenameFlags::empty());
        let _ = vfs::unlink(task, new);
        let root = vfs::resolve_mount(task, here, false).unwrap();
        mount::unmount(task, root, UnmountFlags::FORCE | UnmountFlags::DETACH).unwrap();
    });
}

/// A symlink may lead anywhere in the task's tree, so none is followed.
fn visit(task: &CurrentTask, path: Path) -> Result<()> {
    let open = |flags| {
        let flags = flags | OpenFlags::NONBLOCK | OpenFlags::NOFOLLOW;
        vfs::open(task, path, flags, Mode::new(0o644))
    };
    let file = open(OpenFlags::RDWR | OpenFlags::CREAT).or_else(|_| open(OpenFlags::RDONLY));
    if let Ok(file) = file {
        let _ = file.read_directory(task, |entry, _| {
            assert!(!entry.name.is_empty() && !entry.name.contains(&b'/'));
            true
        });
        assert!(file.read_chunk(task, Some(0), &mut [0; 100], false).unwrap_or(0) <= 100);
        assert!(file.write_chunk(task, Some(0), b"four", TransferFlags::empty()).unwrap_or(0) <= 4);
        let _ = file.ops().prepare_mapping(task, &file, true);
        let _ = file.truncate(task, 1);
    }
    let place = vfs::resolve(task, path, AtFlags::SYMLINK_NOFOLLOW)?;
    let _ = place.attributes(task).map(|it| place.stat(&it));
    let _ = place.link_text(task);
    let _ = place.stat_fs(task);
    let _ = place.xattr_names(task);
    place.xattr(task, b"user.a").map(drop)
}

fn serve(task: &CurrentTask, device: &Arc<File>, mut replies: Vec<Reply>) {
    let mut buffer = vec![0; 256 << 10];
    while device.read_chunk(task, None, &mut buffer, true).is_ok() {
        let (InHeader { opcode, unique, .. }, _) = InHeader::read_from_prefix(&buffer).unwrap();
        let send = |errno: i32, body: &[u8]| {
            let len = (size_of::<OutHeader>() + body.len()) as u32;
            let bytes = [OutHeader { len, error: -errno, unique }.as_bytes(), body].concat();
            device.write_chunk(task, None, &bytes, TransferFlags::empty())
        };
        for raw in replies.extract_if(.., |it| it.opcode == 0 && opcode == opcode::OPEN) {
            let _ = device.write_chunk(task, None, raw.body, TransferFlags::empty());
        }
        let reply = replies.iter().position(|it| it.opcode == opcode).map(|at| replies.remove(at));
        if reply.is_none_or(|it| send(it.errno, it.body).is_err()) {
            let _ = send(Errno::ENOSYS.raw(), &[]);
        }
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let reply = |opcode: u32, body: &[u8]| [&[opcode as u8, 0, body.len() as u8], body].concat();
    let attr =
        |number, kind: u32| Attr { number, size: 9, mode: kind | 0o755, ..Attr::new_zeroed() };
    let entry = |node, kind| {
        let (attr, rest) = (attr(node, kind), EntryOut::new_zeroed());
        EntryOut { node, attr, entry_seconds: 99, attr_seconds: 99, ..rest }
    };
    let root = AttrOut { seconds: 99, attr: attr(ROOT_ID, raw::S_IFDIR), ..AttrOut::new_zeroed() };
    let file = AttrOut { attr: attr(2, raw::S_IFREG), ..root };
    let listed =
        [Dirent { number: 2, next: 1, name_len: 4, kind: 8 }.as_bytes(), b"file\0\0\0\0"].concat();
    let opened = OpenOut { handle: 1, flags: 0, padding: 0 };
    let notice = OutHeader { len: 40, error: notice::INVALIDATE_INODE, unique: 0 };
    let session = |features: Features| {
        let features = features.bits();
        let terms = InitOut { major: MAJOR, minor: MINOR, features, ..InitOut::new_zeroed() };
        [
            reply(opcode::INIT, terms.as_bytes()),
            reply(opcode::GETATTR, root.as_bytes()),
            reply(opcode::LOOKUP, entry(2, raw::S_IFREG).as_bytes()),
            reply(opcode::OPEN, opened.as_bytes()),
            reply(opcode::READ, b"some text"),
            reply(opcode::READ, b"some text"),
            reply(0, &[notice.as_bytes(), [2_u64, 0, 0].as_bytes()].concat()),
            reply(opcode::WRITE, [4_u32, 0].as_bytes()),
            reply(opcode::SETATTR, file.as_bytes()),
            reply(opcode::STATFS, &[1; 80]),
            reply(opcode::LISTXATTR, b"user.a\0"),
            reply(opcode::GETXATTR, b"value"),
            reply(opcode::LOOKUP, entry(3, raw::S_IFLNK).as_bytes()),
            reply(opcode::READLINK, b"file"),
            reply(opcode::LOOKUP, entry(4, raw::S_IFDIR).as_bytes()),
            reply(opcode::OPENDIR, opened.as_bytes()),
            reply(opcode::READDIR, &listed),
            reply(opcode::READDIR, &[]),
            reply(opcode::READDIRPLUS, &[entry(2, raw::S_IFREG).as_bytes(), &listed].concat()),
            reply(opcode::READDIRPLUS, &[]),
            reply(opcode::LOOKUP, EntryOut::new_zeroed().as_bytes()),
            reply(opcode::CREATE, &[entry(5, raw::S_IFREG).as_bytes(), opened.as_bytes()].concat()),
            reply(opcode::LOOKUP, EntryOut::new_zeroed().as_bytes()),
            reply(opcode::MKDIR, entry(6, raw::S_IFDIR).as_bytes()),
            reply(opcode::RENAME, &[]),
            reply(opcode::UNLINK, &[]),
        ]
        .concat()
    };
    vec![session(Features::empty()), session(Features::all())]
}
