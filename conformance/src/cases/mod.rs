//! The named cases: the scripts in `conformance/cases`, and those made from tables.

mod tables;

use anyhow::{Context, Result};

use crate::script::Script;

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../cases/", $name)))),*]
    };
}

/// Built in, so that the binary can be copied anywhere by itself.
const FILES: [(&str, &str); 12] = embed!(
    "attributes.ply",
    "copy-up.ply",
    "features.ply",
    "files.ply",
    "folding.ply",
    "interchange.ply",
    "jobs.ply",
    "layers.ply",
    "names.ply",
    "options.ply",
    "regressions.ply",
    "renames.ply"
);

/// One in `spread` of the tables' cases, and all the others.
pub(crate) fn all(spread: usize) -> Result<Vec<Script>> {
    let tables = Script::parse_all(&tables::text())?;
    let mut scripts: Vec<_> = tables.into_iter().step_by(spread).collect();
    for (name, text) in FILES {
        scripts.extend(Script::parse_all(text).context(name)?);
    }
    Ok(scripts)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn names_are_unique() {
        let mut names = HashSet::new();
        for script in all(1).unwrap() {
            assert!(names.insert(script.name.clone()), "{}", script.name);
        }
    }

    #[test]
    fn every_file_of_cases_is_built_in() {
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/cases")).unwrap() {
            let name = file.unwrap().file_name();
            assert!(FILES.iter().any(|(known, _)| name == *known), "{name:?}");
        }
    }
}
