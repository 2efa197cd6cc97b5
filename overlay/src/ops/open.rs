//! Opening an overlay: what the options ask of the engine, and why an overlay cannot be opened.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use plyfs_layer_index::host::{Handle, Object};
use plyfs_layer_index::{Error, FileKind, Index, Timestamp};
use rustix::process::{Resource, getegid, geteuid, getrlimit};

use crate::inode::{Node, NodeTable, Numbering, State, Storage};
use crate::options::{Config, DirRename, Ids, Policy, RedirectDir, User, is_real_root, rules_for};
use crate::overlay::Overlay;
use crate::records::Recorder;
use crate::sys;
use crate::tree::{Anchor, Live};
use crate::upper::{OpenError, Upper, check_layers};

/// For the caller's own descriptors, and for those that requests hold while they run.
const RESERVED_DESCRIPTORS: u64 = 32;
const FEWEST_DESCRIPTORS: u64 = 16;
const MOST_CACHED_DESCRIPTORS: u64 = 2048;

/// How many descriptors each of the two budgets gets: that for the cache, and that for removed files.
fn descriptor_share(config: &Config) -> Result<usize, OpenError> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let layers = (config.lowers.len() + config.data_lowers.len()) as u64;
    let needed = layers + RESERVED_DESCRIPTORS + FEWEST_DESCRIPTORS;
    if limit < needed {
        return Err(OpenError::TooFewDescriptors { layers, needed, limit });
    }
    Ok(((limit - layers - RESERVED_DESCRIPTORS) / 3).min(MOST_CACHED_DESCRIPTORS) as usize)
}

impl Overlay {
    /// Opens the layers of a [checked](Config::checked) configuration. It walks no layer and starts
    /// no thread. The upper and work folders must exist, and stay locked until this is dropped.
    pub fn open(config: &Config) -> Result<Self, OpenError> {
        let (rules, share) = (rules_for(config), descriptor_share(config)?);
        let index = Index::open(&config.layers(), rules.clone(), share)?;
        check_layers(config)?;
        let upper = config.upper.as_deref().zip(config.work.as_deref());
        let upper = upper
            .map(|(upper, work)| {
                Upper::prepare(upper, work, rules, !config.volatile && !config.no_sync)
            })
            .transpose()?;
        let policy = Policy {
            read_only: config.flags.read_only,
            index: config.index,
            crosses_mounts: config.crosses_mounts,
            dir_rename: match config.redirect_dir {
                None => DirRename::CopySubtree,
                Some(RedirectDir::On) => DirRename::Redirect,
                Some(_) => DirRename::Refuse,
            },
            most_pins: share,
            identity: (geteuid().as_raw(), getegid().as_raw()),
            real_root: is_real_root(),
            ids: Ids { users: config.users.clone(), groups: config.groups.clone() },
            user: User::of(config.client_ids)?,
            static_nlink: config.static_nlink,
            no_acl: config.no_acl,
            no_xattrs: config.no_xattrs,
            ino_32_bits: config.ino_32_bits,
        };
        let mut overlay = Self::assemble(index, upper, policy)?;
        overlay.recorder = Recorder::new(config);
        overlay.live = config.live_lowers.then(Live::new);
        let top = config.lowers.first().filter(|_| overlay.upper.is_some());
        let open =
            if config.crosses_mounts { Handle::open_root_crossing } else { Handle::open_root };
        overlay.apply_target = top.map(|top| open(top)).transpose().map_err(Error::from)?;
        if let (Some(upper), Some(path)) = (&overlay.upper, &config.upper) {
            let unusable = |error| OpenError::Unusable { path: path.clone(), error };
            overlay.absorb_kernel_index(upper).map_err(unusable)?;
            if config.volatile {
                upper.mark_volatile().map_err(unusable)?;
            }
        }
        Ok(overlay)
    }

    fn assemble(index: Index, upper: Option<Upper>, policy: Policy) -> Result<Self, Error> {
        let mut stats = index.layer_metadata()?;
        if let Some(upper) = &upper {
            stats.insert(0, upper.root().metadata()?);
        }
        let _last_descriptor = index.with_top(|any| {
            sys::make_room_for_descriptors(any, stats.len() + 2 * policy.most_pins)
        })?;
        let numbering =
            Numbering::new(stats.iter().map(|root| root.filesystem), policy.ino_32_bits);

        let storage = if upper.is_some() { Storage::Both } else { Storage::Lower };
        let root = Node::new(
            FileKind::Directory,
            State::new(numbering.of(&stats[0]), storage, Some(index.root())),
        );
        if let Some(upper) = &upper {
            let markers = upper.markers(Object::Open(upper.root()), &mut stats[0].clone())?;
            root.directory()?.impure.store(markers.impure, Relaxed);
            root.directory()?.unsynced.store(markers.impure, Relaxed);
            let mut state = root.state();
            (state.stored_stat, state.bare) = (markers.stored_stat.is_some(), markers.bare);
            let (handle, _share_of_budget) = (upper.root().clone(), Arc::default());
            state.set_anchor(Some(Anchor::Pinned { handle, _share_of_budget }));
        }
        let overlay = Self {
            gate: Default::default(),
            apply_target: None,
            recorder: Default::default(),
            live: None,
            refreshed: Timestamp::now().into(),
            nodes: NodeTable::new(&root),
            root,
            index,
            upper,
            policy,
            numbering,
            links: Default::default(),
            arrivals: Default::default(),
            renaming: Default::default(),
            identifying: Default::default(),
            pins: Arc::default(),
            name_hasher: Default::default(),
            copy_ups: Default::default(),
            copied_bytes: Default::default(),
            observer: OnceLock::new(),
            _last_descriptor,
        };
        if let Some(upper) = &overlay.upper
            && overlay.has_opaque_file(upper.root())?
        {
            overlay.root.state().storage = Storage::Upper;
        }
        Ok(overlay)
    }
}
