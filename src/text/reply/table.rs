//! How each family of models marks its reasoning and its tool calls.
//!
//! A row applies to a chat template that contains all of its `marks`, and the first such row wins.
//! Tags have the white space that the model was trained on. A grammar forces exactly that, and the
//! parser accepts any.

use super::format::Piece::*;
use super::format::{CallFormat, Header, Pairs, Piece, ReasoningFormat};

/// Also the format of a template that shows none, since some models reason unasked.
pub const THINK: ReasoningFormat = ReasoningFormat {
    marks: &["<think>"],
    open: "<think>",
    close: "</think>",
    empty: "",
    strays: &[],
    wrapper: None,
    header: None,
};

/// A format with no more than its tags.
const fn tagged(
    marks: &'static [&'static str],
    [open, close]: [&'static str; 2],
    strays: &'static [&'static str],
) -> ReasoningFormat {
    ReasoningFormat { marks, open, close, strays, ..THINK }
}

pub const REASONING_FORMATS: [ReasoningFormat; 19] = [
    // Harmony, of gpt-oss.
    ReasoningFormat {
        marks: &["<|channel|>", "<|message|>"],
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        empty: "<|channel|>analysis<|message|><|end|><|start|>assistant",
        strays: &["<|end|>"],
        wrapper: None,
        header: Some(Header {
            opens: ["<|start|>", "<|channel|>"],
            close: "<|message|>",
            reasoning: "<|channel|>analysis",
            recipient: ["to=", "functions."],
            next: "<|start|>assistant",
            content: "<|channel|>final<|message|>",
        }),
    },
    // Gemma 4.
    ReasoningFormat {
        marks: &["<|channel>", "<channel|>"],
        open: "<|channel>thought",
        close: "<channel|>",
        strays: &["<|channel>", "<channel|>"],
        ..THINK
    },
    // Ministral and Magistral.
    ReasoningFormat {
        marks: &["[THINK]"],
        open: "[THINK]",
        close: "[/THINK]",
        empty: "[THINK][/THINK]",
        ..THINK
    },
    // Kimi K2 Thinking.
    ReasoningFormat { marks: &["<think>", "<|im_middle|>"], empty: "<think></think>", ..THINK },
    // GLM-4.5 and 4.6.
    ReasoningFormat { marks: &["<arg_key>", r"'\n<think>"], open: "\n<think>", ..THINK },
    // Granite 3.3, and then 3.2.
    ReasoningFormat {
        marks: &["<think></think>", "<response></response>"],
        wrapper: Some(["<response>", "</response>"]),
        ..THINK
    },
    tagged(&["Here is my response:"], ["Here is my thought process:", "Here is my response:"], &[]),
    // Apertus.
    tagged(&["<|inner_prefix|>"], ["<|inner_prefix|>", "<|inner_suffix|>"], &[]),
    // Apriel.
    tagged(
        &["[BEGIN FINAL RESPONSE]"],
        ["Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"],
        &["[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"],
    ),
    // Cohere's Command R7B and later.
    tagged(
        &["<|START_THINKING|>"],
        ["<|START_THINKING|>", "<|END_THINKING|>"],
        &["<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"],
    ),
    // Hunyuan 3.
    tagged(&["<think{}>", ":opensource"], ["<think:opensource>", "</think:opensource>"], &[]),
    // Inkling.
    tagged(
        &["<|content_thinking|>"],
        ["<|content_thinking|>", "<|end_message|>"],
        &["<|message_model|>", "<|content_text|>", "<|end_message|>"],
    ),
    // K2 Horizon.
    tagged(&["<ifm|think>"], ["<ifm|think>", "</ifm|think>"], &[]),
    // Kimi K3.
    tagged(
        &["<|open|>", "<|sep|>"],
        ["<|open|>think<|sep|>", "<|close|>think<|sep|>"],
        &["<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"],
    ),
    // MiniMax-M3.
    tagged(&["<mm:think>"], ["<mm:think>", "</mm:think>"], &["</mm:think>"]),
    // Muse.
    ReasoningFormat {
        empty: " to=user<|message|>",
        ..tagged(
            &["to=self<|message|>"],
            [" to=self<|message|>", "<|eom|>"],
            &["<|start|>assistant", "to=user<|message|>", "to=commentary<|message|>", "<|eom|>"],
        )
    },
    // Seed-OSS.
    tagged(&["<seed:think>"], ["<seed:think>", "</seed:think>"], &[]),
    // Solar Open.
    tagged(
        &["<|think|>", "<|begin|>"],
        ["<|think|>", "<|end|>"],
        &["<|begin|>assistant", "<|content|>", "<|end|>"],
    ),
    THINK,
];

