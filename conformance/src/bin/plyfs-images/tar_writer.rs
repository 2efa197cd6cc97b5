//! Tar entries with any names, in GNU's form or in PAX's.

use tar::{EntryType, Header};

pub(crate) struct Entry {
    pub(crate) header: Header,
    pub(crate) path: Vec<u8>,
    pub(crate) link: Vec<u8>,
    /// PAX records. Without any, long names take GNU's form.
    pub(crate) records: Vec<(String, Vec<u8>)>,
    pub(crate) data: Vec<u8>,
}

impl Entry {
    pub(crate) fn new(kind: EntryType, path: Vec<u8>) -> Self {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        Self { header, path, link: Vec::new(), records: Vec::new(), data: Vec::new() }
    }

    pub(crate) fn record(&mut self, key: &str, value: impl Into<Vec<u8>>) {
        self.records.push((key.into(), value.into()));
    }

    pub(crate) fn write(mut self, tar: &mut Vec<u8>) {
        let fields = self.header.as_old_mut();
        for (kind, key, value, field) in [
            (EntryType::GNULongName, "path", self.path, &mut fields.name),
            (EntryType::GNULongLink, "linkpath", self.link, &mut fields.linkname),
        ] {
            let fitting = value.len().min(field.len());
            field[..fitting].copy_from_slice(&value[..fitting]);
            match (fitting < value.len(), self.records.is_empty()) {
                (false, _) => {}
                (true, true) => extension(kind, [&value[..], b"\0"].concat(), tar),
                (true, false) => self.records.push((key.into(), value)),
            }
        }
        if !self.records.is_empty() {
            extension(EntryType::XHeader, self.records.iter().flat_map(encode).collect(), tar);
        }
        self.header.set_size(self.data.len() as u64);
        self.header.set_cksum();
        tar.extend([&self.header.as_bytes()[..], &self.data].concat());
        tar.resize(tar.len().next_multiple_of(512), 0);
    }
}

fn extension(kind: EntryType, data: Vec<u8>, tar: &mut Vec<u8>) {
    Entry { data, ..Entry::new(kind, "extension".into()) }.write(tar);
}

fn encode((key, value): &(String, Vec<u8>)) -> Vec<u8> {
    let body = [b" ", key.as_bytes(), b"=", value, b"\n"].concat();
    let mut length = body.len();
    while length != body.len() + length.to_string().len() {
        length += 1;
    }
    [length.to_string().into(), body].concat()
}
