//! Bounds on the time and memory of a template, which is a program from the internet.
//!
//! minijinja's own fuel counts steps, and forty steps can double a string to a terabyte. So
//! `compile` routes every new value through the filters here.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::{invalid, python};

pub const CHECK_TIME: &str = "check_time";
pub const CHECK_VALUE: &str = "check_value";
pub const CHECK_REPEAT: &str = "check_repeat";

/// JSON input nests at most 128 deep.
const MAX_DEPTH: usize = 160;
const ITEM_BYTES: usize = size_of::<Value>();

pub struct Limits {
    deadline: Instant,
    /// The longest string, and the longest result. As a list of characters it takes 24 times as
    /// much, and in the tokenizer up to 80 times.
    pub text_bytes: usize,
    /// The most that one value may hold, at all depths together.
    value_bytes: usize,
    /// What all values still to be made may take. Freed ones are not given back.
    bytes_left: AtomicUsize,
}

/// Adds the checking filters.
pub fn impose(limits: Limits, environment: &mut Environment<'_>) {
    let limits = Arc::new(limits);
    let own = limits.clone();
    environment.add_filter(CHECK_TIME, move |value: Value| own.check_time().map(|()| value));
    let own = limits.clone();
    environment
        .add_filter(CHECK_VALUE, move |value: Value| own.check_value(&value).map(|()| value));
    let own = limits.clone();
    environment.add_filter(CHECK_REPEAT, move |left: Value, right: Value| {
        own.check_ahead("*", &left, std::slice::from_ref(&right)).map(|()| vec![left, right])
    });
    for (name, filter) in [
        ("batch", Value::from_function(filters::batch)),
        ("format", Value::from_function(filters::format)),
        ("indent", Value::from_function(filters::indent)),
        ("join", Value::from_function(python::join)),
        ("map", Value::from_function(filters::map)),
        ("replace", Value::from_function(python::replace)),
        ("slice", Value::from_function(filters::slice)),
    ] {
        let own = limits.clone();
        environment.add_filter(name, move |state: &State, value: Value, rest: Rest<Value>| {
            own.check_ahead(name, &value, &rest)?;
            let result = filter.call(state, &[&[value], &rest[..]].concat())?;
            // `map` calls a filter many times within one instruction.
            own.check_value(&result).map(|()| result)
        });
    }
    environment.set_unknown_method_callback(move |state, value, name, arguments| {
        limits.check_ahead(name, value, arguments)?;
        python::call_method(state, value, name, arguments)
    });
}

impl Limits {
    /// Allowances that grow with the size of `variables`, and with the `spare` bytes of a budget.
    /// The clock starts now.
    pub fn for_input(variables: &Value, spare: usize) -> Self {
        let input_bytes = deep_bytes(variables, usize::MAX, MAX_DEPTH).unwrap_or(0);
        let one = ((256 << 10) + spare / 64).min(3 << 20);
        // The allocator can hold nearly three times what the values measure.
        let all = ((3 << 20) + 32 * input_bytes + spare / 4).min((64 << 20) + 64 * input_bytes);
        Self {
            deadline: Instant::now() + Duration::from_micros(1_500_000 + 20 * input_bytes as u64),
            text_bytes: (256 << 10) + 8 * input_bytes,
            value_bytes: one + 8 * input_bytes,
            bytes_left: AtomicUsize::new(all),
        }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn check_time(&self) -> Result<(), Error> {
        if self.time_left().is_zero() { Err(too_slow()) } else { Ok(()) }
    }

    fn check_value(&self, value: &Value) -> Result<(), Error> {
        let most = if value.as_str().is_some() { self.text_bytes } else { self.value_bytes };
        deep_bytes(value, most, MAX_DEPTH).ok_or_else(too_large)?;
        let take = |left: usize| left.checked_sub(ITEM_BYTES + shallow_bytes(value));
        let taken = self.bytes_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        taken.map_err(|_| too_large())?;
        self.check_time()
    }

    /// Refuses, before it runs, an operation whose result can be far larger than its inputs.
    fn check_ahead(&self, name: &str, value: &Value, arguments: &[Value]) -> Result<(), Error> {
        let text = value.as_str().unwrap_or_default();
        let largest = arguments.iter().map(extent).max().unwrap_or(0);
        let (count, each) = match (name, arguments) {
            ("*", [other]) if value.len().is_some() => (extent(other), shallow_bytes(value)),
            ("*", [other]) if other.len().is_some() => (extent(value), shallow_bytes(other)),
            ("batch" | "slice", _) => (largest, 4 * ITEM_BYTES),
            ("indent", _) => (text.lines().count(), largest),
            ("join", _) => (extent(value), largest),
            ("map", _) => {
                let bytes = |argument| deep_bytes(argument, self.value_bytes, MAX_DEPTH);
                let bytes: Option<usize> = arguments.iter().map(bytes).sum();
                (extent(value), bytes.ok_or_else(too_large)?)
            }
            ("replace", [old, new, ..]) => {
                (text.matches(old.as_str().unwrap_or_default()).count(), extent(new))
            }
            ("format", _) => {
                let numbers = text.split(|c: char| !c.is_ascii_digit());
                let width = numbers.filter_map(|digits| digits.parse().ok()).max().unwrap_or(0);
                let printed = arguments.iter().map(|argument| argument.to_string().len());
                (text.matches(['%', '{']).count(), printed.fold(width, usize::max))
            }
            _ => return Ok(()),
        };
        if count.saturating_mul(each) > self.value_bytes { Err(too_large()) } else { Ok(()) }
    }
}

pub fn too_slow() -> Error {
    invalid("it runs for too long")
}

pub fn too_large() -> Error {
    invalid("it builds text or lists that grow without end")
}

/// A number's value, a sequence's length, or the largest of these among keyword arguments.
fn extent(value: &Value) -> usize {
    match value.as_object().filter(|_| value.is_kwargs()).and_then(|map| map.try_iter_pairs()) {
        Some(pairs) => pairs.map(|(_, value)| extent(&value)).max().unwrap_or(0),
        None => value.as_usize().or(value.as_str().map(str::len)).or(value.len()).unwrap_or(0),
    }
}

/// The memory of `value` without what its items point to.
fn shallow_bytes(value: &Value) -> usize {
    let items = || value.len().unwrap_or(0).saturating_mul(ITEM_BYTES);
    value.as_str().map_or_else(items, str::len)
}

/// The size of `value` with shared parts counted each time, if it is within `limit` and `depth`.
fn deep_bytes(value: &Value, limit: usize, depth: usize) -> Option<usize> {
    let mut bytes = ITEM_BYTES + value.as_str().map_or(0, str::len);
    let mut add = |item: &Value| {
        // A namespace can change, so what holds one could grow after it was measured.
        if item.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace")) {
            return None;
        }
        bytes += deep_bytes(item, limit.checked_sub(bytes)?, depth.checked_sub(1)?)?;
        Some(())
    };
    match value.kind() {
        ValueKind::Map => {
            for (key, item) in value.as_object()?.try_iter_pairs().into_iter().flatten() {
                add(&key).and_then(|()| add(&item))?;
            }
        }
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter().into_iter().flatten().try_for_each(|item| add(&item))?;
        }
        _ => {}
    }
    (bytes <= limit).then_some(bytes)
}
