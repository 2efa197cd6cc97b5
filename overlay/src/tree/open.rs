//! Opening the layers as one tree.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use plyfs_host::Object;
use plyfs_layer_index::{Error, FileKind, Index};
use rustix::process::{Resource, getrlimit};

use super::Tree;
use super::freeze::Freezer;
use super::live::Live;
use crate::inode::{Anchor, Backing, Inodes, Node, Numbering, UpperFile};
use crate::options::{Config, Policy, rules_for};
use crate::sys;
use crate::upper::{OpenError, Upper, check_layers};

/// For the caller's own descriptors, and for those that requests hold while they run.
const RESERVED_DESCRIPTORS: u64 = 32;
const FEWEST_DESCRIPTORS: u64 = 16;
const MOST_CACHED_DESCRIPTORS: u64 = 2048;

/// How many descriptors each of the two budgets gets: that for the cache, and that for removed files.
fn descriptor_share(config: &Config) -> Result<usize, OpenError> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let layers = (config.sealed.len() + config.lowers.len() + config.data_lowers.len()) as u64;
    let needed = layers + RESERVED_DESCRIPTORS + FEWEST_DESCRIPTORS;
    if limit < needed {
        return Err(OpenError::TooFewDescriptors { layers, needed, limit });
    }
    Ok(((limit - layers - RESERVED_DESCRIPTORS) / 3).min(MOST_CACHED_DESCRIPTORS) as usize)
}

impl Tree {
    pub(crate) fn open(config: &Config) -> Result<Self, OpenError> {
        let share = descriptor_share(config)?;
        let index = Index::open(&config.layers(), rules_for(config), share)?;
        check_layers(config)?;
        let upper = config.upper.as_deref().zip(config.work.as_deref());
        let upper = upper.map(|(upper, work)| Upper::prepare(upper, work, config)).transpose()?;
        Ok(Self::assemble(config, index, upper, share)?)
    }

    fn assemble(
        config: &Config,
        index: Index,
        upper: Option<Upper>,
        share: usize,
    ) -> Result<Self, Error> {
        let mut stats = index.layer_metadata()?;
        if let Some(upper) = &upper {
            stats.insert(0, upper.root().metadata()?);
        }
        let _last_descriptor =
            index.with_top(|any| sys::make_room_for_descriptors(any, stats.len() + 2 * share))?;
        let numbering =
            Numbering::new(stats.iter().map(|root| root.filesystem), config.ino_32_bits);
        let lower = Backing::Lower { entry: Some(index.root()), hard_linked: false };
        let root = Node::new(FileKind::Directory, numbering.of(&stats[0]), lower);
        if let Some(upper) = &upper {
            let markers = upper.markers(Object::Open(upper.root()), &mut stats[0].clone())?;
            root.directory()?.mark(&markers);
            let mut state = root.state();
            state.set_backing(Backing::Merged {
                upper: UpperFile::marked(&markers),
                lower: index.root(),
            });
            if upper.has_opaque_file(upper.root())? {
                state.leave_lower();
            }
            let (handle, _share_of_budget) = (upper.root().clone(), Arc::default());
            state.set_anchor(Some(Anchor::Pinned { handle, _share_of_budget }));
        }
        Ok(Self {
            policy: Policy::of(config)?,
            inodes: Inodes::new(&root, numbering),
            freezer: Freezer::default(),
            index,
            root,
            upper,
            live: config.live_lowers.then(Live::new),
            renaming: Mutex::default(),
            identifying: RwLock::default(),
            pins: Arc::default(),
            most_pins: share,
            observer: OnceLock::new(),
            retired: Mutex::default(),
            _last_descriptor,
        })
    }
}
