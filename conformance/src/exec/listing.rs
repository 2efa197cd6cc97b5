//! Listings that stay open while other steps run.
//!
//! Their order is unspecified, and so is whether they show a name that comes or goes meanwhile. What is
//! left to compare is that they give every other name exactly once.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::fs::{self, RawDir, SeekFrom};
use rustix::io::Errno;

use super::args::Args;
use super::failure::Outcome;
use super::history::join;
use super::observe::{is_dots, read_directory};
use super::{DONE, Descriptor, Executor};
use crate::text::encode;

/// How often a listing has given each name that has been there since it began.
pub(super) type Tally = BTreeMap<Vec<u8>, usize>;

impl Executor {
    /// `list-part &NAME BYTES` begins a listing, or goes on with it, by one call with such a buffer.
    pub(super) fn list_part(&mut self, args: &mut Args) -> Outcome {
        let Descriptor { fd, listing, .. } =
            self.descriptors.get_mut(args.word()?).ok_or(Errno::BADF)?;
        let mut buffer = vec![MaybeUninit::uninit(); args.number()?];
        let tally = match listing {
            Some(tally) => tally,
            None => {
                fs::seek(&fd, SeekFrom::Start(0))?;
                let entries = read_directory(fd.as_fd(), 1 << 13, |_| Ok(()))?;
                fs::seek(&fd, SeekFrom::Start(0))?;
                listing.insert(entries.into_iter().map(|entry| (entry.name, 0)).collect())
            }
        };
        let mut directory = RawDir::new(&fd, &mut buffer);
        while let Some(entry) = directory.next().transpose()? {
            tally.entry(entry.file_name().to_bytes().into()).and_modify(|count| *count += 1);
            if directory.is_buffer_empty() {
                break;
            }
        }
        DONE
    }

    /// `list-rest &NAME` ends the listing, and names what it missed or repeated.
    pub(super) fn list_rest(&mut self, args: &mut Args) -> Outcome {
        let open = self.descriptors.get_mut(args.word()?).ok_or(Errno::BADF)?;
        let mut tally = open.listing.take().unwrap_or_default();
        for entry in read_directory(open.fd.as_fd(), 1 << 13, |_| Ok(()))? {
            tally.entry(entry.name).and_modify(|count| *count += 1);
        }
        let names = |wanted: fn(usize) -> bool| {
            let names = tally.iter().filter(|(_, count)| wanted(**count));
            names.map(|(name, _)| encode(name)).collect::<Vec<_>>().join(",")
        };
        Ok(format!("missed={} repeated={}", names(|count| count == 0), names(|count| count > 1)))
    }

    /// `path`, from the root, has gone or is another file now.
    pub(super) fn excuse_from_listings(&mut self, path: &[u8]) {
        for Descriptor { listing, path: directory, .. } in self.descriptors.values_mut() {
            if let Some(tally) = listing {
                tally.retain(|name, _| join(directory, name) != path || is_dots(name));
            }
        }
    }
}
