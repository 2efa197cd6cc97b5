//! Counters, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use tonic::Code;

use crate::record::Kind;
use crate::snapshots::Snapshots;

/// For each method and status code, the calls and their time.
#[derive(Default)]
pub(crate) struct Calls(Mutex<BTreeMap<String, (u64, Duration)>>);

impl Calls {
    pub(crate) fn count(&self, method: &str, code: Code, time: Duration) {
        let mut all = self.0.lock();
        let sum = all.entry(format!(r#"{{method="{method}",code="{code:?}"}}"#)).or_default();
        *sum = (sum.0 + 1, sum.1 + time);
    }
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample has its labels, in braces.
    fn add<L: Display, V: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (L, V)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP plyfs_{name} {help}\n# TYPE plyfs_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "plyfs_{name}{labels} {value}");
        }
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.add(name, help, [("", value)]);
    }
}

pub(crate) fn page(snapshots: &Snapshots, calls: &Calls) -> io::Result<String> {
    let (mut page, lazy) = (Page::default(), snapshots.images.store.lazy_counters()?);
    page.one("fetched_bytes_total", "Bytes of lazy layers from registries.", lazy.fetched_bytes);
    page.one("fetch_requests_total", "Requests for lazy layers.", lazy.requests);
    page.one("fetch_errors_total", "Fetches that failed.", lazy.errors);
    page.one("waits_total", "Reads that waited for a registry.", lazy.waits);
    page.one("wait_seconds_total", "How long those reads waited.", lazy.waited_seconds);
    page.one("cache_bytes", "The size of the cache.", lazy.cache_bytes);
    page.add("cache_limit_bytes", "Its limit, if any.", lazy.cache_limit.map(|bytes| ("", bytes)));

    let catalog = snapshots.catalog.lock();
    let count = |kind| catalog.all().filter(|record| record.kind == kind).count();
    let kinds = Kind::ALL.map(|kind| (format!(r#"{{kind="{}"}}"#, kind.name()), count(kind)));
    page.add("snapshots", "Snapshots.", kinds);
    let remote = catalog.all().filter(|record| record.remote.is_some()).count();
    page.one("remote_snapshots", "Committed snapshots that were pulled lazily.", remote);
    drop(catalog);

    let calls = calls.0.lock();
    page.add("calls_total", "Calls from containerd.", calls.iter().map(|(key, sum)| (key, sum.0)));
    let times = calls.iter().map(|(key, sum)| (key, sum.1.as_secs_f64()));
    page.add("call_seconds_total", "How long those calls took.", times);
    Ok(page.0)
}
