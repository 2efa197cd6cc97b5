//! containerd's filters, such as `kind==committed,labels."a/b"~=^x`.

use std::borrow::Cow;

use regex::Regex;
use tonic::Code;

use crate::error::{Error, Result};
use crate::record::Record;

/// A snapshot passes if it meets all conditions of any one alternative.
pub(crate) struct Filter(Vec<Vec<Condition>>);

struct Condition {
    field: String,
    /// For the field `labels`.
    label: String,
    test: Test,
}

enum Test {
    Present,
    Equal(String),
    Unequal(String),
    /// In containerd, an expression that does not compile matches nothing.
    Matches(Option<Regex>),
}

impl Filter {
    pub(crate) fn parse(texts: &[String]) -> Result<Self> {
        let parse = |text: &String| {
            let mut parser = Parser(text);
            parser.conditions().map_err(|expected| {
                let rest = parser.0;
                let message = format!("the filter {text:?} needs {expected} before {rest:?}");
                Error::new(Code::InvalidArgument, message)
            })
        };
        texts.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn passes(&self, record: &Record) -> bool {
        self.0.is_empty() || self.0.iter().any(|all| all.iter().all(|one| one.holds(record)))
    }
}

impl Condition {
    fn holds(&self, record: &Record) -> bool {
        let value = match self.field.as_str() {
            "kind" => Some(record.kind.name()),
            "name" => Some(record.name.as_str()),
            "parent" => Some(record.parent.as_str()),
            "labels" => record.labels.get(&self.label).map(String::as_str),
            _ => None,
        };
        match &self.test {
            Test::Present => value.is_some(),
            Test::Equal(wanted) => value == Some(wanted),
            Test::Unequal(unwanted) => value.unwrap_or_default() != unwanted,
            Test::Matches(pattern) => {
                pattern.as_ref().is_some_and(|pattern| pattern.is_match(value.unwrap_or_default()))
            }
        }
    }
}

/// The error is what was expected.
type Parsed<T> = std::result::Result<T, &'static str>;

/// The text that is still to be read.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn conditions(&mut self) -> Parsed<Vec<Condition>> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let conditions = self.separated(',', Self::condition)?;
        if self.0.is_empty() { Ok(conditions) } else { Err("a comma") }
    }

    fn condition(&mut self) -> Parsed<Condition> {
        let path = self.separated('.', Self::field)?;
        let (field, label) = (path[0].to_string(), path[1..].join("."));
        if self.0.is_empty() || self.0.starts_with(',') {
            return Ok(Condition { field, label, test: Test::Present });
        }
        self.0 = self.0.trim_start();
        let test = match self.take_while(is_operator) {
            "==" => Test::Equal(self.value(&['"'])?.into()),
            "!=" => Test::Unequal(self.value(&['"'])?.into()),
            "~=" => Test::Matches(Regex::new(&self.value(&QUOTES)?).ok()),
            _ => return Err("one of ==, != and ~="),
        };
        Ok(Condition { field, label, test })
    }

    fn field(&mut self) -> Parsed<Cow<'a, str>> {
        self.0 = self.0.trim_start();
        if self.skip('"') {
            return self.quoted('"').map(Into::into);
        }
        match self.take_while(|c| c == '_' || c.is_ascii_alphanumeric()) {
            "" => Err("a field"),
            word => Ok(word.into()),
        }
    }

    fn value(&mut self, quotes: &[char]) -> Parsed<Cow<'a, str>> {
        self.0 = self.0.trim_start();
        if let Some(&quote) = quotes.iter().find(|&&quote| self.skip(quote)) {
            return self.quoted(quote).map(Into::into);
        }
        if self.0.starts_with(|c| c == '.' || QUOTES.contains(&c) || is_operator(c)) {
            return Err("double quotes");
        }
        match self.take_while(|c| c != ',' && !c.is_whitespace() && !c.is_control()) {
            "" => Err("a value"),
            word => Ok(word.into()),
        }
    }

    /// The rest of a string in Go's syntax.
    fn quoted(&mut self, quote: char) -> Parsed<String> {
        let mut bytes = Vec::new();
        loop {
            bytes.extend(self.take_while(|c| ![quote, '\\', '\n'].contains(&c)).as_bytes());
            if self.skip(quote) {
                return String::from_utf8(bytes).map_err(|_| "UTF-8");
            }
            if !self.skip('\\') {
                return Err("a closing quote");
            }
            self.escape(quote, &mut bytes).ok_or("a known escape")?;
        }
    }

    fn escape(&mut self, quote: char, bytes: &mut Vec<u8>) -> Option<()> {
        const LETTERS: &str = "abfnrtv\\";
        const MEANINGS: &[u8] = b"\x07\x08\x0c\n\r\t\x0b\\";
        if self.0.starts_with(|c: char| c.is_digit(8)) {
            bytes.push(self.number(3, 8)?.try_into().ok()?);
            return Some(());
        }
        let letter = self.0.chars().next()?;
        self.skip(letter);
        let character = match letter {
            'x' => {
                bytes.push(self.number(2, 16)?.try_into().ok()?);
                return Some(());
            }
            'u' => char::from_u32(self.number(4, 16)?)?,
            'U' => char::from_u32(self.number(8, 16)?)?,
            _ if letter == quote => quote,
            _ => MEANINGS[LETTERS.find(letter)?].into(),
        };
        bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
        Some(())
    }

    fn number(&mut self, length: usize, base: u32) -> Option<u32> {
        let (digits, rest) = self.0.split_at_checked(length)?;
        self.0 = rest;
        digits.chars().try_fold(0, |number, digit| Some(number * base + digit.to_digit(base)?))
    }

    fn separated<T>(&mut self, by: char, item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.skip(by) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn skip(&mut self, sign: char) -> bool {
        self.0.strip_prefix(sign).inspect(|rest| self.0 = rest).is_some()
    }

    fn take_while(&mut self, fits: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.find(|c| !fits(c)).unwrap_or(self.0.len()));
        taken
    }
}

