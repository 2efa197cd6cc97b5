//! Cases named `OPERATION/TYPE/POSITION/USER`. Each acts on `d/x`, which user 1000 owns.

use std::fmt::Write;

/// A file type, and the steps that make one at `$P`.
const TYPES: [(&str, &str); 6] = [
    ("file", "put $P data-of-$P ; setxattr $P user.a $P"),
    ("dir", "mkdir $P ; setxattr $P user.a $P"),
    ("symlink", "symlink $P peer"),
    ("fifo", "mknod $P fifo"),
    ("socket", "mknod $P socket"),
    ("device", "mknod $P char"),
];

const ALL: &str = "file dir symlink fifo socket device";
const COMMON: &str = "file dir symlink";

/// Where `d/x` lies: name, the types it suits, the layers that get one, and further set-up.
const POSITIONS: [(&str, &str, &[&str], &str); 10] = [
    ("lower", ALL, &["l3"], ""),
    ("middle", COMMON, &["l3", "l2"], "mkdirs l1/d"),
    ("upper", "file dir symlink fifo", &["upper"], ""),
    ("merged", "file dir", &["l3", "upper"], ""),
    ("full", "dir", &["l3"], "mkdirs l3/d/x/sub ; put l3/d/x/sub/f 1"),
    ("whited-out", "file", &["l3"], "mkdirs upper/d ; whiteout upper/d/x"),
    ("opaque", "dir", &["l3", "l2"], "put l3/d/x/hidden 1 ; setxattr l2/d/x NS.overlay.opaque y"),
    ("hard-linked", "file", &["l3"], "link l3/d/x l3/e/twin"),
    // These two act through a descriptor.
    ("open", "file dir", &["l3"], ""),
    ("unlinked", "file dir", &["upper"], ""),
];

/// An operation, the types it suits, and its steps. `$X` is the path or the descriptor.
const OPERATIONS: [(&str, &str, &str); 27] = [
    ("look", ALL, "stat $X ; xattrs $X ; list $X ; readlink d/x"),
    ("access", "file dir", "access d/x r ; access d/x w ; access d/x x"),
    ("read", "file symlink", "cat $X ; read $X 3 4"),
    ("append", "file symlink", "append d/x more"),
    ("overwrite", "file dir", "put d/x new"),
    ("write", "file", "open &w $X rw 0 ab ; write &w 5000 far"),
    ("truncate", "file", "open &w $X w 0 a ; truncate &w 3"),
    ("extend", "file symlink", "truncate d/x 9000"),
    ("fallocate", "file", "fallocate d/x 0 8192"),
    ("map", "file", "open &w $X rw ; map-write &w 2 mapped"),
    ("chmod", ALL, "chmod $X 751"),
    ("chown", ALL, "chown $X 1000 3000"),
    ("utime", ALL, "utime $X 11.5 22.7 ; atime $X"),
    ("touch", COMMON, "utime $X now now"),
    ("setxattr", COMMON, "setxattr $X user.b new"),
    ("removexattr", "file dir", "removexattr $X user.a"),
    ("setacl", "file dir fifo", "setacl $X access u::rw,u:7:r,g::-,m::r,o::-"),
    ("link", ALL, "link d/x e/y ; stat e/y"),
    ("unlink", ALL, "unlink d/x"),
    ("rmdir", "file dir", "rmdir d/x"),
    ("create", COMMON, "open &n d/x w,create,excl ; mkdir d/x ; mkdir d/x/new"),
    ("recreate", "file dir", "unlink d/x ; remove-all d/x ; mkdir d/x ; list d/x"),
    ("rename", ALL, "rename d/x d/y"),
    ("rename-away", COMMON, "rename d/x e/y noreplace ; stat e/y"),
    ("rename-over", COMMON, "rename d/x d/peer ; rename d/x e/empty"),
    ("rename-onto", COMMON, "rename d/peer d/x ; rename e/empty d/x"),
    ("exchange", "file dir symlink fifo", "rename d/x d/peer exchange"),
];

/// A user, the types tried with it, and the steps that come first. Root looks at everything
/// beforehand, to catch stale caches; the others meet a mount that knows nothing yet.
const USERS: [(&str, &str, &str); 3] = [
    ("root", ALL, "tree"),
    ("owner", "file dir", "as 1000 1000 3000"),
    ("stranger", "file dir", "as 2000"),
];

/// The positions in which users other than root are tried.
const USER_POSITIONS: &str = "lower upper open";

const SURROUNDINGS: &str = "mkdirs l3/d l3/e/empty ; put l3/d/peer peer-data";

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// The steps up to the operation.
fn set_up(kind: &str, make: &str, position: &str, layers: &[&str], more: &str) -> String {
    let mut lines = vec![SURROUNDINGS.to_owned()];
    for layer in layers {
        let path = format!("{layer}/d/x");
        lines.push(format!("mkdirs {layer}/d ; chown {layer}/d 1000 1000"));
        lines.push(make.replace("$P", &path));
        lines.push(format!("chown {path} 1000 1000"));
    }
    lines.extend([more, "chown l3/e 1000 1000", "mount"].map(String::from));
    if lists("open unlinked", position) {
        lines.push("open &x d/x r".into());
    }
    if position == "unlinked" {
        lines.push(if kind == "dir" { "rmdir d/x" } else { "unlink d/x" }.into());
    }
    lines.join("\n")
}

/// Every case, as a script.
pub(super) fn text() -> String {
    let mut text = String::new();
    for (operation, suited, steps) in OPERATIONS {
        for (kind, make) in TYPES.into_iter().filter(|(kind, _)| lists(suited, kind)) {
            for (position, _, layers, more) in POSITIONS.into_iter().filter(|p| lists(p.1, kind)) {
                let through_descriptor = lists("open unlinked", position);
                if position == "unlinked" && !steps.contains("$X") {
                    continue;
                }
                let set_up = set_up(kind, make, position, layers, more);
                let steps = format!("{steps} ; stat $X ; stat d")
                    .replace("$X", if through_descriptor { "&x" } else { "d/x" });
                let header = match kind {
                    "device" => "only root",
                    "dir" if steps.starts_with("rename") => "oracle root",
                    _ if operation == "rename-onto" => "oracle root",
                    _ => "",
                };
                for (user, _, first) in USERS.into_iter().filter(|user| lists(user.1, kind)) {
                    if user == "root" || lists(USER_POSITIONS, position) {
                        let name = format!("{operation}/{kind}/{position}/{user}");
                        let _ = writeln!(text, "case {name}\n{header}\n{set_up}\n{first}\n{steps}");
                    }
                }
            }
        }
    }
    text
}
