//! A saved chat. The input is its file.

use std::path::Path;

use crate::text::{ChatLog, decode_file};
use crate::{Error, Message, Result};

pub fn run(input: &[u8], _folder: &Path) -> Result<()> {
    let read = |bytes| decode_file(bytes).and_then(|text| ChatLog::parse(&text));
    let mut log = read(input.to_vec()).map_err(Error::InvalidInput)?;
    loop {
        let mut saved = Vec::new();
        log.write(&mut saved).unwrap();
        assert_eq!(read(saved).as_ref(), Ok(&log), "what was saved loads as it was");
        let (question, before) = (log.remembered().last().cloned(), log.remembered().count());
        if log.droppable_turns() == 0 {
            break;
        }
        log.drop_turns(1);
        assert!(log.remembered().count() < before, "nothing was dropped");
        assert_eq!(log.remembered().last(), question.as_ref(), "the last turn was dropped");
    }
    log.set_system("s");
    log.take_answer();
    log.discard_dropped(0);
    assert_eq!(log.remembered().next(), Some(&Message::system("s")));
    Ok(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let turn = [Message::user("é\n"), Message::assistant("\u{1b}🦙")];
    let mut log = ChatLog::new([&[Message::system("s")][..], &turn, &turn, &turn].concat());
    log.drop_turns(1);
    let mut saved = Vec::new();
    log.write(&mut saved).unwrap();
    let windows = format!("\u{FEFF}{}", str::from_utf8(&saved).unwrap().replace('\n', "\r\n"));
    vec![saved, windows.encode_utf16().flat_map(u16::to_le_bytes).collect()]
}
