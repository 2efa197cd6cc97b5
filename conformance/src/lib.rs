//! Compares any overlay with kernel overlayfs.
