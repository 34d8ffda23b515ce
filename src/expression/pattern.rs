//! Compiles and runs regular expressions, with a cost that is known in advance.

use regex_automata::Input;
use regex_automata::dfa::{Automaton, dense};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_syntax::ast::{self, Ast, RepetitionKind, RepetitionRange};
use regex_syntax::hir::translate::Translator;
use regex_syntax::hir::{Hir, HirKind};

use super::budget::{Budget, Fault, Outcome};
use super::re2::{self, MAX_REPEATS};
use super::value::Held;

const MAX_TABLE_BYTES: usize = 2 << 20;
const MAX_LITERAL_PATTERN_BYTES: usize = 10 << 20;
const MAX_COMPUTED_PATTERN_BYTES: usize = 1 << 20;
/// Each byte of a pattern costs this much to parse, because three bytes can name a class with hundreds of ranges.
const PARSING_STEPS: usize = 200;
const PARSING_BYTES: usize = 4096;
/// To ignore case in a class, the parser may visit every character of Unicode.
const CASE_FOLDING_STEPS: usize = 400_000;

pub enum Pattern {
    /// A DFA makes one table lookup for each byte of text.
    Table(Box<dense::DFA<Vec<u32>>>),
    /// For each byte of text, an NFA does work for each position of the pattern.
    Search { machine: PikeVM, positions: usize },
}

impl Pattern {
    /// Compiles a pattern that is a literal in the expression.
    pub fn from_literal(source: &str) -> Outcome<Self> {
        let pattern = re2::translate(source).map_err(invalid)?.pattern;
        let search = Self::search(&pattern, MAX_LITERAL_PATTERN_BYTES)?;
        let limits = dense::Config::new().dfa_size_limit(Some(MAX_TABLE_BYTES));
        let table = dense::Builder::new()
            .configure(limits.determinize_size_limit(Some(MAX_TABLE_BYTES)))
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_TABLE_BYTES)))
            .build(&pattern);
        Ok(table.map_or(search, |table| Self::Table(Box::new(table))))
    }

    /// Compiles a pattern that the expression has computed at run time, and charges the budget for it.
    pub fn from_computed<'a>(source: &str, budget: &'a Budget) -> Outcome<Held<'a, Self>> {
        let _parsing = budget.reserve(source.len() * PARSING_BYTES + 4 * MAX_COMPUTED_PATTERN_BYTES)?;
        budget.spend((source.len() + 1) * PARSING_STEPS)?;
        let translation = re2::translate(source).map_err(invalid)?;
        if translation.ignores_case {
            budget.spend(translation.classes * CASE_FOLDING_STEPS)?;
        }
        let pattern = Self::search(&translation.pattern, MAX_COMPUTED_PATTERN_BYTES);
        let bytes = match &pattern {
            Ok(Self::Search { machine, .. }) => machine.get_nfa().memory_usage(),
            _ => MAX_COMPUTED_PATTERN_BYTES,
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

    /// `pattern` has been translated from what the user wrote, so an error does not quote it.
    fn search(pattern: &str, most_bytes: usize) -> Outcome<Self> {
        let tree = ast::parse::Parser::new().parse(pattern).map_err(|error| invalid(error.kind()))?;
        if most_repeats(&tree) > MAX_REPEATS {
            return Err(invalid("RE2 repeats at most 1000 times, with nested counts multiplied"));
        }
        let syntax = Translator::new().translate(pattern, &tree).map_err(|error| invalid(error.kind()))?;
        let config = thompson::Config::new().nfa_size_limit(Some(most_bytes)).which_captures(WhichCaptures::None);
        let states = thompson::Compiler::new().configure(config).build_from_hir(&syntax);
        let too_large = |_| invalid(format_args!("it needs more than {} MiB; lower its counts", most_bytes >> 20));
        let machine = states.and_then(PikeVM::new_from_nfa).map_err(too_large)?;
        Ok(Self::Search { machine, positions: positions(&syntax) })
    }
}

/// Returns how many states can be active at once.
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

/// Returns the greatest product of nested repetition counts.
fn most_repeats(tree: &Ast) -> u32 {
    match tree {
        Ast::Repetition(repetition) => match repetition.op.kind {
            RepetitionKind::Range(RepetitionRange::Exactly(count) | RepetitionRange::Bounded(_, count)) => {
                most_repeats(&repetition.ast).saturating_mul(count)
            }
            RepetitionKind::Range(RepetitionRange::AtLeast(count)) => {
                most_repeats(&repetition.ast).saturating_mul(count.max(1))
            }
            _ => most_repeats(&repetition.ast),
        },
        Ast::Group(group) => most_repeats(&group.ast),
        Ast::Concat(parts) => parts.asts.iter().map(most_repeats).max().unwrap_or(1),
        Ast::Alternation(parts) => parts.asts.iter().map(most_repeats).max().unwrap_or(1),
        _ => 1,
    }
}

fn invalid(why: impl std::fmt::Display) -> Fault {
    Fault::new(format_args!("matches cannot use its pattern: {why}"))
}