const HERMES_CALL: &[Piece] = &[Tag("\n"), Object("arguments"), Optional("\n</tool_call>")];
const QWEN_XML_CALL: &[Piece] = &[
    Tag("\n<function="),
    Name,
    Tag(">\n"),
    Parameters(Pairs {
        key: ["<parameter=", ">"],
        string: "\n",
        json: "\n",
        close: "\n</parameter>\n",
    }),
    Tag("</function>"),
    Optional("\n</tool_call>"),
];

/// Qwen2.5, Qwen3 and Granite 4. Small models mix up this format and the next two.
pub const HERMES: CallFormat = CallFormat {
    marks: &["<tool_call>"],
    section: ["", ""],
    opens: &["<tool_call>", "<|tool_call|>"],
    spellings: &[HERMES_CALL, QWEN_XML_CALL],
    between: Some("\n"),
};

/// Qwen3-Coder, Qwen3.5 and later, and Nemotron 3.
const QWEN_XML: CallFormat = CallFormat {
    marks: &["<tool_call>", "<function="],
    spellings: &[QWEN_XML_CALL, HERMES_CALL],
    ..HERMES
};

const GRANITE_3: CallFormat = CallFormat {
    marks: &["<|tool_call|>"],
    opens: &["<|tool_call|>", "<tool_call>"],
    spellings: &[&[List, Tolerated("</tool_call>")], QWEN_XML_CALL],
    between: Some(", "),
    ..HERMES
};

const HARMONY: CallFormat = CallFormat {
    marks: &["<|channel|>", "<|message|>", "functions"],
    section: ["", ""],
    opens: &["<|channel|>commentary to=functions."],
    spellings: &[&[Name, Tag(" <|constrain|>json<|message|>"), Json]],
    between: None,
};

const GEMMA_4: CallFormat = CallFormat {
    marks: &["<|tool_call>"],
    section: ["", ""],
    opens: &["<|tool_call>"],
    spellings: &[&[Tag("call:"), Name, Notation("<|\"|>"), Optional("<tool_call|>")]],
    between: Some(""),
};

const GLM_PAIRS: Pairs = Pairs {
    key: ["<arg_key>", "</arg_key>"],
    string: "<arg_value>",
    json: "<arg_value>",
    close: "</arg_value>",
};

const GLM_4_7: CallFormat = CallFormat {
    marks: &["<tool_call>", "</arg_key><arg_value>"],
    section: ["", ""],
    opens: &["<tool_call>"],
    spellings: &[&[Name, Parameters(GLM_PAIRS), Tag("</tool_call>")]],
    between: Some(""),
};

const GLM_4_5: CallFormat = CallFormat {
    marks: &["<tool_call>", "<arg_key>"],
    spellings: &[&[
        Name,
        Tag("\n"),
        Parameters(Pairs {
            key: ["<arg_key>", "</arg_key>\n"],
            close: "</arg_value>\n",
            ..GLM_PAIRS
        }),
        Tag("</tool_call>"),
    ]],
    between: Some("\n"),
    ..GLM_4_7
};

const MINIMAX_M2: CallFormat = CallFormat {
    marks: &["<minimax:tool_call>"],
    section: ["<minimax:tool_call>\n", "</minimax:tool_call>"],
    opens: &["<invoke name=\""],
    spellings: &[&[
        Name,
        Tag("\">\n"),
        Parameters(Pairs {
            key: ["<parameter name=\"", "\">"],
            string: "",
            json: "",
            close: "</parameter>\n",
        }),
        Tag("</invoke>\n"),
    ]],
    between: Some(""),
};

