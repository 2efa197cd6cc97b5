//! Times as an image's configuration states them.

/// The end of the year 9999, after which an image cannot state a time.
pub(crate) const LAST_SECOND: i64 = 253_402_300_799;

pub(crate) fn rfc_3339(seconds: i64) -> String {
    let seconds = seconds.clamp(0, LAST_SECOND);
    let (mut year, mut month, mut day) = (1970, 1, seconds / 86_400);
    loop {
        let length = match month {
            2 => 28 + i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < length {
            break;
        }
        (year, month, day) = (year + month / 12, month % 12 + 1, day - length);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}Z", day + 1)
}

#[test]
fn dates_are_those_of_gnu_date() {
    for (seconds, text) in [
        (-1, "1970-01-01T00:00:00Z"),
        (951_868_799, "2000-02-29T23:59:59Z"),
        (4_107_542_400, "2100-03-01T00:00:00Z"),
        (i64::MAX, "9999-12-31T23:59:59Z"),
    ] {
        assert_eq!(rfc_3339(seconds), text);
    }
}
