//! The arguments of `sandbox-exec`. Whatever the profile does not allow is refused.
//!
//! Its text depends only on how many paths there are. They go in as parameters, which are never parsed.

use std::ffi::OsString;
use std::path::Path;

use super::Limits;
use crate::Network;

const PROCESSES: &str = r#"(version 1)
(deny default)
(allow file-read* process-exec process-fork process-info* sysctl-read user-preference-read)
(allow signal (target same-sandbox))
(allow ipc-posix-sem ipc-posix-shm system-socket iokit-get-properties)
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
"#;
/// Of the terminals, only those that the command opens itself may be written.
const DEVICES: &str = r#"(allow pseudo-tty)
(allow file-write-data file-ioctl (regex #"^/dev/(null|zero|u?random|tty|ptmx|dtracehelper|fd/[0-9]+)$"))
(allow file-write* (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))
"#;
/// They answer questions. Others, such as Launch Services, would act for the command unconfined.
const SERVICES: [&str; 9] = [
    "com.apple.system.opendirectoryd.libinfo",
    "com.apple.system.opendirectoryd.membership",
    "com.apple.system.notification_center",
    "com.apple.system.logger",
    "com.apple.logd",
    "com.apple.bsd.dirhelper",
    "com.apple.cfprefsd.agent",
    "com.apple.cfprefsd.daemon",
    "com.apple.PowerManagement.control",
];
/// For finding hosts and proxies, and for checking certificates.
const NETWORK_SERVICES: [&str; 7] = [
    "com.apple.SystemConfiguration.DNSConfiguration",
    "com.apple.SystemConfiguration.configd",
    "com.apple.dnssd.service",
    "com.apple.networkd",
    "com.apple.ocspd",
    "com.apple.trustd.agent",
    "com.apple.SecurityServer",
];
const HOST_NETWORK: &str = r#"(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*"))
"#;
const LOOPBACK: &str = r#"(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"#;
/// The last rule that matches wins. These are the sockets on which plyfs takes an `apply`, `TIOCSTI`,
/// which types into the user's shell, and `F_MAKECOMPRESSED` and `F_TRANSFEREXTENTS`, which change a
/// file that is open only for reading.
const NEVER: &str = r#"(deny network-outbound (regex #"^/private/tmp/\.plyfs-"))
(deny file-ioctl (ioctl-command #x80017472))
(deny system-fcntl (fcntl-command 80 110))
"#;

/// What goes before the command. `terminal` is the one that it inherits.
pub(super) fn arguments(limits: &Limits, terminal: Option<&Path>) -> Vec<OsString> {
    let (network, network_services) = match limits.network {
        Network::Host => (HOST_NETWORK, &NETWORK_SERVICES[..]),
        Network::Loopback => (LOOPBACK, &[][..]),
    };
    let mut profile = [PROCESSES, DEVICES, network].concat();
    for service in SERVICES.iter().chain(network_services) {
        profile += &format!("(allow mach-lookup (global-name \"{service}\"))\n");
    }
    let everything = "file-write* file-ioctl network-bind network-inbound network-outbound";
    let writable = limits.writable.iter().map(|path| (&**path, everything));
    let sockets = limits.sockets.iter().map(|path| (&**path, "network-outbound"));
    let terminal = terminal.map(|path| (path, "file-write-data"));
    let mut words = Vec::new();
    for (number, (path, rights)) in writable.chain(sockets).chain(terminal).enumerate() {
        profile += &format!("(allow {rights} (subpath (param \"P{number}\")))\n");
        let mut parameter = OsString::from(format!("P{number}="));
        parameter.push(path);
        words.extend(["-D".into(), parameter]);
    }
    words.extend(["-p".into(), (profile + NEVER).into(), "--".into()]);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arguments_for(writable: &str, network: Network) -> Vec<String> {
        let (writable, sockets) = (vec![writable.into()], vec!["/agent".into()]);
        let words = arguments(&Limits { writable, sockets, network }, Some("/dev/ttys1".as_ref()));
        words.into_iter().map(|word| word.into_string().unwrap()).collect()
    }

    #[test]
    fn no_path_reaches_the_profiles_text() {
        let odd = "/My \"Files\" (old)\\\n; é=1";
        let words = arguments_for(odd, Network::Host);
        let parameters = ["-D", &format!("P0={odd}"), "-D", "P1=/agent", "-D", "P2=/dev/ttys1"];
        assert_eq!(words[..6], parameters);
        assert_eq!(words[6..], arguments_for("/plain", Network::Host)[6..]);
    }

    #[test]
    fn only_devices_and_the_given_paths_may_be_written() {
        let profile = &arguments_for("/view", Network::Host)[7];
        assert!(profile.starts_with("(version 1)\n(deny default)\n"));
        for rule in profile.lines() {
            assert_eq!(rule.matches('(').count(), rule.matches(')').count(), "{rule}");
            let may_write = ["\"^/dev/", "\"P0\"", "\"P2\""].iter().any(|it| rule.contains(it));
            assert!(may_write || !rule.contains("file-write"), "{rule}");
        }
    }

    #[test]
    fn without_the_network_only_the_loopback_is_left() {
        let profile = &arguments_for("/view", Network::Loopback)[7];
        assert!(profile.contains("localhost:*") && !profile.contains("*:*"));
        assert!(!profile.contains("dnssd"));
    }
}
