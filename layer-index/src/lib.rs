//! A stack of lower layers as one merged read-only tree.
