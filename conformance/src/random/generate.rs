//! Makes a script from a seed. A rough model of the tree keeps most operations meaningful; it is
//! never used to judge anything, so it may be wrong.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::harness::{Mounter, Target};
use crate::script::{Backing, JOBS, Privilege, Script, verb};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const IDS: [&str; 3] = ["0", "1000", "2000"];
const MODES: [&str; 10] = ["777", "777", "755", "666", "644", "600", "700", "6777", "2775", "1777"];
const ACLS: [&str; 3] = [
    "u::rwx,u:1000:rwx,g::rx,m::rwx,o::rx",
    "u::rwx,g::rwx,g:2000:r,m::rx,o::-",
    "u::rwx,g::rwx,o::rwx",
];
const ROOT_OPTIONS: [&str; 10] = [
    "",
    "",
    "",
    "redirect_dir=on",
    "redirect_dir=follow",
    "redirect_dir=nofollow",
    "redirect_dir=on,xino=on",
    "redirect_dir=off,index=on",
    "index=on",
    "metacopy=on",
];

/// Weight and step. `$F`, `$D` and `$A` are a file, a directory and anything that should exist;
/// `$N` is any name in such a directory. `$R` and `$W` are descriptors to read and write with, `$M` is
/// one with a shared mapping and `$L` one of a directory. Each means one descriptor throughout its line.
///
/// Opening for writing comes with a first write, since plyfs copies up at the change, not the open.
const STEPS: &[(u32, &str)] = &[
    (6, "put $N $data $mode"),
    (6, "mkdir $N $mode"),
    (2, "symlink $N nowhere/$id"),
    (1, "mknod $N fifo"),
    (3, "link $F $N"),
    (1, "link $A $N"),
    (5, "unlink $F"),
    (2, "unlink $A"),
    (3, "rmdir $D"),
    (1, "remove-all $D"),
    (6, "rename $A $N"),
    (2, "rename $F $F"),
    (2, "rename $D $D"),
    (1, "rename $A $N noreplace"),
    (3, "rename $A $A exchange"),
    (3, "append $F $data"),
    (3, "write $F $offset $data"),
    (2, "truncate $F $size"),
    (3, "cat $F"),
    (3, "chmod $A $mode"),
    (2, "chown $A $id $id"),
    (4, "utime $A $time $time"),
    (3, "setxattr $A user.$name $name"),
    (1, "removexattr $A user.$name"),
    (1, "setacl $A access $acl"),
    (1, "setacl $D default $acl"),
    (1, "xattrs $A"),
    (5, "stat $A"),
    (3, "stat $N"),
    (3, "list $D"),
    (3, "open $R $F r"),
    (3, "open $W $F rw 666 $data"),
    (1, "open $W $N rw,create,trunc $mode $data"),
    (1, "open $W $D rw,tmpfile $mode $data"),
    (3, "read $R $offset 5000"),
    (1, "stat $R"),
    (1, "flock $R $lock"),
    (1, "evict $R"),
    (1, "close $R"),
    (3, "write $W $offset $data"),
    (2, "cat $W"),
    (1, "stat $W"),
    (1, "truncate $W $offset"),
    (1, "chmod $W $mode"),
    (1, "link $W $N"),
    (1, "fallocate $W $offset 5000 $allocation"),
    (1, "map-write $W $offset $name"),
    (1, "flock $W $lock"),
    (1, "evict $W"),
    (1, "close $W"),
    (1, "cat-data $F"),
    (1, "cat-data $W"),
    (2, "open $M $F rw 666 $data ; truncate $M $far ; map $M $M 65536 shared-rw"),
    (3, "poke $M $far $name $M"),
    (2, "poke $M $far $name $M ; cat-data $M"),
    (1, "poke $M $offset $name $M"),
    (2, "peek $M $offset 4096"),
    (1, "write $M $far $data"),
    (1, "cat-data $M"),
    (1, "msync $M"),
    (1, "unmap $M ; close $M"),
    (2, "open $L $D r,directory ; list-part $L $buffer"),
    (1, "open $L . r,directory ; list-part $L $buffer"),
    (2, "list-part $L $buffer"),
    (3, "list-rest $L ; list-part $L $buffer"),
    (4, "apply"),
    (2, "refresh"),
    (1, "commit"),
    (3, "forget"),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    File,
    Directory,
    Other,
}

