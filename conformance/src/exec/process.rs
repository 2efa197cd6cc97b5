//! Steps that change the process: its user, umask, directory and sense of time.

use std::time::Duration;

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use rustix::time::{ClockId, clock_gettime};

use super::args::Args;
use super::failure::Outcome;
use super::{DONE, Executor};

/// `as UID [GID [GROUP...]]`. The real user stays root, so that there is a way back.
pub(super) fn act_as(args: &mut Args) -> Outcome {
    let uid = args.number()?;
    let gid = args.optional(Args::number)?.unwrap_or(uid);
    let mut groups = Vec::new();
    while let Some(group) = args.optional(Args::number)? {
        groups.push(Gid::from_raw(group));
    }
    let switch = || {
        set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        set_thread_groups(&groups)?;
        set_thread_res_gid(Gid::ROOT, Gid::from_raw(gid), Gid::ROOT)?;
        set_thread_res_uid(Uid::ROOT, Uid::from_raw(uid), Uid::ROOT)
    };
    switch().map_err(|errno| anyhow::anyhow!("cannot act as user {uid}: {errno}"))?;
    DONE
}

pub(super) fn umask(args: &mut Args) -> Outcome {
    rustix::process::umask(args.mode()?);
    DONE
}

impl Executor {
    /// `cd PATH`, or `cd /` for the root.
    pub(super) fn cd(&mut self, args: &mut Args) -> Outcome {
        if args.words.next_if_eq(&"/").is_some() {
            rustix::process::chdir(&self.root)?;
            self.directory.clear();
        } else {
            let path = args.path()?;
            rustix::process::chdir(&path[..])?;
            self.directory = self.path_from_root(&path);
        }
        DONE
    }

    /// Makes every time set so far count as kept, and every later one as moved.
    pub(super) fn mark_time(&mut self) {
        let now = clock_gettime(ClockId::Realtime);
        self.mark = (now.tv_sec, now.tv_nsec);
        // File times come from a clock that lags by up to a tick.
        while clock_gettime(ClockId::RealtimeCoarse) <= now {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// A time as `kept` or `moved`, or exactly if it is too far from now to come from the clock.
    pub(super) fn describe_time(&self, seconds: i64, nanoseconds: i64) -> String {
        const DAY: u64 = 86_400;
        if seconds.abs_diff(self.mark.0) > DAY {
            format!("{seconds}.{nanoseconds:09}")
        } else if (seconds, nanoseconds) <= self.mark {
            "kept".into()
        } else {
            "moved".into()
        }
    }
}
