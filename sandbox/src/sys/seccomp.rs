//! Seccomp filters that ask another thread, and that let other architectures' programs live.
//! `seccompiler` can do neither.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc::{self, c_long, c_ulong, sock_filter};

/// `AUDIT_ARCH_AARCH64` or `AUDIT_ARCH_X86_64`. On any other, every call counts as foreign.
const NATIVE: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };
const X32_BIT: u32 = 0x4000_0000;
/// On 32-bit x86 and Arm.
const FOREIGN_IOCTL: c_long = 54;

/// Calls that pass all of `tests` get `action`. The first rule that fits counts.
pub(crate) struct Rule {
    pub tests: Vec<Test>,
    pub action: Action,
}

#[derive(Clone, Copy)]
pub(crate) enum Test {
    Native,
    Foreign,
    X32,
    Number(c_long),
    /// Of its lower 32 bits.
    Argument {
        position: u32,
        mask: u32,
        value: u32,
    },
}

impl Test {
    pub(crate) fn argument(position: u32, value: u32) -> Self {
        Self::Argument { position, mask: u32::MAX, value }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Fail(rustix::io::Errno),
    /// Wait for [`answer_calls`].
    Ask,
}

/// A call that waits for its answer.
pub(crate) struct Call {
    pub thread: u32,
    pub number: c_long,
    pub arguments: [u64; 6],
}

/// Refuses to put keys into a terminal, where the user's own shell would read them later.
pub(crate) fn no_typing() -> Vec<Rule> {
    let calls = [(Test::Native, libc::SYS_ioctl), (Test::Foreign, FOREIGN_IOCTL)];
    let rules = calls.into_iter().flat_map(|(machine, number)| {
        [libc::TIOCSTI, libc::TIOCLINUX].map(|request| Rule {
            tests: vec![machine, Test::Number(number), Test::argument(1, request as u32)],
            action: Action::Fail(rustix::io::Errno::PERM),
        })
    });
    rules.collect()
}

/// Filters the calls of this thread and its children.
pub(crate) fn install(rules: &[Rule]) -> io::Result<()> {
    load(rules, 0).map(drop)
}

/// The same, and returns the descriptor for [`answer_calls`].
pub(crate) fn install_asking(rules: &[Rule]) -> io::Result<OwnedFd> {
    // Or a signal would make a call that is being judged fail with EINTR.
    let patient = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let listener = load(rules, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | patient)?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as _) })
}

fn load(rules: &[Rule], flags: c_ulong) -> io::Result<c_long> {
    let mut code: Vec<_> = rules.iter().flat_map(compile).collect();
    code.push(instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    // Older kernels would slow a filtered process down, against speculation.
    let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the program says how long it is, and the kernel copies it.
    let status =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    Ok(Errno::result(status)?)
}

fn compile(rule: &Rule) -> Vec<sock_filter> {
    let mut code = Vec::new();
    for (index, test) in rule.tests.iter().enumerate() {
        // The offsets are those of `struct seccomp_data`.
        let (offset, mask, value) = match *test {
            Test::Native | Test::Foreign => (4, u32::MAX, NATIVE),
            Test::X32 => (0, X32_BIT, X32_BIT),
            Test::Number(number) => (0, u32::MAX, number as u32),
            Test::Argument { position, mask, value } => (16 + 8 * position, mask, value),
        };
        let mut jump = instruction(libc::BPF_JMP | libc::BPF_JEQ, value);
        let to_next_rule = 3 * (rule.tests.len() - index - 1) as u8 + 1;
        *(if matches!(test, Test::Foreign) { &mut jump.jt } else { &mut jump.jf }) = to_next_rule;
        let fetch = instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset);
        code.extend([fetch, instruction(libc::BPF_ALU | libc::BPF_AND, mask), jump]);
    }
    let verdict = match rule.action {
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno.raw_os_error().unsigned_abs(),
        Action::Ask => libc::SECCOMP_RET_USER_NOTIF,
    };
    code.push(instruction(libc::BPF_RET, verdict));
    code
}

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// Lets each call go on, or fails it with the error of `verdict`. Returns why it had to stop.
pub(crate) fn answer_calls(listener: &OwnedFd, verdict: impl Fn(&Call) -> io::Result<()>) -> Errno {
    loop {
        match answer_call(listener, &verdict) {
            // Its caller was interrupted.
            Ok(()) | Err(Errno::ENOENT | Errno::EINTR) => {}
            Err(errno) => return errno,
        }
    }
}

fn answer_call(listener: &OwnedFd, verdict: impl Fn(&Call) -> io::Result<()>) -> nix::Result<()> {
    let listener = listener.as_raw_fd();
    // SAFETY: the kernel wants all zeroes, and fills no more than this structure.
    let asked = unsafe {
        let mut asked: libc::seccomp_notif = std::mem::zeroed();
        Errno::result(libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut asked))?;
        asked
    };
    let call = Call { thread: asked.pid, number: asked.data.nr.into(), arguments: asked.data.args };
    let (error, flags) = match verdict(&call) {
        Ok(()) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Err(error) => (-error.raw_os_error().unwrap_or(libc::EFAULT), 0),
    };
    let answer = libc::seccomp_notif_resp { id: asked.id, val: 0, error, flags };
    // SAFETY: the call reads no more than this structure.
    let status = unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    Errno::result(status).map(drop)
}
