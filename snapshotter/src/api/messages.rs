//! The messages of `containerd.services.snapshots.v1`. Those of one shape share a type, and the
//! snapshotter's name, which is field 1 of each request, is left out.

use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use crate::mounts;
use crate::record::{Kind, Labels, Record};

/// For `Prepare` and `View`.
#[derive(Message)]
pub(super) struct CreateRequest {
    #[prost(string, tag = "2")]
    pub key: String,
    #[prost(string, tag = "3")]
    pub parent: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: Labels,
}

/// For `Mounts`, `Remove`, `Stat` and `Usage`.
#[derive(Message)]
pub(super) struct KeyRequest {
    #[prost(string, tag = "2")]
    pub key: String,
}

#[derive(Message)]
pub(super) struct CommitRequest {
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub key: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: Labels,
    #[prost(string, tag = "5")]
    pub parent: String,
}

#[derive(Message)]
pub(super) struct UpdateRequest {
    #[prost(message, required, tag = "2")]
    pub info: Info,
    #[prost(message, required, tag = "3")]
    pub mask: FieldMask,
}

#[derive(Message)]
pub(super) struct FieldMask {
    #[prost(string, repeated, tag = "1")]
    pub paths: Vec<String>,
}

#[derive(Message)]
pub(super) struct ListRequest {
    #[prost(string, repeated, tag = "2")]
    pub filters: Vec<String>,
}

/// On the wire, a list of one is the same as a single message.
#[derive(Message)]
pub(super) struct MountsResponse {
    #[prost(message, required, tag = "1")]
    mount: Mount,
}

#[derive(Message)]
struct Mount {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    source: String,
    #[prost(string, repeated, tag = "4")]
    options: Vec<String>,
}

/// For `Stat` and `Update`, and for each snapshot of `List`.
#[derive(Message)]
pub(super) struct InfoResponse {
    #[prost(message, required, tag = "1")]
    info: Info,
}

#[derive(Message)]
pub(super) struct Info {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    parent: String,
    #[prost(int32, tag = "3")]
    kind: i32,
    #[prost(message, required, tag = "4")]
    created: Timestamp,
    #[prost(message, required, tag = "5")]
    updated: Timestamp,
    #[prost(btree_map = "string, string", tag = "6")]
    pub labels: Labels,
}

#[derive(Message)]
struct Timestamp {
    #[prost(uint64, tag = "1")]
    seconds: u64,
    #[prost(uint32, tag = "2")]
    nanoseconds: u32,
}

#[derive(Message)]
pub(super) struct UsageResponse {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    #[prost(uint64, tag = "2")]
    pub inodes: u64,
}

impl From<mounts::Mount> for MountsResponse {
    fn from(mounts::Mount { kind, source, options }: mounts::Mount) -> Self {
        Self { mount: Mount { kind: kind.into(), source, options } }
    }
}

impl From<Record> for InfoResponse {
    fn from(record: Record) -> Self {
        let kind = match record.kind {
            Kind::View => 1,
            Kind::Active => 2,
            Kind::Committed => 3,
        };
        let (created, updated) = (record.created.into(), record.updated.into());
        let Record { name, parent, labels, .. } = record;
        Self { info: Info { name, parent, kind, created, updated, labels } }
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { seconds: since.as_secs(), nanoseconds: since.subsec_nanos() }
    }
}
