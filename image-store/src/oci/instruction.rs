//! The instructions of a Containerfile that change only an image's configuration.

use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::words::{self, Variables};
use crate::Process;
use crate::error::refuse;

const KEYWORDS: [&str; 9] =
    ["ENV", "CMD", "ENTRYPOINT", "WORKDIR", "USER", "LABEL", "EXPOSE", "VOLUME", "STOPSIGNAL"];
/// Linux's, whatever the host is.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT IOT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
    STKFLT CHLD CLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO POLL PWR SYS RTMIN RTMAX";

/// A change to an image's configuration, such as `ENV PORT=80` or `CMD ["serve"]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Instruction {
    keyword: String,
    argument: String,
}

impl FromStr for Instruction {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let parts = text.trim().split_once(|it: char| it == '=' || it.is_whitespace());
        let (keyword, argument) = parts.unwrap_or((text.trim(), ""));
        let (keyword, argument) = (keyword.to_ascii_uppercase(), argument.trim().to_owned());
        if !KEYWORDS.contains(&&*keyword) {
            return Err(refuse(format_args!("start it with one of {}", KEYWORDS.join(", "))));
        }
        if argument.is_empty() || argument.contains('\0') {
            return Err(refuse(format_args!("{keyword} needs an argument, without a NUL")));
        }
        let instruction = Self { keyword, argument };
        // What a variable gives is known only with the image.
        if !instruction.argument.contains('$') {
            instruction.apply(&Process::default(), &mut Map::new())?;
        }
        Ok(instruction)
    }
}

impl Instruction {
    /// Changes `fields`, the object `config` of an image, of which `old` is a part.
    pub(super) fn apply(&self, old: &Process, fields: &mut Map<String, Value>) -> io::Result<()> {
        let variables: Variables<'_> = &|name| old.variable(name).map(Into::into);
        let text = &*self.argument;
        let whole = || words::whole(text, variables);
        let with = |field: &'static str, more: Vec<(String, Value)>| {
            let old = fields.get(field).and_then(Value::as_object).cloned().unwrap_or_default();
            (field, old.into_iter().chain(more).collect::<Map<_, _>>().into())
        };
        let set = |keys: Vec<String>| keys.into_iter().map(|key| (key, json!({}))).collect();
        let (field, value): (_, Value) = match &*self.keyword {
            "ENV" => ("Env", with_variables(&old.env, pairs(text, variables)?).into()),
            "CMD" => ("Cmd", command(text)?.into()),
            "ENTRYPOINT" => ("Entrypoint", command(text)?.into()),
            "WORKDIR" => ("WorkingDir", folder(&old.working_dir, &whole()?).into()),
            "USER" => ("User", user(whole()?)?.into()),
            "STOPSIGNAL" => ("StopSignal", signal(whole()?)?.into()),
            "LABEL" => {
                let labels = pairs(text, variables)?.into_iter();
                with("Labels", labels.map(|(name, value)| (name, value.into())).collect())
            }
            "EXPOSE" => with("ExposedPorts", set(ports(&words::split(text, variables)?)?)),
            _ => with("Volumes", set(volumes(text, variables)?)),
        };
        fields.insert(field.into(), value);
        Ok(())
    }
}

/// `A=1 B="x y"`, or one name and then all the rest as its value.
fn pairs(text: &str, variables: Variables<'_>) -> io::Result<Vec<(String, String)>> {
    let pair = |word: &String| {
        let (name, value) = word.split_once('=').filter(|(name, _)| !name.is_empty())?;
        Some((name.to_owned(), value.to_owned()))
    };
    let words = words::split(text, variables)?;
    if let Some(pairs) = words.iter().map(pair).collect() {
        return Ok(pairs);
    }
    match text.split_once(|it: char| it == '=' || it.is_whitespace()) {
        Some((name, value)) if !name.is_empty() => {
            Ok(vec![(words::whole(name, variables)?, words::whole(value.trim(), variables)?)])
        }
        _ => Err(refuse("write each as NAME=VALUE")),
    }
}

fn with_variables(old: &[String], new: Vec<(String, String)>) -> Vec<String> {
    let mut all = old.to_vec();
    for (name, value) in new {
        all.retain(|item| item.split('=').next() != Some(&name));
        all.push(format!("{name}={value}"));
    }
    all
}

