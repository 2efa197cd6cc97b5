//! What the keeper gives up, for itself and for the command, once the view is its root.

use std::fs::File;

use anyhow::Result;
use landlock::{Ruleset, RulesetAttr, RulesetCreatedAttr, Scope};
use rustix::io::Errno;
use rustix::process::geteuid;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities,
};

use crate::{Network, sys};

/// What root keeps: power over the view's files and its own processes. With any other, it could
/// remount, open a disk or a file by its handle, or change the kernel.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::LEASE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::SYS_NICE)
    .union(CapabilitySet::SYS_RESOURCE)
    .union(CapabilitySet::IPC_LOCK)
    .union(CapabilitySet::AUDIT_WRITE)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW);

pub(super) fn give_up(network: Network) -> Result<()> {
    // This process has descriptors of real files, which /proc would offer to the command.
    sys::forbid_core_dump()?;
    if network == Network::Host {
        // An abstract socket has no path to hide. Before Linux 6.12 this does nothing.
        let rules = Ruleset::default().scope(Scope::AbstractUnixSocket)?.create()?;
        rules.no_new_privs(false).restrict_self()?;
    }
    if File::open("/dev/tty").is_ok() {
        sys::seccomp::install(&sys::seccomp::no_typing())?;
    }
    let held = capabilities(None)?.permitted;
    let dropped = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in dropped.filter(|&capability| !KEPT.contains(capability)) {
        match remove_capability_from_bounding_set(capability) {
            // The kernel knows no further ones.
            Err(Errno::INVAL) => break,
            removed => removed?,
        }
    }
    let kept = if geteuid().is_root() { held & KEPT } else { CapabilitySet::empty() };
    let inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?)
}
