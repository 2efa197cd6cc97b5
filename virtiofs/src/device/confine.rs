//! What a server can still do if a guest takes it over. Each limit holds for the calling thread and
//! for those that it starts afterwards, and cannot be lifted.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr,
};
use libc::*;
use plyfs_overlay::Config;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// Leaves the lower layers of `config` to be read, and its upper and work folder to be written.
/// Fails, and restricts nothing, where there is no Landlock or that of before Linux 5.19.
pub fn restrict_files(config: &Config) -> io::Result<()> {
    apply_landlock(config).map_err(io::Error::other)
}

fn apply_landlock(config: &Config) -> Outcome {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let all = AccessFs::from_all(ABI::V5);
    let write = all & !(AccessFs::Execute | AccessFs::IoctlDev);
    let mut rules = Ruleset::default()
        // The first version forbids every rename from one folder to another.
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::Refer)?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(all)?
        .create()?;
    let blobs = config.image.iter().map(|image| &image.blobs);
    let readable = config.lowers.iter().chain(&config.data_lowers).chain(blobs);
    let writable = config.upper.iter().chain(&config.work);
    for (path, access) in
        readable.map(|path| (path, read)).chain(writable.map(|path| (path, write)))
    {
        rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
    }
    rules.restrict_self()?;
    Ok(())
}

/// Leaves the calls that serving needs: none that starts a program or a process, makes a socket,
/// mounts, or reaches another process. The others fail with `ENOSYS`.
pub fn restrict_system_calls() -> io::Result<()> {
    apply_seccomp().map_err(io::Error::other)
}

/// Calls this new have one number on all architectures.
const FCHMODAT2: c_long = SYS_mount_setattr + 10;
const XATTRAT_FAMILY: std::ops::Range<c_long> = SYS_mount_setattr + 21..SYS_mount_setattr + 25;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Files
    SYS_close, SYS_copy_file_range, SYS_dup, SYS_dup3, SYS_faccessat, SYS_faccessat2,
    SYS_fallocate, SYS_fchmod, SYS_fchmodat, FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_fcntl,
    SYS_fdatasync, SYS_flock, SYS_fstat, SYS_fstatfs, SYS_fsync, SYS_ftruncate, SYS_getdents64,
    SYS_linkat, SYS_lseek, SYS_mkdirat, SYS_mknodat, SYS_name_to_handle_at, SYS_newfstatat,
    SYS_openat, SYS_openat2, SYS_pread64, SYS_preadv, SYS_pwrite64, SYS_pwritev, SYS_read,
    SYS_readlinkat, SYS_readv, SYS_renameat2, SYS_statx, SYS_symlinkat, SYS_sync_file_range,
    SYS_unlinkat, SYS_utimensat, SYS_write, SYS_writev,
    // Extended attributes
    SYS_fgetxattr, SYS_flistxattr, SYS_fremovexattr, SYS_fsetxattr, SYS_getxattr, SYS_lgetxattr,
    SYS_listxattr, SYS_llistxattr, SYS_lremovexattr, SYS_lsetxattr, SYS_removexattr, SYS_setxattr,
    // The VMM
    SYS_accept, SYS_accept4, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2,
    SYS_getsockopt, SYS_ppoll, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_sendto, SYS_shutdown,
    // Memory, threads, signals and time
    SYS_brk, SYS_capget, SYS_clock_gettime, SYS_clock_nanosleep, SYS_exit, SYS_exit_group,
    SYS_futex, SYS_getegid, SYS_geteuid, SYS_getpid, SYS_getrandom, SYS_gettid, SYS_madvise,
    SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap, SYS_nanosleep, SYS_restart_syscall, SYS_rseq,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait,
    SYS_sched_getaffinity, SYS_sched_yield, SYS_set_robust_list, SYS_sigaltstack,
];

#[cfg(target_arch = "x86_64")]
const OLDER_FORMS: &[c_long] = &[SYS_epoll_wait, SYS_open, SYS_poll, SYS_renameat];
#[cfg(target_arch = "aarch64")]
const OLDER_FORMS: &[c_long] = &[38]; // renameat
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const OLDER_FORMS: &[c_long] = &[];

fn apply_seccomp() -> Outcome {
    use SeccompCmpOp::{Eq, MaskedEq};
    let always = ALLOWED.iter().chain(OLDER_FORMS).copied().chain(XATTRAT_FAMILY);
    let mut rules: BTreeMap<_, _> = always.map(|call| (call, Vec::new())).collect();
    let thread = CLONE_THREAD as u64;
    // `clone3` hides its flags from a filter, and the C library does without it.
    for (call, argument, test, value) in [
        (SYS_clone, 0, MaskedEq(thread), thread),
        (SYS_ioctl, 1, Eq, FICLONE as u32 as u64),
        (SYS_prctl, 0, Eq, PR_SET_NAME as u64),
        (SYS_tgkill, 0, Eq, std::process::id().into()),
    ] {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        rules.insert(call, vec![SeccompRule::new(vec![condition])?]);
    }
    let (refuse, machine) = (SeccompAction::Errno(ENOSYS as u32), std::env::consts::ARCH);
    let filter = SeccompFilter::new(rules, refuse, SeccompAction::Allow, machine.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
