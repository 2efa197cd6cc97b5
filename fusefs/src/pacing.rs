//! Pacing.
use std::os::fd::OwnedFd;
pub(crate) const WORKERS: usize = 4;
#[derive(Default)]
pub(crate) struct Pacing {}
impl Pacing {
    pub(crate) fn attach(&self, _device: OwnedFd) {}
    pub(crate) fn supervise<T>(&self, run: impl FnOnce() -> T) -> T {
        run()
    }
    pub(crate) fn begin(&self) {}
    pub(crate) fn end(&self) {}
}
