//! OCI images, kept so that they can be mounted without unpacking.

mod layer;
