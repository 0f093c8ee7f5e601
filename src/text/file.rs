//! Text files as editors and shells save them.

const SAVE_AS_UTF8: &str = "save it as UTF-8";

/// The text of a UTF-8 file, or of a UTF-16 file with a byte-order mark, with LF line ends.
///
/// The error is a clause that follows the file's name: `"{path}: {error}"`.
pub fn decode_file(mut bytes: Vec<u8>) -> Result<String, String> {
    let text = match &bytes[..] {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => {
            return Err(format!("the text is UTF-32: {SAVE_AS_UTF8}"));
        }
        [0xFF, 0xFE, rest @ ..] => decode_utf16(rest, u16::from_le_bytes)?,
        [0xFE, 0xFF, rest @ ..] => decode_utf16(rest, u16::from_be_bytes)?,
        [0xEF, 0xBB, 0xBF, ..] => {
            bytes.drain(..3);
            decode_utf8(bytes)?
        }
        _ => decode_utf8(bytes)?,
    };
    // A lone CR ends a line only in a file with no LF. Elsewhere it is part of the text.
    let line_end = if text.contains('\n') { "\r\n" } else { "\r" };
    Ok(if text.contains(line_end) { text.replace(line_end, "\n") } else { text })
}

fn decode_utf8(bytes: Vec<u8>) -> Result<String, String> {
    // Unmarked UTF-16 of ASCII text is valid UTF-8, and would be misread without this.
    if bytes.contains(&0) {
        return Err(format!(
            "the text has NUL bytes, so it is binary data or UTF-16 without a byte-order mark: \
             {SAVE_AS_UTF8}"
        ));
    }
    String::from_utf8(bytes).map_err(|error| {
        let (valid, rest) = error.as_bytes().split_at(error.utf8_error().valid_up_to());
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        format!("line {line} has the byte {:#04X}, which is not UTF-8: {SAVE_AS_UTF8}", rest[0])
    })
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    match char::decode_utf16(pairs.iter().copied().map(unit)).collect() {
        Ok(text) if odd_byte.is_empty() => Ok(text),
        _ => Err(format!("the text is UTF-16 but is cut short or damaged: {SAVE_AS_UTF8}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn every_saved_form_gives_the_clean_text() {
        let clean = "caf\u{e9} 🦙\n\n日本語\nno final newline";
        for text in [clean.to_owned(), clean.replace('\n', "\r\n"), clean.replace('\n', "\r")] {
            let marked = format!("\u{FEFF}{text}");
            let little = utf16(&marked, u16::to_le_bytes);
            let big = utf16(&marked, u16::to_be_bytes);
            for bytes in [text.into_bytes(), marked.into_bytes(), little, big] {
                assert_eq!(decode_file(bytes).as_deref(), Ok(clean));
            }
        }
        assert_eq!(decode_file("a\rb\n".into()).as_deref(), Ok("a\rb\n"));
        assert_eq!(decode_file(Vec::new()).as_deref(), Ok(""));
    }

    #[test]
    fn other_encodings_are_named() {
        for (bytes, cause) in [
            (&b"one\ncaf\xE9"[..], "line 2 has the byte 0xE9"),
            (b"h\0i\0", "UTF-16 without a byte-order mark"),
            (b"\xFF\xFEh\0i", "cut short"),
            (b"\xFF\xFE\x3D\xD8h\0", "damaged"),
            (b"\xFF\xFE\0\0h\0\0\0", "UTF-32"),
        ] {
            let message = decode_file(bytes.to_vec()).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
