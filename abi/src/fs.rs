//! Files: flags, types and the structs of the file syscalls.

use std::fmt;

use crate::time::Timespec;
use crate::{Errno, Gid, GuestAddr, Pid, Result, Uid, raw};

/// The longest name in a directory.
pub const NAME_MAX: usize = raw::NAME_MAX as usize;
/// The most bytes that one call reads or writes.
pub const MAX_TRANSFER: usize = 0x7fff_f000;
/// The largest offset in a file.
pub const MAX_OFFSET: u64 = i64::MAX as u64;

flags! {
    /// The flags of `open`. Read-only is the absence of `WRONLY` and `RDWR`.
    OpenFlags {
        WRONLY = raw::O_WRONLY,
        RDWR = raw::O_RDWR,
        CREAT = raw::O_CREAT,
        EXCL = raw::O_EXCL,
        NOCTTY = raw::O_NOCTTY,
        TRUNC = raw::O_TRUNC,
        APPEND = raw::O_APPEND,
        NONBLOCK = raw::O_NONBLOCK,
        DSYNC = raw::O_DSYNC,
        ASYNC = raw::FASYNC,
        DIRECT = raw::O_DIRECT,
        LARGEFILE = raw::O_LARGEFILE,
        DIRECTORY = raw::O_DIRECTORY,
        NOFOLLOW = raw::O_NOFOLLOW,
        NOATIME = raw::O_NOATIME,
        CLOEXEC = raw::O_CLOEXEC,
        SYNC = raw::__O_SYNC,
        PATH = raw::O_PATH,
        TMPFILE = raw::__O_TMPFILE,
    }

    /// Flags of a descriptor, as opposed to the open file behind it.
    FdFlags {
        CLOEXEC = raw::FD_CLOEXEC,
    }

    /// Flags of the `*at` calls. Each call takes only some, and `EACCESS` is `REMOVEDIR`.
    AtFlags {
        SYMLINK_NOFOLLOW = raw::AT_SYMLINK_NOFOLLOW,
        REMOVEDIR = raw::AT_REMOVEDIR,
        EACCESS = raw::AT_EACCESS,
        SYMLINK_FOLLOW = raw::AT_SYMLINK_FOLLOW,
        NO_AUTOMOUNT = raw::AT_NO_AUTOMOUNT,
        EMPTY_PATH = raw::AT_EMPTY_PATH,
        RECURSIVE = raw::AT_RECURSIVE,
        FORCE_SYNC = raw::AT_STATX_FORCE_SYNC,
        DONT_SYNC = raw::AT_STATX_DONT_SYNC,
    }

    /// The limits that `openat2` puts on a path walk.
    ResolveFlags {
        NO_XDEV = raw::RESOLVE_NO_XDEV,
        NO_MAGICLINKS = raw::RESOLVE_NO_MAGICLINKS,
        NO_SYMLINKS = raw::RESOLVE_NO_SYMLINKS,
        BENEATH = raw::RESOLVE_BENEATH,
        IN_ROOT = raw::RESOLVE_IN_ROOT,
        CACHED = raw::RESOLVE_CACHED,
    }

    /// The bits of a file's mode other than its type.
    Mode {
        SET_UID = raw::S_ISUID,
        SET_GID = raw::S_ISGID,
        STICKY = raw::S_ISVTX,
        USER_READ = raw::S_IRUSR,
        USER_WRITE = raw::S_IWUSR,
        USER_EXEC = raw::S_IXUSR,
        GROUP_READ = raw::S_IRGRP,
        GROUP_WRITE = raw::S_IWGRP,
        GROUP_EXEC = raw::S_IXGRP,
        OTHER_READ = raw::S_IROTH,
        OTHER_WRITE = raw::S_IWOTH,
        OTHER_EXEC = raw::S_IXOTH,
    }

    /// What a task wants to do with a file.
    Access {
        READ = raw::R_OK,
        WRITE = raw::W_OK,
        EXEC = raw::X_OK,
    }

    /// The flags of `mount`. Some apply to the mount, and some to its file system.
    MountFlags {
        RDONLY = raw::MS_RDONLY,
        NOSUID = raw::MS_NOSUID,
        NODEV = raw::MS_NODEV,
        NOEXEC = raw::MS_NOEXEC,
        SYNCHRONOUS = raw::MS_SYNCHRONOUS,
        REMOUNT = raw::MS_REMOUNT,
        MANDLOCK = raw::MS_MANDLOCK,
        DIRSYNC = raw::MS_DIRSYNC,
        NOSYMFOLLOW = raw::MS_NOSYMFOLLOW,
        NOATIME = raw::MS_NOATIME,
        NODIRATIME = raw::MS_NODIRATIME,
        BIND = raw::MS_BIND,
        MOVE = raw::MS_MOVE,
        REC = raw::MS_REC,
        SILENT = raw::MS_SILENT,
        UNBINDABLE = raw::MS_UNBINDABLE,
        PRIVATE = raw::MS_PRIVATE,
        SLAVE = raw::MS_SLAVE,
        SHARED = raw::MS_SHARED,
        RELATIME = raw::MS_RELATIME,
        STRICTATIME = raw::MS_STRICTATIME,
        LAZYTIME = raw::MS_LAZYTIME,
    }

    RenameFlags {
        NOREPLACE = raw::RENAME_NOREPLACE,
        EXCHANGE = raw::RENAME_EXCHANGE,
        WHITEOUT = raw::RENAME_WHITEOUT,
    }

    /// The flags of `preadv2` and `pwritev2`.
    TransferFlags {
        HIPRI = raw::RWF_HIPRI,
        DSYNC = raw::RWF_DSYNC,
        SYNC = raw::RWF_SYNC,
        NOWAIT = raw::RWF_NOWAIT,
        APPEND = raw::RWF_APPEND,
        NOAPPEND = 0x20,
        NOSIGNAL = 0x100,
    }

    /// The mode of `fallocate`.
    AllocateFlags {
        KEEP_SIZE = raw::FALLOC_FL_KEEP_SIZE,
        PUNCH_HOLE = raw::FALLOC_FL_PUNCH_HOLE,
        COLLAPSE_RANGE = raw::FALLOC_FL_COLLAPSE_RANGE,
        ZERO_RANGE = raw::FALLOC_FL_ZERO_RANGE,
        INSERT_RANGE = raw::FALLOC_FL_INSERT_RANGE,
        UNSHARE_RANGE = raw::FALLOC_FL_UNSHARE_RANGE,
    }

    MemfdFlags {
        CLOEXEC = raw::MFD_CLOEXEC,
        ALLOW_SEALING = raw::MFD_ALLOW_SEALING,
        HUGETLB = raw::MFD_HUGETLB,
        NOEXEC_SEAL = raw::MFD_NOEXEC_SEAL,
        EXEC = raw::MFD_EXEC,
        HUGE_SIZE = raw::MFD_HUGE_MASK << raw::MFD_HUGE_SHIFT,
    }

    /// The seals of a `memfd`: memfd_create(2).
    Seals {
        SEAL = raw::F_SEAL_SEAL,
        SHRINK = raw::F_SEAL_SHRINK,
        GROW = raw::F_SEAL_GROW,
        WRITE = raw::F_SEAL_WRITE,
        FUTURE_WRITE = raw::F_SEAL_FUTURE_WRITE,
        EXEC = raw::F_SEAL_EXEC,
    }

    /// The `chattr` flags that tmpfs supports.
    InodeFlags {
        IMMUTABLE = raw::FS_IMMUTABLE_FL,
        APPEND = raw::FS_APPEND_FL,
        NODUMP = raw::FS_NODUMP_FL,
        NOATIME = raw::FS_NOATIME_FL,
    }

    XattrFlags {
        CREATE = raw::XATTR_CREATE,
        REPLACE = raw::XATTR_REPLACE,
    }

    /// Events, and the options of a watch.
    InotifyMask {
        ACCESS = raw::IN_ACCESS,
        MODIFY = raw::IN_MODIFY,
        ATTRIB = raw::IN_ATTRIB,
        CLOSE_WRITE = raw::IN_CLOSE_WRITE,
        CLOSE_NOWRITE = raw::IN_CLOSE_NOWRITE,
        OPEN = raw::IN_OPEN,
        MOVED_FROM = raw::IN_MOVED_FROM,
        MOVED_TO = raw::IN_MOVED_TO,
        CREATE = raw::IN_CREATE,
        DELETE = raw::IN_DELETE,
        DELETE_SELF = raw::IN_DELETE_SELF,
        MOVE_SELF = raw::IN_MOVE_SELF,
        UNMOUNT = raw::IN_UNMOUNT,
        Q_OVERFLOW = raw::IN_Q_OVERFLOW,
        IGNORED = raw::IN_IGNORED,
        ONLYDIR = raw::IN_ONLYDIR,
        DONT_FOLLOW = raw::IN_DONT_FOLLOW,
        EXCL_UNLINK = raw::IN_EXCL_UNLINK,
        MASK_CREATE = raw::IN_MASK_CREATE,
        MASK_ADD = raw::IN_MASK_ADD,
        ISDIR = raw::IN_ISDIR,
        ONESHOT = raw::IN_ONESHOT,
        ALL_EVENTS = raw::IN_ALL_EVENTS,
    }

    CloseRangeFlags {
        UNSHARE = 1 << 1,
        CLOEXEC = 1 << 2,
    }
}

