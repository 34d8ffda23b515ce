//! Parses an expression, and turns the parser's tree into the tree of `tree.rs`.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};

use super::budget::{Budget, Outcome};
use super::evaluate::Evaluator;
use super::functions::{self, Style};
use super::library::{self, Function};
use super::operators::Operator;
use super::pattern::Pattern;
use super::tree::{Access, Element, Loop, Node};
use super::value::{TYPE_NAMES, Value};
use crate::spelling::suggestion;

/// The parser gives this name to the item of a loop that only binds a variable.
const NO_ITEM: &str = "#unused";

pub struct Program(Node);

impl Program {
    pub fn compile(source: &str, variables: &[&str]) -> Result<Self, String> {
        let parser = library::ENV.parser().enable_ident_escape_syntax(true);
        let parsed = parser.parse(source).map_err(|errors| match errors.errors.first() {
            Some(error) => format!("line {}, column {}: {}; fix the CEL", error.pos.0, error.pos.1, error.msg),
            None => "it is not CEL".to_owned(),
        })?;
        let mut compiler =
            Compiler { scope: variables.iter().map(|name| (*name).to_owned()).collect(), globals: variables.len() };
        compiler.node(&parsed).map(Self)
    }

    /// `variables` holds the values of the variables that the program was compiled with, in the same order.
    pub fn run<'a>(&'a self, variables: &[Value<'a>], budget: &'a Budget) -> Outcome<Value<'a>> {
        let outcome = Evaluator::new(variables, budget).evaluate(&self.0);
        budget.check().and(outcome)
    }
}

struct Compiler {
    scope: Vec<String>,
    /// The caller has declared this many variables, which come first in `scope`.
    globals: usize,
}

type Compiled<T> = Result<T, String>;

impl Compiler {
    fn node(&mut self, expr: &IdedExpr) -> Compiled<Node> {
        if let Some(name) = self.undeclared_name(expr) {
            let type_name = TYPE_NAMES.into_iter().find(|known| *known == name);
            return type_name.map(Node::Type).ok_or_else(|| self.unknown_variable(&name));
        }
        Ok(match &expr.expr {
            Expr::Literal(literal) => Node::Literal(literal.clone()),
            Expr::Ident(name) => Node::Variable(self.variable(name).ok_or_else(|| self.unknown_variable(name))?),
            Expr::Select(select) => Node::Access(
                if select.test { Access::Test } else { Access::Required },
                self.boxed(&select.operand)?,
                Box::new(Node::Literal(LiteralValue::String(select.field.clone().into()))),
            ),
            Expr::List(list) => {
                let mut elements = Vec::new();
                for (index, element) in list.elements.iter().enumerate() {
                    elements.push(self.element(element, list.optional_indices.contains(&index))?);
                }
                Node::List(elements)
            }
            Expr::Map(map) => {
                let mut entries = Vec::new();
                for entry in &map.entries {
                    let EntryExpr::MapEntry(entry) = &entry.expr else { return Err(unsupported()) };
                    entries.push((self.node(&entry.key)?, self.element(&entry.value, entry.optional)?));
                }
                Node::Map(entries)
            }
            Expr::Call(call) => self.call(call)?,
            Expr::Comprehension(comprehension) => self.comprehension(comprehension)?,
            Expr::Struct(message) => {
                let name = &message.type_name;
                return Err(format!("there is no message type `{name}`; write a map, with no name before it"));
            }
            Expr::Unspecified => return Err(unsupported()),
        })
    }

    fn call(&mut self, call: &CallExpr) -> Compiled<Node> {
        // The part before the dot is either a value or the start of a function's name, such as `math.abs`.
        let namespace = call.target.as_deref().and_then(|target| match &target.expr {
            // A function's full name takes precedence over a variable that is named like its first part.
            Expr::Ident(name) if functions::names().any(|known| known == format!("{name}.{}", call.func_name)) => {
                Some(name.clone())
            }
            _ => self.undeclared_name(target),
        });
        let (name, receiver) = match namespace.filter(|namespace| is_namespace(namespace, call)) {
            Some(namespace) => (format!("{namespace}.{}", call.func_name), None),
            None => (call.func_name.trim_start_matches('.').to_owned(), call.target.as_deref()),
        };
        // Operators, and the calls that macros expand to, have names that nobody can write, so they need no check.
        if name.chars().all(|char| char.is_ascii_alphanumeric() || "._".contains(char)) {
            let style = if receiver.is_some() { Style::Method } else { Style::Global };
            functions::check_call(&name, style, call.args.len())?;
        }
        let arguments: Vec<_> = receiver.into_iter().chain(&call.args).collect();
        Ok(match (name.as_str(), &arguments[..]) {
            ("cel.bind", [IdedExpr { expr: Expr::Ident(name), .. }, value, body]) => self.bind(name, value, body)?,
            ("cel.bind", _) => return Err("write cel.bind(name, value, expression), with a plain name".to_owned()),
            (operators::CONDITIONAL, [test, then, otherwise]) => {
                Node::If { test: self.boxed(test)?, then: self.boxed(then)?, otherwise: self.boxed(otherwise)? }
            }
            (operators::LOGICAL_AND | operators::LOGICAL_OR, [left, right]) => Node::Logic {
                deciding: name == operators::LOGICAL_OR,
                sides: Box::new([self.node(left)?, self.node(right)?]),
            },
            (operators::INDEX, [of, index]) => Node::Access(Access::Required, self.boxed(of)?, self.boxed(index)?),
            (operators::OPT_INDEX | operators::OPT_SELECT, [of, index]) => {
                Node::Access(Access::Optional, self.boxed(of)?, self.boxed(index)?)
            }
            ("or" | "orValue", [optional, fallback]) => {
                let unwraps = name == "orValue";
                Node::Fallback { optional: self.boxed(optional)?, fallback: self.boxed(fallback)?, unwraps }
            }
            ("matches", [text, pattern]) => {
                let compiled = match &pattern.expr {
                    Expr::Literal(LiteralValue::String(source)) => {
                        Some(Box::new(Pattern::from_literal(source.inner()).map_err(|fault| fault.0)?))
                    }
                    _ => None,
                };
                Node::Matches { text: self.boxed(text)?, pattern: self.boxed(pattern)?, compiled }
            }
            _ => Node::Call(
                Operator::named(&name),
                Function::call(&name, receiver.is_some(), arguments.len()),
                arguments.iter().map(|argument| self.node(argument)).collect::<Compiled<_>>()?,
            ),
        })
    }

