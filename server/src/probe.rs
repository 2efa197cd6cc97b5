//! Whether this machine can mount a FUSE filesystem. The error gives the way out.

use anyhow::Result;

/// Even `fusermount3` opens the device with its caller's rights.
#[cfg(target_os = "linux")]
pub fn probe_fuse() -> Result<()> {
    let Err(error) = std::fs::File::options().read(true).write(true).open("/dev/fuse") else {
        return Ok(());
    };
    let remedy = match rustix::io::Errno::from_io_error(&error) {
        Some(rustix::io::Errno::ACCESS) => "root can allow it with `chmod 666 /dev/fuse`",
        _ => "root can add it with `modprobe fuse`, or to a container with `--device /dev/fuse`",
    };
    Err(anyhow::anyhow!("cannot open /dev/fuse: {error}; {remedy}"))
}

/// Fails with the way out if nothing can be mounted through fuser's backend.
#[cfg(target_os = "macos")]
pub fn probe_fuse() -> Result<()> {
    // Older systems have no NFSv4.1. Before macOS 27, macFUSE names root as every request's caller.
    // macOS 26 is Darwin 25, and no later macOS can have a number that low.
    let (oldest, its_darwin) = if cfg!(feature = "nfs") { (26, 25) } else { (27, 26) };
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if release.split('.').next().and_then(|major| major.parse::<u32>().ok()) < Some(its_darwin) {
        anyhow::bail!(
            "mounting needs macOS {oldest} or later; update, or use `plyfs vm-disk` with a Linux VM"
        );
    }
    anyhow::ensure!(
        cfg!(feature = "nfs") || std::path::Path::new("/Library/Filesystems/macfuse.fs").exists(),
        "this build needs macFUSE 5.5 or later; install it, or build with the default features"
    );
    Ok(())
}
