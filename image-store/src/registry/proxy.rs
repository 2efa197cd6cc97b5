//! Which proxy a request goes to, by the rules of Go, which docker and skopeo follow.
//!
//! reqwest's own rules send loopback to the proxy, know no ports in `NO_PROXY`, let an empty
//! variable hide its twin, and go round a proxy that is misspelt.

use std::net::IpAddr;
use std::{env, io};

use ipnet::IpNet;
use url::{Host, Url};

use crate::error::refuse;

pub(super) struct Proxies {
    http: Option<Setting>,
    https: Option<Setting>,
    exempt: Option<Setting>,
}

pub(super) struct Setting {
    pub(super) variable: &'static str,
    value: String,
}

impl Proxies {
    pub(super) fn from_environment() -> Self {
        let first = |names: &[&'static str]| {
            names.iter().find_map(|&variable| {
                let value = env::var_os(variable)?.to_string_lossy().trim().to_owned();
                (!value.is_empty()).then_some(Setting { variable, value })
            })
        };
        Self {
            http: first(&["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"]),
            https: first(&["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]),
            exempt: first(&["NO_PROXY", "no_proxy"]),
        }
    }

    pub(super) fn choose(&self, url: &Url) -> Option<&Setting> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        let exempt = self.exempt.as_ref().map_or("", |setting| &setting.value);
        proxy.as_ref().filter(|_| !goes_direct(url, exempt))
    }
}

impl Setting {
    pub(super) fn url(&self) -> io::Result<Url> {
        let (scheme, rest) = self.value.split_once("://").unwrap_or(("http", &self.value));
        // Go leaves it to a SOCKS proxy to look names up.
        let scheme = if scheme == "socks5" { "socks5h" } else { scheme };
        match Url::parse(&format!("{scheme}://{rest}")) {
            Ok(url) if url.has_host() && ["http", "https", "socks5h"].contains(&url.scheme()) => {
                Ok(url)
            }
            // The value might hold a password.
            _ => Err(refuse(format_args!(
                "${} names no proxy; write it as http://HOST:PORT, or with https:// or socks5://",
                self.variable
            ))),
        }
    }
}

fn goes_direct(url: &Url, exempt: &str) -> bool {
    let (name, address) = match url.host() {
        Some(Host::Domain(name)) => (name, None),
        Some(Host::Ipv4(address)) => ("", Some(IpAddr::from(address))),
        Some(Host::Ipv6(address)) => ("", Some(address.to_canonical())),
        None => return true,
    };
    let names_it = |entry: &str| {
        if let Ok(network) = entry.parse::<IpNet>() {
            return address.is_some_and(|address| network.contains(&address));
        }
        let (host, port) = split_port(entry);
        let is_host = match (host.parse::<IpAddr>(), host.strip_prefix('*').unwrap_or(host)) {
            (Ok(listed), _) => address == Some(listed.to_canonical()),
            (_, suffix) if suffix.starts_with('.') => name.ends_with(suffix),
            _ => !host.is_empty() && format!(".{name}").ends_with(&format!(".{host}")),
        };
        entry == "*"
            || is_host && port.is_none_or(|it| it.parse().ok() == url.port_or_known_default())
    };
    name == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || exempt.to_lowercase().split(',').map(str::trim).any(names_it)
}

fn split_port(entry: &str) -> (&str, Option<&str>) {
    let (host, port) = match entry.rsplit_once(':') {
        // Other colons are those of an IPv6 address.
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (entry, None),
    };
    (host.trim_matches(['[', ']']), port)
}

/// As Go's package `httpproxy` documents them.
#[test]
fn loopback_and_the_hosts_in_no_proxy_go_direct() {
    let exempt = "A.test, .b.test,*.c.test,,d.test:5000,e.test:443,10.0.0.0/8,192.0.2.1:81,\
                  2001:db8::1,[2001:db8::2]:82";
    let direct = "localhost:5000 127.0.0.1 127.9.9.9 [::1]:1 [::ffff:127.0.0.1] a.test x.a.test:1 \
                  x.b.test x.c.test d.test:5000 e.test 10.1.2.3 192.0.2.1:81 [2001:db8::1]:9 \
                  [2001:db8::2]:82";
    let proxied = "xa.test b.test c.test d.test e.test:1 11.0.0.1 192.0.2.1 [2001:db8::2] \
                   localhost.test other.test.";
    for (hosts, expected) in [(direct, true), (proxied, false)] {
        for url in hosts.split(' ').map(|host| Url::parse(&format!("https://{host}")).unwrap()) {
            assert_eq!(goes_direct(&url, exempt), expected, "{url}");
            assert!(goes_direct(&url, "a.test, *"));
        }
    }
}
