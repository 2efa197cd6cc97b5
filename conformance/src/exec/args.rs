//! Reads a step's arguments.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::{FromStr, SplitWhitespace};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::Mode;

use crate::text;

/// What an operation acts on: `PATH` or `&DESCRIPTOR`.
pub(super) enum Operand<'a> {
    Path(Vec<u8>),
    Descriptor(&'a str),
}

pub(super) struct Args<'a> {
    pub(super) words: std::iter::Peekable<SplitWhitespace<'a>>,
    /// What a leading `@` stands for.
    pub(super) layers: &'a Path,
    /// What a leading `NS` in an attribute's name stands for.
    pub(super) namespace: &'static str,
}

impl<'a> Args<'a> {
    pub(super) fn word(&mut self) -> Result<&'a str> {
        self.words.next().context("an argument is missing")
    }

    /// Reads an argument that may be left out at the end of the line.
    pub(super) fn optional<T>(&mut self, read: fn(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.words.peek().is_some().then(|| read(self)).transpose()
    }

    pub(super) fn bytes(&mut self) -> Result<Vec<u8>> {
        text::decode(self.word()?)
    }

    pub(super) fn number<T: FromStr>(&mut self) -> Result<T> {
        number(self.word()?)
    }

    pub(super) fn mode(&mut self) -> Result<Mode> {
        let bits = u32::from_str_radix(self.word()?, 8).context("a mode is octal")?;
        Ok(Mode::from_raw_mode(bits))
    }

    pub(super) fn mode_or(&mut self, default: u32) -> Result<Mode> {
        let mode = self.optional(Self::mode)?;
        Ok(mode.unwrap_or(Mode::from_raw_mode(default)))
    }

    pub(super) fn choice<T: Copy>(&mut self, choices: &[(&str, T)]) -> Result<T> {
        choose(self.word()?, choices)
    }

    /// An optional last word out of `choices`; leaving it out means the first.
    pub(super) fn flag<T: Copy>(&mut self, choices: &[(&str, T)]) -> Result<T> {
        choose(self.words.next().unwrap_or(choices[0].0), choices)
    }

    pub(super) fn path(&mut self) -> Result<Vec<u8>> {
        let path = self.bytes()?;
        ensure!(!path.starts_with(b"/"), "paths are relative");
        Ok(match path.strip_prefix(b"@") {
            Some(rest) => [self.layers.as_os_str().as_bytes(), b"/", rest].concat(),
            None => path,
        })
    }

    pub(super) fn operand(&mut self) -> Result<Operand<'a>> {
        match self.words.next_if(|word| word.starts_with('&')) {
            Some(name) => Ok(Operand::Descriptor(name)),
            None => self.path().map(Operand::Path),
        }
    }

    pub(super) fn attribute_name(&mut self) -> Result<Vec<u8>> {
        let name = self.bytes()?;
        Ok(match name.strip_prefix(b"NS") {
            Some(rest) => [self.namespace.as_bytes(), rest].concat(),
            None => name,
        })
    }
}

pub(super) fn number<T: FromStr>(word: &str) -> Result<T> {
    word.parse().map_err(|_| anyhow!("`{word}` is no number"))
}

pub(super) fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(name, _)| *name == word);
    found.map(|(_, value)| *value).with_context(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("`{word}` is not one of: {}", names.join(", "))
    })
}
