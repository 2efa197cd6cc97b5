//! What docs/reference/security.md claims. The claims that need mounts are in `commands/scenarios/security.sh`.

mod claims;
#[cfg(feature = "registry")]
mod http;
#[cfg(feature = "registry")]
mod registry;
