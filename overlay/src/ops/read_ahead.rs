//! The index's read-ahead, for an adapter that has a thread and a core to spare.

use crate::overlay::Overlay;

#[doc(hidden)]
impl Overlay {
    pub fn wants_read_ahead(&self) -> bool {
        self.tree.index.wants_read_ahead()
    }

    /// Takes one step, and returns false if there was none to take.
    pub fn read_ahead(&self) -> bool {
        let _request = self.tree.freezer.start_read();
        self.tree.index.read_ahead()
    }

    pub fn drop_read_ahead(&self) {
        self.tree.index.drop_read_ahead();
    }
}
