//! Both ends of the channel, against a peer that sends damaged messages.

use std::net::Shutdown;

use plyfs_fuzz::Fuzzer;

use super::*;

/// Does no job, and panics at a repair.
struct Idle;

impl Service for Idle {
    fn upper(&self) -> Option<&Path> {
        None
    }

    fn status(&self) -> Option<Report> {
        None
    }

    fn run(&self, job: &Job) -> Option<Result<Outcome>> {
        assert!(!matches!(job, Job::Check { repair: true }), "planted");
        Some(Ok(Outcome::Done))
    }

    fn is_working(&self) -> bool {
        false
    }
}

/// The peer's end, which has said all that it will, and ours.
fn after_sending(line: &[u8]) -> (UnixStream, UnixStream) {
    let (mut peer, own) = UnixStream::pair().unwrap();
    peer.write_all(&[line, b"\n"].concat()).and(peer.shutdown(Shutdown::Write)).unwrap();
    (peer, own)
}

#[test]
fn fuzzed_requests_are_all_answered() {
    let sound = [
        r#"{"version":1,"command":"upper","job":null}"#,
        r#"{"version":1,"command":"job","job":{"apply":{"dry_run":true}}}"#,
        r#"{"version":1,"command":"job","job":{"commit":{"store":{"Unix":[47,115]},"commit":{"name":"a","created_by":"b","source_date_epoch":7}}}}"#,
    ];
    Fuzzer::text("control requests", &sound).rounds(1000).run(|request| {
        let (client, server) = after_sending(request);
        answer_one(&server, &Idle).unwrap();
        !matches!(receive(&client, LONGEST_REQUEST).unwrap(), Reply::Error(_))
    });
}

#[test]
fn fuzzed_replies_are_shown_inertly() {
    let sound = [
        r#"{"status":{"mountpoint":"/m","backend":"fuse","state":"serving","lowers":["/a\u001b"],"image":"b\u001a","data_lowers":[],"pid":7,"requests":{"read\u001a":2},"copy_ups":1,"copied_bytes":4096,"nodes":3}}"#,
        r#"{"outcome":{"changes":[{"kind":"renamed","path":{"Unix":[27,255]},"from":{"Unix":[98]},"is_dir":true}]}}"#,
    ];
    Fuzzer::text("control replies", &sound).rounds(1000).run(|reply| {
        let shown = match receive(&after_sending(reply).1, LONGEST_REQUEST) {
            Ok(Reply::Status(report)) => report.to_string(),
            Ok(Reply::Outcome(Outcome::Changes(listing))) => listing.to_string(),
            _ => return false,
        };
        assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
        true
    });
}

#[test]
fn a_newer_request_is_refused_as_such() {
    let (client, server) = after_sending(br#"{"version":2,"command":"upper"}"#);
    answer_one(&server, &Idle).unwrap();
    let reply = receive(&client, LONGEST_REQUEST).unwrap();
    assert!(matches!(reply, Reply::Error(cause) if cause.contains("another version of plyfs")));
}

#[test]
fn the_name_of_a_request_is_shown_inertly() {
    let report = r#"{"mountpoint":"/m","backend":"fuse","state":"serving","lowers":[],"data_lowers":[],"requests":{"a\u001b":2}}"#;
    assert!(serde_json::from_str::<Report>(report).unwrap().to_string().contains(r"a\u{1b}"));
}

#[test]
fn the_answer_to_a_job_waits_for_its_client() {
    let (_client, server) = after_sending(br#"{"version":1,"command":"job","job":"refresh"}"#);
    limit_waits(&server).unwrap();
    answer_one(&server, &Idle).unwrap();
    assert_eq!(server.write_timeout().unwrap(), None);
}

#[test]
fn a_panic_fails_its_job_alone() {
    let request = br#"{"version":1,"command":"job","job":{"check":{"repair":true}}}"#;
    let (client, server) = after_sending(request);
    answer_one(&server, &Idle).unwrap();
    let reply = receive(&client, LONGEST_REQUEST).unwrap();
    assert!(matches!(reply, Reply::Failed(cause) if cause.contains("panicked")));
}
