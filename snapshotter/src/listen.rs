//! Connections: gRPC on the socket, and HTTP for the metrics.

use std::convert::Infallible;
use std::net::TcpListener;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use plyfs_host::Socket;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::api;
use crate::metrics::{self, Calls};
use crate::snapshots::Snapshots;

/// How long calls that are under way get to end. Each is safe against a crash.
const GRACE: Duration = Duration::from_secs(5);
/// Anyone who reaches the metrics may connect, and must not use up the descriptors.
const MOST_SCRAPERS: usize = 16;
const LONGEST_SCRAPE: Duration = Duration::from_secs(10);

/// Serves until `wait_for_stop` returns.
pub(crate) fn serve(
    snapshots: &Arc<Snapshots>,
    (socket, metrics): (Socket, Option<TcpListener>),
    wait_for_stop: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (calls, (stop, mut stopped)) = (Arc::new(Calls::default()), watch::channel(()));
    let signal = stop.clone();
    thread::Builder::new().name("signals".into()).spawn(move || {
        wait_for_stop();
        signal.send_replace(());
    })?;
    let served = runtime.block_on(async {
        if let Some(listener) = metrics {
            listener.set_nonblocking(true)?;
            tokio::spawn(serve_metrics(listener.try_into()?, snapshots.clone(), calls.clone()));
        }
        socket.listener().set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(socket.listener().try_clone()?)?;
        loop {
            let for_connection = stopped.clone();
            match select(pin!(stopped.changed()), pin!(listener.accept())).await {
                Either::Left(_) => break,
                Either::Right((Ok((stream, _)), _)) => {
                    tokio::spawn(serve_calls(
                        stream,
                        snapshots.clone(),
                        calls.clone(),
                        for_connection,
                    ));
                }
                Either::Right((Err(error), _)) => pause_after(error).await,
            }
        }
        drop((socket, listener, stopped));
        if timeout(GRACE, stop.closed()).await.is_err() {
            tracing::warn!("stopping while calls are under way");
        }
        Ok(())
    });
    runtime.shutdown_background();
    served
}

async fn serve_calls(
    stream: tokio::net::UnixStream,
    snapshots: Arc<Snapshots>,
    calls: Arc<Calls>,
    mut stopped: watch::Receiver<()>,
) {
    let service = service_fn(|request| {
        api::answer(snapshots.clone(), calls.clone(), request).map(Ok::<_, Infallible>)
    });
    // containerd has one connection, on which a slow pull must not keep other calls waiting.
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.max_concurrent_streams(None);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let ended = match select(connection.as_mut(), pin!(stopped.changed())).await {
        Either::Left((ended, _)) => ended,
        Either::Right(_) => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!("a connection failed: {error}");
    }
}

async fn serve_metrics(
    listener: tokio::net::TcpListener,
    snapshots: Arc<Snapshots>,
    calls: Arc<Calls>,
) {
    let places = Arc::new(Semaphore::new(MOST_SCRAPERS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (snapshots, calls) = (snapshots.clone(), calls.clone());
        let service = service_fn(move |request| scrape(snapshots.clone(), calls.clone(), request));
        match listener.accept().await {
            Ok((stream, _)) => {
                let mut builder = http1::Builder::new();
                builder.keep_alive(false).timer(TokioTimer::new());
                let connection = builder.serve_connection(TokioIo::new(stream), service);
                tokio::spawn(timeout(LONGEST_SCRAPE, connection).map(|_| drop(place)));
            }
            Err(error) => pause_after(error).await,
        }
    }
}

async fn scrape(
    snapshots: Arc<Snapshots>,
    calls: Arc<Calls>,
    request: Request<Incoming>,
) -> io::Result<Response<String>> {
    let (status, text) = if request.uri().path() == "/metrics" {
        match tokio::task::spawn_blocking(move || metrics::page(&snapshots, &calls)).await? {
            Ok(page) => (StatusCode::OK, page),
            Err(error) => {
                tracing::error!("cannot read the counters: {error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "see the snapshotter's log\n".into())
            }
        }
    } else {
        (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".into())
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    let kind = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, kind);
    Ok(response)
}

/// Without a free descriptor, trying again at once would only spin.
async fn pause_after(error: io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    sleep(Duration::from_secs(1)).await;
}
