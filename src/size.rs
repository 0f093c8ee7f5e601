//! Byte counts as people write and read them.

use std::fmt;
use std::str::FromStr;

pub const MIB: u64 = 1 << 20;

/// A number of bytes. All units are binary: `512M`, `512MB` and `512MiB` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
        let (number, unit) = lower.split_at(digits);
        let shift = match unit.trim_start() {
            "" | "b" => Some(0),
            "k" | "kb" | "kib" => Some(10),
            "m" | "mb" | "mib" => Some(20),
            "g" | "gb" | "gib" => Some(30),
            "t" | "tb" | "tib" => Some(40),
            _ => None,
        };
        match (number.parse::<f64>(), shift) {
            (Ok(number), Some(shift)) => Ok(Self((number * (1u64 << shift) as f64) as u64)),
            _ => Err("expected a size such as 512M or 1.5G".into()),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = match self.0 {
            0..1024 => return f.pad(&format!("{} B", self.0)),
            1024..MIB => (10, "KiB"),
            MIB..0x1_0000_0000 => (20, "MiB"),
            _ => (30, "GiB"),
        };
        let number = format!("{:.1}", self.0 as f64 / (1u64 << shift) as f64);
        f.pad(&format!("{} {unit}", number.trim_end_matches(".0")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_binary() {
        for text in ["512M", "512m", "512MiB", "512mb", " 512 MB ", "0.5G", "524288k", "536870912"]
        {
            assert_eq!(text.parse(), Ok(Size(512 * MIB)), "{text}");
        }
        for text in ["", "M", "-1G", "1,5G", "1.2.3M", "12 parsecs", "1e3", "inf"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_a_readable_unit() {
        let printed = [12, 1536, 384 * MIB, 17 << 30].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["12 B", "1.5 KiB", "384 MiB", "17 GiB"]);
    }
}
