//! Makes the view in the best way that this machine allows.

use anyhow::Result;

use crate::{Backend, Ending, Entrance, Failure, Sandbox, beside};
#[cfg(target_os = "linux")]
use crate::{View, namespaced};

/// A view that waits for its command. Dropping it takes the view away.
pub struct Prepared(Way);

enum Way {
    #[cfg(target_os = "linux")]
    Namespaced(namespaced::Waiting),
    Beside(beside::Waiting),
}

impl Sandbox<'_> {
    /// Makes the view. The process must have no threads yet.
    pub fn prepare(&self, backend: Backend) -> Result<Prepared, Failure> {
        #[cfg(target_os = "linux")]
        if !matches!(self.view, View::Folder(_)) {
            return match namespaced::prepare(self, backend)? {
                Ok(waiting) => Ok(Prepared(Way::Namespaced(waiting))),
                Err(refusal) => self.prepare_beside(backend).map_err(|failure| match failure {
                    Failure::Unavailable(error) => {
                        Failure::Unavailable(anyhow::anyhow!("{error:#}; and {refusal}"))
                    }
                    bad_input => bad_input,
                }),
            };
        }
        self.prepare_beside(backend)
    }

    /// Enters a view that another process serves, whose overlay is that of `self.view`. The process
    /// must have no threads yet.
    pub fn join(&self, entrance: &Entrance) -> Result<Prepared, Failure> {
        #[cfg(target_os = "linux")]
        if !entrance.namespaces.is_empty() {
            return Ok(Prepared(Way::Namespaced(namespaced::join(self, entrance)?)));
        }
        Ok(Prepared(Way::Beside(beside::join(self, entrance).map_err(Failure::Unavailable)?)))
    }

    fn prepare_beside(&self, backend: Backend) -> Result<Prepared, Failure> {
        Ok(Prepared(Way::Beside(beside::prepare(self, backend)?)))
    }
}

impl Prepared {
    /// Whether kernel overlayfs writes to the machine's upper, as it can under either backend.
    pub fn kernel_writes(&self) -> bool {
        match &self.0 {
            #[cfg(target_os = "linux")]
            Way::Namespaced(waiting) => waiting.kernel_writes,
            Way::Beside(_) => false,
        }
    }

    /// Runs the command, and calls `meanwhile` once it has started. When this returns, the view is
    /// gone and the uppers are free.
    pub fn run(self, meanwhile: impl FnOnce()) -> Result<Ending> {
        match self.0 {
            #[cfg(target_os = "linux")]
            Way::Namespaced(waiting) => waiting.run(meanwhile),
            Way::Beside(waiting) => waiting.run(meanwhile),
        }
    }
}
