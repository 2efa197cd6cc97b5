//! Opening an overlay: what the options ask of the engine, and why an overlay cannot be opened.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use plyfs_layer_index::host::{Handle, Object};
use plyfs_layer_index::{Error, FileKind, Index, Namespace, Rules, Timestamp};
use rustix::process::{Resource, getegid, geteuid, getrlimit};

use crate::bases::Recorder;
use crate::client_ids::User;
use crate::handles::Anchor;
use crate::id_map::Ids;
use crate::live::Live;
use crate::node::{Node, State, Storage};
use crate::node_table::NodeTable;
use crate::numbering::Numbering;
use crate::upper::Upper;
use crate::{Config, Overlay, RedirectDir, is_real_root, portable_format, sys};

/// For the caller's own descriptors, and for those that requests hold while they run.
const RESERVED_DESCRIPTORS: u64 = 32;
const FEWEST_DESCRIPTORS: u64 = 16;
const MOST_CACHED_DESCRIPTORS: u64 = 2048;

/// Why an overlay could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum OpenError {
    /// A lower layer cannot be read.
    #[error("{0}")]
    Layers(#[from] Error),
    /// The upper or work folder cannot be used.
    #[error("cannot use {}: {error}", path.display())]
    Unusable { path: PathBuf, error: Error },
    /// Another overlay has the upper or work folder.
    #[error("{} is in use by another mount; unmount that one, or choose another folder", path.display())]
    InUse { path: PathBuf },
    /// The upper's filesystem lacks a feature.
    #[error("the upper layer {} cannot hold {feature} ({error}); put it on ext4, xfs, btrfs or, from Linux 6.6, tmpfs", path.display())]
    Unsupported { path: PathBuf, feature: &'static str, error: Error },
    /// An earlier mount did not sync the upper.
    #[error("{} was mounted with volatile and may have lost writes; if the machine has not crashed since, delete {} to use it again", upper.display(), marker.display())]
    Volatile { upper: PathBuf, marker: PathBuf },
    /// An earlier mount used a feature that is unknown here.
    #[error("{} marks a feature that this plyfs does not know; mount the layers with the program that wrote it", marker.display())]
    Incompatible { marker: PathBuf },
    /// The limit on open files is too low for so many layers.
    #[error(
        "{layers} layers need {needed} open files, and the limit is {limit}; raise it with ulimit -n"
    )]
    TooFewDescriptors { layers: u64, needed: u64, limit: u64 },
}

/// How a directory that has lower entries is renamed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DirRename {
    CopySubtree,
    Redirect,
    Refuse,
}

pub(crate) struct Policy {
    pub(crate) read_only: bool,
    pub(crate) index: bool,
    pub(crate) crosses_mounts: bool,
    pub(crate) dir_rename: DirRename,
    /// How many removed files may each hold a descriptor.
    pub(crate) most_pins: usize,
    /// Who owns the files that the server creates.
    pub(crate) identity: (u32, u32),
    pub(crate) real_root: bool,
    pub(crate) ids: Ids,
    /// Set if the client cannot name all ids.
    pub(crate) user: Option<User>,
    pub(crate) static_nlink: bool,
    pub(crate) no_acl: bool,
    pub(crate) no_xattrs: bool,
    ino_32_bits: bool,
}

pub(crate) fn rules_for(config: &Config) -> Rules {
    let mut rules = Rules::default();
    rules.namespace = if config.user_xattr { Namespace::User } else { Namespace::Trusted };
    rules.metacopy = config.metacopy;
    rules.oci_whiteouts = config.oci_whiteouts;
    rules.stat_override = config.stat_override;
    rules.stored_owners = config.user_xattr && !is_real_root();
    rules.follow_redirects = match config.redirect_dir {
        Some(RedirectDir::On | RedirectDir::Follow) => true,
        Some(RedirectDir::NoFollow) => false,
        Some(RedirectDir::Off) => !config.user_xattr && sys::kernel_always_follows_redirects(),
        // Any owner of a directory can write a user attribute, and so aim it at what they may not read.
        None => !config.user_xattr,
    };
    rules
}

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
        portable_format::check_layers(config)?;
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
