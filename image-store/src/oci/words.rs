//! The quotes and variables in the arguments of a Containerfile's instruction.

use std::io;
use std::iter::{Peekable, from_fn};
use std::str::Chars;

use crate::error::refuse;

/// Gives the value of a variable that is set.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The words of `text`, which are parted by unquoted spaces.
pub(super) fn split(text: &str, variables: Variables<'_>) -> io::Result<Vec<String>> {
    let (mut rest, mut words) = (text.chars().peekable(), Vec::new());
    loop {
        while rest.next_if(|it| it.is_whitespace()).is_some() {}
        if rest.peek().is_none() {
            return Ok(words);
        }
        words.push(read_until(&mut rest, char::is_whitespace, variables)?);
    }
}

/// All of `text` as one word.
pub(super) fn whole(text: &str, variables: Variables<'_>) -> io::Result<String> {
    read_until(&mut text.chars().peekable(), |_| false, variables)
}

fn read_until(
    rest: &mut Peekable<Chars<'_>>,
    ends: fn(char) -> bool,
    variables: Variables<'_>,
) -> io::Result<String> {
    let (mut word, mut quote) = (String::new(), None);
    while let Some(next) = rest.next_if(|&it| quote.is_some() || !ends(it)) {
        match (quote, next) {
            (None, '"' | '\'') => quote = Some(next),
            (Some(open), _) if open == next => quote = None,
            (Some('\''), _) => word.push(next),
            (None, '\\') => word.extend(rest.next()),
            (_, '\\') => word.push(rest.next_if(|&it| "\"$\\".contains(it)).unwrap_or(next)),
            (_, '$') => word += &variable(rest, variables)?,
            _ => word.push(next),
        }
    }
    quote.map_or(Ok(word), |quote| Err(refuse(format_args!("a {quote} is not closed"))))
}

/// What follows a `$`.
fn variable(rest: &mut Peekable<Chars<'_>>, variables: Variables<'_>) -> io::Result<String> {
    let is_braced = rest.next_if_eq(&'{').is_some();
    let name: String = from_fn(|| rest.next_if(|&it| it.is_alphanumeric() || it == '_')).collect();
    let value = variables(&name).unwrap_or_default();
    if !is_braced {
        return Ok(if name.is_empty() { "$".into() } else { value });
    }
    let form: String = from_fn(|| rest.next_if(|&it| it != '}')).collect();
    let is_closed = rest.next().is_some() && !name.is_empty() && !form.contains("${");
    match form.split_at_checked(2) {
        _ if is_closed && form.is_empty() => Ok(value),
        Some((":-", _)) if is_closed && !value.is_empty() => Ok(value),
        Some((":+", _)) if is_closed && value.is_empty() => Ok(value),
        Some((":-" | ":+", other)) if is_closed => whole(other, variables),
        _ => Err(refuse("write a variable as $NAME, ${NAME}, ${NAME:-WORD} or ${NAME:+WORD}")),
    }
}
