//! Grammars over a real vocabulary. Run with `--nocapture` to see what they cost.

#![allow(unsafe_code, reason = "counting allocations takes an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use jumar_grammar::{
    COMPILING_BYTES, Calls, Compiler, Error, Matcher, STEP_BYTES, Shape, Source, Tool,
    VOCABULARY_BYTES,
};
use jumar_hub::Fetch;
use jumar_text::{CallFormat, Tokenizer};
use serde_json::{Value, json};

const VOCABULARY: usize = 49152;
const END: u32 = 2;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| {
    let id = "HuggingFaceTB/SmolLM2-135M-Instruct";
    Tokenizer::open(&jumar_hub::resolve(id, None, Fetch::WithoutWeights).unwrap()).unwrap().into()
});
static COMPILER: LazyLock<Compiler> = LazyLock::new(compiler);

fn compiler() -> Compiler {
    Compiler::new(Arc::clone(&TOKENIZER), VOCABULARY, &[END])
}

fn compile(shape: Option<&Shape>, calls: Option<&Calls>) -> Result<Matcher, Error> {
    COMPILER.compile(&Source::new(shape, calls, &TOKENIZER)?.unwrap())
}

/// Whether each token of `text` is allowed in its turn, and the answer may end after the last.
fn accepts(matcher: &Matcher, text: &str) -> Result<bool, Error> {
    let (mut matcher, ids) = (matcher.fork(), TOKENIZER.encode(text, false).unwrap());
    for (place, &id) in ids.iter().enumerate() {
        if !matcher.mask()?.allows(id) {
            return Ok(false);
        }
        if matcher.push(id)? {
            return Ok(place + 1 == ids.len());
        }
    }
    Ok(matcher.mask()?.allows(END))
}

#[track_caller]
fn assert_language(matcher: Result<Matcher, Error>, good: &[&str], bad: &[&str]) {
    let matcher = matcher.unwrap();
    good.iter().for_each(|text| assert_eq!(accepts(&matcher, text), Ok(true), "{text}"));
    bad.iter().for_each(|text| assert_eq!(accepts(&matcher, text), Ok(false), "{text}"));
}

fn shaped(shape: Shape) -> Result<Matcher, Error> {
    compile(Some(&shape), None)
}

fn schema(json: Value) -> Result<Matcher, Error> {
    shaped(Shape::Json(json))
}

fn grammar(text: &str) -> Result<Matcher, Error> {
    shaped(Shape::Grammar(text.into()))
}