impl OpenFlags {
    pub const RDONLY: Self = Self::empty();
    pub const ACCESS_MODE: Self = Self::WRONLY.union(Self::RDWR);

    pub fn can_read(self) -> bool {
        !self.intersects(Self::WRONLY | Self::PATH)
    }

    /// Both access bits together mean neither reading nor writing, only `ioctl`.
    pub fn can_write(self) -> bool {
        self.contains(Self::WRONLY) != self.contains(Self::RDWR)
    }

    /// The permissions that opening a file this way takes.
    pub fn access(self) -> Access {
        let mut access = Access::empty();
        access.set(Access::READ, self & Self::ACCESS_MODE != Self::WRONLY);
        access.set(Access::WRITE, self.intersects(Self::ACCESS_MODE | Self::TRUNC));
        access
    }

    pub fn fd_flags(self) -> FdFlags {
        FdFlags::close_on_exec(self.contains(Self::CLOEXEC))
    }
}

impl FdFlags {
    pub fn close_on_exec(close: bool) -> Self {
        if close { Self::CLOEXEC } else { Self::empty() }
    }
}

impl Mode {
    pub const ANY_EXEC: Self = Self::new(0o111);

    /// The permission bits of `mode`.
    pub const fn new(mode: u32) -> Self {
        Self::from_bits_truncate(mode)
    }
}

