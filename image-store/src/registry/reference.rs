//! The names of images in registries, by the grammar of the OCI distribution specification.
//!
//! oci-spec has the same, but its pattern takes 40 ms to compile, which each pull would wait for.

use std::io;
use std::sync::LazyLock;

use regex::Regex;

use crate::error::refuse;
use crate::oci::Digest;

const DOCKER_HUB: &str = "docker.io";
/// Where that really answers.
const DOCKER_HUB_SERVER: &str = "index.docker.io";
const LONGEST_REPOSITORY: usize = 255;

static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| {
    let label = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*";
    let word = "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*";
    let name = format!(r"(?:{label}(?:\.{label})*(?::[0-9]+)?/)?{word}(?:/{word})*");
    let tag = "[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,127}";
    Regex::new(&format!("^({name})(?::({tag}))?(?:@([!-~]+))?$")).expect("the pattern is fixed")
});

#[derive(Clone)]
pub(crate) struct Reference {
    /// `HOST[:PORT]`
    pub(super) registry: String,
    pub(super) repository: String,
    /// Only one with a digest may lack it.
    pub(super) tag: Option<String>,
    pub(super) digest: Option<Digest>,
}

impl Reference {
    /// A name without a host means Docker Hub.
    pub(crate) fn parse(text: &str) -> io::Result<Self> {
        let parts = GRAMMAR.captures(text).ok_or_else(|| {
            let way_out = match text.split_once("://") {
                Some((scheme, _)) => &format!("leave out {:?}", format!("{scheme}://")),
                None if text.starts_with('[') => "call the host by a name, not by its IPv6 address",
                None if GRAMMAR.is_match(&text.to_ascii_lowercase()) => {
                    "write its name in lower case"
                }
                None => "write it as [HOST[:PORT]/]name[:TAG|@DIGEST]",
            };
            refuse(format_args!("invalid reference format; {way_out}"))
        })?;
        let part = |number| parts.get(number).map(|part| part.as_str().to_owned());
        let (registry, repository) = match parts[1].split_once('/').filter(|_| has_host(text)) {
            Some((DOCKER_HUB_SERVER, repository)) => (DOCKER_HUB, repository),
            split => split.unwrap_or((DOCKER_HUB, &parts[1])),
        };
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        let repository = [if is_official { "library/" } else { "" }, repository].concat();
        if repository.len() > LONGEST_REPOSITORY {
            return Err(refuse(format_args!("its name has over {LONGEST_REPOSITORY} characters")));
        }
        let digest = part(3).map(Digest::try_from).transpose()?;
        let tag = part(2).or(digest.is_none().then(|| "latest".into()));
        Ok(Self { registry: registry.into(), repository, tag, digest })
    }

    /// A name that must say its host.
    pub(crate) fn hosted(text: &str) -> io::Result<Self> {
        match has_host(text) {
            true => Self::parse(text),
            false => Err(refuse(format_args!(
                "{text:?} names no registry; write it as HOST[:PORT]/name[:TAG]"
            ))),
        }
    }

    /// The `HOST[:PORT]` to connect to.
    pub(super) fn server(&self) -> &str {
        if self.registry == DOCKER_HUB { DOCKER_HUB_SERVER } else { &self.registry }
    }

    /// What its manifest is asked for by.
    pub(super) fn version(&self) -> String {
        self.digest.map(String::from).or(self.tag.clone()).unwrap_or_default()
    }

    /// `HOST/NAME`
    pub(crate) fn without_version(&self) -> String {
        format!("{}/{}", self.registry, self.repository)
    }

    pub(crate) fn whole(&self) -> String {
        let tag = self.tag.as_ref().map(|tag| format!(":{tag}")).unwrap_or_default();
        let digest = self.digest.map(|digest| format!("@{digest}")).unwrap_or_default();
        [self.without_version(), tag, digest].concat()
    }
}

pub(super) fn has_host(name: &str) -> bool {
    name.split_once('/')
        .is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost")
}

/// `podman tag` gives these names, and refuses the others.
#[test]
fn names_are_read_as_podman_reads_them() {
    let (digest, longest_tag) = (Digest::of(""), "t".repeat(128));
    for (text, whole) in [
        ("docker.io/debian", "docker.io/library/debian:latest"),
        ("index.docker.io/debian:12", "docker.io/library/debian:12"),
        ("docker.io/team/app:_V1.0-a", "docker.io/team/app:_V1.0-a"),
        ("localhost/a__b.c---d/e_f", "localhost/a__b.c---d/e_f:latest"),
        ("My-Host.test:5000/app:5000", "My-Host.test:5000/app:5000"),
        (&format!("a.test/b:{longest_tag}"), &format!("a.test/b:{longest_tag}")),
    ] {
        assert_eq!(Reference::parse(text).unwrap().whole(), whole);
    }
    for text in [
        "",
        "a.test/App",
        "a.test/b___c",
        "a.test/b/../c",
        "a.test/b/",
        "-a.test/b",
        "a.test:x/b",
        "a.test/b:.1",
        "a.test/b:é",
        "a.test/b:1\n",
        "a.test/b@sha256:00",
        &format!("a.test/b:{longest_tag}t"),
        &format!("a.test/{}", "b".repeat(256)),
    ] {
        assert!(Reference::parse(text).is_err(), "{text:?}");
    }
    for (text, way_out) in
        [("https://a.test/b", "leave out \"https://\""), ("a.test/B", "lower case")]
    {
        assert!(Reference::parse(text).is_err_and(|error| error.to_string().ends_with(way_out)));
    }
    let pinned = Reference::parse(&format!("a.test/b:1@{digest}")).unwrap();
    assert_eq!(pinned.version(), digest.to_string());
}
