//! Token bytes to text that is safe to show.

/// Holds back an unfinished UTF-8 character and anything that may become a stop string.
///
/// The text ends where the first stop string to be completed begins, however it is cut into
/// tokens.
#[derive(Debug)]
pub struct TextStream {
    stops: Vec<String>,
    /// The bytes of a character whose end has not arrived.
    unfinished: Vec<u8>,
    /// What the last call returned, followed by what is held back.
    text: String,
    returned: usize,
    /// Which stop string has appeared.
    stopped: Option<usize>,
}

/// Enough for the longest real tokens, so that pushing does not allocate.
const TOKEN_CAPACITY: usize = 1024;

impl TextStream {
    /// Empty stop strings are ignored.
    pub fn new(stops: &[String]) -> Self {
        let longest_stop = stops.iter().map(String::len).max().unwrap_or(0);
        Self {
            stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            unfinished: Vec::with_capacity(TOKEN_CAPACITY),
            text: String::with_capacity(TOKEN_CAPACITY + longest_stop),
            returned: 0,
            stopped: None,
        }
    }

    /// Adds a token's bytes and returns the text that is now safe to show. Invalid bytes become
    /// U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.advance(bytes, false)
    }

    /// Returns the text that was held back.
    pub fn finish(&mut self) -> &str {
        self.advance(&[], true)
    }

    /// The stop string that has appeared. Nothing more is returned after that.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped.map(|index| &*self.stops[index])
    }

    fn advance(&mut self, bytes: &[u8], is_last: bool) -> &str {
        if self.stopped.is_some() {
            return "";
        }
        self.text.drain(..self.returned);
        self.decode(bytes, is_last);
        let stop = self.first_stop();
        self.stopped = stop.map(|(_, index)| index);
        self.returned = match stop {
            Some((start, _)) => start,
            None if is_last => self.text.len(),
            None => self.possible_stop(),
        };
        &self.text[..self.returned]
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) {
        self.unfinished.extend_from_slice(bytes);
        let mut decoded = 0;
        for chunk in self.unfinished.utf8_chunks() {
            self.text.push_str(chunk.valid());
            decoded += chunk.valid().len();
            match str::from_utf8(&self.unfinished[decoded..]) {
                Err(error) if error.error_len().is_some() || is_last => {
                    self.text.push(char::REPLACEMENT_CHARACTER);
                    decoded += chunk.invalid().len();
                }
                _ => break,
            }
        }
        self.unfinished.drain(..decoded);
    }

    /// The start and the index of the stop string that ends first.
    fn first_stop(&self) -> Option<(usize, usize)> {
        let find = |(index, stop): (usize, &String)| {
            self.text.find(stop).map(|start| (start + stop.len(), start, index))
        };
        self.stops.iter().enumerate().filter_map(find).min().map(|(_, start, index)| (start, index))
    }

    /// The start of the longest tail that a stop string begins with.
    fn possible_stop(&self) -> usize {
        let mut starts = self.text.char_indices().map(|(start, _)| start);
        starts
            .find(|&start| self.stops.iter().any(|stop| stop.starts_with(&self.text[start..])))
            .unwrap_or(self.text.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The text before the first completed stop string, and whether there was one.
    fn whole_text(bytes: &[u8], stops: &[String]) -> (String, bool) {
        let mut text = String::new();
        for character in String::from_utf8_lossy(bytes).chars() {
            text.push(character);
            let stops = stops.iter().filter(|stop| !stop.is_empty());
            if let Some(before) = stops.filter_map(|stop| text.strip_suffix(stop)).min() {
                return (before.to_owned(), true);
            }
        }
        (text, false)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn any_cut_into_tokens_gives_the_same_text(
            tokens in vec(vec(select(b"aab\xC3\xA9\xF0\x9F\xFF".to_vec()), 0..5), 0..12),
            stops in vec("[ab\u{e9}\u{FFFD}]{0,4}", 0..3),
        ) {
            let mut stream = TextStream::new(&stops);
            let mut shown = String::new();
            tokens.iter().for_each(|token| shown += stream.push(token));
            shown += stream.finish();
            prop_assert_eq!((shown, stream.stopped_by().is_some()), whole_text(&tokens.concat(), &stops));
        }
    }

    #[test]
    fn text_is_held_no_longer_than_needed() {
        let mut stream = TextStream::new(&["END".to_owned()]);
        assert_eq!(stream.push(b"an E"), "an ");
        assert_eq!(stream.push(b"N"), "");
        assert_eq!(stream.push(b"T\xF0\x9F"), "ENT");
        assert_eq!(stream.push(b"\xA6\x99\xFF"), "🦙\u{FFFD}");
        assert_eq!(stream.push(b"! END and more"), "! ");
        assert_eq!(stream.stopped_by(), Some("END"));
        assert_eq!(stream.finish(), "");
    }
}
