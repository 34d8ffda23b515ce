//! Evaluates a compiled expression by walking its tree.

use cel::common::ast::LiteralValue;
use smallvec::SmallVec;

use super::budget::{Budget, Fault, Outcome};
use super::pattern::Pattern;
use super::tree::{Access, Element, Loop, Node};
use super::value::{Held, MapKey, RepeatedKey, Value};

/// If evaluation continues after an error, building the error's message costs this many steps.
const ERROR_STEPS: usize = 20;

pub struct Evaluator<'a> {
    budget: &'a Budget,
    /// A variable whose expression failed causes an error only where it is used.
    variables: Vec<Outcome<Value<'a>>>,
    /// The last pattern that was compiled at run time is kept, because a loop is likely to use it again.
    last_pattern: Option<(Value<'a>, Held<'a, Pattern>)>,
}

impl<'a> Evaluator<'a> {
    pub fn new(variables: &[Value<'a>], budget: &'a Budget) -> Self {
        Self { budget, variables: variables.iter().cloned().map(Ok).collect(), last_pattern: None }
    }

    pub fn evaluate(&mut self, node: &'a Node) -> Outcome<Value<'a>> {
        self.budget.spend(1)?;
        match node {
            Node::Literal(literal) => self.literal(literal),
            Node::Type(name) => Ok(Value::Type(name)),
            Node::Variable(place) => self.variables[*place].clone(),
            Node::Bind { value, body } => {
                // The value's error is kept for later. Only a spent budget fails here.
                let value = self.evaluate(value);
                self.budget.spend(if value.is_err() { ERROR_STEPS } else { 0 })?;
                self.with(value, |this| this.evaluate(body))
            }
            Node::List(elements) => self.list(elements),
            Node::Map(entries) => self.map(entries),
            Node::Access(access, of, index) => self.access(*access, of, index),
            Node::If { test, then, otherwise } => {
                let chosen = if self.test(test)? { then } else { otherwise };
                self.evaluate(chosen)
            }
            Node::Logic { deciding, sides } => self.decide(*deciding, sides.iter(), Self::test),
            Node::Fallback { optional, fallback, unwraps } => match self.evaluate(optional)? {
                // Unlike in cel-go, a null takes the fallback, because Kubernetes writes some empty lists as null.
                Value::Optional(Some(inner)) if !matches!(**inner, Value::Null) => {
                    Ok(if *unwraps { (**inner).clone() } else { Value::Optional(Some(inner)) })
                }
                Value::Optional(_) => self.evaluate(fallback),
                other => Err(not_optional(&other)),
            },
            Node::Loop(range, body) => match &self.evaluate(range)? {
                Value::List(items) => self.repeat(body, items.iter()),
                Value::Map(entries) => self.repeat(body, entries.iter().map(|(key, _)| key)),
                other => Err(Fault::new(format_args!("a loop needs a list or a map, and got {}", other.type_name()))),
            },
            Node::Matches { text, pattern, compiled } => self.matches(text, pattern, compiled.as_deref()),
            Node::Call(operator, function, arguments) => {
                let mut values = SmallVec::<[Value; 3]>::new();
                for argument in arguments {
                    values.push(self.evaluate(argument)?);
                }
                match operator.map(|operator| operator.apply(&values, self.budget)).transpose()?.flatten() {
                    Some(value) => Ok(value),
                    None => function.apply(&values, self.budget),
                }
            }
        }
    }

    fn literal(&self, literal: &'a LiteralValue) -> Outcome<Value<'a>> {
        Ok(match literal {
            LiteralValue::Null => Value::Null,
            LiteralValue::Boolean(value) => Value::Bool(*value.inner()),
            LiteralValue::Int(value) => Value::Int(*value.inner()),
            LiteralValue::UInt(value) => Value::UInt(*value.inner()),
            LiteralValue::Double(value) => Value::Double(*value.inner()),
            LiteralValue::String(text) => Value::Str(text.inner()),
            LiteralValue::Bytes(bytes) => Value::bytes(self.budget, bytes.inner())?,
        })
    }

    fn list(&mut self, elements: &'a [Element]) -> Outcome<Value<'a>> {
        let mut items = Held::empty(self.budget)?;
        for element in elements {
            if let Some(item) = self.element(element)? {
                items.push(item)?;
            }
        }
        Ok(items.into_list())
    }

    fn map(&mut self, entries: &'a [(Node, Element)]) -> Outcome<Value<'a>> {
        let mut map = Held::empty(self.budget)?;
        for (key, element) in entries {
            let key = self.evaluate(key)?;
            if let Some(value) = self.element(element)? {
                map.push((key, value))?;
            }
        }
        map.into_map(RepeatedKey::Fails)
    }

    fn element(&mut self, element: &'a Element) -> Outcome<Option<Value<'a>>> {
        Ok(match self.evaluate(&element.node)? {
            Value::Optional(inner) if element.is_optional => inner.map(|inner| (**inner).clone()),
            other if element.is_optional => return Err(not_optional(&other)),
            value => Some(value),
        })
    }

    fn access(&mut self, access: Access, of: &'a Node, index: &'a Node) -> Outcome<Value<'a>> {
        let (of, is_in_optional) = match self.evaluate(of)? {
            Value::Optional(None) if access == Access::Test => return Ok(Value::Bool(false)),
            Value::Optional(None) => return Ok(Value::Optional(None)),
            Value::Optional(Some(inner)) => ((**inner).clone(), true),
            value => (value, false),
        };
        let index = self.evaluate(index)?;
        // An index of the wrong type is a mistake, so it is an error and does not count as an absent item.
        let is_index = match (&of, index.key()) {
            (Value::List(_), key) => matches!(key, Some(MapKey::Number(at)) if at.unsigned_abs() < 1 << 63),
            (_, key) => key.is_some() || matches!(index, Value::Double(_)),
        };
        if !is_index {
            return Err(match index.text() {
                Some(field) => Fault::new(format_args!("a list has no field {field}; take an item of it first")),
                None => Fault::new(format_args!("this {} is not an index", index.type_name())),
            });
        }
        let found = of.get(&index, self.budget)?.cloned();
        match access {
            Access::Test => Ok(Value::Bool(found.is_some())),
            _ if is_in_optional || access == Access::Optional => Value::optional(self.budget, found),
            _ => found.ok_or_else(|| match (&of, index.key()) {
                (Value::Map(_), Some(key)) => Fault::new(format_args!("No such key: {key}")),
                (_, Some(key)) => Fault::new(format_args!("this {} has no {key}", of.type_name())),
                (_, None) => Fault::new(format_args!("this {} is not an index", index.type_name())),
            }),
        }
    }

    fn repeat<'i>(&mut self, body: &'a Loop, items: impl Iterator<Item = &'i Value<'a>>) -> Outcome<Value<'a>>
    where
        'a: 'i,
    {
        let test_on = |this: &mut Self, item: &Value<'a>, test| this.with(Ok(item.clone()), |this| this.test(test));
        match body {
            Loop::Collect { test, item: node } => {
                let mut collected = Held::empty(self.budget)?;
                for item in items {
                    if test.as_ref().map_or(Ok(true), |test| test_on(self, item, test))? {
                        collected.push(self.with(Ok(item.clone()), |this| this.evaluate(node))?)?;
                    }
                }
                Ok(collected.into_list())
            }
            Loop::Quantify { deciding, test } => self.decide(*deciding, items, |this, item| test_on(this, item, test)),
            Loop::ExistsOne(test) => {
                let mut count = 0;
                for item in items {
                    count += usize::from(test_on(self, item, test)?);
                }
                Ok(Value::Bool(count == 1))
            }
        }
    }

    /// Evaluates `&&`, `||`, `all` or `exists`. In CEL, one operand that decides the answer outweighs an error in
    /// another operand.
    fn decide<T>(
        &mut self,
        deciding: bool,
        operands: impl Iterator<Item = T>,
        test: impl Fn(&mut Self, T) -> Outcome<bool>,
    ) -> Outcome<Value<'a>> {
        let mut undecided = Ok(Value::Bool(!deciding));
        for operand in operands {
            match test(self, operand) {
                Ok(answer) if answer == deciding => return Ok(Value::Bool(deciding)),
                Ok(_) => {}
                Err(fault) => {
                    self.budget.spend(ERROR_STEPS)?;
                    undecided = undecided.and(Err(fault));
                }
            }
        }
        undecided
    }

    fn matches(&mut self, text: &'a Node, pattern: &'a Node, compiled: Option<&Pattern>) -> Outcome<Value<'a>> {
        let text = self.evaluate(text)?;
        let pattern = self.evaluate(pattern)?;
        let (Some(text), Some(source)) = (text.text(), pattern.text()) else {
            return Err(Fault::new("matches needs two strings"));
        };
        if let Some(compiled) = compiled {
            return compiled.is_match(text, self.budget).map(Value::Bool);
        }
        self.budget.scan(source.len())?;
        let compiled = match self.last_pattern.take().filter(|(last, _)| last.text() == Some(source)) {
            Some((_, compiled)) => compiled,
            None => Pattern::from_computed(source, self.budget)?,
        };
        let is_match = compiled.is_match(text, self.budget);
        self.last_pattern = Some((pattern, compiled));
        is_match.map(Value::Bool)
    }

    fn test(&mut self, node: &'a Node) -> Outcome<bool> {
        match self.evaluate(node)? {
            Value::Bool(answer) => Ok(answer),
            other => Err(Fault::new(format_args!("a test gave a {}, not true or false", other.type_name()))),
        }
    }

    fn with<T>(&mut self, variable: Outcome<Value<'a>>, work: impl FnOnce(&mut Self) -> T) -> T {
        self.variables.push(variable);
        let outcome = work(self);
        self.variables.pop();
        outcome
    }
}

fn not_optional(value: &Value) -> Fault {
    Fault::new(format_args!("a {} is not optional; read the field with .?", value.type_name()))
}
