//! A guest in this process, and the layers that it is served.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuse_backend_rs::abi::fuse_abi::*;
use plyfs_overlay::{Config, Overlay, StatOverride, is_real_root};
use plyfs_virtiofs::{Adapter, Options};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::io::Errno;
use tempfile::TempDir;
use vm_memory::{ByteValued, VolatileSlice};

pub(crate) const SECRET: &[u8] = b"what lies beside the layers";
pub(crate) const SYNCFS: u32 = 50;
pub(crate) const TMPFILE: u32 = 51;
/// A major number that is set aside for experiments, so no driver has it.
pub(crate) const NO_DEVICE: u32 = 60 << 8;

pub(crate) type Answer<T = Vec<u8>> = Result<T, Errno>;

pub(crate) struct Guest {
    pub(crate) adapter: Arc<Adapter>,
    pub(crate) overlay: Arc<Overlay>,
    pub(crate) config: Config,
    folder: TempDir,
}

pub(crate) fn message(opcode: u32, nodeid: u64, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let len = (size_of::<InHeader>() + body.len()) as u32;
    [InHeader { len, opcode, unique: 7, nodeid, ..InHeader::default() }.as_slice(), &body].concat()
}

pub(crate) fn init() -> Vec<u8> {
    let offer = InitIn { major: 7, minor: 38, max_readahead: 0, flags: u32::MAX };
    message(Opcode::Init as u32, 0, &[offer.as_slice()])
}

pub(crate) fn parse<T: ByteValued + Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(&bytes[..size_of::<T>()]);
    value
}

pub(crate) fn unframe(reply: &[u8]) -> Answer {
    let header: OutHeader = parse(reply);
    assert_eq!(header.len as usize, reply.len());
    match header.error {
        0 => Ok(reply[size_of::<OutHeader>()..].into()),
        error => Err(Errno::from_raw_os_error(-error)),
    }
}

impl Guest {
    pub(crate) fn new() -> Self {
        Self::with(Options::default())
    }

    pub(crate) fn with(options: Options) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for name in ["lower/dir/sub", "upper", "work", "outside"] {
            fs::create_dir_all(path(name)).unwrap();
        }
        fs::write(path("outside/secret"), SECRET).unwrap();
        fs::write(path("lower/file"), "lower data").unwrap();
        fs::write(path("lower/dir/inner"), "inner").unwrap();
        symlink(path("outside"), path("lower/to_folder")).unwrap();
        symlink("../outside/secret", path("lower/to_file")).unwrap();
        mknodat(CWD, path("lower/fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        let mut config = Config::default();
        config.lowers.push(path("lower"));
        (config.upper, config.work) = (Some(path("upper")), Some(path("work")));
        config.stat_override = (!is_real_root()).then_some(StatOverride::Containers);
        let config = config.checked().unwrap();
        let overlay = Arc::new(Overlay::open(&config).unwrap());
        let adapter = Arc::new(Adapter::new(overlay.clone(), &config, options));
        let guest = Self { adapter, overlay, config, folder };
        guest.send(&init()).unwrap();
        guest
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Both ways in parts of odd sizes, so that every field is split somewhere.
    pub(crate) fn exchange(&self, request: &[u8], room: usize) -> Vec<u8> {
        fn scatter(bytes: &mut [u8]) -> Vec<VolatileSlice<'_>> {
            let (head, tail) = bytes.split_at_mut(bytes.len().min(91));
            head.chunks_mut(13).chain(tail.chunks_mut(4093)).map(VolatileSlice::from).collect()
        }
        let (mut request, mut reply) = (request.to_vec(), vec![0; room]);
        let length = self.adapter.handle(&scatter(&mut request), &scatter(&mut reply)) as usize;
        reply[..length].into()
    }

    pub(crate) fn send(&self, request: &[u8]) -> Answer {
        unframe(&self.exchange(request, 2 << 20))
    }

    pub(crate) fn call(&self, opcode: Opcode, node: u64, parts: &[&[u8]]) -> Answer {
        self.send(&message(opcode as u32, node, parts))
    }

    pub(crate) fn lookup(&self, parent: u64, name: &str) -> Answer<EntryOut> {
        self.call(Opcode::Lookup, parent, &[name.as_bytes(), b"\0"]).map(|reply| parse(&reply))
    }

    pub(crate) fn node(&self, name: &str) -> u64 {
        self.lookup(ROOT_ID, name).unwrap().nodeid
    }

    pub(crate) fn make(&self, name: &str, mode: u32) -> Answer<EntryOut> {
        let head = MknodIn { mode, rdev: NO_DEVICE, ..MknodIn::default() };
        let reply = self.call(Opcode::Mknod, ROOT_ID, &[head.as_slice(), name.as_bytes(), b"\0"]);
        reply.map(|reply| parse(&reply))
    }

    pub(crate) fn read(&self, node: u64, offset: u64, size: u32) -> Answer {
        self.call(Opcode::Read, node, &[ReadIn { offset, size, ..ReadIn::default() }.as_slice()])
    }

    pub(crate) fn write(&self, node: u64, offset: u64, data: &[u8]) -> Answer<u32> {
        let head = WriteIn { offset, size: data.len() as u32, ..WriteIn::default() };
        self.call(Opcode::Write, node, &[head.as_slice(), data]).map(|reply| parse(&reply))
    }

    /// The root's names, each with its node.
    pub(crate) fn list(&self) -> BTreeMap<String, u64> {
        let (mut names, mut offset) = (BTreeMap::new(), 0);
        loop {
            let head = ReadIn { offset, size: 400, ..ReadIn::default() };
            let page = self.call(Opcode::Readdirplus, ROOT_ID, &[head.as_slice()]).unwrap();
            if page.is_empty() {
                return names;
            }
            let mut rest = &page[..];
            while !rest.is_empty() {
                let Direntplus { entry_out, dirent } = parse(rest);
                let (name, length) = (&rest[size_of::<Direntplus>()..], dirent.namelen as usize);
                names.insert(String::from_utf8_lossy(&name[..length]).into(), entry_out.nodeid);
                (rest, offset) = (&name[length.next_multiple_of(8)..], dirent.off);
            }
        }
    }

    /// Every file that no request may change, with its size and the time of its last change.
    pub(crate) fn protected(&self) -> BTreeMap<PathBuf, (u64, i64, i64)> {
        let mut found = BTreeMap::new();
        let mut pending = vec![self.folder.path().to_owned()];
        while let Some(path) = pending.pop() {
            let file = path.symlink_metadata().unwrap();
            if file.is_dir() {
                let entries = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
                let writable =
                    |path: &Path| path == self.path("upper") || path == self.path("work");
                pending.extend(entries.filter(|path| !writable(path)));
            }
            found.insert(path, (file.size(), file.ctime(), file.ctime_nsec()));
        }
        found
    }
}