    /// The parser expands each macro to a fold. The fold's step shows which macro it was.
    fn comprehension(&mut self, fold: &ComprehensionExpr) -> Compiled<Node> {
        if fold.iter_var == NO_ITEM {
            return self.bind(&fold.accu_var, &fold.accu_init, &fold.result);
        }
        if fold.iter_var == "__result__" {
            return Err("CEL keeps the name `__result__` for itself; call the variable something else".to_owned());
        }
        let range = self.boxed(&fold.iter_range)?;
        self.scope.push(fold.iter_var.clone());
        let (test, step) = match as_call(&fold.loop_step) {
            Some((operators::CONDITIONAL, [test, step, _])) => (Some(self.node(test)?), step),
            _ => (None, &fold.loop_step),
        };
        let body = match (as_call(step), test) {
            (Some((operator @ (operators::LOGICAL_AND | operators::LOGICAL_OR), [_, test])), None) => {
                Loop::Quantify { deciding: operator == operators::LOGICAL_OR, test: self.node(test)? }
            }
            (Some((operators::ADD, [_, added])), test) => match (&added.expr, test) {
                (Expr::List(list), test) if list.elements.len() == 1 => {
                    Loop::Collect { test, item: self.node(&list.elements[0])? }
                }
                (Expr::Literal(_), Some(test)) => Loop::ExistsOne(test),
                _ => return Err(unsupported()),
            },
            _ => return Err(unsupported()),
        };
        self.scope.pop();
        Ok(Node::Loop(range, Box::new(body)))
    }

    fn bind(&mut self, name: &str, value: &IdedExpr, body: &IdedExpr) -> Compiled<Node> {
        let value = self.boxed(value)?;
        self.scope.push(name.to_owned());
        let body = self.boxed(body)?;
        self.scope.pop();
        Ok(Node::Bind { value, body })
    }

    fn boxed(&mut self, expr: &IdedExpr) -> Compiled<Box<Node>> {
        self.node(expr).map(Box::new)
    }

    fn element(&mut self, expr: &IdedExpr, is_optional: bool) -> Compiled<Element> {
        Ok(Element { node: self.node(expr)?, is_optional })
    }

    /// Returns a variable's index in the scope. A leading dot selects one of the caller's variables, even where a
    /// macro's variable hides it.
    fn variable(&self, name: &str) -> Option<usize> {
        match name.strip_prefix('.') {
            Some(name) => self.scope[..self.globals].iter().position(|known| known == name),
            None => self.scope.iter().rposition(|known| known == name),
        }
    }

    /// Returns a whole dotted name, such as `google.protobuf.Timestamp`, if its first part is not a variable.
    fn undeclared_name(&self, expr: &IdedExpr) -> Option<String> {
        match &expr.expr {
            Expr::Ident(name) if self.variable(name).is_none() => Some(name.trim_start_matches('.').to_owned()),
            Expr::Select(select) => Some(format!("{}.{}", self.undeclared_name(&select.operand)?, select.field)),
            _ => None,
        }
    }

    fn unknown_variable(&self, dotted_name: &str) -> String {
        let name = dotted_name.split('.').next().unwrap_or_default();
        // The variables that macros make for themselves start with `@`.
        let known: Vec<_> = self.scope.iter().map(String::as_str).filter(|known| !known.starts_with('@')).collect();
        format!("there is no variable `{name}`; {}", suggestion(name, &known))
    }
}

/// Returns whether `name.function(…)` is more likely a function's full name than a method call on a misspelt variable.
fn is_namespace(name: &str, call: &CallExpr) -> bool {
    let starts_a_function =
        functions::names().any(|known| known.split_once('.').is_some_and(|(start, _)| start == name));
    let is_method = functions::check_call(&call.func_name, Style::Method, call.args.len()).is_ok();
    starts_a_function || !(name.contains('.') || is_method || TYPE_NAMES.contains(&name))
}

fn as_call(expr: &IdedExpr) -> Option<(&str, &[IdedExpr])> {
    if let Expr::Call(call) = &expr.expr { Some((&call.func_name, &call.args)) } else { None }
}

fn unsupported() -> String {
    "it has a construct that ksr cannot evaluate; write it another way".to_owned()
}
