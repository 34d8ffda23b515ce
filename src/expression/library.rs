//! Calls a function of the `cel` crate, after charging the budget for the most that the call could cost.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use cel::common::ast::{CallExpr, Expr};
use cel::common::types::{
    CelBool, CelBytes, CelDouble, CelDuration, CelInt, CelList, CelMap, CelMapKey, CelNull, CelOptional, CelString,
    CelTimestamp, CelType, CelUInt,
};
use cel::common::value::{CowVal, Val};
use cel::{Context, Env, IdedExpr, extensions};
use chrono::{Datelike, TimeDelta};

use super::budget::{Budget, Fault, Outcome};
use super::value::{Held, RepeatedKey, Size, TYPE_NAMES, Value};

const CALL_STEPS: usize = 30;
const STEPS_PER_VALUE: usize = 8;
const BYTES_PER_VALUE: usize = 80;
/// The library reads text one character at a time, and may hold it as four-byte characters.
const TEXT_BYTES_PER_STEP: usize = 8;
const TEXT_COPIES: usize = 5;
/// The library's time zone tables have no daylight saving time after this year.
const LAST_YEAR_OF_ZONES: i32 = 2099;

pub static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    for extension in [extensions::strings, extensions::lists, extensions::math, extensions::encoders] {
        env.add_extension(extension).expect("the extensions declare different names");
    }
    Arc::new(env)
});

pub struct Function {
    name: String,
    /// The expression is a call whose arguments are the variables in `parameters`.
    expr: IdedExpr,
    parameters: Vec<String>,
}

/// Holds the work and memory that a call takes beyond reading its arguments.
#[derive(Default)]
struct Extra {
    steps: usize,
    made: Size,
}

impl Function {
    /// A receiver counts as the first argument.
    pub fn call(name: &str, has_receiver: bool, arguments: usize) -> Self {
        let parameters: Vec<_> = (0..arguments).map(|index| format!("@{index}")).collect();
        let mut args: Vec<_> =
            parameters.iter().map(|name| IdedExpr { id: 0, expr: Expr::Ident(name.clone()) }).collect();
        let target = has_receiver.then(|| Box::new(args.remove(0)));
        let expr = IdedExpr { id: 0, expr: Expr::Call(CallExpr { func_name: name.to_owned(), target, args }) };
        Self { name: name.to_owned(), expr, parameters }
    }

    pub fn apply<'a>(&self, arguments: &[Value<'a>], budget: &'a Budget) -> Outcome<Value<'a>> {
        let is_time_part = self.name.starts_with("get");
        let arguments = match arguments {
            // The library reads a timestamp at its own offset, and CEL reads it in UTC.
            [Value::Timestamp(time)] if is_time_part => &[Value::Timestamp(time.to_utc().fixed_offset())],
            [Value::Timestamp(time), zone] if is_time_part && time.year() > LAST_YEAR_OF_ZONES && is_named(zone) => {
                return Err(Fault::new(format_args!(
                    "named time zones are known up to the year {LAST_YEAR_OF_ZONES}; give an offset such as +01:00"
                )));
            }
            _ => arguments,
        };
        let mut read = Size::default();
        arguments.iter().try_for_each(|argument| argument.measure(&mut read, budget))?;
        budget.spend(CALL_STEPS + steps_for(read))?;
        let Extra { steps, made } = self.extra(arguments, read);
        // An argument is copied for the call, and may be copied again for the result or an error.
        let copied = Size { values: read.values * 2, ..read };
        let _reservation = budget.reserve(bytes_for(copied).saturating_add(bytes_for(made)))?;
        budget.spend(steps.saturating_add(steps_for(made)))?;

        let mut context = Context::with_env(ENV.clone());
        for (parameter, argument) in self.parameters.iter().zip(arguments) {
            context.add_variable_as_val(parameter, export(argument)?);
        }
        let result = cel::Value::resolve_val(&self.expr, &context).map_err(Fault::new)?;
        import(result.as_ref(), budget)
    }

    /// Estimates the extra cost of the expensive functions. Every other function takes time in proportion to its
    /// arguments, and at most doubles their size.
    fn extra(&self, arguments: &[Value], read: Size) -> Extra {
        let text = |index: usize| arguments.get(index).and_then(Value::text).unwrap_or_default();
        let count = |index: usize| match arguments.get(index) {
            Some(Value::Int(count)) => usize::try_from(*count).ok(),
            Some(Value::List(items)) => Some(items.len()),
            _ => None,
        };
        let matches = |most: Option<usize>| text(0).matches(text(1)).take(most.unwrap_or(usize::MAX)).count();
        let work = |steps| Extra { steps, made: Size::default() };
        let making = |values, bytes| Extra { steps: 0, made: Size { values, bytes } };
        match self.name.as_str() {
            "replace" => {
                let matches = matches(count(3));
                Extra { steps: matches * 2, ..making(0, matches.saturating_mul(text(2).len())) }
            }
            "split" => making(matches(count(2)), 0),
            "join" => making(0, count(0).unwrap_or(0).saturating_mul(text(1).len())),
            "lists.range" => making(count(0).unwrap_or(0), 0),
            "indexOf" | "lastIndexOf" => work(text(0).len().saturating_mul(16 + text(1).len()) / 64),
            "sort" | "@sortByAssociatedKeys" => {
                work((read.values + read.bytes / 32) * count(0).unwrap_or(0).max(1).ilog2() as usize)
            }
            // A number can have 400 digits, which are slow to compute, and nested lists are copied at each level.
            "format" => {
                let is_float = |clause: &&str| clause.starts_with(['.', 'e', 'f']);
                let floats = text(0).split('%').skip(1).filter(is_float).count();
                Extra { steps: floats * 1000 + read.values * 50 + read.bytes * 3, ..making(0, read.values * 100) }
            }
            _ => Extra::default(),
        }
    }
}

