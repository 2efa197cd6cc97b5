//! Linux.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::OnceLock;

use fuser::{InitFlags, KernelConfig, MountOption};
use plyfs_overlay::{Config, Device, Metadata, NodeId, PORTABLE};
use rustix::mount::UnmountFlags;
use rustix::process::{Pid, getpriority_process};
use rustix::thread::{
    CapabilitySet, CpuSet, capabilities, gettid, sched_getaffinity, sched_setaffinity,
};

use super::{IS_NFS, IfBusy, nfs_options};

/// Of the capabilities that the handlers want, an older kernel may lack only these.
const OPTIONAL: InitFlags = InitFlags::FUSE_PARALLEL_DIROPS
    .union(InitFlags::FUSE_CACHE_SYMLINKS)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_ASYNC_DIO);

pub(crate) fn negotiate(config: &mut KernelConfig, mut wanted: InitFlags) -> io::Result<()> {
    if PORTABLE {
        return Ok(());
    }
    wanted.remove(OPTIONAL - config.capabilities());
    wanted.insert(InitFlags::FUSE_NO_OPEN_SUPPORT | InitFlags::FUSE_NO_OPENDIR_SUPPORT);
    config.add_capabilities(wanted).map_err(|missing| {
        io::Error::other(format!(
            "this kernel's FUSE lacks {missing:?}; plyfs needs Linux 5.11 or later"
        ))
    })
}

/// The options that name and label a mount.
pub(crate) fn identity_options(config: &Config) -> Vec<MountOption> {
    if IS_NFS {
        return nfs_options();
    }
    let may_mount = may_mount();
    // `fusermount3` gets the source among the options.
    let source = config.source.as_deref().filter(|name| may_mount || !name.contains([',', '\\']));
    let mut options = vec![
        MountOption::FSName(source.unwrap_or("plyfs").into()),
        // fuser passes a subtype to `fusermount3`, but only a custom option to `mount` itself.
        match may_mount && !cfg!(feature = "libfuse3") {
            true => MountOption::CUSTOM("subtype=plyfs".into()),
            false => MountOption::Subtype("plyfs".into()),
        },
    ];
    let labels = config.selinux_labels.iter().map(|(name, label)| format!("{name}=\"{label}\""));
    options.extend(labels.map(MountOption::CUSTOM));
    options
}

pub(crate) fn shown_ino(id: NodeId, metadata: &Metadata) -> u64 {
    if IS_NFS { id.0 } else { metadata.ino }
}

pub(crate) fn open_flags(flags: i32) -> u32 {
    flags as u32
}

pub(crate) fn errno(errno: i32) -> fuser::Errno {
    fuser::Errno::from_i32(errno)
}

pub(crate) fn reads_through_cache(flags: i32) -> bool {
    !IS_NFS && flags & libc::O_DIRECT == 0
}

pub(crate) fn xattr_flags(flags: i32) -> u32 {
    flags as u32
}

pub(crate) fn pack_device(device: Device) -> u32 {
    device.packed()
}

pub(crate) fn unpack_device(packed: u32) -> Device {
    Device::from_packed(packed)
}

/// Whether the process can mount without `fusermount3`.
pub(crate) fn may_mount() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// fuser gives each worker a zeroed buffer of 16 MiB, of which little is ever touched. Once glibc
/// has seen one freed, it takes the next from the heap and clears every page, unless told not to.
pub(crate) fn keep_large_buffers_lazy() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}

/// Gives this thread an empty descriptor table of its own. It must use no descriptor from before.
pub(crate) fn leave_descriptors() -> io::Result<()> {
    // SAFETY: the call takes no pointer, and closes nothing for the other threads.
    match unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ThreadId(Pid);

impl ThreadId {
    /// Makes this thread run only when no other wants its core. That cannot be undone.
    pub(crate) fn make_idle_priority() -> Option<Self> {
        // A short slice (Linux 6.12) bounds how long busy threads can keep it waiting.
        const SLICE_NANOSECONDS: u64 = 100_000;
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: libc::SCHED_IDLE as u32,
            sched_flags: 0,
            sched_nice: getpriority_process(None).ok()?,
            sched_priority: 0,
            sched_runtime: SLICE_NANOSECONDS,
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: the structure says how large it is.
        let status = unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
        (status == 0).then(|| Self(gettid()))
    }
}

/// The cores that the server was given.
pub(crate) struct Cores(CpuSet);

impl Cores {
    pub(crate) fn allowed() -> Self {
        Self(sched_getaffinity(None).unwrap_or_else(|_| CpuSet::new()))
    }

    pub(crate) fn are_several(&self) -> bool {
        self.0.count() > 1
    }

    /// Where the thread `id` ran last, if that is one of these.
    pub(crate) fn last_used_by(&self, id: u32) -> Option<usize> {
        const FIELDS_AFTER_NAME: usize = 37;
        let mut buffer = [0; 1024];
        let mut file = File::open(format!("/proc/{id}/task/{id}/stat")).ok()?;
        let length = file.read(&mut buffer).ok()?;
        let fields = buffer[..length].rsplit(|&byte| byte == b')').next()?;
        let core = str::from_utf8(fields).ok()?.split(' ').nth(FIELDS_AFTER_NAME)?.parse().ok()?;
        (core < CpuSet::MAX_CPU && self.0.is_set(core)).then_some(core)
    }

    /// Keeps `thread`, or else this one, on `core`, or else on any of these.
    pub(crate) fn pin(&self, thread: Option<ThreadId>, core: Option<usize>) {
        let mut one = CpuSet::new();
        core.inspect(|&core| one.set(core));
        confine(thread, if core.is_some() { &one } else { &self.0 });
    }

    /// Keeps this thread on any of these but `core`.
    pub(crate) fn keep_off(&self, core: usize) {
        let mut others = self.0;
        others.unset(core);
        confine(None, &others);
    }
}

/// Whether more threads want to run, this one included, than the machine has cores.
pub(crate) fn is_machine_busy() -> bool {
    static CORES: OnceLock<i64> = OnceLock::new();
    // SAFETY: the call takes no pointer.
    let cores = CORES.get_or_init(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as _);
    let runnable = || {
        let mut buffer = [0; 128];
        let length = File::open("/proc/loadavg").ok()?.read(&mut buffer).ok()?;
        str::from_utf8(&buffer[..length]).ok()?.split([' ', '/']).nth(3)?.parse::<i64>().ok()
    };
    runnable().is_some_and(|runnable| runnable > *cores)
}

fn confine(thread: Option<ThreadId>, cores: &CpuSet) {
    if let Err(error) = sched_setaffinity(thread.map(|thread| thread.0), cores) {
        tracing::debug!("cannot choose a thread's core: {error}");
    }
}

pub(crate) fn unmount(mountpoint: &Path, if_busy: IfBusy) -> rustix::io::Result<()> {
    let mut flags = UnmountFlags::NOFOLLOW;
    flags.set(UnmountFlags::DETACH, if_busy == IfBusy::Detach);
    rustix::mount::unmount(mountpoint, flags)
}
