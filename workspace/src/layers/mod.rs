//! From a configuration to layers that can be read or mounted.

mod created;
pub mod image;

use anyhow::Result;
use plyfs_host::sys;
use plyfs_image_store::{Image, Store};
use plyfs_overlay::{Config, ConfigError, OpenError, Overlay, Role};
use rustix::fs::Mode;
use rustix::process::umask;

pub use created::Created;

/// Looks up the image that `config` names, if any, and makes it the bottom layer.
pub fn find_image(config: &mut Config) -> Result<Option<Image>> {
    let Some(name) = &config.image_name else { return Ok(None) };
    let image = Store::open(config.store.as_deref())?.image(name)?;
    config.image_name = Some(image.files.name.clone());
    config.image = Some(image.files.clone());
    Ok(Some(image))
}

/// Waits until all of the image has arrived, if it was pulled lazily.
pub fn finish_image(config: &mut Config) -> Result<()> {
    config.image = config.image.as_ref().map(Store::finished).transpose()?;
    Ok(())
}

/// As [`Config::checked`], but the work folder need not be usable.
pub fn for_reading(config: &Config) -> Result<Config> {
    match config.checked() {
        Err(ConfigError::NoAccess { role: Role::Work, .. } | ConfigError::Apart { .. }) => {
            let mut stack = config.clone();
            stack.lowers.splice(..0, stack.upper.take());
            let mut stack = stack.checked()?;
            stack.upper = Some(stack.lowers.remove(0));
            stack.work.clone_from(&config.work);
            Ok(stack)
        }
        checked => Ok(checked?),
    }
}

/// Opens the layers, with the process set up to serve them.
pub fn open(config: &Config) -> Result<Overlay, OpenError> {
    // The kernel has already applied the caller's umask, or left it to a default ACL.
    umask(Mode::empty());
    if let Err(error) = sys::raise_descriptor_limit() {
        tracing::debug!("keeping the soft descriptor limit: {error}");
    }
    Overlay::open(config)
}
