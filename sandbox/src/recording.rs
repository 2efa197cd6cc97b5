//! Passing a command's output on while keeping it, and playing it back.
//!
//! A record is a byte for the stream, 1 or 2, a 32-bit little-endian length, and that many bytes.

use std::fs::File;
use std::io::{self, BufRead, ErrorKind, PipeReader, Read, Seek, Write};
use std::sync::Arc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::Command;

/// The ends of the pipes that a command has as its stdout and stderr.
pub struct Recorder {
    pipes: [PipeReader; 2],
    log: File,
}

impl Recorder {
    /// Has `command` write to pipes, and read nothing. `log` is an empty file.
    pub fn new(command: &mut Command, log: File) -> io::Result<Self> {
        let ((stdout, to_stdout), (stderr, to_stderr)) = (io::pipe()?, io::pipe()?);
        command.outputs = Some(Arc::new([to_stdout, to_stderr]));
        Ok(Self { pipes: [stdout, stderr], log })
    }

    /// Does its work on a thread until `run` returns, by when the command must have ended. Also
    /// gives the whole log, to be read from its start.
    pub fn during<T>(self, run: impl FnOnce() -> T) -> io::Result<(T, io::Result<File>)> {
        // plyfs's own processes hold the pipes open, so those never end.
        let (ended, end) = io::pipe()?;
        thread::scope(|scope| {
            let copier = thread::Builder::new().spawn_scoped(scope, move || self.copy(&ended))?;
            let outcome = run();
            drop(end);
            Ok((outcome, copier.join().unwrap_or_else(|_| Err(io::Error::other("a panic")))))
        })
    }

    fn copy(mut self, ended: &PipeReader) -> io::Result<File> {
        let (mut buffer, mut failure) = (vec![0; 1 << 16], None);
        loop {
            let [stdout, stderr] = &self.pipes;
            // The end is looked at first, so that no last output can come after the look at its pipe.
            let mut sources = [ended, stdout, stderr].map(|it| PollFd::new(it, PollFlags::IN));
            retry_on_intr(|| poll(&mut sources, None))?;
            let ready = sources.map(|source| source.revents().contains(PollFlags::IN));
            if !ready[1] && !ready[2] {
                return failure.map_or_else(|| self.log.rewind().map(|()| self.log), Err);
            }
            for (stream, pipe) in (1..).zip(&mut self.pipes).filter(|it| ready[usize::from(it.0)]) {
                let length = pipe.read(&mut buffer)?;
                let record =
                    [&[stream][..], &(length as u32).to_le_bytes(), &buffer[..length]].concat();
                // It goes on, or the command would wait for ever on a full pipe.
                let done = pass_on(stream, &buffer[..length]).and(self.log.write_all(&record));
                failure = failure.or(done.err());
            }
        }
    }
}

/// Writes what a [`Recorder`] kept to stdout and stderr.
pub fn replay(mut log: impl BufRead) -> io::Result<()> {
    while !log.fill_buf()?.is_empty() {
        let (mut header, mut bytes) = ([0; 5], Vec::new());
        log.read_exact(&mut header)?;
        let [stream, length @ ..] = header;
        log.by_ref().take(u32::from_le_bytes(length).into()).read_to_end(&mut bytes)?;
        pass_on(stream, &bytes)?;
    }
    Ok(())
}

/// A reader that has left wants no more, which is no error.
fn pass_on(stream: u8, mut bytes: &[u8]) -> io::Result<()> {
    let to = if stream == 1 { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(to, bytes)).map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            // Some CI runners hand on a pipe that does not block.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                retry_on_intr(|| poll(&mut [PollFd::new(&to, PollFlags::OUT)], None))?;
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
