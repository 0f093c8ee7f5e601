//! The tokens and merges of `tokenizer.json`, packed as they are parsed.
//!
//! As a tree of JSON values they would take over ten times their file's size.

use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::tree::Tree;
use crate::error::{Result, excerpt, fail};
use crate::gguf::Strings;
use crate::text::{MAX_TOKENS, TokenKind};

/// Embedding tables are padded by a few hundred rows.
const MAX_UNUSED: usize = 1 << 14;
/// Of tokens, of added tokens, and of merges. The largest real files have about 260,000 and 510,000.
const MAX_ENTRIES: usize = MAX_TOKENS;

fn make_room<E: Error>(entries: usize) -> Result<(), E> {
    if entries == MAX_ENTRIES {
        return Err(E::custom(format!("it has over {MAX_ENTRIES} tokens or merges")));
    }
    Ok(())
}

#[derive(Deserialize)]
pub struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    #[serde(default)]
    single_word: bool,
}

#[derive(Default)]
pub struct AddedTokens(pub Vec<AddedToken>);

impl<'de> Visitor<'de> for AddedTokens {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of added tokens")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(token) = list.next_element()? {
            make_room(self.0.len())?;
            self.0.push(token);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for AddedTokens {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

/// Tokens in the file's order, with their ids.
#[derive(Default)]
pub struct Vocabulary {
    texts: Strings,
    ids: Vec<u32>,
}

impl Vocabulary {
    /// Refuses a merge whose parts or result are not tokens, as the `tokenizers` library does. The
    /// GGUF would load, and would tokenize as no publisher's model does.
    pub fn check_merges(&self, merges: &Merges) -> Result<()> {
        let text = |&position: &u32| self.texts.get(position as usize);
        let mut sorted: Vec<u32> = (0..self.texts.len() as u32).collect();
        sorted.sort_unstable_by_key(text);
        // The first line of a merges.txt may have been copied in with the merges.
        for merge in merges.0.iter().filter(|merge| !merge.starts_with(b"#version")) {
            let quote =
                |bytes: &[u8]| excerpt(format_args!("{:?}", String::from_utf8_lossy(bytes)));
            let mut parts = merge.split(|&byte| byte == b' ');
            let (Some(left), Some(right), None) = (parts.next(), parts.next(), parts.next()) else {
                fail!(
                    InvalidModel,
                    "the merge {} in tokenizer.json is not two tokens",
                    quote(merge)
                );
            };
            let joined = [left, right].concat();
            let is_unknown =
                |token: &&[u8]| sorted.binary_search_by(|x| text(x).cmp(token)).is_err();
            if let Some(token) = [left, right, &joined].into_iter().find(is_unknown) {
                fail!(
                    InvalidModel,
                    "the merge {} in tokenizer.json needs the token {}, which its vocabulary \
                     lacks: fix or download it again",
                    quote(merge),
                    quote(token)
                );
            }
        }
        Ok(())
    }

    /// The texts and kinds of tokens `0..size`.
    pub fn in_order(mut self, added: &[AddedToken], size: usize) -> Result<(Strings, Vec<i32>)> {
        let regular = self.ids.len();
        for token in added {
            if token.lstrip || token.rstrip || token.single_word {
                fail!(
                    Unsupported,
                    "in tokenizer.json the token {:?} depends on the spaces around it, which a \
                     GGUF cannot say: use a GGUF of this model",
                    token.content
                );
            }
            self.texts.push(token.content.as_bytes());
            self.ids.push(token.id);
        }
        let (count, last) = (self.ids.len(), self.ids.iter().max().map_or(0, |&id| id as usize));
        if last >= size || size > count + MAX_UNUSED || count == 0 {
            fail!(
                InvalidModel,
                "tokenizer.json has ids up to {last}, but vocab_size in config.json is {size}: \
                 they are not from the same model"
            );
        }
        let mut positions = vec![u32::MAX; size];
        for (position, &id) in self.ids.iter().enumerate() {
            let earlier = std::mem::replace(&mut positions[id as usize], position as u32);
            // An added token may stand in for a regular one.
            if earlier != u32::MAX && position < regular {
                fail!(InvalidModel, "tokenizer.json gives two tokens the id {id}");
            }
        }
        let (mut texts, mut kinds) = (Strings::default(), Vec::with_capacity(size));
        for (id, position) in positions.into_iter().enumerate() {
            if position == u32::MAX {
                texts.push(format!("[PAD{id}]").as_bytes());
                kinds.push(TokenKind::Unused as i32);
                continue;
            }
            texts.push(self.texts.get(position as usize));
            kinds.push(match (position as usize).checked_sub(regular) {
                None => TokenKind::Normal as i32,
                Some(index) if added[index].special => TokenKind::Control as i32,
                Some(_) => TokenKind::UserDefined as i32,
            });
        }
        Ok((texts, kinds))
    }
}

impl<'de> Visitor<'de> for Vocabulary {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a BPE vocabulary, which maps tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((text, id)) = map.next_entry::<String, u32>()? {
            make_room(self.ids.len())?;
            self.texts.push(text.as_bytes());
            self.ids.push(id);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

/// Each merge as its two parts with a space between them.
#[derive(Default)]
pub struct Merges(pub Strings);

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(Tree(merge)) = list.next_element()? {
            make_room(self.0.len())?;
            match (merge.as_str(), merge.as_array().map(Vec::as_slice)) {
                (Some(text), _) => self.0.push(text.as_bytes()),
                (_, Some([Value::String(left), Value::String(right)])) => {
                    self.0.push(format!("{left} {right}").as_bytes())
                }
                _ => {
                    return Err(Error::custom("a merge is neither a string nor a pair of strings"));
                }
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}
