//! The time and memory that grammars take, against what the plan sets aside for them.

#![allow(unsafe_code, reason = "counting allocations takes an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use jumar_grammar::{COMPILING_BYTES, Calls, OutputFormat, STEP_BYTES, Source, VOCABULARY_BYTES};
use serde_json::{Value, json};

use crate::schemas::builtin_types;
use crate::tools::required;
use crate::{COMPILER, TOKENIZER, VOCABULARY, compiler, grammar, members, numbered};

/// For any source within the limits, in a build for tests, which is slower than a release.
const LONGEST_COMPILING: Duration = Duration::from_secs(3);

/// Each is within the limit on size. It may be compiled or refused, but not overrun the plan.
fn costly() -> Vec<(&'static str, OutputFormat)> {
    let cases = |key: &str| json!({"anyOf": numbered(150, |n| json!({key: n}))});
    let long = json!({"properties": {"a": {"const": "a".repeat(50_000)}}});
    let next = |n: usize| json!({"$ref": format!("#/$defs/m{}", n + 1)});
    let chain = |count, link: &dyn Fn(usize) -> Value| {
        let links = members(count + 1, |n| if n < count { link(n) } else { json!({}) });
        OutputFormat::Json(json!({"$defs": links, "$ref": "#/$defs/m0"}))
    };
    let rules = |count, rule: &dyn Fn(usize) -> String| {
        OutputFormat::Grammar(format!(
            "start: R0\n{}R{count}: \"a\"",
            numbered(count, rule).concat()
        ))
    };
    let range = |n| json!({"type": "number", "minimum": -1e15 + n as f64, "maximum": 0.123456789});
    let wide = |_| json!({"properties": members(512, |_| json!({}))});
    let by_pattern = |count| {
        let patterns = (0..count).map(|n| (format!("^k{n}_[a-z]+$"), json!({"type": "string"})));
        OutputFormat::Json(json!({"patternProperties": patterns.collect::<Value>()}))
    };
    let all_of = |count, one: &dyn Fn(usize) -> Value| {
        OutputFormat::Json(json!({"allOf": numbered(count, one)}))
    };
    let each = |count, one: &dyn Fn(usize) -> Value| {
        let required = numbered(count, |n| format!("m{n}"));
        OutputFormat::Json(
            json!({"type": "object", "properties": members(count, one), "required": required}),
        )
    };
    let many = |count| json!({"enum": numbered(count, |n| format!("v{n}"))});
    let scattered = |count: u32| -> String {
        (0..count).filter_map(|n| char::from_u32(0x800 + n * 7919 % 50_021)).collect()
    };
    vec![
        (
            "product",
            OutputFormat::Json(json!({"allOf": [long, cases("minItems"), cases("minLength")]})),
        ),
        (
            "wide and deep",
            OutputFormat::Json(json!({
                "type": "integer",
                "$defs": {"m1": {"enum": vec![0; 30_000]}, "m2": {"anyOf": vec![next(0); 8]}},
                "anyOf": vec![next(1); 1000],
            })),
        ),
        ("doubling", chain(60, &|n| json!({"allOf": [next(n), next(n)]}))),
        ("chain", chain(1000, &|n| json!({"items": next(n)}))),
        ("optional members", OutputFormat::Json(json!({"properties": members(7, wide)}))),
        ("more of them", OutputFormat::Json(json!({"properties": members(20, wide)}))),
        ("enum", OutputFormat::Json(json!({"enum": numbered(12_000, |n| format!("v{n}"))}))),
        ("ranges", OutputFormat::Json(json!({"properties": members(500, range)}))),
        ("items", OutputFormat::Json(json!({"type": "array", "minItems": 100_000_000}))),
        ("multiple", OutputFormat::Json(json!({"type": "integer", "multipleOf": 999_999_937}))),
        ("classes", OutputFormat::Regex(r"(?i:\p{L})".repeat(256))),
        ("spaces", OutputFormat::Regex(format!("(?i){}", r"\S".repeat(60_000)))),
        ("powers", OutputFormat::Regex("((((a?){999}){999}){999}){999}".into())),
        ("choices", OutputFormat::Choice(numbered(10_000, |n| format!("{n:x}z")))),
        ("optional parts", OutputFormat::Regex("a?".repeat(1024))),
        ("long chain", rules(2000, &|n| format!("R{n}: (R{}?)* \"b\"\n", n + 1))),
        ("short chain", rules(500, &|n| format!("R{n}: R{}* \"b\"\n", n + 1))),
        ("terminal doubling", rules(60, &|n| format!("R{n}: R{0} R{0}\n", n + 1))),
        ("name patterns", by_pattern(500)),
        ("fewer of them", by_pattern(32)),
        (
            "merged name patterns",
            all_of(12, &|n| json!({"patternProperties": {format!("^k{n}_"): {}}})),
        ),
        (
            "long name",
            OutputFormat::Json(
                json!({"properties": {"ab".repeat(9000): {}}, "patternProperties": {"a.{200}$": {}}}),
            ),
        ),
        (
            "copied members",
            OutputFormat::Json(json!({"allOf": [wide(0), {"additionalProperties": many(3000)}]})),
        ),
        ("copied items", OutputFormat::Json(json!({"const": vec![0; 2000], "items": many(3000)}))),
        (
            "required",
            OutputFormat::Json(
                json!({"required": numbered(512, |n| n.to_string()), "additionalProperties": many(3000)}),
            ),
        ),
        (
            "one of many",
            OutputFormat::Json(
                json!({"properties": members(88, |_| json!({})), "minProperties": 1, "additionalProperties": false}),
            ),
        ),
        (
            "types",
            OutputFormat::Json(
                (0..20)
                    .fold(json!({}), |inner, _| json!({"type": vec!["array"; 9], "items": inner})),
            ),
        ),
        ("cases", OutputFormat::Json(json!({"oneOf": numbered(8000, |n| json!({"const": n}))}))),
        (
            "overlaps",
            OutputFormat::Json(
                json!({"oneOf": numbered(300, |n| json!({"required": [n.to_string()]}))}),
            ),
        ),
        (
            "dependencies",
            OutputFormat::Json(json!({"dependentRequired": members(40, |_| json!(["a"]))})),
        ),
        ("formats", each(300, &|n| json!({"format": "uri", "maxLength": 100 + n}))),
        (
            "searches",
            each(
                500,
                &|n| json!({"pattern": "a.{9}b.{9}$", "minLength": 30 + n, "maxLength": 30 + n}),
            ),
        ),
        ("look-aheads", each(500, &|n| json!({"pattern": format!("^(?!.*a.{{7}}{n})")}))),
        ("large automaton", each(1, &|_| json!({"pattern": "(?!.*a.{30}b)(?=(a?){999}c)"}))),
        (
            "integers",
            each(
                500,
                &|n| json!({"type": "integer", "minimum": i64::MIN, "maximum": 8_765_432_198_765_432 + n}),
            ),
        ),
        (
            "tiny bounds",
            each(
                90,
                &|n| json!({"type": "number", "minimum": 1.23e-100 * n as f64, "maximum": 1e-90}),
            ),
        ),
        ("long arrays", each(400, &|n| json!({"items": {"const": n}, "maxItems": 9_999_999}))),
        ("long pattern", each(7, &|n| json!({"pattern": ".".repeat(16_000 + n)}))),
        (
            "long look-ahead",
            each(1, &|_| json!({"pattern": format!("(?=a){}", ".".repeat(16_000))})),
        ),
        (
            "letters ahead",
            each(1, &|_| json!({"pattern": format!("^(?=a){}", r"\pL".repeat(1200))})),
        ),
        (
            "steps ahead",
            each(1, &|_| json!({"pattern": format!("(?!b){}", "(a?)*.?".repeat(250))})),
        ),
        (
            "fewer letters ahead",
            each(1, &|_| json!({"pattern": format!("(?=a){}", r"\pL".repeat(80))})),
        ),
        ("constants", OutputFormat::Json(json!({"const": vec![json!([[]]); 4500]}))),
        ("late fault", each(400, &|n| json!({"type": "integer", "minimum": n, "maximum": 398}))),
        ("folding", OutputFormat::Regex(format!("(?i){}", r"[\s\S]".repeat(1000)))),
        ("less folding", OutputFormat::Regex(format!("(?i){}", r"[\s\S]".repeat(20)))),
        (
            "folding in a rule",
            OutputFormat::Grammar(format!("start: /{}/i", r"[\x00-\x{10FFFF}]".repeat(1000))),
        ),
        (
            "letters",
            OutputFormat::Regex(
                numbered(300, |n| format!(r"[\p{{L}}--\x{{{:x}}}]", 0x4e00 + n)).concat(),
            ),
        ),
        ("long class", OutputFormat::Regex(format!("[{}]", scattered(40_000)))),
        ("shorter class", OutputFormat::Regex(format!("[{}]", scattered(13_000)))),
        ("dots", OutputFormat::Regex(".".repeat(130_000))),
        ("fewer dots", OutputFormat::Regex(".".repeat(10_000))),
        ("alternatives", OutputFormat::Regex(numbered(16_000, |n| format!(".{n:x}")).join("|"))),
        ("digits", OutputFormat::Grammar(format!("start: /{}/", r"\d".repeat(5000)))),
        (
            "many symbols",
            OutputFormat::Grammar(format!("start: {}\na: \"a\" | start", "a? ".repeat(40_000))),
        ),
        (
            "many repetitions",
            OutputFormat::Grammar(format!(
                "start: {}\na: \"a\" | start",
                numbered(9000, |n| format!("a{{{n},99999}}")).concat()
            )),
        ),
        (
            "many literals",
            OutputFormat::Grammar(format!(
                "start: {}",
                numbered(14_000, |n| format!("\"{n:x}\"i")).join("|")
            )),
        ),
        (
            "many terminals",
            OutputFormat::Grammar(format!(
                "start: {}",
                numbered(16_000, |n| format!("\"{n:x}\"")).join(" ")
            )),
        ),
        (
            "complements",
            OutputFormat::Grammar("start: A\nA: /.*a.{40}/ & ~/.*a.{40}|b/ & /.*b.{39}/".into()),
        ),
        (
            "fewer symbols",
            OutputFormat::Grammar(format!("start: {}\na: \"a\" | start", "a? ".repeat(1900))),
        ),
        (
            "empty symbols",
            OutputFormat::Grammar(format!("start: {}\na: \"a\" | start |", "a ".repeat(3900))),
        ),
        (
            "fewer repetitions",
            OutputFormat::Grammar(format!(
                "start: {}\na: \"a\" | start",
                numbered(80, |n| format!("a{{{n},999999999}}")).concat()
            )),
        ),
        ("repetition", OutputFormat::Grammar("start: a{999999999}\na: \"a\"".into())),
    ]
}

