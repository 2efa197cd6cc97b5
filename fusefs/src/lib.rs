//! Serves a plyfs overlay over FUSE.
