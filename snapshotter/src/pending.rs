//! What the store answers while it has no lazy layers.

use std::io;

use plyfs_image_store::{Image, Store, Transfer};

pub(crate) struct RemoteLayer {
    pub chain_id: String,
    pub has_table: bool,
}
pub(crate) struct Pulled {
    pub lazy_layers: usize,
}
#[derive(Default)]
pub(crate) struct Counters {
    pub fetched_bytes: u64,
    pub requests: u64,
    pub waits: u64,
    pub waited_seconds: f64,
    pub errors: u64,
    pub cache_bytes: u64,
    pub cache_limit: Option<u64>,
}

pub(crate) trait Pending {
    fn remote_layers(_: &str, _: &Transfer<'_>) -> io::Result<Vec<RemoteLayer>> {
        Ok(Vec::new())
    }
    fn pull_lazily(&self, _: &str, _: &str, _: &Transfer<'_>) -> io::Result<Pulled> {
        Err(io::ErrorKind::Unsupported.into())
    }
    fn tag_lowest(&self, _: &str, _: usize, _: &str) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    fn finish(&self, _: &str) -> io::Result<()> {
        Ok(())
    }
    fn lazy_counters(&self) -> io::Result<Counters> {
        Ok(Counters::default())
    }
    fn set_cache_limit(&self, _: Option<u64>) -> io::Result<()> {
        Ok(())
    }
}
impl Pending for Store {}
pub(crate) fn is_lazy(_: &Image) -> bool {
    false
}