#[test]
fn compiling_stays_within_the_plan() {
    let _alone = ALONE.write().unwrap_or_else(PoisonError::into_inner);
    let plain =
        Source::new(Some(&OutputFormat::Json(json!({}))), None, &TOKENIZER).unwrap().unwrap();
    let (_, peak, _) = measured(|| compiler().compile(&plain).unwrap());
    println!("the tries: {} bytes a token", peak / VOCABULARY as u64);
    assert!(peak <= VOCABULARY as u64 * VOCABULARY_BYTES);
    COMPILER.compile(&plain).unwrap();

    let mut overruns = Vec::new();
    for (name, shape) in costly() {
        overruns.extend(overrun(name, Some(&shape), None).err());
        if let OutputFormat::Json(schema) = shape {
            let (names, schemas) = (["f".into()], [json!({"properties": {"a": schema}})]);
            let calls = required(&names, &schemas, false);
            let compiled = overrun("  in a tool", None, Some(&calls));
            overruns.extend((compiled != Ok(true)).then_some(name));
        }
    }
    assert_eq!(overruns, [""; 0]);
}

/// Whether the source compiles, or its name if that takes too much time or memory.
fn overrun<'a>(
    name: &'a str,
    shape: Option<&OutputFormat>,
    calls: Option<&Calls>,
) -> Result<bool, &'a str> {
    let began = processor_time();
    let (source, preparing, _) =
        measured(|| Source::new(shape, calls, &TOKENIZER).map(Option::unwrap));
    let planned = |bytes: fn(&Source) -> u64| source.as_ref().map_or(0, bytes);
    let (scratch, share) = (planned(Source::compiling_bytes), planned(Source::matcher_bytes));
    let (compiled, peak, held) = measured(|| source.map(|source| COMPILER.compile(&source)));
    let (took, error) = (processor_time() - began, compiled.and_then(|it| it).err());
    let [a, b, c, d] = [peak, scratch, held, share].map(|bytes| bytes >> 10);

    println!("{name}: {took:?}, peak {a} of {b} KiB, holds {c} of {d}: {error:?}");
    let is_held = error.is_some() || held <= share;
    let is_within = took < LONGEST_COMPILING && peak <= scratch && scratch <= COMPILING_BYTES;
    let is_prepared = preparing <= Source::preparing_bytes(shape);
    if is_prepared && is_within && is_held { Ok(error.is_none()) } else { Err(name) }
}

