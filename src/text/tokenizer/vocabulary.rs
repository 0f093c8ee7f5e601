//! Each token's bytes and kind, and the way back from bytes to a token.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::roles::Spellings;
use crate::error::{Result, fail};
use crate::gguf::{Metadata, Number, Numbers, Strings, Value};

pub const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";

// The largest real vocabularies have about 260,000 tokens, none longer than about 1,000 bytes.
pub const MAX_TOKENS: usize = 1 << 20;
pub const MAX_TOKEN_BYTES: usize = u16::MAX as usize;

/// Numbered as in GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Normal = 1,
    Unknown,
    Control,
    /// An added token that users see, such as `<think>`.
    UserDefined,
    Unused,
    /// SentencePiece's fallback for one byte.
    Byte,
}

impl Kind {
    fn from_type(number: i128) -> Option<Self> {
        use Kind::*;
        const UNDEFINED: i128 = 0;
        let mut kinds = [Normal, Unknown, Control, UserDefined, Unused, Byte].into_iter();
        if number == UNDEFINED { Some(Unused) } else { kinds.find(|&kind| kind as i128 == number) }
    }

    /// Whether the token is cut out of the text whole, before any merging.
    pub fn is_special(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::UserDefined)
    }
}

/// Turns a token's spelling in the file into its bytes, in place, and returns their number.
pub type Unescape = fn(Kind, &mut [u8]) -> usize;

#[derive(Debug)]
pub struct Vocabulary {
    pieces: Strings,
    kinds: Vec<Kind>,
    /// Ids only: an id's key is its piece, so no text is stored twice.
    ids: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Vocabulary {
    pub fn new(metadata: &mut Metadata, unescape: Unescape, spellings: &Spellings) -> Result<Self> {
        let count = metadata.require::<&Strings>(TOKENS)?.len();
        if !(1..=MAX_TOKENS).contains(&count) {
            fail!(InvalidModel, "the model has {count} tokens; 1 to {MAX_TOKENS} are supported");
        }
        let mut kinds = take_kinds(metadata, count)?;
        let Some(Value::Strings(mut pieces)) = metadata.remove(TOKENS) else {
            unreachable!("the tokens were just counted")
        };
        if let Some(id) = pieces.iter().position(|piece| piece.len() > MAX_TOKEN_BYTES) {
            fail!(InvalidModel, "the model's token {id} is over {MAX_TOKEN_BYTES} bytes long");
        }
        // Some converters type an end token as text, and then no answer would ever end.
        for (kind, spelling) in kinds.iter_mut().zip(pieces.iter()) {
            if !kind.is_special() && spellings.is_control(spelling) {
                *kind = Kind::Control;
            }
        }
        // This is freed before the larger table of special tokens is made.
        let mut is_plain = vec![false; count];
        pieces.shorten_each(|id, spelling| {
            let len = unescape(kinds[id], spelling);
            is_plain[id] = kinds[id] == Kind::Normal && len == spelling.len();
            len
        });

        let (mut ids, hasher) = (HashTable::with_capacity(count), DefaultHashBuilder::default());
        let piece = |&id: &u32| pieces.get(id as usize);
        let hash = |id: &u32| hasher.hash_one(piece(id));
        for (id, kind) in (0..).zip(&kinds) {
            if matches!(kind, Kind::Unused | Kind::Byte) {
                continue;
            }
            let entry = ids.entry(hash(&id), |other| piece(other) == piece(&id), hash);
            let first = entry.or_insert(id).into_mut();
            // Command R has some characters both plain and escaped. Merges only make the latter.
            if is_plain[*first as usize] && *kind == Kind::Normal && !is_plain[id as usize] {
                *first = id;
            }
        }
        Ok(Self { pieces, kinds, ids, hasher })
    }

    /// What [`Self::new`] allocates. The pieces reuse the metadata's memory.
    pub fn table_bytes(tokens: usize) -> usize {
        // hashbrown fills at most 7/8 of a power of two of buckets, each with a one-byte tag.
        let buckets = (tokens * 8).div_ceil(7).next_power_of_two();
        tokens * size_of::<Kind>() + buckets * (size_of::<u32>() + 1)
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize)
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds[id as usize]
    }

    /// Makes a special token one that users see.
    pub fn show(&mut self, id: u32) {
        self.kinds[id as usize] = Kind::UserDefined;
    }

    /// The special token that is spelled `text`.
    pub fn special(&self, text: &str) -> Option<u32> {
        self.id(text.as_bytes()).filter(|&id| self.kind(id).is_special())
    }

    /// The token that stands for `piece`. Byte fallbacks and unused tokens are never found.
    pub fn id(&self, piece: &[u8]) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(piece), |&id| self.piece(id) == piece).copied()
    }

    /// The same, for text: merging its bytes never gives a control token.
    pub fn text_id(&self, piece: &[u8]) -> Option<u32> {
        self.id(piece).filter(|&id| !matches!(self.kind(id), Kind::Control | Kind::Unknown))
    }

    pub fn ids_where(&self, wanted: fn(Kind) -> bool) -> impl Iterator<Item = u32> {
        (0..self.len() as u32).filter(move |&id| wanted(self.kind(id)))
    }
}

fn take_kinds(metadata: &mut Metadata, count: usize) -> Result<Vec<Kind>> {
    let mut kinds = vec![Kind::Normal; count];
    take_per_token(metadata, TYPES, &mut kinds, |number| Kind::from_type(number.integer()?))?;
    Ok(kinds)
}

/// Moves the array `key`, if there is one, into `values`, which has a place for each token.
pub fn take_per_token<T>(
    metadata: &mut Metadata,
    key: &str,
    values: &mut [T],
    convert: fn(Number) -> Option<T>,
) -> Result<()> {
    let Some(numbers) = metadata.get::<&Numbers>(key)? else { return Ok(()) };
    let (found, count) = (numbers.iter().len(), values.len());
    if found != count {
        fail!(InvalidModel, "the model has {count} tokens but its {key} has {found} entries");
    }
    for (id, (value, number)) in values.iter_mut().zip(numbers.iter()).enumerate() {
        match convert(number) {
            Some(converted) => *value = converted,
            None => fail!(InvalidModel, "the model's {key} is not valid for token {id}"),
        }
    }
    metadata.remove(key);
    Ok(())
}

/// The length of the string array `key`, or 0 if there is none.
pub fn array_len(metadata: &Metadata, key: &str) -> usize {
    if let Some(Value::Strings(strings)) = metadata.value(key) { strings.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_bytes_follows_hashbrown() {
        for tokens in [2_048, 49_155, 114_688, 114_689, 151_936, 248_320] {
            let allocated = tokens + HashTable::<u32>::with_capacity(tokens).allocation_size();
            assert!(Vocabulary::table_bytes(tokens).abs_diff(allocated) <= 64, "{tokens} tokens");
        }
    }
}
