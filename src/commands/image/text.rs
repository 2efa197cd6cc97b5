//! What `plyfs image` prints for people. An image's own words are made inert.

use indicatif::HumanBytes;
use plyfs_image_store::{Details, HistoryEntry, Pruned, Summary};
use serde_json::Value;

use crate::output::count;

pub(super) fn list(images: &[Summary]) -> String {
    if images.is_empty() {
        return "no images\n".into();
    }
    let rows = images.iter().map(|image| {
        let [size, shared] = [image.bytes, image.shared_bytes].map(|n| HumanBytes(n).to_string());
        let name = if image.lazy { format!("{} (lazy)", image.name) } else { image.name.clone() };
        let layers = image.layers.len().to_string();
        [name, short(&image.id), image.platform.clone(), layers, size, shared]
    });
    table(["NAME", "ID", "PLATFORM", "LAYERS", "SIZE", "SHARED"], 3..6, rows)
}

pub(super) fn history(entries: &[HistoryEntry]) -> String {
    let rows = entries.iter().map(|entry| {
        let comment = entry.comment.as_ref().map(|comment| format!("# {comment}"));
        let words: Vec<_> = entry.created_by.iter().cloned().chain(comment).collect();
        [
            entry.layer.as_deref().map_or("-".into(), short),
            entry.created.clone().unwrap_or("-".into()),
            HumanBytes(entry.bytes).to_string(),
            words.join(" "),
        ]
    });
    table(["LAYER", "CREATED", "SIZE", "CREATED BY"], 2..3, rows)
}

pub(super) fn details(image: &Details) -> String {
    let mut fields = vec![
        ("Name", vec![image.name.clone()]),
        ("ID", vec![image.id.clone()]),
        ("Digest", image.digest.iter().cloned().collect()),
        ("Platform", vec![image.platform.clone()]),
        ("Created", image.created.iter().cloned().collect()),
    ];
    fields.extend(image.config.iter().map(|(name, value)| (name.as_str(), lines_of(name, value))));
    fields.push(("Layers", image.layers.clone()));
    let lines = fields.iter().flat_map(|(name, lines)| {
        let names = [*name].into_iter().chain(std::iter::repeat(""));
        names.zip(lines).map(|(name, line)| format!("{:13} {}\n", plain(name), plain(line)))
    });
    lines.collect()
}

fn lines_of(name: &str, value: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let pair = |(key, value): (&String, &Value)| match value.as_object() {
        Some(set) if set.is_empty() => key.clone(),
        _ => format!("{key}={}", text(value)),
    };
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) if name == "Env" => items.iter().map(text).collect(),
        Value::Object(fields) => fields.iter().map(pair).collect(),
        other => Some(text(other)).filter(|line| !line.is_empty()).into_iter().collect(),
    }
}

pub(super) fn pruned(pruned: &Pruned) -> String {
    let (bytes, layers) = (HumanBytes(pruned.bytes), count(pruned.layers, "layer"));
    let mut text = format!("freed {bytes} in {layers}");
    if pruned.steps > 0 {
        text += &format!(" and {}", count(pruned.steps, "cached step"));
    }
    if pruned.in_use > 0 {
        text += &format!("; kept {} still in use", count(pruned.in_use, "removed image"));
    }
    if pruned.cached_steps > 0 {
        let (steps, bytes) =
            (count(pruned.cached_steps, "cached step"), HumanBytes(pruned.cache_bytes));
        text += &format!("; kept {steps} in {bytes}, which --cache-size and --cache-age bound");
    }
    text + "\n"
}

fn short(digest: &str) -> String {
    digest.trim_start_matches("sha256:").chars().take(12).collect()
}

/// On one line, and without anything that a terminal would act on.
fn plain(text: &str) -> String {
    let shown =
        |it: char| if "\"'\\".contains(it) { it.into() } else { it.escape_debug().to_string() };
    text.chars().map(shown).collect()
}

/// The columns in `numbers` are set to the right.
fn table<const N: usize>(
    heads: [&str; N],
    numbers: std::ops::Range<usize>,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = rows.map(|row| row.map(|cell| plain(&cell)));
    let rows: Vec<_> = [heads.map(String::from)].into_iter().chain(rows).collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            let room = " ".repeat(width - cell.chars().count());
            if numbers.contains(&column) { room + cell } else { cell.clone() + &room }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