const DEEPSEEK_V3_CALL: &[Piece] = &[
    Tag("function<｜tool▁sep｜>"),
    Name,
    Tag("\n```json\n"),
    Json,
    Optional("\n```"),
    Optional("<｜tool▁call▁end｜>"),
];
const DEEPSEEK_V3_1_CALL: &[Piece] =
    &[Name, Tag("<｜tool▁sep｜>"), Json, Optional("<｜tool▁call▁end｜>")];

/// Also R1.
const DEEPSEEK_V3: CallFormat = CallFormat {
    marks: &["<｜tool▁calls▁begin｜>", "```json"],
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    opens: &["<｜tool▁call▁begin｜>"],
    spellings: &[DEEPSEEK_V3_CALL, DEEPSEEK_V3_1_CALL],
    between: Some("\n"),
};

const DEEPSEEK_V3_1: CallFormat = CallFormat {
    marks: &["<｜tool▁calls▁begin｜>"],
    spellings: &[DEEPSEEK_V3_1_CALL, DEEPSEEK_V3_CALL],
    between: Some(""),
    ..DEEPSEEK_V3
};

const DEEPSEEK_V3_2: CallFormat = CallFormat {
    marks: &["｜DSML｜", "function_calls>"],
    section: ["<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"],
    opens: &["<｜DSML｜invoke name=\""],
    spellings: &[&[
        Name,
        Tag("\">\n"),
        Parameters(Pairs {
            key: ["<｜DSML｜parameter name=\"", "\""],
            string: " string=\"true\">",
            json: " string=\"false\">",
            close: "</｜DSML｜parameter>\n",
        }),
        Tag("</｜DSML｜invoke>\n"),
    ]],
    between: Some(""),
};

const DEEPSEEK_V4: CallFormat = CallFormat {
    marks: &["｜DSML｜", "tool_calls>"],
    section: ["<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"],
    ..DEEPSEEK_V3_2
};

const KIMI_K2: CallFormat = CallFormat {
    marks: &["<|tool_calls_section_begin|>"],
    section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
    opens: &["<|tool_call_begin|>"],
    spellings: &[&[
        NumberedName("functions."),
        Tag("<|tool_call_argument_begin|>"),
        Json,
        Optional("<|tool_call_end|>"),
    ]],
    between: Some(""),
};

const MISTRAL_CALL: &[Piece] = &[Name, Tag("[ARGS]"), Json];
const MISTRAL_CALL_WITH_ID: &[Piece] = &[Name, Tag("[CALL_ID]"), Id, Tag("[ARGS]"), Json];

/// Ministral 3 and Devstral.
const MISTRAL: CallFormat = CallFormat {
    marks: &["[TOOL_CALLS]", "[ARGS]"],
    section: ["", ""],
    opens: &["[TOOL_CALLS]"],
    spellings: &[MISTRAL_CALL, MISTRAL_CALL_WITH_ID, &[List]],
    between: Some(""),
};

const MISTRAL_SMALL_3_2: CallFormat = CallFormat {
    marks: &["[TOOL_CALLS]", "[CALL_ID]"],
    spellings: &[MISTRAL_CALL_WITH_ID, MISTRAL_CALL, &[List]],
    ..MISTRAL
};

const MISTRAL_NEMO: CallFormat = CallFormat {
    marks: &["[TOOL_CALLS]"],
    spellings: &[&[List], MISTRAL_CALL, MISTRAL_CALL_WITH_ID],
    between: Some(", "),
    ..MISTRAL
};

const LLAMA_3: CallFormat = CallFormat {
    marks: &["\"parameters\": dictionary"],
    section: ["", ""],
    opens: &["", "<|python_tag|>"],
    spellings: &[&[Object("parameters"), Tolerated(";")]],
    between: None,
};

pub const CALL_FORMATS: [CallFormat; 17] = [
    QWEN_XML,
    GLM_4_7,
    GLM_4_5,
    HERMES,
    GRANITE_3,
    HARMONY,
    GEMMA_4,
    MINIMAX_M2,
    DEEPSEEK_V3_2,
    DEEPSEEK_V4,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    KIMI_K2,
    MISTRAL_SMALL_3_2,
    MISTRAL,
    MISTRAL_NEMO,
    LLAMA_3,
];

/// The marks of formats that look like a row above and are not read: MiniMax-M3's.
pub const UNREAD_CALL_FORMATS: [&[&str]; 1] = [&["<tool_call>", "<invoke name="]];
