//! `propertyNames`, rewritten as `patternProperties`.

use regex::RegexBuilder;
use serde_json::{Value, json};

use super::{Fault, Rewriter, fault, list, object, text};
use crate::schema::automaton::NOTHING;
use crate::schema::{Keywords, formats, listed, numbers, pattern, resolve};

const MAX_DEPTH: usize = 8;
/// The memory for a pattern that the listed names are tried against, and the work of building it.
const REGEX_BYTES: usize = 256 << 10;
const REGEX_WORK: usize = 20_000;

impl Rewriter<'_> {
    /// Holds the members that `out` describes to the names that `names` allows.
    pub(super) fn restrict_names(
        &mut self,
        names: &Value,
        out: &mut Keywords,
    ) -> Result<(), Fault> {
        let allowed = self.name_patterns(names, 0)?;
        if allowed.is_empty() {
            return Ok(());
        }
        let members = |key| out.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
        let (mut named, by_pattern) = (members("properties"), members("patternProperties"));

        let mut restricted = Keywords::new();
        for (own, schema) in &by_pattern {
            let both = [&allowed[..], std::slice::from_ref(own)].concat();
            restricted.insert(pattern::single(&both, &[], self.work)?, schema.clone());
        }
        let others = out.get("additionalProperties").unwrap_or(&Value::Bool(true));
        if others != false {
            let mut taken: Vec<_> = by_pattern.keys().cloned().collect();
            taken
                .extend((!named.is_empty()).then(|| pattern::one_of(named.keys().map(|it| &**it))));
            restricted.insert(pattern::single(&allowed, &taken, self.work)?, others.clone());
        }
        restricted.shift_remove(NOTHING);

        if !named.is_empty() {
            self.work.spend(REGEX_WORK)?;
            let allowed = pattern::single(&allowed, &[], self.work)?;
            let allowed =
                RegexBuilder::new(&allowed).size_limit(REGEX_BYTES).build().map_err(fault)?;
            let refused = named.iter_mut().filter(|(name, _)| !allowed.is_match(name));
            refused.for_each(|(_, schema)| *schema = json!(false));
            out.insert("properties".into(), named.into());
        }
        self.wrote(restricted.keys().map(String::len).sum()).map_err(Fault::Schema)?;
        out.insert("patternProperties".into(), restricted.into());
        out.insert("additionalProperties".into(), false.into());
        Ok(())
    }

    /// Patterns that a string all matches if and only if it is valid under `schema`.
    fn name_patterns(&mut self, schema: &Value, depth: usize) -> Result<Vec<String>, Fault> {
        if let Value::Bool(allows) = schema {
            return Ok(if *allows { Vec::new() } else { vec![NOTHING.into()] });
        }
        if depth > MAX_DEPTH {
            return Err(fault("it is nested too deeply"));
        }
        let (keywords, mut patterns) = (object(schema)?, Vec::new());
        self.work.spend(schema.to_string().len())?;
        let length = |key| keywords.get(key).map(numbers::count).transpose();
        let (least, most) = (length("minLength")?, length("maxLength")?);
        if least.is_some() || most.is_some() {
            let most = most.map_or(String::new(), |most| most.to_string());
            patterns.push(format!("^(?s:.{{{},{most}}})$", least.unwrap_or(json!(0))));
        }
        for (key, value) in keywords {
            let strings =
                |values: &[Value]| pattern::one_of(values.iter().filter_map(Value::as_str));
            match key.as_str() {
                "type" if !listed(value).contains(&json!("string")) => {
                    return Ok(vec![NOTHING.into()]);
                }
                "pattern" => patterns.push(text(value)?.into()),
                "format" if formats::applies(text(value)?, keywords.contains_key("pattern")) => {
                    patterns.extend(formats::pattern(text(value)?).map(String::from));
                }
                "const" => patterns.push(strings(std::slice::from_ref(value))),
                "enum" => patterns.push(strings(list(value)?)),
                "$ref" => {
                    let target = resolve(self.root, text(value)?);
                    let target = target.ok_or_else(|| fault("its `$ref` leads nowhere"))?;
                    patterns.extend(self.name_patterns(target, depth + 1)?);
                }
                "allOf" => {
                    for condition in list(value)? {
                        patterns.extend(self.name_patterns(condition, depth + 1)?);
                    }
                }
                "anyOf" => {
                    let mut cases = vec![NOTHING.to_owned()];
                    for case in list(value)? {
                        let case = self.name_patterns(case, depth + 1)?;
                        cases.push(format!("({})", pattern::single(&case, &[], self.work)?));
                    }
                    patterns.push(cases.join("|"));
                }
                "not" => {
                    let refused = self.name_patterns(value, depth + 1)?;
                    let refused = pattern::single(&refused, &[], self.work)?;
                    patterns.push(pattern::single(&[], &[refused], self.work)?);
                }
                "oneOf" | "if" | "$dynamicRef" | "$recursiveRef" => {
                    return Err(fault(format!("the `{key}` in it cannot be enforced")));
                }
                _ => {}
            }
        }
        Ok(patterns)
    }
}