struct Generator {
    rng: Rng,
    tree: BTreeMap<String, Kind>,
    /// The descriptors that have been opened since the last mount.
    open: Vec<String>,
    steps: Vec<String>,
    /// Steps that contain one of these words are left out, because the oracle cannot judge them.
    avoided: Vec<&'static str>,
    /// The directories that the options make it impossible to rename.
    pinned: Vec<String>,
}

pub(super) fn script(seed: u64, target: &Target, length: usize) -> Script {
    let mut generator = Generator {
        rng: Rng::with_seed(seed),
        tree: BTreeMap::new(),
        open: Vec::new(),
        steps: Vec::new(),
        avoided: Vec::new(),
        pinned: Vec::new(),
    };
    let mut script = Script {
        name: format!("random/{seed}"),
        only: Some(target.privilege),
        ..Script::default()
    };
    let options = generator.choose_options(target, &mut script);
    let lowers = generator.rng.usize(1..=3);
    for layer in ["l3", "l2", "l1"].into_iter().take(lowers) {
        generator.fill(layer, "", &mut Vec::new());
    }
    // When a write to a mapping moves the file's time is unspecified, which shows only after `utime`.
    let left_out = generator.pick(&["map", "utime"]);
    generator.avoided.push(left_out);
    if !target.has_jobs() {
        generator.avoided.extend(JOBS);
    }
    if options.contains("follow") || options.contains("redirect_dir=off") {
        // These options forbid renaming a lower directory, which an applied one is.
        generator.avoided.push("apply");
        let directories = generator.tree.iter().filter(|(_, kind)| **kind == Kind::Directory);
        generator.pinned = directories.map(|(path, _)| path.clone()).collect();
    }
    if generator.rng.u8(..3) == 0 {
        generator.fill("upper", "", &mut Vec::new());
    }
    generator.steps.push(format!("mount {options}").trim().into());
    // Taking turns with the kernel needs options under which both write the same way.
    let take_turns = options.starts_with("redirect_dir") && !options.contains("index");
    for _ in 0..length {
        generator.step(take_turns);
    }
    script.steps = generator.steps;
    script
}

