//! A lock for each name, so that one image's registry holds up no other image.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(crate) struct Turns {
    taken: Mutex<HashSet<String>>,
    freed: Condvar,
}

pub(crate) struct Turn<'a> {
    turns: &'a Turns,
    pub name: String,
}

impl Turns {
    pub(crate) fn take(&self, name: &str) -> Turn<'_> {
        self.freed.wait_while(&mut self.taken.lock(), |taken| !taken.insert(name.into()));
        Turn { turns: self, name: name.into() }
    }

    pub(crate) fn try_take(&self, name: &str) -> Option<Turn<'_>> {
        self.taken.lock().insert(name.into()).then(|| Turn { turns: self, name: name.into() })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.turns.taken.lock().remove(&self.name);
        self.turns.freed.notify_all();
    }
}