impl InodeFlags {
    pub const PROTECTIONS: Self = Self::IMMUTABLE.union(Self::APPEND);

    /// Each flag, with its `FS_XFLAG_*` bit.
    const EXTENDED: [(Self, u32); 4] = [
        (Self::IMMUTABLE, raw::FS_XFLAG_IMMUTABLE),
        (Self::APPEND, raw::FS_XFLAG_APPEND),
        (Self::NODUMP, raw::FS_XFLAG_NODUMP),
        (Self::NOATIME, raw::FS_XFLAG_NOATIME),
    ];

    /// As `FS_XFLAG_*` bits.
    pub fn extended(self) -> u32 {
        Self::EXTENDED.iter().filter(|(flag, _)| self.contains(*flag)).map(|(_, bit)| bit).sum()
    }

    /// Converts `FS_XFLAG_*` bits. Returns `None` if any bit is unknown.
    pub fn from_extended(bits: u32) -> Option<Self> {
        let present = Self::EXTENDED.into_iter().filter(|(_, bit)| bits & bit != 0);
        Some(present.map(|(flag, _)| flag).collect::<Self>()).filter(|it| it.extended() == bits)
    }
}

impl TransferFlags {
    pub fn checked(self) -> Result<Self> {
        match self {
            _ if !Self::all().contains(self) => Err(Errno::EOPNOTSUPP),
            _ if self.contains(Self::APPEND | Self::NOAPPEND) => Err(Errno::EINVAL),
            _ => Ok(self),
        }
    }
}

impl Seals {
    pub const ANY_WRITE: Self = Self::WRITE.union(Self::FUTURE_WRITE);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum FileType {
    /// The type of an eventfd, an epoll instance or another anonymous inode.
    Anonymous = 0,
    Fifo = raw::S_IFIFO,
    CharDevice = raw::S_IFCHR,
    Directory = raw::S_IFDIR,
    BlockDevice = raw::S_IFBLK,
    Regular = raw::S_IFREG,
    Symlink = raw::S_IFLNK,
    Socket = raw::S_IFSOCK,
}

impl FileType {
    pub fn from_mode(mode: u32) -> Option<Self> {
        use FileType::*;
        [Regular, Directory, Symlink, Fifo, CharDevice, BlockDevice, Socket, Anonymous]
            .into_iter()
            .find(|&kind| kind as u32 == mode & raw::S_IFMT)
    }

    /// The `d_type` of a directory entry.
    pub const fn dirent_type(self) -> u8 {
        (self as u32 >> 12) as u8
    }

    pub const fn is_device(self) -> bool {
        matches!(self, Self::CharDevice | Self::BlockDevice)
    }
}

/// Names a device, or a file system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    pub major: u32,
    pub minor: u32,
}

impl DeviceId {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// From a `dev_t`, of which Linux uses 32 bits.
    pub const fn decode(raw: u32) -> Self {
        Self { major: (raw >> 8) & 0xfff, minor: (raw & 0xff) | ((raw >> 12) & 0xf_ff00) }
    }

    pub const fn encode(self) -> u64 {
        ((self.minor & 0xff) | (self.major << 8) | ((self.minor & !0xff) << 12)) as u64
    }
}

