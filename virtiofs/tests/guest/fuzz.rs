//! Sound requests with random damage, served under the system call filter.

use fuse_backend_rs::abi::fuse_abi::*;
use plyfs_virtiofs::device::restrict_system_calls;
use rustix::io::Errno;
use vm_memory::ByteValued;

use crate::client::*;
use crate::malformed::{naming, touching_data};

const NAMES: [&str; 10] =
    ["file", "dir", "sub", "inner", "fifo", "to_folder", "to_file", "secret", "moved", "new"];
const ATTRIBUTES: [&str; 6] = [
    "user.a\0",
    "system.posix_acl_access\0",
    "security.capability\0",
    "trusted.overlay.redirect\0",
    "user.overlay.opaque\0",
    "user.containers.override_stat\0",
];

/// The fuzzer's input, read as choices.
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
    fn below(&mut self, end: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % end)
    }

    fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())].clone()
    }
}

fn sound_request(choices: &mut Choices<'_>, nodes: &[u64]) -> Vec<u8> {
    let (node, other) = (choices.pick(nodes), choices.pick(nodes));
    let (name, attribute) = (choices.pick(&NAMES).as_bytes(), choices.pick(&ATTRIBUTES).as_bytes());
    let valid = (choices.below(16) << 8 | choices.below(256)) as u32;
    let change = SetattrIn { valid, mode: 0o755, ..Default::default() };
    let request = |opcode: Opcode, parts: &[&[u8]]| message(opcode as u32, node, parts);
    let requests = match choices.below(5) {
        0 => vec![request(Opcode::Lookup, &[name, b"\0"])],
        1 | 2 => naming(node, name, other),
        3 => touching_data(node),
        _ => vec![
            request(Opcode::Getattr, &[&[0; 16]]),
            request(Opcode::Setattr, &[change.as_slice()]),
            request(Opcode::Readlink, &[]),
            request(Opcode::Statfs, &[]),
            request(Opcode::Fsync, &[&[0; 16]]),
            request(Opcode::Readdirplus, &[ReadIn { size: 999, ..ReadIn::default() }.as_slice()]),
            request(Opcode::Setxattr, &[&10u128.to_le_bytes(), attribute, b"../outside"]),
            request(Opcode::Getxattr, &[&99u64.to_le_bytes(), attribute]),
            request(Opcode::Listxattr, &[&99u64.to_le_bytes()]),
            request(Opcode::Removexattr, &[attribute]),
            request(Opcode::Forget, &[&1u64.to_le_bytes()]),
            request(Opcode::BatchForget, &[&[1, other, 1].map(u64::to_le_bytes).concat()]),
            message(TMPFILE, node, &[&[0; 16]]),
        ],
    };
    choices.pick(&requests)
}

fn damage(choices: &mut Choices<'_>, request: &mut Vec<u8>) {
    let at = choices.below(request.len());
    let patch = match choices.below(8) {
        0 => return request.truncate(at + 1),
        1 => {
            return request.iter_mut().skip(4).take(1).for_each(|op| *op = choices.below(54) as u8);
        }
        2 => choices.pick(&[&b"/"[..], b"..\0", b"../", b"\0"]).into(),
        3 | 4 => {
            choices.pick(&[0, u64::MAX, 1 << 63, i64::MAX as u64, 1 << 32]).to_le_bytes().into()
        }
        _ => vec![choices.below(256) as u8],
    };
    let start = if patch.len() == 8 { at & !3 } else { at };
    request[start..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = new);
}

/// Keeps a valid request from filling the disk or naming a real device.
fn tame(opcode: u32, request: &mut [u8]) {
    let (at, patch) = match opcode {
        _ if opcode == Opcode::Fallocate as u32 => (58, vec![0; 6]),
        _ if opcode == Opcode::CopyFileRange as u32 => (82, vec![0; 6]),
        _ if opcode == Opcode::Mknod as u32 => (44, NO_DEVICE.to_le_bytes().into()),
        _ => return,
    };
    request.iter_mut().skip(at).zip(patch).for_each(|(byte, new)| *byte = new);
}

/// Returns how many requests succeeded.
fn run(guest: &Guest, input: &[u8]) -> usize {
    let (mut choices, mut nodes, mut succeeded) = (Choices(input), vec![ROOT_ID], 0);
    while !choices.0.is_empty() {
        nodes.push(ROOT_ID);
        let mut request = sound_request(&mut choices, &nodes[nodes.len().saturating_sub(24)..]);
        let sound = parse::<InHeader>(&request).opcode;
        (0..choices.below(3)).for_each(|_| damage(&mut choices, &mut request));
        let opcode = request.get(4..8).map_or(0, parse::<u32>);
        tame(opcode, &mut request);
        let room = if choices.below(20) == 0 { 16 + choices.below(200) } else { 8192 };
        let reply = guest.exchange(&request, room);
        let context = || format!("{request:?}");
        assert!(!reply.windows(SECRET.len()).any(|part| part == SECRET), "{}", context());
        if reply.is_empty() {
            let silent = [Opcode::Forget, Opcode::BatchForget, Opcode::Interrupt];
            assert!(silent.map(|op| op as u32).contains(&opcode), "{}", context());
            continue;
        }
        match unframe(&reply) {
            Err(Errno::IO) => panic!("the server failed or panicked at {}", context()),
            Err(Errno::NOSYS) if opcode == Opcode::Lseek as u32 => {}
            Err(Errno::NOSYS) if opcode == sound => panic!("a call is filtered at {}", context()),
            Err(Errno::NOTCONN) => drop(guest.send(&init()).unwrap()),
            Err(_) => {}
            Ok(body) => {
                succeeded += 1;
                let is_entry = matches!(body.len(), 128 | 144);
                let node = is_entry.then(|| parse::<u64>(&body)).filter(|&node| node != 0);
                nodes.extend(node.into_iter().flat_map(|node| [node; 4]));
            }
        }
    }
    succeeded
}

#[test]
fn fuzzed_requests_are_answered_and_stay_inside_the_upper() {
    let noise = |seed| {
        let mut input = vec![0; 4096];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        input
    };
    let sound = Vec::from_iter((0..12).map(noise));
    plyfs_fuzz::Fuzzer::text("guest requests", &sound).rounds(40).run(|input| {
        let guest = Guest::new();
        let before = guest.protected();
        let succeeded = crate::confinement::on_own_thread(|| {
            restrict_system_calls().unwrap();
            run(&guest, input)
        });
        guest.send(&init()).unwrap();
        // A plain user's stand-ins are pinned, and keep their directories.
        assert!(guest.overlay.nodes_held() == 1 || !plyfs_overlay::is_real_root());
        assert_eq!(guest.protected(), before);
        input.len() >= 4096 && succeeded > 40
    });
}
