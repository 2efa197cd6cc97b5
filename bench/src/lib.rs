//! Benchmarks plyfs beside kernel overlayfs and fuse-overlayfs.