/// As in `/proc/pid/maps`.
impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}:{:02x}", self.major, self.minor)
    }
}

/// Where `lseek` counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whence {
    Start,
    Current,
    End,
    Data,
    Hole,
}

impl Whence {
    pub fn from_raw(whence: u32) -> Option<Self> {
        use Whence::*;
        [Start, Current, End, Data, Hole].get(whence as usize).copied()
    }
}

layouts! {
    #[derive(Default)]
    pub struct IoVec {
        pub base: GuestAddr,
        pub len: u64,
    }

    /// `struct stat` as x86-64 lays it out.
    #[derive(Default)]
    pub struct Stat {
        pub dev: u64,
        pub ino: u64,
        pub nlink: u64,
        pub mode: u32,
        pub uid: Uid,
        pub gid: Gid,
        pub padding: u32,
        pub rdev: u64,
        pub size: u64,
        pub blksize: u64,
        pub blocks: u64,
        pub atime: Timespec,
        pub mtime: Timespec,
        pub ctime: Timespec,
        pub unused: [u64; 3],
    }

    /// A `statx_timestamp` has the bytes of a normalised [`Timespec`].
    #[derive(Default)]
    pub struct Statx {
        pub mask: u32,
        pub blksize: u32,
        pub attributes: u64,
        pub nlink: u32,
        pub uid: Uid,
        pub gid: Gid,
        pub mode: u32,
        pub ino: u64,
        pub size: u64,
        pub blocks: u64,
        pub attributes_mask: u64,
        pub atime: Timespec,
        pub btime: Timespec,
        pub ctime: Timespec,
        pub mtime: Timespec,
        pub rdev: [u32; 2],
        pub dev: [u32; 2],
        pub mount_id: u64,
        pub spare: [u64; 13],
    }

    #[derive(Default)]
    pub struct StatFs {
        pub magic: u64,
        pub block_size: u64,
        pub blocks: u64,
        pub free_blocks: u64,
        pub available_blocks: u64,
        pub files: u64,
        pub free_files: u64,
        pub id: u64,
        pub name_max: u64,
        pub fragment_size: u64,
        pub flags: u64,
        pub spare: [u64; 4],
    }

    /// An entry of an access control list, as it is in an extended attribute.
    pub struct AclEntry {
        pub tag: u16,
        pub rights: u16,
        pub id: u32,
    }

    /// `struct xattr_args`: how `setxattrat` and `getxattrat` are passed the value.
    pub struct XattrArgs {
        pub value: GuestAddr,
        pub size: u32,
        pub flags: u32,
    }

    /// The argument of `file_getattr` and `file_setattr`.
    #[derive(Default)]
    pub struct FileAttr {
        pub flags: u64,
        pub extent_size: u32,
        pub extents: u32,
        pub project: u32,
        pub copied_extent_size: u32,
    }

    /// The argument of `openat2`.
    pub struct OpenHow {
        pub flags: u64,
        pub mode: u64,
        pub resolve: u64,
    }

    /// What comes before the name in an event that is read from an inotify instance.
    pub struct InotifyEvent {
        pub watch: i32,
        pub mask: u32,
        pub cookie: u32,
        pub len: u32,
    }

    /// Who gets a file's `SIGIO`, as `F_SETOWN_EX` takes it.
    #[derive(Default)]
    pub struct SignalOwner {
        pub kind: u32,
        pub id: Pid,
    }

    /// A record lock, as `fcntl` takes it.
    #[derive(Default)]
    pub struct Flock {
        pub kind: u16,
        pub whence: u16,
        pub padding: u32,
        pub start: i64,
        pub len: i64,
        pub pid: Pid,
        pub tail: u32,
    }
}

impl MemfdFlags {
    /// The size of huge page that these flags name, if they name one.
    pub fn page_size(self) -> Option<u64> {
        Some(self.bits() >> raw::MFD_HUGE_SHIFT).filter(|&log| log != 0).map(|log| 1 << log)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structs_have_the_sizes_that_linux_gives_them() {
        assert_eq!(size_of::<Stat>(), size_of::<raw::stat>());
        assert_eq!(size_of::<Statx>(), size_of::<raw::statx>());
        assert_eq!(size_of::<StatFs>(), size_of::<raw::statfs>());
        assert_eq!(size_of::<Flock>(), size_of::<raw::flock>());
    }

    #[test]
    fn large_minor_numbers_are_split_around_the_major() {
        let device = DeviceId::new(0x123, 0x45678);
        assert_eq!(device.encode(), 0x4561_2378);
        assert_eq!(DeviceId::decode(0x4561_2378), device);
    }
}
