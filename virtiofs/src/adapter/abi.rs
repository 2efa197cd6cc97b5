//! The messages of a Linux guest, as `<linux/fuse.h>` lays them out, whatever the host is.
//!
//! Libraries give the host's own layouts, which on macOS are macFUSE's.
#![allow(unsafe_code)]

use vm_memory::ByteValued;

pub(crate) const MAJOR_VERSION: u32 = 7;

/// The opcodes that share a [`Kind`](plyfs_fusefs::protocol::Kind) with others.
pub(crate) const FORGET: u32 = 2;
pub(crate) const INTERRUPT: u32 = 36;
pub(crate) const RENAME2: u32 = 45;

/// The bits of [`SetattrIn::valid`].
pub(crate) mod set {
    pub(crate) const MODE: u32 = 1 << 0;
    pub(crate) const UID: u32 = 1 << 1;
    pub(crate) const GID: u32 = 1 << 2;
    pub(crate) const SIZE: u32 = 1 << 3;
    pub(crate) const ATIME: u32 = 1 << 4;
    pub(crate) const MTIME: u32 = 1 << 5;
    pub(crate) const HANDLE: u32 = 1 << 6;
    pub(crate) const ATIME_NOW: u32 = 1 << 7;
    pub(crate) const MTIME_NOW: u32 = 1 << 8;
    pub(crate) const CTIME: u32 = 1 << 10;
    pub(crate) const KILL_SUIDGID: u32 = 1 << 11;
}

macro_rules! messages {
    ($($name:ident { $($($field:ident)+: $type:ty),* })*) => {
        $(
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub(crate) struct $name { $($(pub(crate) $field: $type,)+)* }

            const _: () = assert!(size_of::<$name>() == 0 $($(+ size_of_field(|it: &$name| &it.$field))+)*);
            // SAFETY: it holds only integers, and the assertion shows that it has no padding.
            unsafe impl ByteValued for $name {}
        )*

        /// Another implementation of the same header is the judge.
        #[cfg(all(test, target_os = "linux"))]
        #[test]
        fn each_field_lies_where_linux_has_it() {
            use std::mem::offset_of;

            use fuse_backend_rs::abi::fuse_abi as linux;
            $(
                assert_eq!(size_of::<$name>(), size_of::<linux::$name>(), stringify!($name));
                $($(assert_eq!(
                    (offset_of!($name, $field), size_of::<$type>()),
                    (offset_of!(linux::$name, $field), size_of_field(|it: &linux::$name| &it.$field)),
                    stringify!($name.$field)
                );)+)*
            )*
        }
    };
}

const fn size_of_field<Message, Field>(_: fn(&Message) -> &Field) -> usize {
    size_of::<Field>()
}

messages! {
    InHeader { len opcode: u32, unique nodeid: u64, uid gid pid padding: u32 }
    InitIn { major minor max_readahead flags: u32 }
    BatchForgetIn { count dummy: u32 }
    ForgetOne { nodeid nlookup: u64 }
    MknodIn { mode rdev umask padding: u32 }
    MkdirIn { mode umask: u32 }
    CreateIn { flags mode umask fuse_flags: u32 }
    SetattrIn {
        valid padding: u32, fh size lock_owner atime mtime ctime: u64,
        atimensec mtimensec ctimensec mode unused4 uid gid unused5: u32
    }
    GetxattrIn { size padding: u32 }
    SetxattrIn { size flags: u32 }
    ReadIn { fh offset: u64, size read_flags: u32, lock_owner: u64, flags padding: u32 }
    WriteIn { fh offset: u64, size fuse_flags: u32, lock_owner: u64, flags padding: u32 }
    CopyFileRangeIn { fh_in offset_in nodeid_out fh_out offset_out len flags: u64 }
    FallocateIn { fh offset length: u64, mode padding: u32 }
    LseekIn { fh offset: u64, whence padding: u32 }
    FsyncIn { fh: u64, fsync_flags padding: u32 }

    OutHeader { len: u32, error: i32, unique: u64 }
    InitOut {
        major minor max_readahead flags: u32, max_background congestion_threshold: u16,
        max_write time_gran: u32, max_pages map_alignment: u16, flags2: u32, unused: [u32; 7]
    }
    Attr {
        ino size blocks atime mtime ctime: u64,
        atimensec mtimensec ctimensec mode nlink uid gid rdev blksize flags: u32
    }
    EntryOut {
        nodeid generation entry_valid attr_valid: u64, entry_valid_nsec attr_valid_nsec: u32, attr: Attr
    }
    AttrOut { attr_valid: u64, attr_valid_nsec dummy: u32, attr: Attr }
    Dirent { ino off: u64, namelen type_: u32 }
    OpenOut { fh: u64, open_flags passthrough: u32 }
    WriteOut { size padding: u32 }
    GetxattrOut { size padding: u32 }
    LseekOut { offset: u64 }
    Kstatfs {
        blocks bfree bavail files ffree: u64, bsize namelen frsize padding: u32, spare: [u32; 6]
    }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn the_numbers_are_linuxs() {
    use fuse_backend_rs::abi::fuse_abi::{FATTR_FH, KERNEL_VERSION, Opcode, SetattrValid as Valid};
    let opcodes = [Opcode::Forget, Opcode::Interrupt, Opcode::Rename2].map(|opcode| opcode as u32);
    assert_eq!((MAJOR_VERSION, [FORGET, INTERRUPT, RENAME2]), (KERNEL_VERSION, opcodes));
    assert_eq!(set::HANDLE, FATTR_FH);
    macro_rules! same {
        ($($bit:ident)*) => { $(assert_eq!(set::$bit, Valid::$bit.bits());)* };
    }
    same!(MODE UID GID SIZE ATIME MTIME ATIME_NOW MTIME_NOW CTIME KILL_SUIDGID);
}
