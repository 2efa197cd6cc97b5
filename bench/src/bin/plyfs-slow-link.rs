//! A TCP relay on loopback that is as slow as a real network, for `bench/lazy`.
//!
//! All connections share one line in each direction, and a new one costs a round trip. TCP's slow
//! start and losses are not modelled.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;

const PACKET: usize = 16 << 10;
/// A connection may queue this far ahead, so that a late wake-up leaves the line no gap.
const QUEUE: Duration = Duration::from_millis(5);

/// Relay one loopback port to another, slowly
#[derive(Parser)]
struct Args {
    /// The port to listen on
    from: u16,
    /// The port of the server
    to: u16,
    /// Megabits a second, in each direction
    #[arg(long, default_value_t = 100.0)]
    rate: f64,
    /// Milliseconds for a round trip
    #[arg(long, default_value_t = 20)]
    delay: u64,
    /// Keep in this file how many bytes the server has sent
    #[arg(long, value_name = "FILE")]
    count: PathBuf,
}

struct Line {
    seconds_per_byte: f64,
    latency: Duration,
    /// When it is free again, and the bytes so far.
    state: Mutex<(Instant, u64)>,
    count: Option<File>,
}

impl Line {
    /// When `bytes` will have been sent.
    fn book(&self, bytes: usize) -> io::Result<Instant> {
        let mut state = self.state.lock().expect("no thread panics with it");
        let takes = Duration::from_secs_f64(bytes as f64 * self.seconds_per_byte);
        *state = (state.0.max(Instant::now()) + takes, state.1 + bytes as u64);
        let total = format!("{:<20}\n", state.1);
        self.count.iter().try_for_each(|file| file.write_all_at(total.as_bytes(), 0))?;
        Ok(state.0)
    }

    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let (send, packets) = mpsc::channel::<(Instant, Vec<u8>)>();
        thread::scope(|scope| {
            scope.spawn(move || {
                let delivered = packets.iter().try_for_each(|(due, packet)| {
                    sleep_until(due);
                    to.write_all(&packet)
                });
                // The other end may have closed already.
                drop(to.shutdown(if delivered.is_ok() { Shutdown::Write } else { Shutdown::Both }));
            });
            let mut packet = [0; PACKET];
            while let Ok(length @ 1..) = from.read(&mut packet)
                && let Ok(sent) = self.book(length)
                && send.send((sent + self.latency, packet[..length].into())).is_ok()
            {
                sleep_until(sent - QUEUE);
            }
            drop(send);
        });
    }
}

fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}

fn main() -> io::Result<()> {
    let args = Args::parse();
    let round_trip = Duration::from_millis(args.delay);
    let [up, down] = &[None, Some(File::create(&args.count)?)].map(|count| Line {
        seconds_per_byte: 8.0 / (args.rate * 1e6),
        latency: round_trip / 2,
        state: Mutex::new((Instant::now(), 0)),
        count,
    });
    down.book(0)?;
    let relay = |client: TcpStream| {
        thread::sleep(round_trip);
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, args.to))?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        thread::scope(|scope| {
            scope.spawn(|| up.carry(&client, &server));
            down.carry(&server, &client);
        });
        io::Result::Ok(())
    };
    thread::scope(|scope| {
        for client in TcpListener::bind((Ipv4Addr::LOCALHOST, args.from))?.incoming() {
            scope.spawn(|| client.and_then(relay).inspect_err(|error| eprintln!("{error}")));
        }
        Ok(())
    })
}