#[test]
fn schemas() {
    let _shared = ALONE.read();
    let person = json!({
        "type": "object", "title": "Person", "additionalProperties": false, "required": ["title"],
        "properties": {"title": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    });
    assert_language(
        schema(person),
        &[r#"{"title": "é\n<think>", "age": 3}"#, "{\n  \"title\":\"\"\n}"],
        &[
            "{}",
            r#"{"title": "", "age": -1}"#,
            r#"{"title": "<|im_end|>"}"#,
            "{\n\n\"title\":\"\"}",
        ],
    );
    let pet = |kind| json!({"properties": {"kind": {"const": kind}}, "required": ["kind"], "type": "object"});
    let tagged = json!({
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog")},
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    });
    assert_language(schema(tagged), &[r#"{"kind": "dog"}"#], &[r#"{"kind": "eel"}"#]);
    let tree = json!({"type": "array", "items": {"$ref": "#"}, "maxItems": 2});
    assert_language(schema(tree), &["[[], [[]]]"], &["[[], [], []]", "[1]"]);
    assert_language(shaped(Shape::JsonText(r#"{"type": "number"}"#.into())), &["1.5"], &["1."]);
}

#[test]
fn choices_and_patterns() {
    let _shared = ALONE.read();
    let choices = ["yes", "yes, but", "\"否\"\n\x7f"];
    assert_language(shaped(Shape::Choice(choices.map(Into::into).into())), &choices, &["yes,", ""]);
    let regex = |text: &str| shaped(Shape::Regex(text.into()));
    assert_language(regex(r"^\d{2}/\w+$"), &["12/a_b"], &["1/a", "12/a b", "१२/a"]);
    assert_language(regex("a\nb?"), &["a\n", "a\nb"], &["a"]);
}

#[test]
fn grammars_in_both_notations() {
    let _shared = ALONE.read();
    let sums = r##"
        # Comments, a rule over two lines, and one that may be empty.
        root ::= term (ws [-+] ws term)*
        term ::= number | "#/\"\x41" |
                 "(" root ")"
        number ::= [1-9] [^\x00-/:-\U0010FFFF]{0,2} ""
        ws ::= " "?
    "##;
    assert_language(grammar(sums), &["1", "(12 + 3)-#/\"A"], &["(1", "1234", "1 +", "1,2"]);
    let lark = "start: \"[\" [item (\",\" item)*] \"]\"\nitem: NUMBER | start\n\
                %import common.NUMBER\n%ignore \" \"";
    assert_language(grammar(lark), &["[1, [2.5]]"], &["[1,]"]);
}

#[test]
fn calls() {
    let _shared = ALONE.read();
    let parameters = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let with = |format, required, strict, shape: Option<Shape>| {
        let tools = [("f", Some(&parameters)), ("g", None)];
        let tools = tools.map(|(name, parameters)| Tool { name, parameters, strict }).into();
        compile(shape.as_ref(), Some(&Calls { format, tools, required, parallel: true }))
    };
    let hermes = |name, arguments| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    let (f, g, bad) = (hermes("f", r#"{"n": 1}"#), hermes("g", "{}"), hermes("f", "{}"));
    let (both, prefaced) = (format!("{f}\n{g}"), format!("I will <look>.\n{f}\n{g}"));
    assert_language(
        with(CallFormat::Hermes, true, false, None),
        &[&f, &both],
        &[
            "",
            "Hi",
            &prefaced,
            &bad,
            &hermes("h", "{}"),
            &hermes("f", r#"{"n": 1, "m": 2}"#),
            &hermes("g", r#"{"n": 1}"#),
        ],
    );
    assert_language(
        with(CallFormat::Hermes, false, true, None),
        &["Hi", &f, &prefaced],
        &[&bad, &format!("Hi {bad}"), &format!("{f}{bad}")],
    );
    let yes = Some(Shape::Choice(vec!["yes".into()]));
    assert_language(with(CallFormat::Hermes, false, false, yes), &["yes", &both, &bad], &["no"]);

    let (f, bad) =
        (r#"{"name": "f", "parameters": {"n": 1}}"#, r#"{"name": "f", "parameters": {}}"#);
    assert_language(with(CallFormat::Llama3, true, false, None), &[f, &[f, f].join("; ")], &["Hi"]);
    assert_language(with(CallFormat::Llama3, false, true, None), &[f, "Hi {}"], &[bad]);
}

#[test]
fn a_refusal_says_what_is_wrong() {
    let _shared = ALONE.read();
    for (refused, words) in [
        (schema(json!({"type": "text"})), "text"),
        (schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (schema(json!({"$ref": "other.json"})), "other.json"),
        (schema(json!({"$ref": "#"})), "no text can satisfy"),
        (schema(json!({"type": "string", "pattern": "("})), "unclosed group"),
        (shaped(Shape::JsonText("{".into())), "not valid JSON"),
        (shaped(Shape::Regex("a(?=b)".into())), "look-around"),
        (grammar("root ::= \"a\" rest"), "`rest` is not defined"),
        (grammar("root ::= \"a"), "never closed"),
        (grammar("start: %json {}"), "%json"),
        (grammar("start: missing"), "missing"),
    ] {
        let problem = refused.err().expect(words).to_string();
        assert!(problem.contains(words), "{problem}");
    }

    let unique = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    let blamed = |strict| {
        let tools = [None, Some(&unique)].map(|parameters| Tool { name: "f", parameters, strict });
        let format = CallFormat::Hermes;
        let calls = Calls { format, tools: tools.into(), required: true, parallel: false };
        compile(None, Some(&calls)).err().map(|error| error.tool)
    };
    assert_eq!((blamed(true), blamed(false)), (Some(Some(1)), None));
}

fn numbered<T>(count: usize, item: impl Fn(usize) -> T) -> Vec<T> {
    (0..count).map(item).collect()
}

fn members(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|n| (format!("m{n}"), value(n))).collect()
}

/// Each is within the limit on size. It may be compiled or refused, but not overrun the plan.
fn costly() -> Vec<(&'static str, Shape)> {
    let cases = |key: &str| json!({"anyOf": numbered(150, |n| json!({key: n}))});
    let long = json!({"properties": {"a": {"const": "a".repeat(50_000)}}});
    let next = |n: usize| json!({"$ref": format!("#/$defs/m{}", n + 1)});
    let chain = |count, link: &dyn Fn(usize) -> Value| {
        let links = members(count + 1, |n| if n < count { link(n) } else { json!({}) });
        Shape::Json(json!({"$defs": links, "$ref": "#/$defs/m0"}))
    };
    let rules = |count, rule: &dyn Fn(usize) -> String| {
        Shape::Grammar(format!("start: R0\n{}R{count}: \"a\"", numbered(count, rule).concat()))
    };
    let range = |n| json!({"type": "number", "minimum": -1e15 + n as f64, "maximum": 0.123456789});
    let wide = |_| json!({"properties": members(512, |_| json!({}))});
    vec![
        ("product", Shape::Json(json!({"allOf": [long, cases("minItems"), cases("minLength")]}))),
        (
            "wide and deep",
            Shape::Json(json!({
                "type": "integer",
                "$defs": {"m1": {"enum": vec![0; 30_000]}, "m2": {"anyOf": vec![next(0); 8]}},
                "anyOf": vec![next(1); 1000],
            })),
        ),
        ("doubling", chain(60, &|n| json!({"allOf": [next(n), next(n)]}))),
        ("chain", chain(1000, &|n| json!({"items": next(n)}))),
        ("optional members", Shape::Json(json!({"properties": members(7, wide)}))),
        ("more of them", Shape::Json(json!({"properties": members(20, wide)}))),
        ("enum", Shape::Json(json!({"enum": numbered(12_000, |n| format!("v{n}"))}))),
        ("ranges", Shape::Json(json!({"properties": members(500, range)}))),
        ("items", Shape::Json(json!({"type": "array", "minItems": 100_000_000}))),
        ("multiple", Shape::Json(json!({"type": "integer", "multipleOf": 999_999_937}))),
        ("classes", Shape::Regex(r"(?i:\p{L})".repeat(256))),
        ("spaces", Shape::Regex(format!("(?i){}", r"\S".repeat(60_000)))),
        ("powers", Shape::Regex("((((a?){999}){999}){999}){999}".into())),
        ("choices", Shape::Choice(numbered(10_000, |n| format!("{n:x}z")))),
        ("optional parts", Shape::Regex("a?".repeat(1024))),
        ("long chain", rules(2000, &|n| format!("R{n}: (R{}?)* \"b\"\n", n + 1))),
        ("short chain", rules(500, &|n| format!("R{n}: R{}* \"b\"\n", n + 1))),
        ("terminal doubling", rules(60, &|n| format!("R{n}: R{0} R{0}\n", n + 1))),
        ("repetition", Shape::Grammar("start: a{999999999}\na: \"a\"".into())),
    ]
}

#[test]
fn compiling_stays_within_the_plan() {
    let _alone = ALONE.write().unwrap_or_else(PoisonError::into_inner);
    let plain = Source::new(Some(&Shape::Json(json!({}))), None, &TOKENIZER).unwrap().unwrap();
    let (_, peak, _) = measured(|| compiler().compile(&plain).unwrap());
    println!("the tries: {} bytes a token", peak / VOCABULARY as u64);
    assert!(peak <= VOCABULARY as u64 * VOCABULARY_BYTES);
    COMPILER.compile(&plain).unwrap();

    let mut overruns = Vec::new();
    for (name, shape) in costly() {
        let began = std::time::Instant::now();
        let source = Source::new(Some(&shape), None, &TOKENIZER).map(Option::unwrap);
        let allowed = source.as_ref().map_or(0, Source::matcher_bytes);
        let (compiled, peak, held) = measured(|| COMPILER.compile(&source?));
        let (took, error) = (began.elapsed(), compiled.err());
        println!("{name}: {took:?}, peak {peak}, holds {held} of {allowed}: {error:?}");
        let is_held = error.is_some() || held <= allowed;
        overruns.extend((peak > COMPILING_BYTES || !is_held).then_some(name));
    }
    assert_eq!(overruns, [""; 0]);
}

#[test]
fn following_stays_within_the_plan_or_gives_up() {
    let _alone = ALONE.write().unwrap_or_else(PoisonError::into_inner);
    let prose = "The rope was frozen, and so were we (at 7,000 m). ".repeat(40);
    let records = json!(numbered(260, |n| json!({"id": n, "note": &prose[..60]}))).to_string();
    let noise: String = (0..4000u32).map(|n| ['a', 'b'][(n * n / 7 % 2) as usize]).collect();
    let bounded = json!({"type": "string", "maxLength": 4000});
    let mut wrong = Vec::new();
    for (name, shape, text, is_followed) in [
        ("records", Shape::Json(json!({"type": "array"})), records, true),
        ("bounded string", Shape::Json(bounded), json!(prose).to_string(), true),
        ("bounded pattern", Shape::Regex("[^\n]{1,2500}".into()), prose.clone(), true),
        ("many states", Shape::Regex("(?s:.*[a-m].{200}x)".into()), prose.clone(), false),
        ("ambiguous", Shape::Grammar("start: s\ns: s s | /[ab]/".into()), noise, false),
    ] {
        let source = Source::new(Some(&shape), None, &TOKENIZER).unwrap().unwrap();
        let matcher = COMPILER.compile(&source);
        let (ids, began) = (TOKENIZER.encode(&text, false).unwrap(), std::time::Instant::now());
        let (followed, peak, _) = measured(|| {
            let mut matcher = matcher?.fork();
            ids.iter().try_for_each(|&id| matcher.mask().and_then(|_| matcher.push(id)).map(drop))
        });
        println!(
            "{name}: {:?} for {} tokens, peak {peak}: {followed:?}",
            began.elapsed(),
            ids.len()
        );
        wrong.extend(
            (followed.is_ok() != is_followed || peak > source.matcher_bytes() + STEP_BYTES)
                .then_some(name),
        );
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn the_answers_to_one_request_share_its_work() {
    let _shared = ALONE.read();
    let a = TOKENIZER.token_id("a").unwrap();
    let followed = |answers| {
        let mut matcher = grammar("start: s\ns: s s | /[ab]/").unwrap().shared_by(answers).fork();
        (0..).take_while(|_| matcher.mask().and_then(|_| matcher.push(a)).is_ok()).count()
    };
    assert!(followed(32) < followed(1));
}

/// The compiler has a thread of its own, so the count is of all threads, and other tests must wait.
static ALONE: RwLock<()> = RwLock::new(());
static HELD: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

/// The result of `work`, the most bytes that it held, and those that it still holds.
fn measured<T>(work: impl FnOnce() -> T) -> (T, u64, u64) {
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    let more = |count: &AtomicIsize| (count.load(Relaxed) - before).max(0) as u64;
    (work(), more(&PEAK), more(&HELD))
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn record(change: isize) {
    PEAK.fetch_max(HELD.fetch_add(change, Relaxed) + change, Relaxed);
}

// SAFETY: every call goes to the system allocator unchanged, and `record` does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        record(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        record(size as isize - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.realloc(pointer, layout, size) }
    }
}
