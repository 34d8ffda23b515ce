//! Rewrites a pattern from RE2's syntax, which CEL uses, into the syntax of the `regex` crates.
//!
//! The two syntaxes look alike but differ in subtle ways. In RE2, `\d`, `\s`, `\w` and `\b` match only ASCII, a brace
//! or a dash that has no other meaning is a literal character, and a class has no set operations.

use regex_syntax::ast::ClassAsciiKind;

/// RE2 sets this limit on a repetition's count, and on the product of nested counts.
pub const MAX_REPEATS: u32 = 1000;

#[derive(Default)]
pub struct Translation {
    pub pattern: String,
    pub ignores_case: bool,
    /// This many of the pattern's classes may be large.
    pub classes: usize,
}

struct Translator<'a> {
    rest: &'a str,
    out: Translation,
}

type Translated<T = ()> = Result<T, &'static str>;

pub fn translate(source: &str) -> Translated<Translation> {
    let mut translator = Translator { rest: source, out: Translation::default() };
    let mut follows_repetition = false;
    while !translator.rest.is_empty() {
        let is_repetition = translator.repetition()?;
        if is_repetition && follows_repetition {
            return Err("a repetition follows another; put the first in parentheses");
        }
        if !is_repetition {
            translator.atom()?;
        }
        follows_repetition = is_repetition;
    }
    Ok(translator.out)
}

impl<'a> Translator<'a> {
    /// Translates a repetition if one comes next, and returns whether it did.
    fn repetition(&mut self) -> Translated<bool> {
        let length = match self.rest.as_bytes() {
            [b'*' | b'+' | b'?', ..] => 1,
            [b'{', ..] => counts_length(self.rest)?,
            _ => 0,
        };
        if length == 0 {
            return Ok(false);
        }
        let repetition = self.take(length);
        self.skip("?");
        // Greediness cannot change whether there is a match. Every repetition is made lazy, so that a later `?` is
        // never mistaken for the mark of laziness.
        self.write(&format!("{repetition}?"));
        Ok(true)
    }