/// A list in JSON. One that is malformed would otherwise reach a shell, and fail only there.
fn list(text: &str) -> io::Result<Option<Vec<String>>> {
    let is_meant = |rest: &str| rest.trim_start().starts_with(['"', '\'']) && rest.ends_with(']');
    match serde_json::from_str(text) {
        Ok(list) => Ok(Some(list)),
        Err(_) if text.strip_prefix('[').is_some_and(is_meant) => {
            Err(refuse(r#"write the list in JSON, as in ["serve", "--port", "80"]"#))
        }
        Err(_) => Ok(None),
    }
}

fn command(text: &str) -> io::Result<Vec<String>> {
    Ok(list(text)?.unwrap_or_else(|| ["/bin/sh", "-c", text].map(Into::into).into()))
}

fn folder(old: &str, given: &str) -> String {
    let mut path = PathBuf::from("/");
    for part in Path::new(old).join(given).components() {
        match part {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => drop(path.pop()),
            _ => {}
        }
    }
    path.to_string_lossy().into()
}

fn user(text: String) -> io::Result<String> {
    match text.contains(char::is_whitespace) || text.split(':').count() > 2 {
        true => Err(refuse("write the user as USER[:GROUP], each a name or a number")),
        false => Ok(text),
    }
}

fn signal(text: String) -> io::Result<String> {
    let is_within =
        |number: &str, most| number.parse().is_ok_and(|it: u8| (1..=most).contains(&it));
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let offset = name.strip_prefix("RTMIN+").or(name.strip_prefix("RTMAX-"));
    let is_known = is_within(&text, 64)
        || offset.is_some_and(|offset| is_within(offset, 15))
        || SIGNALS.split_whitespace().any(|known| known == name);
    is_known.then_some(text).ok_or_else(|| refuse("give a signal's name or number, as in SIGTERM"))
}

fn ports(words: &[String]) -> io::Result<Vec<String>> {
    let range = |word: &str| {
        let (numbers, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
        let protocol =
            ["tcp", "udp", "sctp"].into_iter().find(|it| it.eq_ignore_ascii_case(protocol))?;
        let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
        let (first, last): (u16, u16) = (first.parse().ok()?, last.parse().ok()?);
        (1..=last)
            .contains(&first)
            .then(|| (first..=last).map(move |it| format!("{it}/{protocol}")))
    };
    let ranges: Option<Vec<_>> = words.iter().map(|word| range(word)).collect();
    let unfit = || refuse("write each port as a number from 1 to 65535, perhaps with /tcp or /udp");
    Ok(ranges.ok_or_else(unfit)?.into_iter().flatten().collect())
}

fn volumes(text: &str, variables: Variables<'_>) -> io::Result<Vec<String>> {
    let paths = match list(text)? {
        Some(list) => list.iter().map(|path| words::whole(path, variables)).collect(),
        None => words::split(text, variables),
    }?;
    match !paths.is_empty() && paths.iter().all(|path| path.starts_with('/')) {
        true => Ok(paths),
        false => Err(refuse("give absolute paths, as in VOLUME /data")),
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.keyword, self.argument)
    }
}

impl TryFrom<String> for Instruction {
    type Error = io::Error;

    fn try_from(text: String) -> io::Result<Self> {
        text.parse()
    }
}

impl From<Instruction> for String {
    fn from(instruction: Instruction) -> Self {
        instruction.to_string()
    }
}

#[test]
fn fuzzed_instructions_leave_a_readable_configuration() {
    let sound = [
        r#"ENV A="b c" D=${PATH:-x}\ 'y'"#,
        r#"CMD=["a", "b"]"#,
        "EXPOSE 80 53-55/udp",
        "WORKDIR ../$A/b",
        "STOPSIGNAL SIGRTMIN+3",
    ];
    plyfs_fuzz::Fuzzer::text("instructions", &sound).run(|text| {
        let Ok(change) = String::from_utf8_lossy(text).parse::<Instruction>() else { return false };
        assert_eq!(change.to_string().parse::<Instruction>().unwrap().argument, change.argument);
        let mut fields = Map::new();
        let is_applied = change.apply(&Process::default(), &mut fields).is_ok();
        Process::deserialize(Value::from(fields)).unwrap();
        is_applied
    });
}
