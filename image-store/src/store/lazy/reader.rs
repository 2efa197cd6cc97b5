//! The data of a lazy image's files, for a mount. It starts no thread and reaches no network.
//!
//! All mounts unpack a layer's chunks into one file, which is never synced. So each process checks a
//! chunk for itself before it first shows it, and only bytes that have passed are ever written.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, thread};

use parking_lot::Mutex;
use plyfs_host::{Contents, Error, Handle, Result, Supply};
use plyfs_layer_index::{ImageFiles, Provider};
use rustix::io::Errno;

use super::chunks;
use super::orders::{self, Order, PATIENCE, TICK};
use super::plan::{CHUNKS, DATA, INDEX, LazyLayer, PARTIAL, Plan};
use crate::Store;
use crate::error::{Context, refuse};
use crate::layer::table::Chunk;
use crate::oci::Digest;

/// How often a read has bytes that fail their check fetched again.
const MOST_REFETCHES: u32 = 8;
/// The kernel repeats a failed read at once, and that should not wait all over again.
const FAILURE_LASTS: Duration = Duration::from_millis(500);
/// How many groups of chunks of one layer can be unpacked at once.
const UNPACKERS: usize = 16;

impl Store {
    /// Makes `files` those of the unfinished image with this manifest. It opens nothing.
    pub(crate) fn read_lazily(&self, manifest: Digest, files: &mut ImageFiles) -> io::Result<()> {
        files.index = self.lazy_path(manifest, INDEX);
        let image = LazyImage { store: self.clone(), manifest, opened: Mutex::default() };
        files.provider = Some(Arc::new(image));
        Ok(())
    }
}

/// By their tags. `None` for an ordinary one.
type Layers = HashMap<String, Option<Arc<OpenLayer>>>;

struct LazyImage {
    store: Store,
    manifest: Digest,
    opened: Mutex<Option<(Plan, Layers)>>,
}

impl fmt::Debug for LazyImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the lazy image {}", self.manifest)
    }
}

impl Provider for LazyImage {
    fn contents(&self, tag: &str, stretch: Range<u64>) -> Result<Option<Contents>> {
        let layer = self.layer(tag).about("cannot open a lazy layer")?;
        Ok(layer.map(|layer| Contents::supplied(layer.handle.clone(), stretch, layer)))
    }
}

impl LazyImage {
    fn layer(&self, tag: &str) -> io::Result<Option<Arc<OpenLayer>>> {
        let mut opened = self.opened.lock();
        let (plan, layers) = match &mut *opened {
            Some(opened) => opened,
            None => opened.insert((self.resume()?, Layers::new())),
        };
        if let Some(known) = layers.get(tag) {
            return Ok(known.clone());
        }
        let mut lazy =
            plan.layers.iter().filter_map(|layer| Some((layer.blob.digest, layer.lazy?)));
        let found = lazy.find(|(_, lazy)| lazy.key.hex() == tag);
        let layer =
            found.map(|(blob, lazy)| OpenLayer::open(self, plan, blob, lazy)).transpose()?;
        Ok(layers.entry(tag.into()).or_insert(layer.map(Arc::new)).clone())
    }

    /// Using an image is what makes its rest arrive again, as after a reboot.
    fn resume(&self) -> io::Result<Plan> {
        if self.store.if_unfinished(Some(self.manifest))?.is_some()
            && let Err(error) = orders::connect(&self.store)
        {
            tracing::warn!("only what has arrived can be read: {error}");
        }
        self.store.plan(self.manifest)
    }
}

struct OpenLayer {
    store: Store,
    manifest: Digest,
    key: Digest,
    blob: Digest,
    source: String,
    chunks: Vec<Chunk>,
    checked: Vec<AtomicBool>,
    /// Its shared `flock` keeps it from being evicted.
    data: File,
    handle: Arc<Handle>,
    unpacking: [Mutex<()>; UNPACKERS],
    last_failure: Mutex<Option<(Instant, Error)>>,
}

impl Supply for OpenLayer {
    fn fill(&self, range: Range<u64>) -> Result<()> {
        let first = self.chunks.partition_point(|chunk| chunk.at + chunk.size <= range.start);
        let end = self.chunks.partition_point(|chunk| chunk.at < range.end);
        let mut missing = Vec::new();
        for at in (first..end).filter(|&at| !range.is_empty() && !self.checked[at].load(Acquire)) {
            missing.extend((!self.take_from_disk(at)?).then_some(at));
        }
        if missing.is_empty() {
            return Ok(());
        }
        if let Some((at, error)) = &*self.last_failure.lock()
            && at.elapsed() < FAILURE_LASTS
        {
            return Err(error.clone());
        }
        self.fetch(&missing).map_err(|error| {
            if error.is(Errno::INTR) {
                return error;
            }
            let cause = error.cause().map_or_else(|| error.to_string(), Into::into);
            let cause = format!("cannot fetch the layer {} of {}: {cause}", self.blob, self.source);
            self.last_failure
                .lock()
                .insert((Instant::now(), Error::because(Errno::IO, cause)))
                .1
                .clone()
        })
    }
}

