//! The script language's outline: cases, their headers and their steps. `exec` gives steps meaning.

use std::fmt;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

/// Whether an overlay is mounted by real root or inside a user namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Privilege {
    Root,
    Rootless,
}

/// What the layers are stored on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Backing {
    #[default]
    Tmpfs,
    /// The filesystem of the temporary folder.
    Disk,
    /// A tmpfs for each lower, so that inode numbers collide between layers.
    Split,
}

/// One case.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Script {
    pub(crate) name: String,
    pub(crate) only: Option<Privilege>,
    /// Compare rootless targets with root's kernel too: the rootless one cannot do this case.
    pub(crate) root_oracle: bool,
    pub(crate) userxattr: bool,
    pub(crate) backing: Backing,
    pub(crate) steps: Vec<String>,
}

/// Ends each case that leaves its overlay mounted: what it shows now, what the target stored,
/// and what the kernel makes of that.
const SURVEY: [&str; 7] =
    ["as 0", "tree", "remount", "tree", "remount by=kernel", "tree", "unmount"];

/// What can happen to a plyfs mount that is in use. Programs must not notice, so the oracle does nothing.
pub(crate) const JOBS: [&str; 4] = ["apply", "refresh", "commit", "forget"];

/// A step's first word.
pub(crate) fn verb(step: &str) -> &str {
    step.split(' ').next().unwrap_or_default()
}

impl Script {
    /// Reads a file of cases.
    pub(crate) fn parse_all(text: &str) -> Result<Vec<Self>> {
        let mut cases: Vec<Vec<&str>> = Vec::new();
        let lines = text.lines().map(str::trim);
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            if verb(line) == "case" {
                cases.push(Vec::new());
            }
            let case = cases.last_mut().context("a script starts with `case NAME`")?;
            case.push(line);
        }
        let mut scripts = Vec::new();
        for lines in cases {
            Self::expand(&lines.join("\n"), &mut scripts).context(lines[0].to_owned())?;
        }
        Ok(scripts)
    }

    /// Makes one case for each value of each `each VARIABLE VALUE...` line.
    fn expand(text: &str, scripts: &mut Vec<Self>) -> Result<()> {
        let Some(each) = text.lines().find(|line| verb(line) == "each") else {
            scripts.push(Self::parse(text)?);
            return Ok(());
        };
        let mut words = each.split_whitespace().skip(1);
        let variable = format!("${}", words.next().context("`each` needs a variable")?);
        let body = text.replacen(each, "", 1);
        words.try_for_each(|value| Self::expand(&body.replace(&variable, value), scripts))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut script = Self::default();
        for line in text.lines() {
            let words: Vec<&str> = line.split_whitespace().collect();
            match words[..] {
                [] | ["backing", "tmpfs"] => {}
                ["case", name] => script.name = name.into(),
                ["only", "root"] => script.only = Some(Privilege::Root),
                ["only", "rootless"] => script.only = Some(Privilege::Rootless),
                ["oracle", "root"] => script.root_oracle = true,
                ["userxattr"] => script.userxattr = true,
                ["backing", "disk"] => script.backing = Backing::Disk,
                ["backing", "split"] => script.backing = Backing::Split,
                ["case" | "only" | "oracle" | "backing", ..] => bail!("bad header `{line}`"),
                ["repeat", ..] => script.steps.push(words.join(" ")),
                _ => {
                    let steps = words.split(|word| *word == ";");
                    script.steps.extend(steps.map(|step| step.join(" ")));
                }
            }
        }
        if script.first_mount().is_none() {
            bail!("the case never mounts");
        }
        Ok(script)
    }

    /// The index of the step that ends the set-up.
    pub(crate) fn first_mount(&self) -> Option<usize> {
        let mounts = |step: &String| matches!(verb(step), "mount" | "try-mount");
        self.steps.iter().position(mounts)
    }

    /// The steps as they run: the script's own, then the survey unless they end unmounted.
    pub(crate) fn all_steps(&self) -> Vec<&str> {
        let mut steps: Vec<&str> = self.steps.iter().map(String::as_str).collect();
        if !matches!(steps.last().map(|step| verb(step)), Some("unmount")) {
            steps.extend(SURVEY);
        }
        steps
    }

    /// Whether it uses what macOS lacks: POSIX ACLs, `fallocate`, `O_TMPFILE` or kernel overlayfs.
    pub(crate) fn needs_linux(&self) -> bool {
        let mut words = self.steps.iter().flat_map(|step| step.split([' ', ',']));
        words.any(|word| matches!(word, "setacl" | "fallocate" | "tmpfile"))
            || self.has_kernel_read_target()
    }

    /// Whether it uses extended attributes in the mount, or a flag of `rename`.
    pub(crate) fn needs_more_than_nfs(&self) -> bool {
        let steps = self.steps.iter().skip(self.first_mount().unwrap_or(0));
        steps.flat_map(|step| step.split(' ')).any(|word| {
            matches!(word, "setxattr" | "getxattr" | "removexattr" | "xattrs" | "setcap")
                || matches!(word, "exchange" | "noreplace")
        })
    }

    fn has_kernel_read_target(&self) -> bool {
        let mounts =
            self.steps.iter().filter(|step| verb(step).ends_with("mount") && *step != "unmount");
        let by_kernel = |step: &&String| step.contains(" by=kernel");
        mounts.skip_while(by_kernel).any(|step| by_kernel(&step))
    }

    /// The same case, with a survey that the kernel has no part in.
    pub(crate) fn without_kernel_survey(&self) -> Self {
        let mut steps = self.all_steps();
        if steps.len() > self.steps.len() {
            steps.drain(steps.len() - 3..steps.len() - 1);
        }
        Self { steps: steps.into_iter().map(String::from).collect(), ..self.clone() }
    }

    pub(crate) fn runs_as(&self, privilege: Privilege) -> bool {
        self.only.is_none_or(|only| only == privilege)
    }

    /// The privilege of the kernel mount that judges a target.
    pub(crate) fn oracle_for(&self, target: Privilege) -> Privilege {
        if self.root_oracle { Privilege::Root } else { target }
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "case {}", self.name)?;
        let headers = [
            (self.only == Some(Privilege::Root), "only root"),
            (self.only == Some(Privilege::Rootless), "only rootless"),
            (self.root_oracle, "oracle root"),
            (self.userxattr, "userxattr"),
            (self.backing == Backing::Disk, "backing disk"),
            (self.backing == Backing::Split, "backing split"),
        ];
        let headers = headers.iter().filter(|(set, _)| *set).map(|(_, line)| *line);
        headers
            .chain(self.steps.iter().map(String::as_str))
            .try_for_each(|line| writeln!(f, "  {line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_multiplies_a_case_and_printing_round_trips() {
        let text = "case c/$A$B\neach A x y\neach B 1 2\nonly root\nmount ; cat $A$B";
        let scripts = Script::parse_all(text).unwrap();
        let names: Vec<_> = scripts.iter().map(|script| &script.name).collect();
        assert_eq!(names, ["c/x1", "c/x2", "c/y1", "c/y2"]);
        assert_eq!(scripts[3].steps, ["mount", "cat y2"]);
        let printed = scripts[3].to_string();
        assert_eq!(Script::parse_all(&printed).unwrap()[0], scripts[3]);
    }

    #[test]
    fn a_case_that_never_mounts_is_refused() {
        assert!(Script::parse_all("case c\nmkdir l1/d").is_err());
    }
}
