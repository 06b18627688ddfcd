//! Keeps the numbers in a schema within what the library can compute with.
//!
//! It reads each as a 64-bit float, and then its whole part as a 64-bit integer. A bound that does
//! not survive that is moved inwards, so that every answer is still valid.

use serde_json::Value;

use super::Keywords;
use crate::Error;

/// Up to this, a float holds every whole number exactly.
const EXACT: f64 = (1u64 << 53) as f64;
const LARGEST: f64 = i64::MAX as f64;
/// With more, the library's remainders overflow.
const MAX_DIVISOR_DIGITS: usize = 8;

/// The value of `minimum`, `maximum` or their exclusive forms.
pub fn bound(key: &str, value: &Value) -> Result<Value, Error> {
    let number = value.as_f64().ok_or_else(|| Error::new("it must be a number"))?;
    if number.abs() < EXACT {
        return Ok(value.clone());
    }
    let moved = match key {
        "minimum" | "exclusiveMinimum" => number.max(-LARGEST).next_up(),
        _ => number.min(LARGEST).next_down(),
    };
    if moved.abs() >= LARGEST {
        return Err(Error::new("it allows only numbers of more than 63 bits"));
    }
    Ok(moved.into())
}

/// The library lets a number equal an exclusive bound that is whole, if the other bound is less
/// than 1 away. So that one is moved a billionth inwards.
pub fn exclude_whole_bounds(keywords: &mut Keywords) {
    for (key, others, inwards) in [
        ("exclusiveMinimum", ["maximum", "exclusiveMaximum"], 1e-9),
        ("exclusiveMaximum", ["minimum", "exclusiveMinimum"], -1e-9),
    ] {
        let number = |key| keywords.get(key).and_then(Value::as_f64);
        let Some(bound) = number(key).filter(|bound| bound.fract() == 0.0) else { continue };
        if others.into_iter().filter_map(number).any(|other| (other - bound).abs() < 1.0) {
            keywords.insert(key.into(), (bound + inwards).into());
        }
    }
}

pub fn divisor(value: &Value) -> Result<Value, Error> {
    let number = value.as_f64().filter(|&number| number > 0.0);
    let number = number.ok_or_else(|| Error::new("it must be a number above 0"))?;
    if digits(number) > MAX_DIVISOR_DIGITS {
        return Err(Error::new(format!("it has over {MAX_DIVISOR_DIGITS} digits")));
    }
    Ok(value.clone())
}

/// A length or a number of items. Past 32 bits, it is more than any answer can hold.
pub fn count(value: &Value) -> Result<Value, Error> {
    let number = value.as_f64().filter(|&number| number >= 0.0 && number.fract() == 0.0);
    let number = number.ok_or_else(|| Error::new("it must be a whole number, 0 or more"))?;
    Ok((number as u64).min(i32::MAX as u64).into())
}

/// Whether no answer could reach this length. Typed languages write "no limit" that way.
pub fn is_endless(length: &Value) -> bool {
    length.as_f64().is_some_and(|length| length >= f64::from(1 << 24))
}

/// Checks the value of `const` or `enum`.
pub fn check_constant(value: &Value) -> Result<(), Error> {
    match value {
        Value::Array(items) => items.iter().try_for_each(check_constant),
        Value::Object(members) => members.values().try_for_each(check_constant),
        _ if value.as_f64().is_some_and(|number| number.abs() >= EXACT) => {
            Err(Error::new(format!("{value} has more than 53 bits, and would be rounded")))
        }
        _ => Ok(()),
    }
}

pub fn digits(number: f64) -> usize {
    number.to_string().matches(char::is_numeric).count()
}
