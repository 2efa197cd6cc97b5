//! What `stat` says of a file, in the same form on every platform.

const TYPE_BITS: u32 = 0o170_000;

/// The type of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A named pipe.
    Fifo,
    /// A Unix socket.
    Socket,
    /// A character device.
    CharDevice,
    /// A block device.
    BlockDevice,
}

impl FileKind {
    /// Each of them.
    pub const ALL: [Self; 7] = [
        Self::File,
        Self::Directory,
        Self::Symlink,
        Self::Fifo,
        Self::Socket,
        Self::CharDevice,
        Self::BlockDevice,
    ];

    /// The type that the bits of an `st_mode` name, if they name one.
    pub fn from_mode(mode: u32) -> Option<Self> {
        let mut kinds = Self::ALL.into_iter();
        kinds.find(|kind| kind.mode_bits() == mode & TYPE_BITS)
    }

    /// This type's bits in an `st_mode`.
    pub const fn mode_bits(self) -> u32 {
        match self {
            Self::Fifo => 0o010_000,
            Self::CharDevice => 0o020_000,
            Self::Directory => 0o040_000,
            Self::BlockDevice => 0o060_000,
            Self::File => 0o100_000,
            Self::Symlink => 0o120_000,
            Self::Socket => 0o140_000,
        }
    }
}

/// A device number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Device {
    /// The driver.
    pub major: u32,
    /// The device among that driver's.
    pub minor: u32,
}

impl Device {
    /// From Linux's 32-bit form: 12 bits of the major number between the low and high bits of the minor.
    pub fn from_packed(packed: u32) -> Self {
        Self { major: packed >> 8 & 0xfff, minor: packed & 0xff | packed >> 12 & !0xff }
    }

    /// In Linux's 32-bit form, which FUSE and EROFS use.
    pub fn packed(self) -> u32 {
        self.minor & 0xff | (self.major & 0xfff) << 8 | (self.minor & !0xff) << 12
    }
}

/// A point in time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    /// Seconds since 1970, negative before.
    pub seconds: i64,
    /// Nanoseconds after those seconds.
    pub nanoseconds: u32,
}

impl Timestamp {
    /// The present.
    pub fn now() -> Self {
        let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { seconds: since.as_secs() as i64, nanoseconds: since.subsec_nanos() }
    }
}

/// The attributes of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    /// The filesystem that holds the file.
    pub filesystem: Device,
    /// The inode number on that filesystem.
    pub ino: u64,
    /// The type.
    pub kind: FileKind,
    /// The permission bits, with setuid, setgid and sticky.
    pub permissions: u32,
    /// The number of hard links.
    pub nlink: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The device that a device file stands for.
    pub rdev: Device,
    /// The length in bytes.
    pub size: u64,
    /// The space taken, in units of 512 bytes.
    pub blocks: u64,
    /// The preferred size of a read or write.
    pub block_size: u32,
    /// The last read.
    pub atime: Timestamp,
    /// The last change of the contents.
    pub mtime: Timestamp,
    /// The last change of the contents or attributes.
    pub ctime: Timestamp,
}

impl Metadata {
    /// Whether this is a directory.
    pub fn is_dir(&self) -> bool {
        self.kind == FileKind::Directory
    }

    /// Whether this file has further names. Directories never do.
    pub fn is_hard_linked(&self) -> bool {
        !self.is_dir() && self.nlink > 1
    }
}
