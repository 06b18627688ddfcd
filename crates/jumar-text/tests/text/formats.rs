//! The formats of GLM, DeepSeek, MiniMax and Kimi. Each reply is cut into tokens at every place.

use jumar_text::{
    CallDelta, CallFormat, Chat, ChatSettings, ChatTemplate, Message, Role, Signature,
    StreamOptions, TextStream, ThinkingOptions,
};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::history::{given, open, render, tool_loop, writing_calls_as};
use crate::models::{Model, folder, object, seeded};
use crate::replies::{calling, read, reply_to, tokenizer};

/// For each parser, `f(s="7", n=7)` and `g()` as the family's own template writes them.
const REPLIES: [(&str, &str); 7] = [
    (
        "glm45",
        "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>7</arg_value>\n<arg_key>n</arg_key>\n\
         <arg_value>7</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
    ),
    (
        "glm47",
        "<tool_call>f<arg_key>s</arg_key><arg_value>7</arg_value><arg_key>n</arg_key>\
         <arg_value>7</arg_value></tool_call><tool_call>g</tool_call>",
    ),
    (
        "deepseek_v3",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n\
         {\"s\":\"7\",\"n\":7}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n\
         ```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v31",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"s\":\"7\",\"n\":7}\
         <｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v32",
        "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n\
         <｜DSML｜parameter name=\"s\" string=\"true\">7</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"n\" string=\"false\">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
         <｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    (
        "minimax_m2",
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"s\">7</parameter>\n\
         <parameter name=\"n\">7</parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n\
         </minimax:tool_call>",
    ),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>\
         {\"s\":\"7\",\"n\":7}<|tool_call_end|><|tool_call_begin|>functions.g:1\
         <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
];
const F: &str = r#"f({"s":"7","n":7})"#;

fn written(parser: &str) -> &'static str {
    REPLIES.iter().find(|(name, _)| *name == parser).unwrap().1
}

fn options(format: CallFormat, parallel: bool) -> StreamOptions {
    let parameters = json!({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}});
    let mut options = calling(format, parallel);
    let tools = ["f", "g"].map(|name| Signature::new(name, Some(&parameters), false));
    options.calls.as_mut().unwrap().tools = tools.into();
    options
}

#[track_caller]
fn assert_reads(parser: &str, text: &str, content: &str, calls: &str) {
    let reply = reply_to("a", text, &options(parser.parse().unwrap(), true));
    assert_eq!((&*reply.text, &*reply.calls), (content, calls), "{text}");
}

#[test]
fn each_format_is_read_after_thinking_and_text() {
    for (parser, calls) in REPLIES {
        let format = parser.parse().unwrap();
        let text = format!("Hm.</think>I will.\n\n{calls}\n");
        let reply = reply_to("<think>", &text, &options(format, true));
        let both = format!("{F}g({{}})");
        assert_eq!([&*reply.reasoning, &reply.text, &reply.calls], ["Hm.", "I will.", &both]);

        let reply = reply_to("<think>", &format!("Hm.{calls}"), &options(format, false));
        assert_eq!([&*reply.reasoning, &reply.text, &reply.calls], ["Hm.", "", F], "{parser}");
    }
}

#[test]
fn a_string_is_streamed_before_its_call_ends() {
    for (parser, calls) in REPLIES {
        let start = &calls[..=calls.find('7').unwrap()];
        let tokenizer = tokenizer([start].into_iter(), &[]);
        let mut stream = TextStream::new(tokenizer, &[], options(parser.parse().unwrap(), true));
        let expected = [CallDelta::Begin("f".into()), CallDelta::Arguments(r#"{"s":"7"#.into())];
        assert_eq!(stream.push(0, true).calls, expected, "{parser}");
    }
}

#[test]
fn tags_are_found_though_they_are_special() {
    for (parser, calls) in REPLIES {
        let places = calls.match_indices('<').map(|(place, _)| place);
        let tags = places.filter_map(|at| Some(&calls[at..=at + calls[at..].find('>')?]));
        let special: Vec<_> = tags.filter(|tag| !tag.contains([' ', '"'])).collect();
        let (mut tokens, mut rest) = (Vec::new(), calls);
        while let Some(c) = rest.chars().next() {
            let tag = special.iter().find(|tag| rest.starts_with(**tag));
            let token;
            (token, rest) = rest.split_at(tag.map_or(c.len_utf8(), |tag| tag.len()));
            tokens.push(token);
        }
        let tokenizer = tokenizer(tokens.iter().copied(), &special);
        let reply = read(&tokenizer, "f", &tokens, &options(parser.parse().unwrap(), true));
        assert_eq!([reply.text, reply.calls], [String::new(), format!("{F}g({{}})")], "{parser}");
    }
}

#[test]
fn slips_are_forgiven() {
    let edited = |parser, from, to| (parser, written(parser).replace(from, to));
    for (parser, text) in [
        ("glm47", written("glm45").into()),
        ("glm45", written("glm47").into()),
        edited("deepseek_v3", "\n```<", "<"),
        edited("deepseek_v31", "<｜tool▁calls▁end｜>", "<｜tool▁cal"),
        edited("deepseek_v32", "<｜DSML｜function_calls>\n", ""),
        edited("deepseek_v32", " string=\"true\"", ""),
        edited("deepseek_v32", "true", "false"),
        edited("deepseek_v32", "false", "true"),
        edited("minimax_m2", "\n<", "\n  <"),
        edited("kimi_k2", "|>", "|> "),
        edited("kimi_k2", "functions.", ""),
        edited("kimi_k2", "{}", ""),
    ] {
        assert_reads(parser, &text, "", &format!("{F}g({{}})"));
    }
}

#[test]
fn what_a_model_says_of_a_type_counts_where_the_schema_is_silent() {
    let text = written("deepseek_v32").replace("\"s\"", "\"x\"").replace("\"n\"", "\"y\"");
    assert_reads("deepseek_v32", &text, "", r#"f({"x":"7","y":7})g({})"#);
}

#[test]
fn prose_about_the_tags_stays_text() {
    for (parser, text) in [
        ("glm47", "Put <tool_call> and </tool_call> around it."),
        ("glm47", "<tool_call>f is\nthe first"),
        ("minimax_m2", "Write <invoke name=\"f\">\n</invoke> for it."),
        ("deepseek_v31", "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}"),
        ("kimi_k2", "<|tool_calls_section_begin|><|tool_call_begin|>functions.f"),
    ] {
        assert_reads(parser, text, text, "");
    }
    let fence = "\n```sh\nls\n```";
    let text = [written("deepseek_v3"), fence].concat();
    assert_reads("deepseek_v3", &text, fence, &format!("{F}g({{}})"));
}

#[test]
fn any_string_survives_being_written_and_read() {
    const FRAGMENTS: &[&str] =
        &["\n", " ", "\"", "\\", "<", "}", "é", "```", "null", "</arg_value>x", "</parameter>x"];
    let text = prop::collection::vec(prop::sample::select(FRAGMENTS), 0..6);
    proptest!(seeded(), |(text in text, format in prop::sample::select(&CallFormat::ALL[..]))| {
        let arguments = json!({"s": text.concat(), "n": [text]});
        let calls = format.syntax().write([("f", &arguments), ("g", &json!({}))]);
        let tokenizer = tokenizer(["a", &calls].into_iter(), &[]);
        let reply = read(&tokenizer, "a", &[&calls], &options(format, true));
        prop_assert_eq!([reply.text, reply.calls], [String::new(), format!("f({arguments})g({{}})")]);
    });
}

#[test]
fn the_format_is_told_from_the_calls_that_a_template_writes() {
    let each =
        |parameter| format!("{{% for k, v in f.arguments | items %}}{parameter}{{% endfor %}}");
    let (name, json) = ("{{ f.name }}", "{{ f.arguments | tojson }}");
    let deepseek = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>";
    let kimi = |id| {
        format!(
            "<|tool_calls_section_begin|><|tool_call_begin|>{id}<|tool_call_argument_begin|>{json}"
        )
    };
    let glm45 = each("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n");
    let glm47 = each("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>");
    let minimax = each("<parameter name=\"{{ k }}\">{{ v }}</parameter>");
    for (parser, call) in [
        ("glm45", format!("<tool_call>{name}\n{glm45}</tool_call>")),
        ("glm47", format!("<tool_call>{name}{glm47}</tool_call>")),
        ("deepseekv3", format!("{deepseek}function<｜tool▁sep｜>{name}\n```json\n{json}")),
        ("deepseekv31", format!("{deepseek}{name}<｜tool▁sep｜>{json}")),
        ("minimax_m2", format!("<minimax:tool_call><invoke name=\"{name}\">{minimax}")),
        ("kimi_k2", kimi("{{ c.id }}")),
        ("kimi_k2", kimi("functions.{{ f.name }}:{{ loop.index }}")),
    ] {
        let format = open(&writing_calls_as(&call)).unwrap().call_format();
        assert_eq!(format, Some(parser.parse().unwrap()), "{call}");
    }
}

#[test]
fn kimis_template_gets_ids_that_name_the_tools() {
    let template = "{{ tools | length if tools }}{{ tools[0].function.name if tools }}\
        {% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}\
        <|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}{% endfor %}{% endfor %}";
    let mut chat = tool_loop();
    chat.messages.extend_from_within(1..);
    let prompt = render(&given(template), &chat);
    let turn = |f, g| format!("*functions.f:{f}*functions.g:{g}Gfunctions.g:{g}Ffunctions.f:{f}");
    let prompt = prompt.replace("<|tool_calls_section_begin|><|tool_call_begin|>", "*");
    assert_eq!(prompt, format!("1fgo{}{}", turn(0, 1), turn(2, 3)));
}

/// DeepSeek's templates show calls and results, but never the tools.
#[test]
fn tools_are_described_in_the_format_of_the_templates_own_calls() {
    let settings = given(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if 'tool_calls' in m %}\
         <｜tool▁calls▁begin｜>{% for c in m.tool_calls %}\
         {{ '<｜tool▁call▁begin｜>' + c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}\
         {% endfor %}{% endif %}{% endfor %}",
    );
    let mut chat = tool_loop();
    chat.messages[0].extra = object(json!({"tool_calls": []}));
    let prompt = render(&settings, &chat);
    let (system, rest) = prompt.split_once("[user]go").unwrap();
    assert!(system.contains("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{\"PARAMETER\""), "{system}");
    assert_eq!(
        rest,
        "[assistant]<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"a\": 1}\
         <｜tool▁call▁begin｜>g<｜tool▁sep｜>{}[tool]G[tool]F"
    );
    let template = open(&settings).unwrap();
    assert!(template.marks_turns_with("[tool]") && !template.marks_turns_with("<｜tool▁sep｜>"));
}

#[test]
fn deepseek_v32_has_a_template_built_in() {
    let files = folder(&[("config.json", r#"{"model_type": "deepseek_v32"}"#)]);
    let template = ChatTemplate::open(files.path()).unwrap().unwrap();
    assert_eq!(template.call_format(), Some(CallFormat::DeepSeekV32));
    assert!(template.thinks() && template.marks_turns_with("<｜User｜>"));
    assert!(!template.marks_turns_with("｜DSML｜"));

    let mut chat =
        Chat { template_kwargs: object(json!({"enable_thinking": true})), ..tool_loop() };
    let call = |name, arguments: Value| json!({"function": {"name": name, "arguments": arguments}});
    let calls = [call("f", json!({"s": "7", "n": 7})), call("g", json!({}))];
    chat.messages[1].extra = object(json!({"tool_calls": calls, "reasoning": "Hm."}));
    let model = Model::tiny();
    let prompt = |chat: &Chat| model.written_out(&template.render(chat, &model.tokenizer).unwrap());
    let turns = |before_calls, after_results| {
        format!(
            "<functions>\n{{\"name\": \"f\"}}\n</functions>\n<｜User｜>go<｜Assistant｜>{before_calls}\n\n\
             {}<｜end▁of▁sentence｜>\n\n<function_results>\n<result>G</result>\n<result>F</result>\n\
             </function_results>\n\n{after_results}",
            written("deepseek_v32")
        )
    };
    assert!(prompt(&chat).ends_with(&turns("<think>Hm.</think>", "<think>")), "{}", prompt(&chat));
    chat.messages
        .extend([Message::text(Role::Assistant, "So."), Message::text(Role::User, "And?")]);
    let later = "</think>So.<｜end▁of▁sentence｜><｜User｜>And?<｜Assistant｜><think>";
    assert!(prompt(&chat).ends_with(&turns("</think>", later)), "{}", prompt(&chat));
}

#[test]
fn minimaxs_thinking_may_stay_in_the_text_with_its_opening_tag() {
    let reasoning = "minimax_m2_append_think".parse().unwrap();
    let template = open(&ChatSettings { reasoning, ..given("{{ '<think>' }}") }).unwrap();
    let (inline, repeats_tag) = (template.leaves_thinking_inline(), template.repeats_think_tag());
    let thinking = Some(ThinkingOptions { inline, repeats_tag, ..ThinkingOptions::default() });
    let options = StreamOptions { thinking, ..options(CallFormat::MiniMaxM2, false) };
    let reply = reply_to("<think>\n", &format!("Hm.</think>{}", written("minimax_m2")), &options);
    assert_eq!([reply.text, reply.calls], ["<think>Hm.</think>", F]);
}
