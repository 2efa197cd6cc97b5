//! Steps on modes, owners, times and extended attributes.

use anyhow::{Result, bail};
use rustix::fs::{self, AtFlags, CWD, Gid, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io;

use super::args::{Args, Operand, number};
use super::failure::{Outcome, or_errno};
use super::{DONE, Executor};
use crate::text::{encode, summarize};

/// `CAP_NET_RAW`, permitted and effective, in revision 2 of `security.capability`.
const CAPABILITY: [u32; 5] = [0x0200_0001, 1 << 13, 0, 0, 0];

/// `SECONDS[.NANOSECONDS]`, `now` or `omit`.
fn time(args: &mut Args) -> Result<Timespec> {
    let (tv_sec, tv_nsec) = match args.word()? {
        "now" => (0, fs::UTIME_NOW),
        "omit" => (0, fs::UTIME_OMIT),
        exact => {
            let (seconds, nanoseconds) = exact.split_once('.').unwrap_or((exact, "0"));
            (number(seconds)?, number(nanoseconds)?)
        }
    };
    Ok(Timespec { tv_sec, tv_nsec })
}

/// A user or group, or `-` to leave it.
fn id(args: &mut Args) -> Result<Option<u32>> {
    let word = args.word()?;
    (word != "-").then(|| number(word)).transpose()
}

/// Turns `u::rw,u:7:r,g::r,m::r,o::-` into the attribute that holds it.
fn acl(text: &str) -> Result<Vec<u8>> {
    let mut bytes = 2_u32.to_le_bytes().to_vec();
    for entry in text.split(',') {
        let parts: Vec<_> = entry.split(':').collect();
        let (tag, id): (u16, u32) = match parts[..] {
            ["u", "", _] => (0x01, u32::MAX),
            ["u", id, _] => (0x02, number(id)?),
            ["g", "", _] => (0x04, u32::MAX),
            ["g", id, _] => (0x08, number(id)?),
            ["m", "", _] => (0x10, u32::MAX),
            ["o", "", _] => (0x20, u32::MAX),
            _ => bail!("`{entry}` is no ACL entry"),
        };
        let bit = |letter, value: u16| if parts[2].contains(letter) { value } else { 0 };
        bytes.extend(tag.to_le_bytes());
        bytes.extend((bit('r', 4) | bit('w', 2) | bit('x', 1)).to_le_bytes());
        bytes.extend(id.to_le_bytes());
    }
    Ok(bytes)
}

/// Asks for the size and then for the bytes, as programs do. `read` gets no buffer at first.
fn sized(read: impl Fn(Option<&mut [u8]>) -> io::Result<usize>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; read(None)?];
    if !bytes.is_empty() {
        let length = read(Some(&mut bytes))?;
        bytes.truncate(length);
    }
    Ok(bytes)
}

/// Every attribute as `name:value`, sorted.
fn describe_all(
    list: impl Fn(Option<&mut [u8]>) -> io::Result<usize>,
    get: impl Fn(&[u8], Option<&mut [u8]>) -> io::Result<usize>,
) -> io::Result<String> {
    let list = sized(list)?;
    let describe = |name: &[u8]| {
        let value = sized(|buffer| get(name, buffer)).map(|value| summarize(&value));
        format!("{}:{}", encode(name), or_errno(value))
    };
    let names = list.split(|&byte| byte == 0).filter(|n| !n.is_empty());
    let mut attributes: Vec<_> = names.map(describe).collect();
    attributes.sort();
    Ok(format!("[{}]", attributes.join(",")))
}

pub(super) fn describe_xattrs(path: &[u8]) -> io::Result<String> {
    describe_all(
        |buffer| match buffer {
            Some(buffer) => fs::llistxattr(path, buffer),
            None => fs::llistxattr_query(path),
        },
        |name, buffer| match buffer {
            Some(buffer) => fs::lgetxattr(path, name, buffer),
            None => fs::lgetxattr_query(path, name),
        },
    )
}

impl Executor {
    pub(super) fn chmod(&self, args: &mut Args) -> Outcome {
        match (args.operand()?, args.mode()?) {
            (Operand::Path(path), mode) => fs::chmod(path, mode)?,
            (Operand::Descriptor(name), mode) => fs::fchmod(self.descriptor(name)?, mode)?,
        }
        DONE
    }

