//! One answer in each format, for the parser's tests and the server's.
//!
//! Each reasons "Hm.", and then calls `f` with `s` = "12" and `n` = 12. Where a turn can have a
//! second call, it calls `g` with no arguments.

pub struct Sample {
    /// Enough of a chat template to name the format.
    pub marks: &'static str,
    pub reasoning: &'static str,
    /// What goes between the reasoning and ordinary content.
    pub before_content: &'static str,
    pub calls: &'static str,
    pub count: usize,
}

const fn thinks(marks: &'static str, calls: &'static str) -> Sample {
    Sample { marks, reasoning: "<think>\nHm.\n</think>\n\n", before_content: "", calls, count: 2 }
}

pub const SAMPLES: [Sample; 17] = [
    thinks(
        "<think> <tool_call>",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 12, \"s\": \"12\"}}\n</tool_call>\n\
         <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>",
    ),
    thinks(
        "<think> <tool_call><function=",
        "<tool_call>\n<function=f>\n<parameter=n>\n12\n</parameter>\n<parameter=s>\n12\n\
         </parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n\
         </tool_call>",
    ),
    thinks(
        "<think> <|tool_call|>",
        "<|tool_call|>[{\"name\": \"f\", \"arguments\": {\"n\": 12, \"s\": \"12\"}}, \
         {\"name\": \"g\", \"arguments\": {}}]",
    ),
    Sample {
        marks: "<|channel|> <|message|> functions",
        reasoning: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        before_content: "<|channel|>final<|message|>",
        calls: "<|channel|>commentary to=functions.f <|constrain|>json<|message|>\
                {\"n\": 12, \"s\": \"12\"}",
        count: 1,
    },
    Sample {
        reasoning: "<|channel>thought\nHm.<channel|>",
        ..thinks(
            "<|channel> <channel|> <|tool_call>",
            "<|tool_call>call:f{n:12,s:<|\"|>12<|\"|>}<tool_call|><|tool_call>call:g{}<tool_call|>",
        )
    },
    Sample {
        reasoning: "\n<think>Hm.</think>\n",
        ..thinks(
            r"'\n<think>' <tool_call> <arg_key>",
            "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>12</arg_value>\n<arg_key>s</arg_key>\n\
             <arg_value>12</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
        )
    },
    thinks(
        "<think> <tool_call> </arg_key><arg_value>",
        "<tool_call>f<arg_key>n</arg_key><arg_value>12</arg_value><arg_key>s</arg_key>\
         <arg_value>12</arg_value></tool_call><tool_call>g</tool_call>",
    ),
    thinks(
        "<think> <minimax:tool_call>",
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"n\">12</parameter>\n\
         <parameter name=\"s\">12</parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n\
         </minimax:tool_call>",
    ),
    thinks(
        "<think> <｜tool▁calls▁begin｜> ```json",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n\
         {\"n\": 12, \"s\": \"12\"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function\
         <｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    thinks(
        "<think> <｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"n\": 12, \"s\": \"12\"}\
         <｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜>\
         <｜tool▁calls▁end｜>",
    ),
    thinks(
        "<think> ｜DSML｜ function_calls>",
        "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n\
         <｜DSML｜parameter name=\"n\" string=\"false\">12</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"s\" string=\"true\">12</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
         <｜DSML｜invoke name=\"g\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    thinks(
        "<think> ｜DSML｜ tool_calls>",
        "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n\
         <｜DSML｜parameter name=\"n\" string=\"false\">12</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"s\" string=\"true\">12</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
         <｜DSML｜invoke name=\"g\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    thinks(
        "<think> <|im_middle|> <|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>\
         {\"n\": 12, \"s\": \"12\"}<|tool_call_end|><|tool_call_begin|>functions.g:1\
         <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    Sample {
        reasoning: "[THINK]Hm.[/THINK]",
        ..thinks(
            "[THINK] [TOOL_CALLS] [ARGS]",
            "[TOOL_CALLS]f[ARGS]{\"n\": 12, \"s\": \"12\"}[TOOL_CALLS]g[ARGS]{}",
        )
    },
    thinks(
        "<think> [TOOL_CALLS] [CALL_ID] [ARGS]",
        "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{\"n\": 12, \"s\": \"12\"}\
         [TOOL_CALLS]g[CALL_ID]F5G6H7I8J[ARGS]{}",
    ),
    thinks(
        "<think> [TOOL_CALLS]",
        "[TOOL_CALLS][{\"name\": \"f\", \"arguments\": {\"n\": 12, \"s\": \"12\"}}, \
         {\"name\": \"g\", \"arguments\": {}}]",
    ),
    Sample {
        count: 1,
        ..thinks(
            "<think> \"parameters\": dictionary",
            "{\"name\": \"f\", \"parameters\": {\"n\": 12, \"s\": \"12\"}}",
        )
    },
];
