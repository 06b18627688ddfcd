//! The grammar of each format and the reader of replies must agree, whatever a model writes.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use jumar_grammar::{Calls, Compiler, Matcher, Source, Tool};
use jumar_text::{
    CallDelta, CallFormat, CallOptions, Signature, StreamOptions, TextStream, Tokenizer,
};
use serde_json::{Map, Value, json};

use crate::costs::ALONE;

const END: u32 = 0;
/// The added tokens of the families' own vocabularies.
const TAGS: &str = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> \
    <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> \
    ｜DSML｜ <minimax:tool_call> </minimax:tool_call> <|tool_calls_section_begin|> \
    <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>";

struct Model {
    tokenizer: Arc<Tokenizer>,
    compiler: Compiler,
}

impl Model {
    /// Its tokens are single characters and the tags, which may be `special`.
    fn new(special: bool) -> Self {
        let characters = (' '..='~').chain("\n｜▁".chars()).map(String::from);
        let tokens = ["<end>".into()].into_iter().chain(characters);
        let vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
        let tags = (vocab.len()..).zip(TAGS.split(' '));
        let added: Map<_, _> = tags
            .map(|(id, it)| (id.to_string(), json!({"content": it, "special": special})))
            .collect();
        let vocabulary = vocab.len() + added.len();

        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("tags-{special}"));
        fs::create_dir_all(&folder).unwrap();
        let write = |name, json: Value| fs::write(folder.join(name), json.to_string()).unwrap();
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        write("tokenizer.json", json!({"decoder": {"type": "Fuse"}, "model": model}));
        write("tokenizer_config.json", json!({"added_tokens_decoder": added}));
        let tokenizer = Arc::new(Tokenizer::open(&folder).unwrap());
        Self { compiler: Compiler::new(Arc::clone(&tokenizer), vocabulary, &[END]), tokenizer }
    }

    /// The calls that are read from `text`, if the grammar allows it.
    fn calls_in(&self, text: &str, matcher: &Matcher, calls: &Calls) -> Option<Vec<Value>> {
        let signature = |tool: &Tool| Signature::new(tool.name, tool.parameters, true);
        let (format, tools) = (calls.format, calls.tools.iter().map(signature).collect());
        let calls =
            CallOptions { format, tools, parallel: true, is_structured: false, validator: None };
        let options =
            StreamOptions { calls: Some(calls), skip_special_tokens: true, ..<_>::default() };
        let mut stream = TextStream::new(Arc::clone(&self.tokenizer), &[], options);
        let (mut matcher, mut is_whole, mut deltas) = (matcher.fork(), false, Vec::new());
        for id in self.tokenizer.encode(text, false).unwrap() {
            if is_whole || !matcher.mask().unwrap().allows(id) {
                return None;
            }
            is_whole = matcher.push(id).unwrap();
            deltas.extend(stream.push(id, true).calls);
        }
        let call = |deltas: &[CallDelta]| {
            let [CallDelta::Begin(name), arguments @ .., CallDelta::End] = deltas else {
                panic!("{text} gave {deltas:?}");
            };
            let text = |delta: &CallDelta| match delta {
                CallDelta::Arguments(text) => text.clone(),
                _ => panic!("{text} gave {deltas:?}"),
            };
            let arguments: String = arguments.iter().map(text).collect();
            json!([name, serde_json::from_str::<Value>(&arguments).unwrap()])
        };
        let calls = deltas.split_inclusive(|delta| *delta == CallDelta::End).map(call);
        (is_whole || matcher.mask().unwrap().allows(END)).then(|| calls.collect())
    }
}

#[test]
fn every_format_can_be_forced_and_is_read_as_it_was_enforced() {
    let _shared = ALONE.read();
    let parameters = json!({"required": ["n"], "additionalProperties": false, "properties": {
        "s": {"type": "string", "minLength": 2},
        "unit": {"enum": ["cm", null]},
        "n": {"type": "integer"},
        "list": {"type": "array"},
    }});
    let closers =
        "</arg_value></tool_call></parameter></invoke></｜DSML｜parameter></｜DSML｜invoke>";
    let bad =
        [json!({}), json!({"n": 1.5}), json!({"s": "", "n": 1}), json!({"unit": "m", "n": 1})];
    for special in [false, true] {
        let model = Model::new(special);
        let good = [
            json!({"s": "77", "unit": "cm", "n": 7}),
            json!({"s": "<b>\n\"a", "unit": null, "n": 0, "list": [if special { "" } else { closers }]}),
        ];
        for (format, strict) in CallFormat::ALL.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let tools = [("f", Some(&parameters)), ("fg", None)];
            let tools = tools.map(|(name, parameters)| Tool { name, parameters, strict }).into();
            let calls = Calls { format, tools, required: !strict, parallel: true };
            let source = Source::new(None, Some(&calls), &model.tokenizer).unwrap().unwrap();
            let matcher = model.compiler.compile(&source).unwrap();
            let calls_in = |text: &str| model.calls_in(text, &matcher, &calls);
            let syntax = format.syntax();
            for arguments in &good {
                let text = syntax.write([("f", arguments), ("fg", &json!({}))]);
                let expected = Some(vec![json!(["f", arguments]), json!(["fg", {}])]);
                assert_eq!(calls_in(&text), expected, "{text}");
                if !syntax.is_bare() {
                    assert_eq!(calls_in(&format!("So <\n{text}")), expected.filter(|_| strict));
                }
            }
            for (name, arguments) in bad.iter().map(|it| ("f", it)).chain([("h", &good[0])]) {
                let text = syntax.write([(name, arguments)]);
                assert_eq!(calls_in(&text), None, "{text}");
            }
            assert_eq!(calls_in("No."), strict.then(Vec::new), "{format:?}");
        }
    }
}

#[test]
fn a_name_or_a_key_that_would_break_the_tags_is_refused() {
    let _shared = ALONE.read();
    let parameters = json!({"properties": {"a\"b": {}}});
    for (name, parameters, problem) in [("a<b", None, "name"), ("f", Some(&parameters), "key")] {
        let tools = vec![Tool { name, parameters, strict: true }];
        let calls = Calls { format: CallFormat::MiniMaxM2, tools, required: true, parallel: true };
        let error = crate::compile(None, Some(&calls)).err().unwrap();
        assert!(error.tool == Some(0) && error.to_string().contains(problem), "{error}");
    }
}
