//! Owners and groups that the client's user namespace cannot name.

/// Which user and group ids the client can name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientIds {
    /// All of them.
    #[default]
    All,
    /// Only the server's own user and group.
    Own,
    /// Those that the server can. It is in a user namespace, and sees the rest as the overflow id.
    AllButOverflow,
}
