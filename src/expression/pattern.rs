//! Regular expressions whose cost is known before they are compiled or run.

use std::convert::Infallible;

use regex_automata::Input;
use regex_automata::dfa::{Automaton, dense};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_syntax::ast::{self, Ast};
use regex_syntax::hir::{Hir, HirKind};

use super::budget::{Budget, Fault, Outcome};
use super::value::Held;

const MAX_TABLE_BYTES: usize = 2 << 20;
const MAX_OPERATOR_PATTERN_BYTES: usize = 10 << 20;
const MAX_OBJECT_PATTERN_BYTES: usize = 1 << 20;
/// For each byte of a pattern: three can name a class of hundreds of ranges.
const PARSING_STEPS: usize = 200;
const PARSING_BYTES: usize = 4096;
/// To ignore case in a class, the parser may visit every character of Unicode.
const CASE_FOLDING_STEPS: usize = 400_000;

pub enum Pattern {
    /// One lookup for each byte.
    Table(Box<dense::DFA<Vec<u32>>>),
    /// For each byte, work for each position of the pattern.
    Search { machine: PikeVM, positions: usize },
}

impl Pattern {
    /// One that is written in an expression. `None` if it is not valid, which is reported where it is used.
    pub fn of_operator(source: &str) -> Option<Self> {
        let limits = dense::Config::new().dfa_size_limit(Some(MAX_TABLE_BYTES));
        let table = dense::Builder::new()
            .configure(limits.determinize_size_limit(Some(MAX_TABLE_BYTES)))
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_TABLE_BYTES)))
            .build(source);
        match table {
            Ok(table) => Some(Self::Table(Box::new(table))),
            Err(_) => Self::search(source, MAX_OPERATOR_PATTERN_BYTES).ok(),
        }
    }

    /// One that an expression has worked out.
    pub fn of_object<'a>(source: &str, budget: &'a Budget) -> Outcome<Held<'a, Self>> {
        let _parsing = budget.hold(source.len() * PARSING_BYTES + 4 * MAX_OBJECT_PATTERN_BYTES)?;
        budget.spend((source.len() + 1) * PARSING_STEPS)?;
        budget.spend(folded_classes(source) * CASE_FOLDING_STEPS)?;
        let pattern = Self::search(source, MAX_OBJECT_PATTERN_BYTES);
        let bytes = match &pattern {
            Ok(Self::Search { machine, .. }) => machine.get_nfa().memory_usage(),
            _ => MAX_OBJECT_PATTERN_BYTES,
        };
        budget.spend(bytes)?;
        let pattern = pattern?;
        Held::new(budget, 4 * bytes, || pattern)
    }

    pub fn is_match(&self, text: &str, budget: &Budget) -> Outcome<bool> {
        match self {
            Self::Table(table) => {
                budget.spend(4 + text.len() / 8)?;
                Ok(table.try_search_fwd(&Input::new(text).earliest(true)).map_err(Fault::new)?.is_some())
            }
            Self::Search { machine, positions } => {
                budget.spend(20 + machine.get_nfa().states().len() / 4 + positions.saturating_mul(text.len() + 1))?;
                Ok(machine.is_match(&mut machine.create_cache(), text))
            }
        }
    }

    fn search(source: &str, most_bytes: usize) -> Outcome<Self> {
        let invalid = |why: &dyn std::fmt::Display| Fault::new(format_args!("matches cannot use its pattern: {why}"));
        let syntax = regex_syntax::parse(source).map_err(|error| invalid(&error))?;
        let config = thompson::Config::new().nfa_size_limit(Some(most_bytes)).which_captures(WhichCaptures::None);
        let states = thompson::Compiler::new().configure(config).build_from_hir(&syntax);
        let machine = states.and_then(PikeVM::new_from_nfa).map_err(|error| invalid(&error))?;
        Ok(Self::Search { machine, positions: positions(&syntax) })
    }
}

/// How many states can be active at once.
fn positions(syntax: &Hir) -> usize {
    match syntax.kind() {
        HirKind::Empty | HirKind::Class(_) | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Capture(capture) => positions(&capture.sub),
        HirKind::Repetition(repetition) => {
            let copies = repetition.max.unwrap_or(repetition.min).max(1) as usize;
            (positions(&repetition.sub) + 1).saturating_mul(copies).min(u32::MAX as usize)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => parts.iter().map(positions).sum::<usize>() + 1,
    }
}

/// At least as many as the classes whose case the parser may have to fold.
fn folded_classes(source: &str) -> usize {
    struct IgnoresCase(bool);
    impl ast::Visitor for IgnoresCase {
        type Output = bool;
        type Err = Infallible;

        fn visit_pre(&mut self, part: &Ast) -> Result<(), Infallible> {
            let flags = match part {
                Ast::Flags(set) => Some(&set.flags),
                Ast::Group(group) => group.flags(),
                _ => None,
            };
            self.0 |= flags.is_some_and(|flags| flags.flag_state(ast::Flag::CaseInsensitive) == Some(true));
            Ok(())
        }

        fn finish(self) -> Result<bool, Infallible> {
            Ok(self.0)
        }
    }
    match ast::parse::Parser::new().parse(source).map(|tree| ast::visit(&tree, IgnoresCase(false))) {
        Ok(Ok(true)) => ["[", "\\p", "\\P", "&&", "--", "~~"].iter().map(|start| source.matches(start).count()).sum(),
        _ => 0,
    }
}
