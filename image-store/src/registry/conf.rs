//! Where a name leads, by containers-registries.conf(5): short names, mirrors and blocked registries.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use serde::Deserialize;

use super::reference::{Reference, has_host};
use crate::disk::{exists, paths_in, variable};
use crate::error::{Context, refuse};

/// One registry's address for an image.
pub(crate) struct Place {
    pub(super) image: Reference,
    /// Any certificate will do, and so will plain HTTP.
    pub(super) insecure: bool,
    /// The file that rules it out.
    pub(super) blocked_by: Option<PathBuf>,
}

/// All the files together.
#[derive(Default)]
pub(crate) struct Conf {
    /// The first file that was read.
    main: Option<PathBuf>,
    search: Vec<String>,
    mode: Mode,
    aliases: HashMap<String, String>,
    tables: Vec<Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct ConfFile {
    unqualified_search_registries: Option<Vec<String>>,
    short_name_mode: Option<Mode>,
    aliases: HashMap<String, String>,
    registry: Vec<Table>,
    registries: FirstVersion,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Enforcing,
    /// The modes differ only in asking the user, which plyfs never does.
    #[default]
    #[serde(alias = "disabled", alias = "")]
    Permissive,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Table {
    prefix: String,
    location: String,
    insecure: bool,
    blocked: bool,
    mirror: Vec<Mirror>,
    mirror_by_digest_only: bool,
    #[serde(skip)]
    file: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Mirror {
    location: String,
    #[serde(default)]
    insecure: bool,
    #[serde(default)]
    pull_from_mirror: Pulls,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Pulls {
    #[default]
    #[serde(alias = "")]
    All,
    DigestOnly,
    TagOnly,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FirstVersion {
    search: Hosts,
    insecure: Hosts,
    block: Hosts,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hosts {
    registries: Vec<String>,
}

impl Conf {
    pub(crate) fn read() -> io::Result<Self> {
        let mut conf = Self::default();
        for path in files()? {
            if let Some(text) = fs::read_to_string(&path).if_there().at(&path)? {
                conf.add(&text, &path).at(&path)?;
            }
        }
        Ok(conf)
    }

    fn add(&mut self, text: &str, path: &Path) -> io::Result<()> {
        let mut file: ConfFile =
            toml::from_str(text.trim_start_matches('\u{feff}')).map_err(|it| {
                let line = it.span().and_then(|span| text.get(..span.start));
                let line = line.map_or(0, |before| before.matches('\n').count()) + 1;
                refuse(format_args!("line {line}: {}", it.message().escape_debug()))
            })?;
        let FirstVersion { search, insecure, block } = file.registries;
        for host in insecure.registries.iter().chain(&block.registries) {
            let [insecure, blocked] = [&insecure, &block].map(|it| it.registries.contains(host));
            file.registry.push(Table {
                location: host.clone(),
                insecure,
                blocked,
                ..Table::default()
            });
        }
        let search = Some(search.registries).filter(|hosts| !hosts.is_empty());
        if let Some(search) = file.unqualified_search_registries.or(search) {
            self.search = search;
        }
        self.mode = file.short_name_mode.unwrap_or(self.mode);
        self.aliases.extend(file.aliases);
        for mut table in file.registry {
            let prefix = if table.prefix.is_empty() { &table.location } else { &table.prefix };
            (table.prefix, table.file) = (prefix.trim_end_matches('/').into(), path.into());
            // Such a table would match nothing, though it may be meant to block.
            let host = table.prefix.strip_prefix("*.");
            if table.prefix.is_empty()
                || table.prefix.contains("://")
                || host.map_or(table.prefix.contains('*'), |it| it.contains(['*', '/', ':', '@']))
            {
                return Err(refuse(format_args!(
                    "{:?} is no prefix; write HOST[:PORT][/PATH] or *.DOMAIN",
                    table.prefix
                )));
            }
            let earlier = self.tables.iter().position(|it| it.prefix == table.prefix);
            if let Some(earlier) = earlier.map(|at| self.tables.remove(at)) {
                table.blocked |= earlier.blocked && earlier.file == path;
            }
            self.tables.push(table);
        }
        self.main.get_or_insert_with(|| path.into());
        Ok(())
    }

    /// The whole names that `name` may stand for, in the order to try them.
    pub(crate) fn meanings(&self, name: &str) -> io::Result<Vec<Reference>> {
        let plain = Reference::parse(name)?;
        // Without any file, there is only Docker's rule.
        let Some(main) = self.main.as_ref().filter(|_| !has_host(name)) else {
            return Ok(vec![plain]);
        };
        let (repository, version) = name.split_at(name.find([':', '@']).unwrap_or(name.len()));
        if let Some(alias) = self.aliases.get(repository).filter(|alias| !alias.is_empty()) {
            return Ok(vec![Reference::hosted(&format!("{alias}{version}")).about("its alias")?]);
        }
        let whole = |host: &String| format!("{}/{name}", host.trim_end_matches('/'));
        let names: Vec<_> = self.search.iter().map(whole).collect();
        match &names[..] {
            [] => Err(refuse(format_args!(
                "{main:?} names no registry for short names; write the whole name, as in \
                 docker.io/{name}"
            ))),
            [_, _, ..] if self.mode == Mode::Enforcing => Err(refuse(format_args!(
                "the short name could mean {}; write the whole name",
                names.join(" or ")
            ))),
            _ => names.iter().map(|name| Reference::hosted(name)).collect(),
        }
    }

    /// Where to look for `image`: at its mirrors, and then at home.
    pub(crate) fn sources(&self, image: &Reference) -> io::Result<Vec<Place>> {
        let Some((table, length)) = self.table_for(image) else {
            return Ok(vec![self.place(image.clone())]);
        };
        let moved = |location: &str, insecure| {
            let moved = format!("{}{}", location.trim_end_matches('/'), &image.whole()[length..]);
            let image =
                if location.is_empty() { Ok(image.clone()) } else { Reference::hosted(&moved) };
            io::Result::Ok(Place { insecure, ..self.place(image.at(&table.file)?) })
        };
        let by_digest = image.digest.is_some();
        let mirrors = table.mirror.iter().filter(|mirror| match mirror.pull_from_mirror {
            Pulls::All => by_digest || !table.mirror_by_digest_only,
            Pulls::DigestOnly => by_digest,
            Pulls::TagOnly => !by_digest,
        });
        let mut home = moved(&table.location, table.insecure)?;
        home.blocked_by = table.blocked.then(|| table.file.clone()).or(home.blocked_by);
        mirrors.map(|it| moved(&it.location, it.insecure)).chain([Ok(home)]).collect()
    }

    /// `image` where its name says. Pushes go there, whatever mirrors it has.
    pub(crate) fn place(&self, image: Reference) -> Place {
        let table = self.table_for(&image).map(|(table, _)| table);
        let blocked_by = table.filter(|it| it.blocked).map(|it| it.file.clone());
        Place { image, insecure: table.is_some_and(|it| it.insecure), blocked_by }
    }

    /// With the length of what its prefix matches.
    fn table_for(&self, image: &Reference) -> Option<(&Table, usize)> {
        let (name, host) = (image.whole().to_ascii_lowercase(), image.registry.len());
        let matched = |table: &Table| {
            let prefix = table.prefix.to_ascii_lowercase();
            if let Some(domain) = prefix.strip_prefix('*') {
                let without_port = name[..host].split(':').next()?;
                return without_port.ends_with(domain).then_some(without_port.len());
            }
            let rest = name.strip_prefix(&prefix).filter(|_| prefix.len() >= host)?;
            (rest.is_empty() || rest.starts_with(['/', ':', '@'])).then_some(prefix.len())
        };
        let matches = self.tables.iter().filter_map(|table| Some((table, matched(table)?)));
        matches.max_by_key(|(table, _)| table.prefix.len())
    }
}

/// In the order in which they override each other.
fn files() -> io::Result<Vec<PathBuf>> {
    let (system, home) = (PathBuf::from("/etc/containers"), env::home_dir());
    let own = home.as_ref().map(|home| home.join(".config/containers"));
    let own_file = own.as_ref().map(|own| own.join("registries.conf"));
    let (main, system) = match (variable("CONTAINERS_REGISTRIES_CONF"), own_file) {
        (Some(given), _) => given.metadata().at(&given).map(|_| (given, Some(system)))?,
        (None, Some(own)) if is_there(&own)? => (own, None),
        _ => (system.join("registries.conf"), Some(system)),
    };
    let mut files = vec![main];
    for folder in system.into_iter().chain(own).map(|it| it.join("registries.conf.d")) {
        let mut paths = if is_there(&folder)? { paths_in(&folder)? } else { Vec::new() };
        paths.retain(|path| path.extension() == Some("conf".as_ref()) && !path.is_dir());
        paths.sort();
        files.extend(paths);
    }
    // podman notes here what its user chose for a short name.
    let is_root = plyfs_overlay::is_real_root();
    let cache = if is_root { Some("/var/cache".into()) } else { home.map(|it| it.join(".cache")) };
    let chosen = cache.map(|cache| cache.join("containers/short-name-aliases.conf"));
    files.extend(chosen.filter(|path| path.is_file()));
    Ok(files)
}

/// `HOME` may be another user's, as under `su`.
fn is_there(path: &Path) -> io::Result<bool> {
    match exists(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
        found => found,
    }
}

/// The file and the first answers are the example in containers-registries.conf(5).
#[test]
fn the_manuals_example_leads_where_it_says() {
    let mut conf = Conf::default();
    let text = r#"unqualified-search-registries = ["example.com"]
        [[registry]]
        prefix = "example.com/foo"
        location = "internal-registry-for-example.com/bar"
        mirror = [{location = "example-mirror-0.local/mirror-for-foo"},
                  {location = "example-mirror-1.local/mirrors/foo", insecure = true}]
        [[registry]]
        prefix = "*.blocked.example"
        blocked = true"#;
    conf.add(text, "file".as_ref()).unwrap();
    let sources = |name| {
        let places = conf.sources(&conf.meanings(name).unwrap()[0]).unwrap().into_iter();
        Vec::from_iter(places.map(|it| (it.image.whole(), it.insecure, it.blocked_by.is_some())))
    };
    let expected = [
        ("example-mirror-0.local/mirror-for-foo/image:latest".into(), false, false),
        ("example-mirror-1.local/mirrors/foo/image:latest".into(), true, false),
        ("internal-registry-for-example.com/bar/image:latest".into(), false, false),
    ];
    assert_eq!(sources("foo/image"), expected);
    assert_eq!(sources("food:1"), [("example.com/food:1".into(), false, false)]);
    assert_eq!(
        sources("a.b.blocked.example/x:1"),
        [("a.b.blocked.example/x:1".into(), false, true)]
    );
    assert_eq!(sources("unblocked.example/x:1"), [("unblocked.example/x:1".into(), false, false)]);
}
