//! Writing calls as a model would, for a template that leaves them out.

use serde_json::{Value, json};

use super::format::{CallFormat, Pairs, Piece};

impl CallFormat {
    /// The `functions` each have a `name`, and an object of `arguments`.
    pub fn write(&self, functions: &[&Value]) -> String {
        let (open, pieces) = (self.opens[0], self.spellings[0]);
        let calls = functions.iter().enumerate().map(|(number, function)| {
            pieces.iter().map(|piece| write_piece(piece, number, function)).collect::<String>()
        });
        let (calls, between) = (Vec::from_iter(calls), self.between.unwrap_or("\n"));
        let calls = match pieces.contains(&Piece::List) {
            true => format!("[{}]", calls.join(between)),
            false => calls.join(&format!("{between}{open}")),
        };
        [self.section[0], open, &calls, self.section[1]].concat()
    }
}

fn write_piece(piece: &Piece, number: usize, function: &Value) -> String {
    let (name, arguments) = (function["name"].as_str().unwrap_or_default(), &function["arguments"]);
    match piece {
        Piece::Tag(tag) | Piece::Optional(tag) => (*tag).into(),
        Piece::Tolerated(_) => String::new(),
        Piece::Name => name.into(),
        Piece::NumberedName(prefix) => format!("{prefix}{name}:{number}"),
        Piece::Id => format!("call{number:05}"),
        Piece::Json | Piece::Notation(_) => arguments.to_string(),
        Piece::Object(key) => json!({"name": name, *key: arguments}).to_string(),
        Piece::List => function.to_string(),
        Piece::Parameters(Pairs { key: [before, after], string, json, close }) => {
            let pair = |(key, value): (&String, &Value)| match value.as_str() {
                Some(text) => format!("{before}{key}{after}{string}{text}{close}"),
                None => format!("{before}{key}{after}{json}{value}{close}"),
            };
            arguments.as_object().into_iter().flatten().map(pair).collect()
        }
    }
}