impl Generator {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.rng.usize(..choices.len())]
    }

    fn choose_options(&mut self, target: &Target, script: &mut Script) -> &'static str {
        if self.rng.u8(..5) == 0 {
            script.backing = Backing::Split;
        }
        let heads = self.rng.bool();
        match target.privilege {
            Privilege::Root if self.rng.u8(..8) > 0 => return self.pick(&ROOT_OPTIONS),
            Privilege::Root => script.userxattr = true,
            Privilege::Rootless if heads && !matches!(target.mounter, Mounter::Kernel) => {
                script.root_oracle = true;
                // A write by real root keeps these modes' setuid and setgid bits.
                self.avoided.extend(["6777", "2775"]);
                return "";
            }
            Privilege::Rootless => {}
        }
        // With `userxattr`, the kernel takes a new link to a copied-up file for another file.
        self.avoided.push("link");
        "redirect_dir=nofollow"
    }

    /// Puts random entries into `directory` of `layer`, whose regular files so far are `files`.
    fn fill(&mut self, layer: &str, directory: &str, files: &mut Vec<String>) {
        for name in NAMES {
            let path = format!("{directory}{name}");
            let stored = format!("{layer}/{path}");
            let deep = path.len() > 4;
            let (step, kind) = match self.rng.u8(..16) {
                0..4 if !deep => ("mkdir $P", Some(Kind::Directory)),
                4..8 => ("put $P $data", Some(Kind::File)),
                8 if !files.is_empty() => {
                    let source = &files[self.rng.usize(..files.len())];
                    self.steps.push(format!("link {source} {stored}"));
                    self.remove(&path);
                    self.tree.insert(path, Kind::File);
                    continue;
                }
                9 if self.rng.bool() => ("symlink $P nowhere/$name", Some(Kind::Other)),
                9 => ("mknod $P fifo", Some(Kind::Other)),
                10 if self.tree.contains_key(&path) => ("whiteout $P", None),
                _ => continue,
            };
            self.set_up(step, &stored);
            let opaque = kind == Some(Kind::Directory) && self.rng.u8(..6) == 0;
            if kind != Some(Kind::Directory) || opaque {
                self.remove(&path);
            }
            if opaque {
                self.set_up("setxattr $P NS.overlay.opaque y", &stored);
            }
            self.tree.extend(kind.map(|kind| (path.clone(), kind)));
            if matches!(kind, Some(Kind::File | Kind::Directory)) {
                self.decorate(&stored);
            }
            match kind {
                Some(Kind::File) => files.push(stored),
                Some(Kind::Directory) => self.fill(layer, &format!("{path}/"), files),
                _ => {}
            }
        }
    }

    fn decorate(&mut self, stored: &str) {
        let extras = [
            (3, "chown $P $id $id"),
            (2, "chmod $P $mode"),
            (4, "setxattr $P user.$name $name"),
            (10, "setacl $P access $acl"),
        ];
        for (rarity, step) in extras {
            if self.rng.u8(..rarity) == 0 {
                self.set_up(step, stored);
            }
        }
    }

    fn set_up(&mut self, step: &str, stored: &str) {
        let step = self.expand(&step.replace("$P", stored));
        if self.allows(&step) {
            self.steps.push(step);
        }
    }

    fn allows(&self, step: &str) -> bool {
        !step.split(' ').any(|word| self.avoided.contains(&word))
    }

    /// Adds one line of [`STEPS`], or a remount or a survey.
    fn step(&mut self, take_turns: bool) {
        // To the next mount, applied hard links are lower ones, which a copy-up may part.
        let may_remount = !self.steps.iter().any(|step| step == "apply");
        let line = match self.rng.u8(..200) {
            0 if take_turns && may_remount => "remount by=kernel".into(),
            0 | 1 if may_remount => "remount".into(),
            0..4 => "tree".into(),
            _ => loop {
                let line = self.operation();
                let mut descriptors = line.split(' ').filter(|word| word.starts_with('&'));
                let is_open = |name: &str| self.open.iter().any(|open| open == name);
                if self.allows(&line) && (verb(&line) == "open" || descriptors.all(is_open)) {
                    break line;
                }
            },
        };
        let needs_root = ["remount", "tree"].contains(&verb(&line)) || JOBS.contains(&&*line);
        let steps = line.split(" ; ").map(String::from);
        // Another user is often refused, so the model cannot count on such a step.
        if self.rng.u8(..8) == 0 && !needs_root {
            let user = self.pick(&["as 1000", "as 2000 2000 1000"]);
            self.steps.extend([user.into()].into_iter().chain(steps).chain(["as 0".into()]));
            return;
        }
        for step in steps {
            self.follow(&step);
            self.steps.push(step);
        }
    }

    fn operation(&mut self) -> String {
        let mut ticket = self.rng.u32(..STEPS.iter().map(|(weight, _)| weight).sum::<u32>());
        let mut index = 0;
        while ticket >= STEPS[index].0 {
            ticket -= STEPS[index].0;
            index += 1;
        }
        // The first two make a file and a directory, which keeps the tree from dying out.
        let count = |wanted| self.tree.values().filter(|kind| **kind == wanted).count();
        if count(Kind::Directory) < 3 {
            index = 1;
        } else if count(Kind::File) < 3 {
            index = 0;
        }
        self.expand(STEPS[index].1)
    }

    fn expand(&mut self, template: &str) -> String {
        let number = self.rng.u8(..3);
        let words = template.split(' ').map(|word| match word.split_once('$') {
            Some((_, kind @ ("R" | "W" | "M" | "L"))) => {
                format!("&{}{number}", kind.to_lowercase())
            }
            Some((prefix, variable)) => format!("{prefix}{}", self.value(variable)),
            None => word.into(),
        });
        words.collect::<Vec<_>>().join(" ")
    }

    fn value(&mut self, variable: &str) -> String {
        match variable {
            "F" => self.existing(|kind| kind == Kind::File),
            "D" => self.existing(|kind| kind == Kind::Directory),
            "A" => self.existing(|_| true),
            "N" => match self.any_name() {
                taken if self.tree.contains_key(&taken) => self.any_name(),
                free => free,
            },
            "data" => {
                let length = self.pick(&["1", "7", "100", "4096", "5000"]);
                format!("{{{}*{length}}}", self.rng.alphanumeric())
            }
            "offset" => self.pick(&["0", "0", "3", "50", "4095", "4096", "9000"]).into(),
            "far" => self.rng.u32(..60_000).to_string(),
            // Room for one to five entries.
            "buffer" => (8 + 24 * self.rng.u8(1..=5)).to_string(),
            // Never the same twice: whether truncating to the same size moves a time is unspecified.
            "size" => (self.steps.len() * 997 % 9973).to_string(),
            "time" => self.rng.u32(..1_000_000).to_string(),
            "name" => self.pick(&NAMES).into(),
            "id" => self.pick(&IDS).into(),
            "mode" => self.pick(&MODES).into(),
            "acl" => self.pick(&ACLS).into(),
            "lock" => self.pick(&["shared", "exclusive", "none"]).into(),
            "allocation" => self.pick(&["extend", "keep-size", "punch"]).into(),
            _ => unreachable!("no template has ${variable}"),
        }
    }

    fn any_name(&mut self) -> String {
        let parent = self.existing(|kind| kind == Kind::Directory);
        let usable = parent.len() < 8 && self.tree.get(&parent) == Some(&Kind::Directory);
        if usable && self.rng.u8(..4) > 0 {
            format!("{parent}/{}", self.value("name"))
        } else {
            self.value("name")
        }
    }

    fn existing(&mut self, wanted: impl Fn(Kind) -> bool) -> String {
        let paths = self.tree.iter().filter(|(_, kind)| wanted(**kind));
        let paths: Vec<_> = paths.map(|(path, _)| path.clone()).collect();
        self.rng.choice(paths).unwrap_or_else(|| self.value("name"))
    }

    /// Takes `path` and all below it out of the model, keyed by what follows `path`.
    fn remove(&mut self, path: &str) -> Vec<(String, Kind)> {
        let mut removed = Vec::new();
        self.pinned.retain(|pinned| !pinned.starts_with(path));
        self.tree.retain(|known, kind| {
            // Names are one letter long, so a prefix is an ancestor.
            let rest = known.strip_prefix(path);
            removed.extend(rest.map(|rest| (rest.to_owned(), *kind)));
            rest.is_none()
        });
        removed
    }

    fn add(&mut self, path: &str, kind: Kind) {
        self.tree.entry(path.into()).or_insert(kind);
    }

    /// Updates the model as if permissions never stood in the way.
    fn follow(&mut self, step: &str) {
        let is_directory = |path: &str| self.tree.get(path) == Some(&Kind::Directory);
        let is_empty = |path: &str| self.tree.keys().filter(|p| p.starts_with(path)).count() < 2;
        match step.split(' ').collect::<Vec<_>>()[..] {
            ["put", path, ..] => self.add(path, Kind::File),
            ["link", source, path] if !is_directory(source) => {
                self.add(path, *self.tree.get(source).unwrap_or(&Kind::File));
            }
            ["mkdir", path, ..] => self.add(path, Kind::Directory),
            ["symlink" | "mknod", path, ..] => self.add(path, Kind::Other),
            ["unlink", path] if !is_directory(path) => drop(self.remove(path)),
            ["rmdir", path] if is_empty(path) => drop(self.remove(path)),
            ["remove-all", path] => drop(self.remove(path)),
            ["open", name, path, ..] => {
                self.open.push(name.into());
                if !name.starts_with("&l") {
                    self.add(path, Kind::File);
                }
            }
            ["close", name] => self.open.retain(|open| open != name),
            ["remount", ..] => self.open.clear(),
            ["rename", from, to, ref flag @ ..] => {
                let nested = from.starts_with(to) || to.starts_with(from);
                let fits = is_directory(from) == is_directory(to) && is_empty(to);
                let exchange = flag == ["exchange"];
                let free = exchange || !self.tree.contains_key(to) || (fits && flag.is_empty());
                let pinned = |path: &String| path == from || (exchange && path == to);
                if nested || !free || self.pinned.iter().any(pinned) {
                    return;
                }
                let (moved, mut displaced) = (self.remove(from), self.remove(to));
                displaced.retain(|_| exchange);
                for (root, entries) in [(to, moved), (from, displaced)] {
                    let rooted = |(rest, kind)| (format!("{root}{rest}"), kind);
                    self.tree.extend(entries.into_iter().map(rooted));
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_script_which_can_be_saved_and_read_back() {
        let target = Target::parse("kernel", "".as_ref(), None).unwrap();
        for seed in 0..20 {
            let made = script(seed, &target, 200);
            assert_eq!(made, script(seed, &target, 200));
            assert_ne!(made.steps, script(seed + 1, &target, 200).steps);
            assert_eq!(Script::parse_all(&made.to_string()).unwrap(), [made]);
        }
    }
}