    pub(super) fn chown(&self, args: &mut Args) -> Outcome {
        let file = args.operand()?;
        let (uid, gid) = (id(args)?.map(Uid::from_raw), id(args)?.map(Gid::from_raw));
        match file {
            Operand::Path(path) => fs::chownat(CWD, path, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?,
            Operand::Descriptor(name) => fs::fchown(self.descriptor(name)?, uid, gid)?,
        }
        DONE
    }

    pub(super) fn utime(&self, args: &mut Args) -> Outcome {
        let file = args.operand()?;
        let times = Timestamps { last_access: time(args)?, last_modification: time(args)? };
        match file {
            Operand::Path(path) => fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?,
            Operand::Descriptor(name) => fs::futimens(self.descriptor(name)?, &times)?,
        }
        DONE
    }

    fn set_attribute(&self, file: Operand, name: &[u8], value: &[u8], how: XattrFlags) -> Outcome {
        match file {
            Operand::Path(path) => fs::lsetxattr(path, name, value, how)?,
            Operand::Descriptor(fd) => fs::fsetxattr(self.descriptor(fd)?, name, value, how)?,
        }
        DONE
    }

    pub(super) fn setxattr(&self, args: &mut Args) -> Outcome {
        let (file, name, value) = (args.operand()?, args.attribute_name()?, args.bytes()?);
        let how = args.flag(&[
            ("any", XattrFlags::empty()),
            ("create", XattrFlags::CREATE),
            ("replace", XattrFlags::REPLACE),
        ])?;
        self.set_attribute(file, &name, &value, how)
    }

    pub(super) fn setacl(&self, args: &mut Args) -> Outcome {
        let file = args.operand()?;
        let name = args.choice(&[
            ("access", "system.posix_acl_access"),
            ("default", "system.posix_acl_default"),
        ])?;
        let value = acl(args.word()?)?;
        self.set_attribute(file, name.as_bytes(), &value, XattrFlags::empty())
    }

    pub(super) fn setcap(&self, args: &mut Args) -> Outcome {
        let (file, value) = (args.operand()?, CAPABILITY.map(u32::to_le_bytes).concat());
        self.set_attribute(file, b"security.capability", &value, XattrFlags::empty())
    }

    /// `getxattr OPERAND NAME [BUFFER-SIZE]`.
    pub(super) fn getxattr(&self, args: &mut Args) -> Outcome {
        let (file, name) = (args.operand()?, args.attribute_name()?);
        let mut value = vec![0; args.optional(Args::number)?.unwrap_or(1 << 16)];
        let length = match file {
            Operand::Path(path) => fs::lgetxattr(path, name, &mut value[..])?,
            Operand::Descriptor(fd) => fs::fgetxattr(self.descriptor(fd)?, name, &mut value[..])?,
        };
        value.truncate(length);
        Ok(format!("length={length} value={}", summarize(&value)))
    }

    pub(super) fn removexattr(&self, args: &mut Args) -> Outcome {
        match (args.operand()?, args.attribute_name()?) {
            (Operand::Path(path), name) => fs::lremovexattr(path, name)?,
            (Operand::Descriptor(fd), name) => fs::fremovexattr(self.descriptor(fd)?, name)?,
        }
        DONE
    }

    pub(super) fn xattrs(&self, args: &mut Args) -> Outcome {
        let described = match args.operand()? {
            Operand::Path(path) => describe_xattrs(&path)?,
            Operand::Descriptor(name) => {
                let fd = self.descriptor(name)?;
                describe_all(
                    |buffer| match buffer {
                        Some(buffer) => fs::flistxattr(fd, buffer),
                        None => fs::flistxattr_query(fd),
                    },
                    |name, buffer| match buffer {
                        Some(buffer) => fs::fgetxattr(fd, name, buffer),
                        None => fs::fgetxattr_query(fd, name),
                    },
                )?
            }
        };
        Ok(format!("xattrs={described}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_attributes_are_seen() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::setxattr(file.path(), "user.a", b"b", XattrFlags::empty()).unwrap();
        let seen = describe_xattrs(file.path().as_os_str().as_encoded_bytes()).unwrap();
        assert!(seen.contains("user.a:b"), "{seen}");
    }
}