fn is_named(zone: &Value) -> bool {
    zone.text().is_some_and(|zone| !zone.contains(':') && !["", "UTC"].contains(&zone))
}

fn steps_for(size: Size) -> usize {
    size.values.saturating_mul(STEPS_PER_VALUE).saturating_add(size.bytes / TEXT_BYTES_PER_STEP)
}

fn bytes_for(size: Size) -> usize {
    size.values.saturating_mul(BYTES_PER_VALUE).saturating_add(size.bytes.saturating_mul(TEXT_COPIES))
}

fn export<'v>(value: &'v Value) -> Outcome<Box<dyn Val + 'v>> {
    Ok(match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(value) => Box::new(CelBool::from(*value)),
        Value::Int(value) => Box::new(CelInt::from(*value)),
        Value::UInt(value) => Box::new(CelUInt::from(*value)),
        Value::Double(value) => Box::new(CelDouble::from(*value)),
        Value::Str(text) => Box::new(CelString::from(*text)),
        Value::String(text) => Box::new(CelString::from(text.as_str())),
        Value::Bytes(bytes) => Box::new(CelBytes::from(bytes.to_vec())),
        Value::List(items) => Box::new(CelList::from(items.iter().map(export).collect::<Outcome<Vec<_>>>()?)),
        Value::Map(entries) => {
            let mut map = HashMap::with_capacity(entries.len());
            for (key, value) in entries.iter() {
                map.insert(CelMapKey::try_from(CowVal::Owned(export(key)?)).map_err(Fault::new)?, export(value)?);
            }
            Box::new(CelMap::from(map))
        }
        Value::Optional(inner) => Box::new(CelOptional::from(inner.as_ref().map(|inner| export(inner)).transpose()?)),
        Value::Timestamp(time) => Box::new(CelTimestamp::from(*time)),
        Value::Duration(nanoseconds) => Box::new(CelDuration::from(TimeDelta::nanoseconds(*nanoseconds))),
        Value::Type(name) => Box::new(CelType::new_static(name)),
    })
}

fn import<'a>(value: &dyn Val, budget: &'a Budget) -> Outcome<Value<'a>> {
    if let Some(text) = value.downcast_ref::<CelString>() {
        return Value::joined(budget, &[text.inner()]);
    }
    if let Some(list) = value.downcast_ref::<CelList>() {
        let mut items = Held::empty(budget)?;
        list.inner().iter().try_for_each(|item| items.push(import(item.as_ref(), budget)?))?;
        return Ok(items.into_list());
    }
    if let Some(map) = value.downcast_ref::<CelMap>() {
        // The entries are sorted, so that every replica reaches the same limit first.
        let mut sorted: Vec<_> = map.inner().iter().collect();
        sorted.sort_unstable_by_key(|(key, _)| *key);
        let mut entries = Held::empty(budget)?;
        for (key, value) in sorted {
            entries.push((import(key.inner(), budget)?, import(value.as_ref(), budget)?))?;
        }
        return entries.into_map(RepeatedKey::LastWins);
    }
    if let Some(optional) = value.downcast_ref::<CelOptional>() {
        return Value::optional(budget, optional.option().map(|inner| import(inner, budget)).transpose()?);
    }
    let unknown = || Fault::new(format_args!("a function gave a {} that ksr cannot hold", value.get_type().name()));
    if let Some(kind) = value.downcast_ref::<CelType>() {
        return TYPE_NAMES.into_iter().find(|name| *name == kind.name()).map(Value::Type).ok_or_else(unknown);
    }
    match cel::Value::try_from(value).map_err(Fault::new)? {
        cel::Value::Null => Ok(Value::Null),
        cel::Value::Bool(value) => Ok(Value::Bool(value)),
        cel::Value::Int(value) => Ok(Value::Int(value)),
        cel::Value::UInt(value) => Ok(Value::UInt(value)),
        cel::Value::Float(value) => Ok(Value::Double(value)),
        cel::Value::Bytes(bytes) => Value::bytes(budget, &bytes),
        cel::Value::Timestamp(time) => Ok(Value::Timestamp(time)),
        cel::Value::Duration(duration) => duration.num_nanoseconds().map(Value::Duration).ok_or_else(unknown),
        _ => Err(unknown()),
    }
}
