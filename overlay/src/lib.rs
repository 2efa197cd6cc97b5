//! The plyfs engine: a layer index under one writable layer.

mod config;

pub use config::*;
