//! The device behind its socket, driven by a VMM whose guest breaks the rules of a virtqueue.

use std::fs::File;
use std::io;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fuse_backend_rs::abi::fuse_abi::*;
use plyfs_virtiofs::device::{self, Settings, Socket};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use vhost::vhost_user::message::VhostUserConfigFlags;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemory, GuestMemoryMmap};
use vmm_sys_util::eventfd::EventFd;

use crate::client::*;

const MEMORY: u64 = 1 << 20;
/// One that is not the first of its thread.
const QUEUE: usize = 5;
const SIZE: u16 = 256;
const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const REQUEST: u64 = 0x3000;
const REPLY: u64 = 0x4000;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

struct Vmm {
    frontend: Frontend,
    memory: GuestMemoryMmap,
    kick: EventFd,
    offered: u16,
    server: JoinHandle<io::Result<()>>,
}

impl Vmm {
    fn attach(guest: &Guest) -> Self {
        let socket = Socket::bind(&guest.path("socket")).unwrap();
        let (adapter, listener) = (guest.adapter.clone(), socket.listener().try_clone().unwrap());
        let mut settings = Settings::default();
        settings.tag = Some("share".parse().unwrap());
        let server = thread::spawn(move || {
            device::restrict_system_calls()?;
            device::serve(adapter, listener, &settings)
        });
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(MEMORY).unwrap();
        let range = (GuestAddress(0), MEMORY as usize, Some(FileOffset::new(file, 0)));
        let memory = GuestMemoryMmap::from_ranges_with_files([range]).unwrap();
        let region = VhostUserMemoryRegionInfo::from_guest_region(memory.iter().next().unwrap());
        let (region, kick) = (region.unwrap(), EventFd::new(0).unwrap());

        let mut frontend = Frontend::connect(guest.path("socket"), 8).unwrap();
        frontend.set_owner().unwrap();
        frontend.set_features(frontend.get_features().unwrap()).unwrap();
        let features = frontend.get_protocol_features().unwrap();
        frontend.set_protocol_features(features).unwrap();
        frontend.set_mem_table(&[region]).unwrap();
        let addresses = VringConfigData {
            queue_max_size: SIZE,
            queue_size: SIZE,
            desc_table_addr: region.userspace_addr,
            avail_ring_addr: region.userspace_addr + AVAILABLE,
            used_ring_addr: region.userspace_addr + USED,
            ..VringConfigData::default()
        };
        frontend.set_vring_num(QUEUE, SIZE).unwrap();
        frontend.set_vring_addr(QUEUE, &addresses).unwrap();
        frontend.set_vring_call(QUEUE, &EventFd::new(0).unwrap()).unwrap();
        frontend.set_vring_kick(QUEUE, &kick).unwrap();
        frontend.set_vring_enable(QUEUE, true).unwrap();
        // Its reply shows that all the above is done.
        let (_, tag) = frontend.get_config(0, 6, VhostUserConfigFlags::empty(), &[0; 6]).unwrap();
        assert_eq!(tag, b"share\0");
        Self { frontend, memory, kick, offered: 0, server }
    }

    fn put(&self, request: &[u8], chain: &[(u64, u32, u16, u16)]) {
        self.memory.write_slice(request, GuestAddress(REQUEST)).unwrap();
        for (n, &(address, length, flags, next)) in chain.iter().enumerate() {
            let descriptor = Descriptor::new(address, length, flags, next);
            self.memory.write_obj(descriptor, GuestAddress(16 * n as u64)).unwrap();
        }
    }

    /// Every slot of the ring names descriptor 0.
    fn announce(&self, index: u16) {
        self.memory.write_obj(index, GuestAddress(AVAILABLE + 2)).unwrap();
        self.kick.write(1).unwrap();
    }

    fn used(&self) -> u16 {
        self.memory.read_obj(GuestAddress(USED + 2)).unwrap()
    }

    fn await_used(&self, count: u16) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while self.used() < count {
            assert!(Instant::now() < deadline, "the device does not answer");
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// `None` if the chain came back without a reply.
    fn offer(&mut self, request: &[u8], chain: &[(u64, u32, u16, u16)]) -> Option<Answer> {
        self.put(request, chain);
        self.offered += 1;
        self.announce(self.offered);
        self.await_used(self.offered);
        let length = self.memory.read_obj(GuestAddress(USED + 8 * u64::from(self.offered)));
        let length: u32 = length.unwrap();
        let mut reply = vec![0; length as usize];
        self.memory.read_slice(&mut reply, GuestAddress(REPLY)).unwrap();
        (length > 0).then(|| unframe(&reply))
    }

    fn disconnect(self) {
        drop(self.frontend);
        self.server.join().unwrap().unwrap();
    }
}

#[test]
fn a_broken_chain_comes_back_and_the_queue_goes_on() {
    let guest = Guest::new();
    let mut vmm = Vmm::attach(&guest);
    let unlink = message(Opcode::Unlink as u32, ROOT_ID, &[b"file\0"]);
    let (asking, room) = ((REQUEST, unlink.len() as u32, NEXT, 1), (REPLY, 99, WRITE, 0));
    let failed = Some(Err(Errno::IO));
    for (chain, expected) in [
        (vec![(REQUEST, 45, NEXT, 0)], None),
        (vec![(REQUEST, 45, NEXT, SIZE)], None),
        (vec![(REQUEST, 45, 0, 0)], None),
        (vec![(MEMORY, 45, NEXT, 1), room], None),
        (vec![(u64::MAX, 45, NEXT, 1), room], None),
        (vec![(0, 16, INDIRECT, 0)], None),
        (vec![(REQUEST, 17, INDIRECT, 0)], None),
        (vec![asking, (REPLY, 99, WRITE | NEXT, 1)], failed.clone()),
        (vec![asking, (REPLY, 99, WRITE | NEXT, 0)], failed.clone()),
        (vec![asking, (REPLY, 1 << 30, WRITE, 0)], failed.clone()),
        (vec![(REQUEST, 0, NEXT, 1), room], Some(Err(Errno::INVAL))),
    ] {
        assert_eq!(vmm.offer(&unlink, &chain), expected, "{chain:?}");
    }
    // More than the ring can hold.
    vmm.announce(vmm.offered + 2 * SIZE);
    assert_ne!(guest.node("file"), 0);
    assert_eq!(vmm.offer(&unlink, &[asking, room]), Some(Ok(vec![])));
    assert_eq!(guest.node("file"), 0);
    vmm.announce(vmm.offered + 2 * SIZE);
    vmm.disconnect();
}

#[test]
fn a_queue_stops_only_once_its_requests_are_answered() {
    let guest = Guest::new();
    guest.write(guest.node("file"), 0, b"to be synced").unwrap();
    let vmm = Vmm::attach(&guest);
    vmm.put(&message(SYNCFS, ROOT_ID, &[]), &[(REQUEST, 40, NEXT, 1), (REPLY, 16, WRITE, 0)]);
    vmm.announce(SIZE);
    vmm.await_used(1);
    let taken = vmm.frontend.get_vring_base(QUEUE).unwrap();
    assert_eq!(u32::from(vmm.used()), taken);
    vmm.disconnect();
}
