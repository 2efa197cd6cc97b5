//! Proxy variables. To these rules 0.0.0.0 is not loopback, yet it leads to this machine and needs
//! no lookup, so a request that goes the wrong way still ends at a mock.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use super::{User, repository};
use crate::http::{Response, Server};

/// It opens no tunnels, and answers from a repository of its own.
fn proxy() -> Server {
    let mut repository = repository();
    Server::start(move |request| match &*request.method {
        "CONNECT" => Response::of(403, ""),
        _ => repository(request),
    })
}

/// Also gives the registry's host, as the user names it.
fn remote_user(registry: &Server) -> (User, String) {
    let (mut user, host) = (User::of(registry), registry.host.replace("127.0.0.1", "0.0.0.0"));
    user.image = format!("docker://{host}/app");
    (user, host)
}

#[test]
fn loopback_is_reached_without_the_proxy() {
    let proxy = proxy();
    let mut user = User::of(&Server::start(repository()));
    for variable in ["HTTP_PROXY", "https_proxy", "ALL_PROXY"] {
        user.environment = vec![(variable, format!("http://{}", proxy.host))];
        user.push().unwrap();
        assert!(proxy.take_requests().is_empty(), "{variable}");
    }
}

#[test]
fn other_hosts_are_reached_through_the_proxy_unless_exempt() {
    let (proxy, registry) = (proxy(), Server::start(repository()));
    let (mut user, host) = remote_user(&registry);
    let address = format!("me:hunter2@{}", proxy.host);
    user.environment = vec![
        ("HTTP_PROXY", String::new()),
        ("http_proxy", address.clone()),
        ("HTTPS_PROXY", address),
    ];
    user.push().and_then(|()| user.pull()).unwrap();
    assert!(registry.take_requests().is_empty());
    let seen = proxy.take_requests();
    assert_eq!((&*seen[0].method, &seen[0].path), ("CONNECT", &host));
    assert!(seen.iter().all(|request| request.proxy_authorization == super::basic()));

    user.environment.push(("no_proxy", format!("other.test, {host}")));
    user.push().unwrap();
    assert!(proxy.take_requests().is_empty());
}

#[test]
fn a_misspelt_proxy_is_not_gone_round() {
    let registry = Server::start(repository());
    let (mut user, _) = remote_user(&registry);
    for value in ["htp://me:hunter2@127.0.0.1:1", "127.0.0.1:port"] {
        user.environment = vec![("https_proxy", value.into())];
        assert!(user.push().unwrap_err().contains("$https_proxy names no proxy"));
    }
    assert!(registry.take_requests().is_empty());
}

/// By RFC 1928. The proxy leads to one registry, whichever is asked for.
#[test]
fn a_socks_proxy_is_spoken_to_as_one() {
    let (listener, behind) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Server::start(repository()));
    let (mut user, _) = remote_user(&Server::start(|_| Response::of(403, "")));
    user.environment = vec![("ALL_PROXY", format!("socks5://{}", listener.local_addr().unwrap()))];
    let serve = move |mut client: TcpStream| -> io::Result<()> {
        client.read_exact(&mut [0; 3])?;
        client.write_all(&[5, 0])?;
        client.read_exact(&mut [0; 10])?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        let mut server = TcpStream::connect(&behind.host)?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
        // It fails when the registry hangs up on TLS.
        let _ = io::copy(&mut server, &mut client);
        client.shutdown(std::net::Shutdown::Both)
    };
    thread::spawn(move || listener.incoming().for_each(|client| drop(serve(client.unwrap()))));
    user.push().and_then(|()| user.pull()).unwrap();
}
