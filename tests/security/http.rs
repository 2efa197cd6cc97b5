//! A small HTTP server on loopback, which remembers what it was asked.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug, Default)]
pub(crate) struct Request {
    pub(crate) method: String,
    /// With its query.
    pub(crate) path: String,
    pub(crate) authorization: Option<String>,
    pub(crate) proxy_authorization: Option<String>,
    pub(crate) body: Vec<u8>,
}

pub(crate) struct Response {
    status: u16,
    header: String,
    body: Vec<u8>,
}

impl Response {
    pub(crate) fn of(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, header: String::new(), body: body.into() }
    }

    pub(crate) fn with_header(status: u16, name: &str, value: &str) -> Self {
        Self { header: format!("{name}: {value}\r\n"), ..Self::of(status, "") }
    }
}

pub(crate) struct Server {
    /// With its port, which makes it an origin of its own.
    pub(crate) host: String,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) fn start(mut answer: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { host: listener.local_addr().unwrap().to_string(), seen: Arc::default() };
        let seen = server.seen.clone();
        thread::spawn(move || {
            for mut client in listener.incoming().map(Result::unwrap) {
                let Ok(request) = read(&client) else { continue };
                let Response { status, header, mut body } = answer(&request);
                let head = format!(
                    "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{header}\r\n",
                    body.len()
                );
                if request.method == "HEAD" {
                    body.clear();
                }
                seen.lock().unwrap().push(request);
                // The client may have had enough.
                let _ = client.write_all(&[head.into(), body].concat());
            }
        });
        server
    }

    /// The requests since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}

fn read(client: &TcpStream) -> io::Result<Request> {
    let mut reader = BufReader::new(client);
    // A client tries TLS first.
    if !reader.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let head = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head: Vec<_> = head.collect();
    let field = |wanted| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|it| it.1.to_owned())
    };
    let mut body = vec![0; field("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let [method, path] = [0, 1].map(|at| head[0].split(' ').nth(at).unwrap().to_owned());
    let [authorization, proxy_authorization] = ["authorization", "proxy-authorization"].map(field);
    Ok(Request { method, path, authorization, proxy_authorization, body })
}