/// The last two are only for regular expressions.
const QUOTES: [char; 3] = ['"', '/', '|'];

fn is_operator(sign: char) -> bool {
    matches!(sign, '=' | '!' | '~')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Kind;

    fn passes(texts: &[&str]) -> Option<bool> {
        let labels = [("a.b/c", "x,y"), ("plain", "é")].map(|(k, v)| (k.into(), v.into()));
        let record = Record::new(Kind::Committed, "default/2/sha256:ab", "", labels.into());
        let texts: Vec<_> = texts.iter().map(|&text| text.into()).collect();
        Some(Filter::parse(&texts).ok()?.passes(&record))
    }

    /// `tests/containerd` compares many more with containerd's own parser.
    #[test]
    fn filters_mean_what_containerd_documents() {
        for (text, expected) in [
            ("", Some(true)),
            ("kind==committed,name==default/2/sha256:ab", Some(true)),
            ("kind==committed,name==other", Some(false)),
            (r#"labels."a.b/c"=="x,y",parent=="""#, Some(true)),
            (r#"labels.plain=="\u00e9",labels.plain=="\xc3\251""#, Some(true)),
            ("labels.plain", Some(true)),
            ("labels.other", Some(false)),
            ("labels.other!=x", Some(true)),
            (r"name~=/^default\/[0-9]/,name~=|/2/|", Some(true)),
            ("name~=^sha", Some(false)),
            ("name=x", None),
            ("name==", None),
            ("name==/x/", None),
            ("name==x y", None),
            (r#"name=="x"#, None),
            ("name,", None),
        ] {
            assert_eq!(passes(&[text]), expected, "{text}");
        }
        assert_eq!(passes(&["kind==view", "kind==committed"]), Some(true));
        assert_eq!(passes(&[]), Some(true));
    }

    #[test]
    fn fuzzed_filters() {
        let sound = [r#"labels."a\x41\u00e9\101"==b,parent"#, r"name~=/a\/b/,kind!=view"];
        plyfs_fuzz::Fuzzer::text("filters", &sound)
            .rounds(500)
            .run(|text| passes(&[&String::from_utf8_lossy(text)]).is_some());
    }
}
