//! Defines the tree of a compiled expression, which is ready to evaluate.

use cel::common::ast::LiteralValue;

use super::library::Function;
use super::operators::Operator;
use super::pattern::Pattern;

pub enum Node {
    /// The value is written out in the expression, such as `1` or `'a'`.
    Literal(LiteralValue),
    /// The node is the name of a type, such as `int`.
    Type(&'static str),
    /// The number is the variable's index among the variables in scope, outermost first.
    Variable(usize),
    /// The body is evaluated with the value as one more variable.
    Bind { value: Box<Node>, body: Box<Node> },
    /// The node is written as `[a, b]`.
    List(Vec<Element>),
    /// The node is written as `{a: b}`. Each entry is a key and its value.
    Map(Vec<(Node, Element)>),
    /// The first node gives a list or a map, and the second gives the index or the field's name.
    Access(Access, Box<Node>, Box<Node>),
    /// The node is written as `test ? then : otherwise`.
    If { test: Box<Node>, then: Box<Node>, otherwise: Box<Node> },
    /// The node is `&&` if `deciding` is false, and `||` if it is true. A side with the value `deciding` decides the
    /// result.
    Logic { deciding: bool, sides: Box<[Node; 2]> },
    /// The node is `orValue` if `unwraps` is true, and `or` otherwise.
    Fallback { optional: Box<Node>, fallback: Box<Node>, unwraps: bool },
    /// The loop's body is evaluated with each item as one more variable.
    Loop(Box<Node>, Box<Loop>),
    /// The node is a call of `matches`. The pattern is already compiled if it is a literal.
    Matches { text: Box<Node>, pattern: Box<Node>, compiled: Option<Box<Pattern>> },
    /// The operator is tried first, and the library's function handles any arguments that the operator declines.
    Call(Option<Operator>, Function, Vec<Node>),
}

pub struct Element {
    pub node: Node,
    /// An optional element is written with `?`, and is left out if it has no value.
    pub is_optional: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// The access is written as `a.b` or `a[b]`.
    Required,
    /// The access is written as `a.?b` or `a[?b]`.
    Optional,
    /// The access is written as `has(a.b)`.
    Test,
}

pub enum Loop {
    /// The loop is `map` or `filter`.
    Collect { test: Option<Node>, item: Node },
    /// The loop is `all` if `deciding` is false, and `exists` if it is true. An item whose test returns `deciding`
    /// decides the result.
    Quantify { deciding: bool, test: Node },
    /// The loop is `exists_one`, and the node is its test.
    ExistsOne(Node),
}
