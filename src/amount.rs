//! Sizes and counts as people type them.

/// A number with K, M, G or T, in any case and with or without `B`, `i` or `iB`, as powers of 1024.
pub(crate) fn amount(text: &str) -> Result<u64, &'static str> {
    const LARGEST: f64 = (1_u64 << 50) as f64;
    let text = text.to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = text[number.len()..].trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    let amount = power.zip(number.trim().parse::<f64>().ok());
    let amount = amount.map(|(power, number)| number * 1024_f64.powi(power as i32));
    // To tmpfs, 0 would mean no bound.
    let amount = amount.filter(|amount| (1.0..LARGEST).contains(amount));
    amount.map(|amount| amount as u64).ok_or("give a number above 0, perhaps with K, M, G or T")
}

#[test]
fn fuzzed_amounts_come_back() {
    plyfs_fuzz::Fuzzer::text("amounts", &["512M", "1.5 GiB", "100"]).run(|text| {
        let Ok(number) = amount(&String::from_utf8_lossy(text)) else { return false };
        assert_eq!(amount(&number.to_string()), Ok(number));
        true
    });
}
