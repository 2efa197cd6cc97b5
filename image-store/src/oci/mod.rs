//! The documents that describe an image, read as other tools read them. Nothing here touches the store.

pub(crate) mod config;
pub(crate) mod date;
pub(crate) mod digest;
pub(crate) mod go_json;
pub(crate) mod manifest;
pub(crate) mod platform;
