//! A relay in front of a registry on loopback, which spoils its answers to range requests.
//!
//! It prints a line for each answer with a blob: the digest, the first byte, and how many were sent.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use clap::{Parser, ValueEnum};

/// Relay one loopback port to a registry on another, with faults
#[derive(Parser)]
struct Args {
    /// The port to listen on
    from: u16,
    /// The registry's port
    to: u16,
    /// Has the faults, of which each range request gets one at random; it is read each time
    faults: PathBuf,
    /// Demand tokens, and let all of them expire after this many requests
    #[arg(long, value_name = "REQUESTS")]
    tokens: Option<u64>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Fault {
    None,
    /// One byte differs.
    Corrupt,
    /// All bytes are zero.
    Blank,
    /// The connection closes halfway.
    Truncate,
    /// The answer has only the first half, and says so.
    Short,
    /// Nothing more comes after the first half.
    Stall,
    /// Nothing comes at all.
    Silence,
    /// A byte comes now and then.
    Drip,
    /// The connection closes without an answer.
    Drop,
    /// The range is ignored.
    Whole,
    /// The answer says that it starts elsewhere.
    Misplace,
    /// 503
    Busy,
    /// 404
    Gone,
}

struct Relay {
    args: Args,
    random: Mutex<fastrand::Rng>,
    requests: AtomicU64,
}

fn field<'a>(head: &'a [String], name: &str) -> Option<&'a str> {
    let mut fields = head.iter().filter_map(|line| line.split_once(": "));
    fields.find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

fn read_head(stream: &mut impl BufRead) -> Vec<String> {
    stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

fn write_head(mut to: &TcpStream, head: &[String], more: &str) -> io::Result<()> {
    let is_own = |line: &&String| {
        let line = line.to_ascii_lowercase();
        ["connection:", "content-length:"].iter().any(|name| line.starts_with(name))
    };
    let lines: String =
        head.iter().filter(|line| !is_own(line)).flat_map(|it| [it, "\r\n"]).collect();
    to.write_all(format!("{lines}{more}Connection: close\r\n\r\n").as_bytes())
}

fn answer(mut to: &TcpStream, status: u16, fields: &str, body: &str) -> io::Result<()> {
    let fields = format!("{fields}Content-Length: {}\r\n", body.len());
    write_head(to, &[format!("HTTP/1.1 {status} X")], &fields)?;
    to.write_all(body.as_bytes())
}

impl Relay {
    fn below(&self, end: usize) -> usize {
        self.random.lock().expect("no thread panics with it").usize(..end.max(1))
    }

    fn fault(&self) -> Fault {
        let text = fs::read_to_string(&self.args.faults).unwrap_or_default();
        let words: Vec<_> = text.split_whitespace().collect();
        let word = words.get(self.below(words.len()));
        word.map_or(Fault::None, |word| {
            Fault::from_str(word, false).expect("there is no such fault")
        })
    }

    /// Answers a request for a token, or one that lacks a valid one. `false` for any other.
    fn sign_in(&self, client: &TcpStream, head: &[String]) -> io::Result<bool> {
        let Some(lifetime) = self.args.tokens else { return Ok(false) };
        let token = self.requests.load(Relaxed) / lifetime;
        if head[0].starts_with("GET /token") {
            answer(client, 200, "", &format!(r#"{{"token": "t{token}"}}"#))?;
        } else if field(head, "authorization") != Some(&format!("Bearer t{token}")) {
            let realm = format!("http://127.0.0.1:{}/token", self.args.from);
            answer(client, 401, &format!("WWW-Authenticate: Bearer realm=\"{realm}\"\r\n"), "")?;
        } else {
            self.requests.fetch_add(1, Relaxed);
            return Ok(false);
        }
        Ok(true)
    }

    fn serve(&self, client: &TcpStream) -> io::Result<()> {
        let mut request = BufReader::new(client);
        // A client tries TLS first.
        if !request.fill_buf()?.starts_with(b"GET ") {
            return Ok(());
        }
        let mut head = read_head(&mut request);
        if self.sign_in(client, &head)? {
            return Ok(());
        }
        let fault = field(&head, "range").map_or(Fault::None, |_| self.fault());
        let mut until_closed = || io::copy(&mut request, &mut io::sink()).map(drop);
        match fault {
            Fault::Drop => return Ok(()),
            Fault::Silence => return until_closed(),
            Fault::Busy => return answer(client, 503, "", "busy"),
            Fault::Gone => return answer(client, 404, "", "gone"),
            Fault::Whole => head.retain(|line| !line.to_ascii_lowercase().starts_with("range:")),
            _ => {}
        }
        head[0] = head[0].replace("HTTP/1.1", "HTTP/1.0");
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, self.args.to))?;
        write_head(&server, &head, "")?;
        let (mut server, mut body) = (BufReader::new(server), Vec::new());
        let mut reply = read_head(&mut server);
        server.read_to_end(&mut body)?;
        let (length, spot) = (body.len(), self.below(body.len()));
        match fault {
            Fault::Corrupt => body.get_mut(spot).into_iter().for_each(|byte| *byte ^= 0x55),
            Fault::Blank => body.fill(0),
            Fault::Truncate | Fault::Short | Fault::Stall => body.truncate(length / 2),
            Fault::Misplace => {
                reply.iter_mut().for_each(|line| *line = line.replace("bytes ", "bytes 1"))
            }
            _ => {}
        }
        if let Some(digest) = head[0].split("/blobs/").nth(1).and_then(|it| it.split(' ').next()) {
            let start = field(&head, "range").and_then(|range| range.split(['=', '-']).nth(1));
            println!("{digest} {} {}", start.unwrap_or("0"), body.len());
        }
        let stated = if fault == Fault::Short { body.len() } else { length };
        write_head(client, &reply, &format!("Content-Length: {stated}\r\n"))?;
        for piece in body.chunks(if fault == Fault::Drip { 1 } else { usize::MAX }) {
            (&*client).write_all(piece)?;
            thread::sleep(Duration::from_millis(if fault == Fault::Drip { 100 } else { 0 }));
        }
        if fault == Fault::Stall { until_closed() } else { Ok(()) }
    }
}

fn main() -> io::Result<()> {
    let args = Args::parse();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.from))?;
    let relay =
        &Relay { random: fastrand::Rng::with_seed(args.seed).into(), args, requests: 0.into() };
    thread::scope(|scope| {
        for client in listener.incoming() {
            // A client may leave at any time.
            scope.spawn(move || drop(client.and_then(|client| relay.serve(&client))));
        }
    });
    Ok(())
}