    fn atom(&mut self) -> Translated {
        if self.skip("(") {
            return self.group();
        }
        if self.skip("[") {
            return self.class();
        }
        if self.skip(r"\Q") {
            let (text, rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
            self.rest = rest;
            text.chars().for_each(|char| self.literal(char));
            return Ok(());
        }
        for (re2, ours) in [(r"\A", r"\A"), (r"\z", r"\z"), (r"\b", r"(?-u:\b)"), (r"\B", r"(?-u:\B)")] {
            if self.skip(re2) {
                self.write(ours);
                return Ok(());
            }
        }
        if self.rest.starts_with([')', '|', '^', '$', '.']) {
            let operator = self.take(1);
            self.write(operator);
        } else if !self.escaped_class()? {
            let char = self.character()?;
            self.literal(char);
        }
        Ok(())
    }

    /// Translates the start of a group, whose opening parenthesis has been consumed.
    fn group(&mut self) -> Translated {
        const UNKNOWN: &str = "RE2 has no such group; after `(?` it takes a name, or the flags i, m, s and U";
        if self.skip("?P<") || self.skip("?<") {
            let name = self.take_while(|char| char.is_ascii_alphanumeric() || char == '_');
            if name.is_empty() || !self.skip(">") {
                return Err(UNKNOWN);
            }
        } else if self.skip("?") {
            let is_flag = |char| "imsU".contains(char);
            let on = self.take_while(is_flag);
            let off = self.skip("-").then(|| self.take_while(is_flag));
            if off == Some("") || !self.rest.starts_with([':', ')']) {
                return Err(UNKNOWN);
            }
            self.out.ignores_case |= on.contains('i');
            // The `regex` syntax allows no repeated flag and no empty list of flags. `U` only changes greediness, so it
            // is added to keep the list from being empty.
            let off: String = "ims".chars().filter(|flag| off.is_some_and(|off| off.contains(*flag))).collect();
            let on: String = "ims".chars().filter(|flag| on.contains(*flag) && !off.contains(*flag)).collect();
            let end = self.take(1);
            self.write(&format!("(?{on}-{off}U{end}"));
            return Ok(());
        }
        self.write("(?:");
        Ok(())
    }

    /// Translates a class, whose opening bracket has been consumed.
    fn class(&mut self) -> Translated {
        let opening = if self.skip("^") { "[^" } else { "[" };
        self.write(opening);
        self.out.classes += 1;
        // The first member can be a closing bracket.
        loop {
            if !self.named_class()? && !self.escaped_class()? {
                self.range()?;
            }
            if self.skip("]") {
                self.write("]");
                return Ok(());
            }
        }
    }

    /// Translates a range or a single character within a class.
    fn range(&mut self) -> Translated {
        let first = self.character()?;
        self.literal(first);
        if !self.rest.starts_with("-]") && self.skip("-") {
            let last = self.character()?;
            self.write("-");
            self.literal(last);
        }
        Ok(())
    }

    /// Translates a class such as `[:alpha:]` if one comes next, and returns whether it did.
    fn named_class(&mut self) -> Translated<bool> {
        let Some((name, _)) = self.rest.strip_prefix("[:").and_then(|rest| rest.split_once(":]")) else {
            return Ok(false);
        };
        if ClassAsciiKind::from_name(name.strip_prefix('^').unwrap_or(name)).is_none() {
            return Err("RE2 has no class of that name");
        }
        let class = self.take(name.len() + "[::]".len());
        self.write(class);
        Ok(true)
    }

    /// Translates a class such as `\d` or `\p{Greek}` if one comes next, and returns whether it did.
    fn escaped_class(&mut self) -> Translated<bool> {
        let [b'\\', letter, ..] = *self.rest.as_bytes() else { return Ok(false) };
        let members = match letter.to_ascii_lowercase() {
            b'd' => "0-9",
            b's' => r"\t\n\f\r ",
            b'w' => "0-9A-Za-z_",
            b'p' => return self.unicode_class().map(|()| true),
            _ => return Ok(false),
        };
        self.take(2);
        self.write(&format!("[{}{members}]", if letter.is_ascii_uppercase() { "^" } else { "" }));
        Ok(true)
    }

    fn unicode_class(&mut self) -> Translated {
        const UNKNOWN: &str = r"after `\p` RE2 takes a Unicode category or script, such as `\p{L}` or `\p{Greek}`";
        let mut is_negated = self.take(2) == r"\P";
        let name = if self.skip("{") {
            is_negated ^= self.skip("^");
            let name = self.take_while(|char| char.is_ascii_alphabetic() || "_- ".contains(char));
            if self.skip("}") { name } else { return Err(UNKNOWN) }
        } else {
            self.take(usize::from(self.rest.starts_with(|char: char| char.is_ascii_alphabetic())))
        };
        // RE2 knows only general categories and scripts, whereas the `regex` syntax knows more properties.
        let classes = ["gc", "sc"].map(|property| format!("{{{property}={name}}}"));
        let class = classes.iter().find(|class| regex_syntax::parse(&format!(r"\p{class}")).is_ok()).ok_or(UNKNOWN)?;
        self.write(&format!("{}{class}", if is_negated { r"\P" } else { r"\p" }));
        self.out.classes += 1;
        Ok(())
    }

    /// Consumes one literal or escaped character, and returns it.
    fn character(&mut self) -> Translated<char> {
        const UNKNOWN: &str = "RE2 has no such escape";
        if !self.skip("\\") {
            return self.next().ok_or("a class has no closing bracket");
        }
        let octal_digits = self.rest.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
        // A single digit other than 0 would be a backreference.
        if octal_digits > 1 || self.rest.starts_with('0') {
            return with_code(self.take(octal_digits), 8).ok_or(UNKNOWN);
        }
        if self.skip("x{") {
            let digits = self.take_while(|char| char.is_ascii_hexdigit());
            return with_code(digits, 16).filter(|_| self.skip("}")).ok_or(UNKNOWN);
        }
        match self.next().ok_or("it ends in a backslash")? {
            'x' if self.rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2 => {
                with_code(self.take(2), 16).ok_or(UNKNOWN)
            }
            'a' => Ok('\x07'),
            'f' => Ok('\x0c'),
            'n' => Ok('\n'),
            'r' => Ok('\r'),
            't' => Ok('\t'),
            'v' => Ok('\x0b'),
            char if char.is_ascii() && !char.is_ascii_alphanumeric() => Ok(char),
            _ => Err(UNKNOWN),
        }
    }

    fn literal(&mut self, char: char) {
        // A colon after a bracket would start a named class.
        if regex_syntax::is_meta_character(char) || char == ':' {
            self.out.pattern.push('\\');
        }
        self.out.pattern.push(char);
    }

    fn write(&mut self, text: &str) {
        self.out.pattern.push_str(text);
    }

    fn next(&mut self) -> Option<char> {
        let char = self.rest.chars().next()?;
        self.take(char.len_utf8());
        Some(char)
    }

    /// Consumes `text` if it comes next, and returns whether it did.
    fn skip(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, is_taken: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(|char| !is_taken(char)).unwrap_or(self.rest.len()))
    }
}

/// Returns the length of the `{2}`, `{2,}` or `{2,5}` that `text` starts with, or 0 if the brace is a literal
/// character.
fn counts_length(text: &str) -> Translated<usize> {
    let inside = &text[1..];
    let (counts, rest) = inside.split_at(inside.find(|char: char| !char.is_ascii_digit() && char != ',').unwrap_or(0));
    let numbers = match counts.split_once(',') {
        None => [counts, counts],
        Some((least, "")) => [least, least],
        Some((least, most)) => [least, most],
    };
    let is_number =
        |number: &str| number == "0" || !(number.is_empty() || number.starts_with('0') || number.contains(','));
    if !rest.starts_with('}') || !numbers.into_iter().all(is_number) {
        return Ok(0);
    }
    if !numbers.iter().all(|number| number.parse::<u32>().is_ok_and(|count| count <= MAX_REPEATS)) {
        return Err("RE2 repeats at most 1000 times");
    }
    Ok(counts.len() + "{}".len())
}

fn with_code(digits: &str, radix: u32) -> Option<char> {
    char::from_u32(u32::from_str_radix(digits, radix).ok()?)
}
