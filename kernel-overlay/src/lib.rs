//! Probes and mounts kernel overlayfs from a plyfs configuration.
