//! Joining a guest's NFS client to fuser's server, which listens only on a Unix socket.
//!
//! The client connects to the guest's loopback. From there one serial port carries each connection
//! in turn to the host, so neither side needs a network.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};

pub(super) const EXPORT: &str = "127.0.0.1:/plyfs";
/// No attribute is cached, so that no result depends on how long a step took.
pub(super) const OPTIONS: &CStr =
    c"vers=4.1,addr=127.0.0.1,clientaddr=127.0.0.1,port=2049,actimeo=0,lookupcache=positive";

/// One end of the serial port. What arrives goes to the connection that was joined last.
pub(super) struct Line {
    port: Arc<File>,
    joined: Arc<Mutex<Option<Arc<File>>>>,
}

/// Goes on until `from` ends. What a closed connection cannot take is nobody's any more.
fn pump(mut from: &File, to: impl Fn() -> Option<Arc<File>>) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        drop(to().map(|to| (&*to).write_all(&buffer[..length])));
    }
}

impl Line {
    pub(super) fn new(port: OwnedFd) -> io::Result<Self> {
        let line = Self { port: Arc::new(port.into()), joined: Arc::default() };
        let (port, joined) = (line.port.clone(), line.joined.clone());
        thread::Builder::new().spawn(move || pump(&port, || joined.lock().ok()?.clone()))?;
        Ok(line)
    }

    fn join(&self, connection: OwnedFd) -> Result<()> {
        let (connection, port) = (Arc::new(File::from(connection)), self.port.clone());
        *self.joined.lock().ok().context("the line has failed")? = Some(connection.clone());
        thread::Builder::new().spawn(move || pump(&connection, || Some(port.clone())))?;
        Ok(())
    }

    /// The mount table names the socket, as `<SOCKET>:/plyfs`.
    pub(super) fn join_server_of(&self, mountpoint: &Path) -> Result<()> {
        let table = fs::read_to_string("/proc/self/mounts")?;
        let mut mounts = table.lines().filter_map(|line| line.split_once(">:/plyfs "));
        let ours = mounts.find(|(_, rest)| rest.split(' ').next() == mountpoint.to_str());
        let socket = ours.context("this plyfs serves no NFS: see conformance/nfs/build")?.0;
        self.join(UnixStream::connect(socket.trim_start_matches('<'))?.into())
    }
}

/// The guest's half. `server` is the serial port, or the socket of a server in the guest itself.
/// It prints its `port`, by default a free one, as soon as it listens.
pub(crate) fn bridge(server: &Path, port: Option<u16>) -> Result<()> {
    let is_socket = server.metadata()?.file_type().is_socket();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.unwrap_or(0)))?;
    let accept = || -> io::Result<OwnedFd> {
        let (client, _) = listener.accept()?;
        client.set_nodelay(true).map(|()| client.into())
    };
    let line = Line::new(match is_socket {
        true => UnixStream::connect(server)?.into(),
        false => File::options().read(true).write(true).open(server)?.into(),
    })?;
    println!("{}", listener.local_addr()?.port());
    loop {
        line.join(accept()?)?;
    }
}
