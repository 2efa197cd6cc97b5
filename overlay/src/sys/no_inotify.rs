//! Where folders cannot be watched, there is never a watcher.

use std::time::Duration;

use plyfs_host::Handle;
use rustix::io::{Errno, Result};

use super::Event;

pub(crate) enum Watcher {}

impl Watcher {
    pub(crate) fn new() -> Result<Self> {
        Err(Errno::NOTSUP)
    }

    pub(crate) fn check_reach(&self, _: &Handle) -> Result<()> {
        match *self {}
    }

    pub(crate) fn add(&self, _: &Handle, _: usize) -> Result<i32> {
        match *self {}
    }

    pub(crate) fn remove(&self, _: i32) {}

    pub(crate) fn read(&self, _: impl FnMut(Event<'_>)) -> Result<()> {
        match *self {}
    }

    pub(crate) fn wait(&self, _: Option<Duration>) -> Result<()> {
        match *self {}
    }

    pub(crate) fn wake(&self) {}
}
