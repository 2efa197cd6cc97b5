//! The list of differences that plyfs has on purpose: `conformance/intended.toml`.

use anyhow::{Context, Result};
use serde::Deserialize;
use wildmatch::WildMatch;

use crate::harness::Profile;
use crate::script::{Backing, Privilege, Script};
use crate::transcript::Difference;

/// Alternatives separated by ` | `, with `*` and `?` as wildcards. Left out, it matches anything.
#[derive(Default, Deserialize)]
#[serde(from = "String")]
struct Pattern(Vec<WildMatch>);

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        Self(text.split(" | ").map(WildMatch::new).collect())
    }
}

impl Pattern {
    fn matches(&self, text: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.matches(text))
    }
}

/// One observation in which plyfs may differ. The data file's header explains the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Observation {
    field: Pattern,
    kernel: Pattern,
    plyfs: Pattern,
    #[serde(default)]
    case: Pattern,
    #[serde(default)]
    step: Pattern,
    #[serde(default)]
    subject: Pattern,
    #[serde(default)]
    after: Pattern,
    #[serde(default)]
    when: Vec<Pattern>,
    #[serde(default)]
    fewer: bool,
}

/// The words for `when` that describe the whole run.
fn setting(script: &Script, target: Privilege) -> impl Iterator<Item = &str> {
    let userxattr = |privilege| script.userxattr || privilege == Privilege::Rootless;
    let words = [
        (userxattr(script.oracle_for(target)), "kernel-userxattr"),
        (userxattr(target), "plyfs-userxattr"),
        (target == Privilege::Rootless, "rootless"),
        (script.backing == Backing::Split, "backing-split"),
    ];
    words.into_iter().filter_map(|(holds, word)| holds.then_some(word))
}

