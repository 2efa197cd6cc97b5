//! gRPC: which method each request calls.

mod messages;

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream;
use hyper::body::Incoming;
use hyper::{Request, Response};
use prost::Message;
use prost::bytes::{Buf, BufMut, Bytes};
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::Grpc;
use tonic::{Code, Status};

use self::messages::*;
use crate::error::{Error, Result};
use crate::metrics::Calls;
use crate::record::Kind;
use crate::snapshots::Snapshots;

const SERVICE: &str = "/containerd.services.snapshots.v1.Snapshots/";

/// From a request's message to those of its answer.
type Method = fn(&Snapshots, Bytes) -> Result<Vec<Vec<u8>>>;

const METHODS: [(&str, Method); 10] = [
    ("Prepare", |snapshots, bytes| create(snapshots, Kind::Active, bytes)),
    ("View", |snapshots, bytes| create(snapshots, Kind::View, bytes)),
    ("Mounts", |snapshots, bytes| one(MountsResponse::from(snapshots.mount(&key(bytes)?)?))),
    ("Commit", |snapshots, bytes| {
        let CommitRequest { name, key, labels, parent } = decode(bytes)?;
        snapshots.commit(&key, &name, &parent, labels).and_then(one)
    }),
    ("Remove", |snapshots, bytes| snapshots.remove(&key(bytes)?).and_then(one)),
    ("Stat", |snapshots, bytes| one(InfoResponse::from(snapshots.stat(&key(bytes)?)?))),
    ("Update", |snapshots, bytes| {
        let UpdateRequest { info, mask } = decode(bytes)?;
        one(InfoResponse::from(snapshots.update(&info.name, &info.labels, &mask.paths)?))
    }),
    ("List", |snapshots, bytes| {
        let records = snapshots.list(&decode::<ListRequest>(bytes)?.filters)?;
        Ok(records.into_iter().map(|record| InfoResponse::from(record).encode_to_vec()).collect())
    }),
    ("Usage", |snapshots, bytes| {
        let usage = snapshots.usage(&key(bytes)?)?;
        one(UsageResponse { bytes: usage.bytes, inodes: usage.inodes })
    }),
    ("Cleanup", |snapshots, _| snapshots.clean_up().and_then(one)),
];

fn create(snapshots: &Snapshots, kind: Kind, bytes: Bytes) -> Result<Vec<Vec<u8>>> {
    let CreateRequest { key, parent, labels } = decode(bytes)?;
    one(MountsResponse::from(snapshots.create(kind, &key, &parent, labels)?))
}

fn key(bytes: Bytes) -> Result<String> {
    decode(bytes).map(|KeyRequest { key }| key)
}

fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|error| Error::new(Code::InvalidArgument, error))
}

fn one(message: impl Message) -> Result<Vec<Vec<u8>>> {
    Ok(vec![message.encode_to_vec()])
}

/// On the wire, one answer is the same as a stream of one, so every method is served as a stream.
pub(crate) async fn answer(
    snapshots: Arc<Snapshots>,
    calls: Arc<Calls>,
    request: Request<Incoming>,
) -> Response<Body> {
    let path = request.uri().path();
    let known = METHODS.into_iter().find(|(name, _)| path.strip_prefix(SERVICE) == Some(name));
    // Its request is read like any other. A client that is still sending may miss an earlier answer.
    let refuse: Method = |_, _| Err(Error::new(Code::Unimplemented, "plyfs has no such method"));
    let (name, method) = known.unwrap_or(("Other", refuse));
    let service = tower::service_fn(move |request: tonic::Request<Bytes>| {
        let (snapshots, calls) = (snapshots.clone(), calls.clone());
        // It goes on if the caller leaves, so no change is left half made.
        let call = tokio::task::spawn_blocking(move || {
            let start = Instant::now();
            let outcome = method(&snapshots, request.into_inner());
            let code = outcome.as_ref().map_or_else(|error| error.code, |_| Code::Ok);
            calls.count(name, code, start.elapsed());
            outcome.inspect_err(|error| match code {
                Code::Unknown => tracing::error!("{name}: {}", error.message),
                _ => tracing::debug!("{name}: {code:?}: {}", error.message),
            })
        });
        async {
            let messages = call.await.map_err(|panic| Status::internal(panic.to_string()))??;
            Ok(tonic::Response::new(stream::iter(messages.into_iter().map(Ok))))
        }
    });
    Grpc::new(Encoded).server_streaming(service, request).await
}

/// Passes messages on as bytes, so that tonic's code is compiled once and not for each method.
struct Encoded;

impl Codec for Encoded {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, to: &mut EncodeBuf<'_>) -> std::result::Result<(), Status> {
        to.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> std::result::Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}
