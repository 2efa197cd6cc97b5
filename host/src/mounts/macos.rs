//! The mount table, from getfsstat(2).
#![allow(unsafe_code)]

use std::ffi::{OsString, c_char};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use super::{MountEntry, kind_of};

/// Every mount, oldest first.
pub fn mount_table() -> io::Result<Vec<MountEntry>> {
    let mut table = Vec::<libc::statfs>::with_capacity(32);
    loop {
        let room = (table.capacity() * size_of::<libc::statfs>()) as i32;
        // SAFETY: the call fills at most `room` bytes.
        let count = unsafe { libc::getfsstat(table.as_mut_ptr(), room, libc::MNT_NOWAIT) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        if count < table.capacity() {
            // SAFETY: it has filled that many entries.
            unsafe { table.set_len(count) };
            return Ok(table.iter().map(MountEntry::new).collect());
        }
        table.reserve(2 * count);
    }
}

impl MountEntry {
    fn new(raw: &libc::statfs) -> Self {
        let text = |field: &[c_char]| {
            OsString::from_vec(field.iter().map(|&c| c as u8).take_while(|&c| c != 0).collect())
        };
        let (kind, source) = (text(&raw.f_fstypename), text(&raw.f_mntfromname));
        // SAFETY: `fsid_t` is two 32-bit numbers, which libc keeps private.
        let device = unsafe { std::mem::transmute::<libc::fsid_t, [u32; 2]>(raw.f_fsid) }.into();
        let kind = kind_of(kind, &source);
        let options = format!("user_id={}", raw.f_owner).into_bytes();
        Self { device, mountpoint: text(&raw.f_mntonname).into(), kind, source, options }
    }

    /// The mount that shows at the canonical path `mountpoint`, if one is rooted there.
    pub fn at(mountpoint: &Path) -> io::Result<Option<Self>> {
        Ok(mount_table()?.into_iter().rfind(|entry| entry.mountpoint == mountpoint))
    }

    /// The id of the mount that the canonical `path` lies under.
    pub fn device_of(path: &Path) -> io::Result<(u32, u32)> {
        let above = mount_table()?.into_iter().filter(|entry| path.starts_with(&entry.mountpoint));
        let nearest = above.max_by_key(|entry| entry.mountpoint.as_os_str().len());
        Ok(nearest.ok_or(io::ErrorKind::NotFound)?.device)
    }
}
