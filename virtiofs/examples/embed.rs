//! A VMM's virtiofs device with no socket and no second process.
//!
//!     cargo run -p plyfs-virtiofs --example embed -- FOLDER NAME
//!
//! `on_kick` is all that the VMM adds. The rest plays a guest that mounts and looks up NAME.

use std::error::Error;
use std::sync::Arc;

use fuse_backend_rs::abi::fuse_abi::{EntryOut, InHeader, InitIn, Opcode, OutHeader, ROOT_ID};
use plyfs_overlay::{Config, Overlay};
use plyfs_virtiofs::virtio_queue::desc::split::Descriptor;
use plyfs_virtiofs::virtio_queue::{Queue, QueueT};
use plyfs_virtiofs::vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};
use plyfs_virtiofs::{Adapter, Options};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Answers what the guest has queued. The VMM then raises the queue's interrupt.
fn on_kick(adapter: &Adapter, queue: &mut Queue, memory: &GuestMemoryMmap) -> Result {
    while let Some(chain) = queue.pop_descriptor_chain(memory) {
        let head = chain.head_index();
        queue.add_used(memory, head, adapter.handle_chain(memory, chain))?;
    }
    Ok(())
}

const AVAILABLE: u32 = 0x1000;
const USED: u32 = 0x2000;
const REQUEST: u64 = 0x3000;
const REPLY: u64 = 0x5000;

fn main() -> Result {
    let [_, folder, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: embed FOLDER NAME".into());
    };
    let mut config = Config::default();
    config.lowers.push(folder.into());
    let config = config.checked()?;
    let adapter = Adapter::new(Arc::new(Overlay::open(&config)?), &config, Options::default());

    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 16)])?;
    let mut queue = Queue::new(16)?;
    queue.set_avail_ring_address(Some(AVAILABLE), None);
    queue.set_used_ring_address(Some(USED), None);
    queue.set_ready(true);

    let init = InitIn { major: 7, minor: 37, ..InitIn::default() };
    let name = format!("{name}\0");
    for (opcode, body) in [(Opcode::Init, init.as_slice()), (Opcode::Lookup, name.as_bytes())] {
        offer(&memory, queue.next_avail() + 1, opcode, body)?;
        on_kick(&adapter, &mut queue, &memory)?;
    }
    let header: OutHeader = memory.read_obj(GuestAddress(REPLY))?;
    let entry: EntryOut = memory.read_obj(GuestAddress(REPLY + size_of::<OutHeader>() as u64))?;
    match (header.error, entry.nodeid) {
        (0, 0) => println!("no such name"),
        (0, _) => println!("mode {:o}, {} bytes", entry.attr.mode, entry.attr.size),
        (errno, _) => return Err(std::io::Error::from_raw_os_error(-errno).into()),
    }
    Ok(())
}

/// What the guest's driver does for its `count`th request.
fn offer(memory: &GuestMemoryMmap, count: u16, opcode: Opcode, body: &[u8]) -> Result {
    const HAS_NEXT: u16 = 1;
    const WRITABLE: u16 = 2;
    let len = (size_of::<InHeader>() + body.len()) as u32;
    let header = InHeader { len, opcode: opcode as u32, nodeid: ROOT_ID, ..InHeader::default() };
    memory.write_slice(&[header.as_slice(), body].concat(), GuestAddress(REQUEST))?;
    memory.write_obj(Descriptor::new(REQUEST, len, HAS_NEXT, 1), GuestAddress(0))?;
    memory.write_obj(Descriptor::new(REPLY, 4096, WRITABLE, 0), GuestAddress(16))?;
    Ok(memory.write_obj(count, GuestAddress(u64::from(AVAILABLE) + 2))?)
}
