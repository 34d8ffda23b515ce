//! An expression that is ready to evaluate.

use cel::common::ast::LiteralValue;

use super::library::Function;
use super::operators::Operator;
use super::pattern::Pattern;

pub enum Node {
    Literal(LiteralValue),
    /// The name of a type, such as `int`.
    Type(&'static str),
    /// Its place among the variables in scope, outermost first.
    Variable(usize),
    /// The body has the value as one more variable.
    Bind {
        value: Box<Node>,
        body: Box<Node>,
    },
    List(Vec<Element>),
    Map(Vec<(Node, Element)>),
    Access(Access, Box<Node>, Box<Node>),
    If {
        test: Box<Node>,
        then: Box<Node>,
        otherwise: Box<Node>,
    },
    /// `&&`, which false decides, or `||`, which true decides.
    Logic {
        deciding: bool,
        sides: Box<[Node; 2]>,
    },
    /// `or` and `orValue`.
    Fallback {
        optional: Box<Node>,
        fallback: Box<Node>,
        unwraps: bool,
    },
    /// The nodes of the loop have each item as one more variable.
    Loop(Box<Node>, Box<Loop>),
    /// With the pattern compiled, if it is written in the expression.
    Matches {
        text: Box<Node>,
        pattern: Box<Node>,
        compiled: Option<Box<Pattern>>,
    },
    /// The operator is tried first, and the library has whatever it declines.
    Call(Option<Operator>, Function, Vec<Node>),
}

pub struct Element {
    pub node: Node,
    /// Written with `?`, so an optional without a value is left out.
    pub is_optional: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// `a.b` and `a[b]`
    Required,
    /// `a.?b` and `a[?b]`
    Optional,
    /// `has(a.b)`
    Test,
}

pub enum Loop {
    /// `map` and `filter`.
    Collect {
        test: Option<Node>,
        item: Node,
    },
    /// `all`, which false decides, or `exists`, which true decides.
    Quantify {
        deciding: bool,
        test: Node,
    },
    ExistsOne(Node),
}
