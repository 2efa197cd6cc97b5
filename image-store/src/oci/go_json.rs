//! JSON as Go reads it, since Go programs define what an image's documents mean.
//!
//! Go matches the keys of a struct whatever their case, takes the last of several, and replaces what
//! is not Unicode.

use std::{fmt, io};

use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// The keys of a document's structs at any depth, as we spell them. The keys of any other object,
/// and of these maps, are data.
pub(crate) type Keys = &'static [&'static str];
const MAPS: Keys = &["annotations", "Labels", "ExposedPorts", "Volumes"];

#[derive(Deserialize)]
#[serde(untagged)]
enum Node {
    Object(#[serde(deserialize_with = "in_order")] Vec<(String, Node)>),
    List(Vec<Node>),
    Plain(Value),
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], keys: Keys) -> io::Result<T> {
    let text = without_lone_surrogates(&String::from_utf8_lossy(bytes));
    let mut value = Value::Null;
    serde_json::from_str::<Node>(&text)?.read_into(&mut value, keys);
    Ok(serde_json::from_value(value)?)
}

/// Go writes an empty list as `null`, and reads `null` as an empty value of any type.
pub(crate) fn or_empty<'a, D: Deserializer<'a>, T: Default + Deserialize<'a>>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

impl Node {
    /// `value` is what an earlier key of the same name gave.
    fn read_into(self, value: &mut Value, keys: Keys) {
        match self {
            Self::Object(fields) => {
                let mut map = if let Value::Object(old) = value.take() { old } else { Map::new() };
                for (key, node) in fields {
                    let known = keys.iter().find(|known| known.eq_ignore_ascii_case(&key));
                    let inner = if known.is_some_and(|it| !MAPS.contains(it)) { keys } else { &[] };
                    let key = known.map_or(key, ToString::to_string);
                    node.read_into(map.entry(key).or_insert(Value::Null), inner);
                }
                *value = map.into();
            }
            Self::List(nodes) => {
                let mut items = vec![Value::Null; nodes.len()];
                nodes.into_iter().zip(&mut items).for_each(|(node, to)| node.read_into(to, keys));
                *value = items.into();
            }
            Self::Plain(Value::Null) if !value.is_array() => {}
            Self::Plain(plain) => *value = plain,
        }
    }
}

fn in_order<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<(String, Node)>, D::Error> {
    struct Fields;
    impl<'a> Visitor<'a> for Fields {
        type Value = Vec<(String, Node)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    from.deserialize_map(Fields)
}

/// Python writes such an escape for each byte of a command line that is not UTF-8.
fn without_lone_surrogates(text: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let (mut whole, mut rest) = (String::new(), text);
    while let Some(at) = rest.find('\\') {
        whole += &rest[..at];
        rest = &rest[at..];
        let (length, replacement) = match (unit(rest), rest.get(6..).and_then(unit)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, None),
            (Some(0xd800..0xe000), _) => (6, Some("\u{fffd}")),
            _ => (if rest.starts_with("\\\\") { 2 } else { 1 }, None),
        };
        whole += replacement.unwrap_or(&rest[..length]);
        rest = &rest[length..];
    }
    whole + rest
}
