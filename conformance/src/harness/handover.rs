//! Lets one server after another serve a VM's one vhost-user device, so that a mount costs no boot.
//!
//! What the VMM says to the first server is recorded, and said again to each later one, with the
//! queues' positions as the last server left them. Requests never pass through here: they go
//! through the guest's memory and the descriptors that the messages carry.

use std::collections::BTreeMap;
use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const SET_VRING_BASE: u32 = 10;
const GET_VRING_BASE: u32 = 11;
const SET_VRING_KICK: u32 = 12;
/// The `GET_*` requests, which are always answered.
const QUESTIONS: [u32; 7] = [1, GET_VRING_BASE, 15, 17, 24, 36, 40];
const VERSION: u32 = 1;
const NEEDS_REPLY: u32 = 8;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(32));

struct Message {
    request: u32,
    flags: u32,
    body: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Message {
    fn receive(mut from: &UnixStream) -> Result<Self> {
        let mut header = [[0; 4]; 3];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(header.as_flattened_mut())];
        let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
        let received = net::recvmsg(from, buffers, &mut control, flags)?.bytes;
        ensure!(received == size_of_val(&header), "the vhost-user socket was closed");
        let [request, flags, size] = header.map(u32::from_ne_bytes);
        let mut message =
            Self { request, flags, body: vec![0; size as usize], descriptors: Vec::new() };
        from.read_exact(&mut message.body)?;
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = part {
                message.descriptors.extend(descriptors);
            }
        }
        Ok(message)
    }

    fn send(&self, to: &UnixStream) -> Result<()> {
        let header = [self.request, self.flags, self.body.len() as u32].map(u32::to_ne_bytes);
        let descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        let buffers = [IoSlice::new(header.as_flattened()), IoSlice::new(&self.body)];
        net::sendmsg(to, &buffers, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Sends this, and returns the reply if one is due.
    fn ask(&self, server: &UnixStream) -> Result<Option<Self>> {
        self.send(server)?;
        let due = QUESTIONS.contains(&self.request) || self.flags & NEEDS_REPLY != 0;
        due.then(|| Self::receive(server)).transpose()
    }

    /// The first bytes of a message about a queue, which name it.
    fn queue(&self) -> Result<[u8; 4]> {
        self.body.first_chunk().copied().context("a message names no queue")
    }
}

/// What a server has to be told of the device.
#[derive(Default)]
pub(super) struct Device {
    set_up: Vec<Message>,
    /// For each queue, the body of the `SET_VRING_BASE` that resumes it.
    positions: BTreeMap<[u8; 4], Vec<u8>>,
}

impl Device {
    /// Passes on and records one message of the VMM's.
    pub(super) fn relay(&mut self, vmm: &UnixStream, server: &UnixStream) -> Result<()> {
        let message = Message::receive(vmm).context("the VMM has ended")?;
        if let Some(reply) = message.ask(server)? {
            reply.send(vmm)?;
        }
        if message.request == SET_VRING_BASE {
            self.positions.insert(message.queue()?, message.body.clone());
        }
        self.set_up.push(message);
        Ok(())
    }

    pub(super) fn give_to(&mut self, server: &UnixStream) -> Result<()> {
        for message in &mut self.set_up {
            if message.request == SET_VRING_BASE {
                message.body = self.positions[&message.queue()?].clone();
            }
            message.ask(server)?;
        }
        // As a VMM does when it resumes: a queue may have been stopped with the guest's kicks off.
        let kicks = self.set_up.iter().filter(|message| message.request == SET_VRING_KICK);
        for kick in kicks.flat_map(|message| &message.descriptors) {
            rustix::io::write(kick, &1u64.to_ne_bytes())?;
        }
        Ok(())
    }

    /// Stops the queues.
    pub(super) fn take_from(&mut self, server: &UnixStream) -> Result<()> {
        for position in self.positions.values_mut() {
            let (request, body) = (GET_VRING_BASE, position.clone());
            Message { request, flags: VERSION, body, descriptors: Vec::new() }.send(server)?;
            *position = Message::receive(server)?.body;
        }
        Ok(())
    }
}