#[test]
fn a_schema_may_have_many_members_of_one_costly_type() {
    let _shared = ALONE.read();
    let costly = ["int", "datetime", "url", "email", "tuple rest", "record", "array length"];
    let types: Vec<_> = builtin_types().collect();
    for kind in costly {
        let (_, whole) = types.iter().find(|(name, _)| *name == format!("zod4 {kind}")).unwrap();
        let many = json!({"properties": members(100, |_| whole["properties"]["value"].clone())});
        assert_eq!(crate::schema(many).err(), None, "{kind}");
    }
}

#[test]
fn an_ordinary_schema_takes_little_memory_to_compile() {
    let _alone = ALONE.write().unwrap_or_else(PoisonError::into_inner);
    grammar("start: \"the tries are built\"").unwrap();
    for (name, schema) in builtin_types() {
        let shape = OutputFormat::Json(schema);
        let source = Source::new(Some(&shape), None, &TOKENIZER).unwrap().unwrap();
        let (_, peak, _) = measured(|| COMPILER.compile(&source).unwrap());
        let planned = source.compiling_bytes();
        assert!(peak <= planned && planned <= COMPILING_BYTES / 5, "{name}: {peak} of {planned}");
    }
}

/// That of all threads. Unlike the clock, it does not depend on what else the machine is doing.
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write to.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[test]
fn following_stays_within_the_plan_or_gives_up() {
    let _alone = ALONE.write().unwrap_or_else(PoisonError::into_inner);
    let prose = "The rope was frozen, and so were we (at 7,000 m). ".repeat(40);
    let records = json!(numbered(260, |n| json!({"id": n, "note": &prose[..60]}))).to_string();
    let noise: String = (0..4000u32).map(|n| ['a', 'b'][(n * n / 7 % 2) as usize]).collect();
    let bounded = json!({"type": "string", "maxLength": 4000});
    let gbnf = |text: &str| OutputFormat::Grammar(text.into());
    let mut wrong = Vec::new();
    for (name, shape, text, is_followed) in [
        ("records", OutputFormat::Json(json!({"type": "array"})), records, true),
        ("bounded string", OutputFormat::Json(bounded), json!(prose).to_string(), true),
        ("bounded pattern", OutputFormat::Regex("[^\n]{1,2500}".into()), prose.clone(), true),
        ("many states", OutputFormat::Regex("(?s:.*[a-m].{200}x)".into()), prose.clone(), false),
        ("ambiguous", OutputFormat::Grammar("start: s\ns: s s | /[ab]/".into()), noise, false),
        ("brackets", gbnf(r#"root ::= ([^()] | "(" root ")")*"#), prose[..200].into(), true),
        ("right recursion", gbnf("root ::= [^\\n] root | [^\\n]"), prose.clone(), false),
        ("left recursion", gbnf("root ::= root [^\\n] | [^\\n]"), prose[..200].into(), true),
        ("palindromes", gbnf("root ::= [^\\n] root [^\\n] | [^\\n]?"), prose.clone(), false),
    ] {
        let source = Source::new(Some(&shape), None, &TOKENIZER).unwrap().unwrap();
        let matcher = COMPILER.compile(&source);
        let (ids, began) = (TOKENIZER.encode(&text, false).unwrap(), processor_time());
        let (followed, peak, _) = measured(|| {
            let mut matcher = matcher?.fork();
            ids.iter().try_for_each(|&id| matcher.mask().and_then(|_| matcher.push(id)).map(drop))
        });
        println!(
            "{name}: {:?} for {} tokens, peak {peak}: {followed:?}",
            processor_time() - began,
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

    let follows = |answers| {
        let brackets = grammar(r#"root ::= ([^()] | "(" root ")")*"#).unwrap();
        let mut matcher = brackets.shared_by(answers).fork();
        (0..40).all(|_| matcher.mask().and_then(|_| matcher.push(a)).is_ok())
    };
    assert_eq!((follows(2), follows(16)), (true, false));
}

/// The compiler has a thread of its own, so the count is of all threads, and other tests must wait.
pub static ALONE: RwLock<()> = RwLock::new(());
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
