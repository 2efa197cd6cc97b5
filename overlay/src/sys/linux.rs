//! The calls that only Linux has.
#![allow(unsafe_code)]

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use plyfs_host::{Handle, Object};
use plyfs_layer_index::Timestamp;
use rustix::fs;
use rustix::io::{Errno, Result};

/// Opens a directory that may only be searched.
pub(crate) const SEARCH: fs::OFlags = fs::OFlags::PATH;

/// Makes `to` share all the blocks of `from`.
pub(crate) fn reflink(from: &Handle, to: &Handle) -> Result<()> {
    fs::ioctl_ficlone(to, from)
}

pub(crate) fn copy_range(
    from: &Handle,
    mut from_offset: u64,
    to: &Handle,
    mut to_offset: u64,
    length: usize,
) -> Result<usize> {
    fs::copy_file_range(from, Some(&mut from_offset), to, Some(&mut to_offset), length)
}

pub(crate) fn allocate(file: &Handle, mode: u32, offset: u64, length: u64) -> Result<()> {
    fs::fallocate(file, fs::FallocateFlags::from_bits_retain(mode), offset, length)
}

/// Makes the data of `file` reach the disk no later than the changes of names that follow.
pub(crate) fn order_data(file: &Handle) -> Result<()> {
    // Their journals keep changes in order, so no commit has to be waited for.
    let journaled = [libc::EXT4_SUPER_MAGIC as u32, libc::XFS_SUPER_MAGIC as u32];
    if !journaled.contains(&(fs::fstatfs(file)?.f_type as u32)) {
        return file.sync(true);
    }
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    write_out(file, flags)
}

/// Starts to write `file` to the disk, so that one commit serves the syncs of many files.
pub(crate) fn start_writing(file: &Handle) -> Result<()> {
    write_out(file, libc::SYNC_FILE_RANGE_WRITE)
}

fn write_out(file: &Handle, flags: u32) -> Result<()> {
    // SAFETY: the call takes no pointer.
    match unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, flags) } {
        0 => Ok(()),
        _ => Err(last_error()),
    }
}

fn last_error() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Growing the descriptor table stalls for milliseconds once a process has threads, so do it now.
/// A `fork` shrinks the table again unless the returned descriptor, its last, stays open.
pub(crate) fn make_room_for_descriptors(any: &Handle, count: usize) -> Option<OwnedFd> {
    // Failing costs speed alone.
    rustix::io::fcntl_dupfd_cloexec(any, count.try_into().ok()?).ok()
}

/// Whether the kernel follows redirects under `redirect_dir=off`.
pub(crate) fn kernel_always_follows_redirects() -> bool {
    let parameter = std::fs::read("/sys/module/overlay/parameters/redirect_always_follow");
    parameter.is_ok_and(|value| value.starts_with(b"Y"))
}

/// Whether the process `pid` is in `group` or has `CAP_FSETID`, if that can be told.
pub(crate) fn may_keep_setgid(pid: u32, uid: u32, group: u32) -> Option<bool> {
    const CAP_FSETID: u64 = 1 << 4;
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::split_whitespace);
    // This `/proc` may be of another pid namespace than the request's.
    if field("Uid:")?.last()?.parse() != Ok(uid) {
        return None;
    }
    let capabilities = u64::from_str_radix(field("CapEff:")?.next()?, 16).ok()?;
    Some(capabilities & CAP_FSETID != 0 || field("Groups:")?.any(|gid| gid.parse() == Ok(group)))
}

/// Whether a signal is ending the thread `id`. The kernel marks that with a pending `SIGKILL`.
pub(crate) fn is_being_killed(id: u32) -> bool {
    let pending = || {
        let status = std::fs::read(format!("/proc/{id}/status")).ok()?;
        let mut lines = status.split(|&byte| byte == b'\n');
        let digits = lines.find_map(|line| line.strip_prefix(b"SigPnd:\t"))?;
        u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    pending().is_some_and(|signals| signals >> (libc::SIGKILL - 1) & 1 != 0)
}

/// Whether the thread `id` is gone, or only its exit status is left.
pub(crate) fn has_ended(id: u32) -> bool {
    let Some(pid) = rustix::process::Pid::from_raw(id as i32) else { return false };
    let is_zombie = |status: Vec<u8>| {
        status.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"State:\tZ"))
    };
    rustix::process::test_kill_process(pid) == Err(Errno::SRCH)
        || std::fs::read(format!("/proc/{id}/status")).is_ok_and(is_zombie)
}

/// The type and bytes of the handle by which the kernel's index knows a file.
pub(crate) fn file_handle(dir: &Handle, name: &OsStr) -> Result<(u8, Vec<u8>)> {
    #[repr(C)]
    struct FileHandle {
        length: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    let name = CString::new(name.as_bytes()).map_err(|_| Errno::INVAL)?;
    let mut handle = FileHandle { length: 128, kind: 0, bytes: [0; 128] };
    let mut mount_id = 0_i32;
    // SAFETY: the structure has the kernel's layout and says how much room it has.
    let status = unsafe {
        let dir = dir.as_fd().as_raw_fd();
        libc::syscall(
            libc::SYS_name_to_handle_at,
            dir,
            name.as_ptr(),
            &raw mut handle,
            &raw mut mount_id,
            0,
        )
    };
    if status < 0 {
        return Err(last_error());
    }
    Ok((handle.kind as u8, handle.bytes.iter().copied().take(handle.length as usize).collect()))
}

fn statx(object: Object<'_>, wanted: fs::StatxFlags) -> Result<fs::Statx> {
    let flags = fs::AtFlags::SYMLINK_NOFOLLOW | fs::AtFlags::NO_AUTOMOUNT;
    // A name may be our own mountpoint, and a server that asks itself waits for ever.
    let flags = flags | fs::AtFlags::STATX_DONT_SYNC;
    match object {
        Object::Open(file) => fs::statx(file, "", flags | fs::AtFlags::EMPTY_PATH, wanted),
        Object::At(dir, name) => fs::statx(dir, name, flags, wanted),
    }
}

/// When a file was created, if its filesystem says.
pub(crate) fn birth(object: Object<'_>) -> Result<Option<Timestamp>> {
    let found = statx(object, fs::StatxFlags::BTIME)?;
    let time = Timestamp { seconds: found.stx_btime.tv_sec, nanoseconds: found.stx_btime.tv_nsec };
    Ok((found.stx_mask & fs::StatxFlags::BTIME.bits() != 0 && time.seconds > 0).then_some(time))
}

/// Whether an entry is a mountpoint, immutable or append-only, so that nobody can remove it.
pub(crate) fn is_fixed(dir: &Handle, name: &OsStr) -> Result<bool> {
    use fs::StatxAttributes as Is;
    let found = statx(Object::At(dir, name), fs::StatxFlags::empty())?;
    Ok(found.stx_attributes.intersects(Is::MOUNT_ROOT | Is::IMMUTABLE | Is::APPEND))
}
