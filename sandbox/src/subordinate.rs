//! The further ids that /etc/subuid and /etc/subgid grant a user, mapped by newuidmap(1).

use std::fs;
use std::io::{ErrorKind, Write};
use std::process::{Child, Command, Stdio};

use nix::unistd::{User, geteuid};

/// Waits outside the new user namespace, where the setuid programs still have their power.
pub(crate) struct Mapper(Child);

impl Mapper {
    /// Prepares to map `uid` and `gid` to 0 and the granted ids from 1 on, if there are any.
    pub(crate) fn start(uid: u32, gid: u32) -> Option<Self> {
        let name = User::from_uid(geteuid()).ok().flatten().map(|user| user.name);
        let owners = [name.unwrap_or_default(), uid.to_string()];
        let users = ranges(&fs::read_to_string("/etc/subuid").ok()?, &owners, uid)?;
        let groups = ranges(&fs::read_to_string("/etc/subgid").ok()?, &owners, gid)?;
        let pid = std::process::id();
        let script = format!("read -r go && newuidmap {pid} {users} && newgidmap {pid} {groups}");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::null());
        shell.stderr(Stdio::piped()).spawn().ok().map(Self)
    }

    /// Maps the ids of the namespace that this process has entered since, or says why not.
    pub(crate) fn finish(mut self) -> std::io::Result<Option<String>> {
        self.0.stdin.take().ok_or(ErrorKind::BrokenPipe)?.write_all(b"\n")?;
        let ended = self.0.wait_with_output()?;
        Ok((!ended.status.success()).then(|| {
            format!(
                "going on without your subordinate ids, which need newuidmap and newgidmap: {}",
                String::from_utf8_lossy(&ended.stderr).trim_end()
            )
        }))
    }
}

/// The triples for newuidmap, from the lines `OWNER:FIRST:COUNT` of `table`.
fn ranges(table: &str, owners: &[String], own_id: u32) -> Option<String> {
    let (mut triples, mut next) = (format!("0 {own_id} 1"), 1_u64);
    let mut taken = vec![(u64::from(own_id), 1)];
    for line in table.lines() {
        if let [owner, first, count] = *line.trim().split(':').collect::<Vec<_>>()
            && owners.iter().any(|name| name == owner)
            && let (Ok(first), Ok(count @ 1..)) = (first.parse::<u32>(), count.parse::<u32>())
            && let (first, count) = (u64::from(first), u64::from(count))
            // The kernel refuses a map that overlaps itself, or reaches the last id.
            && first.max(next) + count <= u32::MAX.into()
            && taken.iter().all(|&(start, length)| first + count <= start || start + length <= first)
        {
            triples += &format!(" {next} {first} {count}");
            taken.push((first, count));
            next += count;
        }
    }
    (next > 1).then_some(triples)
}

#[test]
fn fuzzed_tables_give_maps_that_the_kernel_takes() {
    let sound = "other:100000:65536\nme:165536:65536\n# note\n1000:300000:10\nme:165540:9\n";
    plyfs_fuzz::Fuzzer::text("subordinate ids", &[sound]).run(|table| {
        let owners = ["me".into(), "1000".into()];
        let Some(map) = ranges(&String::from_utf8_lossy(table), &owners, 1000) else {
            return false;
        };
        // It goes to a shell, so it must be numbers alone.
        let numbers: Vec<u64> = map.split(' ').map(|word| word.parse().unwrap()).collect();
        for side in [0, 1] {
            let mut runs: Vec<_> =
                numbers.chunks(3).map(|it| (it[side], it[side] + it[2])).collect();
            runs.sort_unstable();
            assert!(runs.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{map}");
            assert!(runs.iter().all(|run| run.1 <= u32::MAX.into()), "{map}");
        }
        true
    });
}

#[test]
fn a_range_past_the_last_id_is_left_out() {
    let map = ranges("me:4294967294:9\nme:2000:5", &["me".into()], 1000);
    assert_eq!(map.unwrap(), "0 1000 1 1 2000 5");
}