impl Observation {
    fn covers(&self, script: &Script, target: Privilege, seen: &Difference) -> bool {
        let context = || seen.context.split(' ').chain(setting(script, target));
        let holds = |pattern: &Pattern| context().any(|word| pattern.matches(word));
        let mut earlier = script.steps.iter().take(seen.step + 1);
        let count = |value: &str| value.parse::<u64>().ok();
        self.field.matches(&seen.field)
            && self.kernel.matches(&seen.kernel)
            && self.plyfs.matches(&seen.target)
            && self.case.matches(&script.name)
            && self.step.matches(&seen.operation)
            && self.subject.matches(&seen.subject)
            && self.when.iter().all(holds)
            && (!self.fewer || count(&seen.target) < count(&seen.kernel))
            && earlier.any(|step| self.after.matches(step))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    anchor: String,
    reason: String,
    /// It holds only in a guest.
    #[serde(default)]
    guest: bool,
    /// It holds only for the portable build.
    #[serde(default)]
    portable: bool,
    /// It holds only over NFS.
    #[serde(default)]
    nfs: bool,
    seen: Vec<Observation>,
}

impl Entry {
    fn profile(&self) -> Profile {
        match self {
            Self { guest: true, .. } => Profile::Guest,
            Self { portable: true, .. } => Profile::Portable,
            Self { nfs: true, .. } => Profile::Nfs,
            _ => Profile::Plain,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Intended {
    difference: Vec<Entry>,
}

impl Intended {
    pub(crate) const BUILT_IN: &str = concat!(
        include_str!("../intended.toml"),
        include_str!("../intended-guest.toml"),
        include_str!("../intended-portable.toml"),
        include_str!("../intended-nfs.toml")
    );

    pub(crate) fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).context("bad list of intended differences")
    }

    /// Those of one profile. The plain ones hold for every target.
    fn observations(&self, profile: Profile) -> impl Iterator<Item = (String, &Observation)> {
        self.difference.iter().filter(move |entry| entry.profile() == profile).flat_map(|entry| {
            let numbered = entry.seen.iter().zip(1..);
            numbered.map(|(observation, n)| (format!("{}/{n}", entry.anchor), observation))
        })
    }

    /// The name, as `ANCHOR/NUMBER`, of the first listed observation that covers `seen`.
    pub(crate) fn explain(
        &self,
        script: &Script,
        target: Privilege,
        profile: Profile,
        seen: &Difference,
    ) -> Option<String> {
        let inherited = profile.is_portable().then_some(Profile::Portable);
        let profiles = [Profile::Plain].into_iter().chain(inherited).chain([profile]);
        let mut observations = profiles.flat_map(|profile| self.observations(profile));
        let found = observations.find(|(_, listed)| listed.covers(script, target, seen));
        found.map(|(name, _)| name)
    }

    pub(crate) fn names(&self, profile: Profile) -> impl Iterator<Item = String> {
        self.observations(profile).map(|(name, _)| name)
    }

    /// A complaint for each entry whose anchor is no heading of `manual`.
    pub(crate) fn undocumented(&self, manual: &str) -> Vec<String> {
        let headings = manual.lines().filter(|line| line.starts_with('#'));
        let anchors: Vec<String> = headings.map(anchor_of).collect();
        let missing = |entry: &&Entry| !anchors.contains(&entry.anchor);
        let complain = |entry: &Entry| {
            let Entry { anchor, reason, .. } = entry;
            format!("the manual has no heading #{anchor} for: {}", reason.trim())
        };
        let entries = self.difference.iter();
        entries.filter(missing).map(complain).collect()
    }
}

/// The anchor that GitHub gives a Markdown heading.
fn anchor_of(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().replace(' ', "-");
    let kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
    title.to_lowercase().chars().filter(kept).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = r#"
        [[difference]]
        anchor = "links-with-indexon"
        reason = "why"
        [[difference.seen]]
        field = "nlink"
        kernel = "*"
        plyfs = "*"
        fewer = true
        when = ["type=file"]
        after = "mount *index=on*"
    "#;

    #[test]
    fn an_entry_covers_only_what_it_names() {
        let list: Intended = toml::from_str(LIST).unwrap();
        let covers = |mount: &str, field: &str, target: &str, context: &str| {
            let script = &Script::parse_all(&format!("case c\n{mount}\ntree")).unwrap()[0];
            let seen = Difference {
                step: 1,
                field: field.into(),
                kernel: "3".into(),
                target: target.into(),
                context: context.into(),
                ..Difference::default()
            };
            list.explain(script, Privilege::Root, Profile::Plain, &seen).is_some()
        };
        assert!(covers("mount index=on", "nlink", "2", "type=file size=1"));
        assert!(!covers("mount", "nlink", "2", "type=file"));
        assert!(!covers("mount index=on", "size", "2", "type=file"));
        assert!(!covers("mount index=on", "nlink", "10", "type=file"));
        assert!(!covers("mount index=on", "nlink", "2", "type=dir"));
    }

    #[test]
    fn an_entry_for_guests_excuses_no_other_target() {
        let list = Intended::parse(&LIST.replace("reason", "guest = true\nreason")).unwrap();
        let script = &Script::parse_all("case c\nmount index=on").unwrap()[0];
        let [field, kernel, target, context] = ["nlink", "3", "2", "type=file"].map(String::from);
        let seen = Difference { field, kernel, target, context, ..Difference::default() };
        assert!(list.explain(script, Privilege::Root, Profile::Guest, &seen).is_some());
        assert!(list.explain(script, Privilege::Root, Profile::Plain, &seen).is_none());
    }

    #[test]
    fn an_anchor_has_to_be_a_heading() {
        let list: Intended = toml::from_str(LIST).unwrap();
        assert!(list.undocumented("### Links with `index=on`").is_empty());
        assert_eq!(list.undocumented("Links with `index=on`").len(), 1);
    }

    #[test]
    fn the_real_list_loads() {
        assert!(Intended::parse(Intended::BUILT_IN).unwrap().names(Profile::Plain).count() > 0);
    }
}