impl OpenLayer {
    fn open(image: &LazyImage, plan: &Plan, blob: Digest, lazy: LazyLayer) -> io::Result<Self> {
        let (store, key) = (image.store.clone(), lazy.key);
        let (chunks, path) =
            (chunks::read(&store.lazy_path(key, CHUNKS))?, store.lazy_path(key, DATA));
        let data = loop {
            // A server has no umask.
            let data = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path);
            let data = data.and_then(|data| data.lock_shared().map(|()| data)).at(&path)?;
            // Else it was evicted while we waited for the lock.
            if data.metadata()?.nlink() > 0 {
                break data;
            }
        };
        data.set_len(lazy.data_size)
            .and_then(|()| data.set_modified(SystemTime::now()))
            .at(&path)?;
        Ok(Self {
            handle: Handle::open_file(&path).at(&path)?.into(),
            checked: chunks.iter().map(|_| AtomicBool::new(false)).collect(),
            source: plan.origin.reference.clone(),
            manifest: image.manifest,
            unpacking: Default::default(),
            last_failure: Mutex::default(),
            store,
            key,
            blob,
            chunks,
            data,
        })
    }

    /// Has the chunks with these numbers fetched, all with one order, and again while one is wrong.
    fn fetch(&self, missing: &[usize]) -> Result<()> {
        let deadline = Instant::now() + *PATIENCE;
        let order = |range, is_bad| {
            let order = Order::Bytes { manifest: self.manifest, key: self.key, range, is_bad };
            orders::send_until(&self.store, &order, deadline)
        };
        let places = missing.iter().map(|&at| self.chunks[at].start..self.chunks[at].end);
        order(
            places.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default(),
            false,
        )?;
        for &at in missing {
            let mut refetches = 0;
            while !self.take_from_disk(at)? {
                let pause = TICK * refetches;
                if refetches == MOST_REFETCHES || Instant::now() + pause + TICK > deadline {
                    return Err(
                        refuse("its bytes keep failing their check against its table").into()
                    );
                }
                thread::sleep(pause);
                order(self.chunks[at].start..self.chunks[at].end, true)?;
                refetches += 1;
            }
        }
        Ok(())
    }

    /// Whether the chunk is good now, by what other mounts have unpacked or the fetcher has brought.
    fn take_from_disk(&self, at: usize) -> io::Result<bool> {
        let chunk = &self.chunks[at];
        let shares = |other: &&Chunk| other.start == chunk.start;
        let first = at - self.chunks[..at].iter().rev().take_while(shares).count();
        let group = first..at + self.chunks[at..].iter().take_while(shares).count();
        let _turn = self.unpacking[first % UNPACKERS].lock();
        if self.checked[at].load(Acquire) || self.is_unpacked(chunk)? {
            self.checked[at].store(true, Release);
            return Ok(true);
        }
        let Some(blob) = self.open_blob()? else { return Ok(false) };
        let mut flags = self.checked[group.clone()].iter();
        let unpacked = chunks::unpack(&blob, &self.chunks[group], |chunk, bytes| {
            self.data.write_all_at(bytes, chunk.at)?;
            flags.next().inspect(|flag| flag.store(true, Release));
            Ok(())
        });
        unpacked
            .about(format_args!("cannot unpack into {:?}", self.store.lazy_path(self.key, DATA)))?;
        Ok(self.checked[at].load(Acquire))
    }

    fn is_unpacked(&self, chunk: &Chunk) -> io::Result<bool> {
        let whole = Contents::whole(self.handle.clone());
        if whole.data_within(chunk.at..chunk.at + chunk.size)?.is_none() {
            return Ok(false);
        }
        let mut bytes = vec![0; chunk.size as usize];
        self.data.read_exact_at(&mut bytes, chunk.at)?;
        Ok(Digest::of(&bytes) == chunk.digest)
    }

    fn open_blob(&self) -> io::Result<Option<File>> {
        let [whole, partial] =
            [self.store.original_path(self.blob), self.store.lazy_path(self.key, PARTIAL)];
        // The fetcher renames the one to the other.
        for path in [&whole, &partial, &whole] {
            if let Some(blob) = File::open(path).if_there().at(path)? {
                return Ok(Some(blob));
            }
        }
        Ok(None)
    }
}
