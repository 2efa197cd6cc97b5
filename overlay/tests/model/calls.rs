//! The calls that a case makes. They are drawn with numbers in place of paths, which the model turns
//! into paths that exist by then, so that most calls succeed and any of them can be left out.

use std::path::PathBuf;

use plyfs_overlay::{RenameMode, XattrMode};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::model::Content;

/// Few, so that they meet.
pub(crate) const NAMES: &[&str] = &["a", "b", "c", "d"];
/// The last has the form of an overlay's own markers, which must mean nothing here.
pub(crate) const KEYS: &[&str] = &["user.one", "user.two", "user.overlay.opaque"];
pub(crate) const FILE_MODES: &[u32] = &[0o644, 0o600, 0o755, 0o444, 0o4755, 0o2755, 0o2644];
pub(crate) const DIRECTORY_MODES: &[u32] = &[0o755, 0o700, 0o750, 0o555, 0o1777, 0o2755];

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Call(Call<usize, usize>),
    Compare,
    /// The client drops all nodes but those of open files.
    Forget,
    Diff,
    Reopen,
    Apply,
}

/// `P` names a place in a directory, and `F` a file.
#[derive(Clone, Debug)]
pub(crate) enum Call<P = PathBuf, F = File> {
    Create(P, Content, u32),
    Link(P, P),
    Unlink(P),
    RemoveDir(P),
    Rename(P, P, RenameMode),
    Open(P),
    Change(F, Change),
}

#[derive(Clone, Debug)]
pub(crate) enum File {
    At(PathBuf),
    /// The nth that was opened. It may have lost its name since.
    Open(usize),
}

#[derive(Clone, Debug)]
pub(crate) enum Change {
    Write(u64, Vec<u8>),
    Truncate(u64),
    Chmod(u32),
    SetTime(i64),
    SetXattr(&'static str, Vec<u8>, XattrMode),
    RemoveXattr(&'static str),
}

pub(crate) fn any_bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(b'a'..=b'z', 1..6)
}

/// With a mode that suits it.
pub(crate) fn any_leaf() -> impl Strategy<Value = (Content, u32)> {
    prop_oneof![
        6 => (any_bytes().prop_map(Content::File), select(FILE_MODES)),
        1 => select(NAMES).prop_map(|target| (Content::Symlink(target.into()), 0o777)),
        1 => Just((Content::Fifo, 0o644)),
    ]
}

fn any_change() -> impl Strategy<Value = Change> {
    // Some leave a hole.
    let offset = || prop_oneof![6 => 0..8u64, 1 => 8190..8194u64];
    let mode = select(&[XattrMode::Set, XattrMode::Create, XattrMode::Replace][..]);
    prop_oneof![
        3 => (offset(), any_bytes()).prop_map(|(at, data)| Change::Write(at, data)),
        2 => offset().prop_map(Change::Truncate),
        2 => (0..42u32).prop_map(Change::Chmod),
        1 => (1..9i64).prop_map(Change::SetTime),
        2 => (select(KEYS), any_bytes(), mode).prop_map(|(k, v, mode)| Change::SetXattr(k, v, mode)),
        1 => select(KEYS).prop_map(Change::RemoveXattr),
    ]
}

fn any_call() -> impl Strategy<Value = Call<usize, usize>> {
    use RenameMode::{Exchange, NoReplace, Replace};
    let n = || 0..1000usize;
    let mode = select(&[Replace, Replace, NoReplace, Exchange][..]);
    prop_oneof![
        3 => (n(), any_leaf()).prop_map(|(at, (content, mode))| match content {
            Content::File(_) => Call::Create(at, Content::File(Vec::new()), mode),
            _ => Call::Create(at, content, mode),
        }),
        3 => (n(), select(DIRECTORY_MODES))
            .prop_map(|(at, mode)| Call::Create(at, Content::Directory, mode)),
        2 => (n(), n()).prop_map(|(from, to)| Call::Link(from, to)),
        3 => n().prop_map(Call::Unlink),
        3 => n().prop_map(Call::RemoveDir),
        8 => (n(), n(), mode).prop_map(|(from, to, mode)| Call::Rename(from, to, mode)),
        2 => n().prop_map(Call::Open),
        9 => (n(), any_change()).prop_map(|(file, change)| Call::Change(file, change)),
    ]
}

pub(crate) fn any_steps() -> impl Strategy<Value = Vec<Step>> {
    use Step::{Apply, Compare, Diff, Forget, Reopen};
    let other = select(&[Compare, Compare, Forget, Forget, Diff, Reopen, Apply][..]);
    vec(prop_oneof![6 => any_call().prop_map(Step::Call), 1 => other], 0..60)
}
