//! Generates seeded random expressions and patterns. The expressions are mostly well typed, so that most of them have a
//! value.

use fastrand::Rng;
use serde_json::{Value, json};

/// A sort is a type of expression. In a form, `$` and a letter stand for an expression of the sort with that letter,
/// and `$A` stands for an expression of any sort.
struct Sort {
    letter: char,
    /// The alternatives in `leaves` and `forms` are separated by ` ; `.
    leaves: &'static str,
    forms: &'static str,
}

const SORTS: [Sort; 12] = [
    Sort {
        letter: 'B',
        leaves: "true ; false ; has(object.n) ; has(object.z) ; has(object.none) ; has(object.none.x) ; object.z",
        forms: "!$B ; $B && $B ; $B || $B ; $B && $B || $B ; $A == $A ; $A != $A ; $N == $N ; $N < $N ; $N >= $N ; \
                $N <= $N ; $N > $N ; $S < $S ; $S == $S ; $Y <= $Y ; $B > $B ; $T < $T ; $T == $T ; $D >= $D ; $D == $D ; \
                $L == $L ; $M == $M ; $O == $O ; $N in $L ; $A in $L ; $S in $M ; $N in $M ; $A in $M ; has($M.k) ; \
                has($A.k) ; has($O.k) ; has($M.?k.x) ; $O.hasValue() ; $S.contains($S) ; $S.startsWith($S) ; \
                $S.endsWith($S) ; $S.matches($S) ; matches($S, '^a') ; $L.all(x, x > $I) ; $L.exists(x, x == $A) ; \
                $L.exists_one(x, x < $I) ; $L.existsOne(x, $B) ; $M.all(x, x != $S) ; $M.exists(x, $B) ; \
                $L.all(x, $L.exists(y, x == y)) ; $L.exists(x, 1 / x == 1) ; bool($S) ; bool($B) ; \
                math.isNaN($F) ; math.isInf($F) ; math.isFinite($F) ; type($A) == type($A) ; type($A) == int ; \
                type($A) in [null_type, optional_type, google.protobuf.Duration, map, type]",
    },
    Sort {
        letter: 'I',
        leaves: "0 ; 1 ; 1 ; 2 ; 2 ; 3 ; -1 ; 7 ; 64 ; 0x10 ; object.n ; object.m.k.x ; object.big ; \
                 9223372036854775807 ; -9223372036854775808 ; object.m.`a-b`",
        forms: "$I + $I ; $I - $I ; $I * $I ; $I / $I ; $I % $I ; -$I ; size($S) ; $S.size() ; size($L) ; $M.size() ; \
                size($Y) ; int($N) ; int($S) ; int($T) ; int($D) ; $S.indexOf($S) ; $S.indexOf($S, $I) ; \
                $S.lastIndexOf($S) ; $S.lastIndexOf($S, $I) ; math.abs($I) ; math.sign($I) ; math.bitAnd($I, $I) ; \
                math.bitOr($I, $I) ; math.bitXor($I, $I) ; math.bitNot($I) ; math.bitShiftLeft($I, $I) ; \
                math.bitShiftRight($I, $I) ; $T.getFullYear() ; $T.getMonth() ; $T.getDayOfYear() ; $T.getDayOfMonth() ; \
                $T.getDate() ; $T.getDayOfWeek() ; $T.getHours() ; $T.getMinutes() ; $T.getSeconds() ; \
                $T.getMilliseconds() ; $T.getHours($Z) ; $T.getMinutes($Z) ; $T.getDayOfYear($Z) ; $T.getDate($Z) ; \
                $T.getFullYear($Z) ; $D.getHours() ; $D.getMinutes() ; $D.getSeconds() ; $D.getMilliseconds()",
    },
    Sort {
        letter: 'N',
        leaves: "0u ; 1u ; 3u ; 18446744073709551615u ; 9223372036854775808u ; 1 ; 1.0 ; 9007199254740993",
        forms: "$I ; $I ; $F ; $F ; uint($N) ; uint($S) ; uint($I) + 1u ; uint($I) - 2u ; uint($N) * 3u ; 7u / uint($I) ; \
                7u % uint($I) ; -$N ; $N + $N ; math.greatest($N, $N) ; math.least($N, $N, $N) ; math.greatest($L) ; \
                math.least($N) ; math.abs($N) ; math.sign($N) ; math.bitShiftLeft($N, $I) ; math.bitNot($N)",
    },
    Sort {
        letter: 'F',
        leaves: "0.0 ; -0.0 ; 1.0 ; 2.5 ; -0.5 ; 0.1 ; 1e6 ; 123456.0 ; 1234567.8 ; 1e21 ; 1e-4 ; 1.5e-5 ; 1e308 ; 5e-324 ; \
                 9223372036854775808.0 ; -9223372036854775808.0 ; 9007199254740992.0 ; object.d ; 1.0 / 0.0 ; 0.0 / 0.0",
        forms: "$F + $F ; $F - $F ; $F * $F ; $F / $F ; $F % $F ; -$F ; double($N) ; double($S) ; math.ceil($F) ; \
                math.floor($F) ; math.round($F) ; math.trunc($F) ; math.sqrt($N) ; math.abs($F) ; math.sign($F)",
    },
    Sort {
        letter: 'S',
        leaves: r#"'' ; 'a' ; 'a' ; 'k' ; ',' ; 'aXa' ; 'é' ; object.s ; object.s ; ' \t b\u00a0\n' ; '\U0001F600x' ; r'\d' ; """a"b""" ; '\x41\101\?' ; '\u0085\ufeff' ; '12' ; '-3' ; '+4' ; '1.5' ; '.5e1' ; '1e999' ; ' 1' ; '1_0' ; '-Inf' ; 'nan' ; '-nan' ; 'T' ; 'true' ; 'YQ==' ; 'YQ' ; 'YQ=' ; 'YWI=\n' ; 'YR==' ; '%s'"#,
        forms: "$S + $S ; string($A) ; string($N) ; string($F) ; string($T) ; string($D) ; string($Y) ; $S.charAt($I) ; \
                $S.lowerAscii() ; $S.upperAscii() ; $S.trim() ; $S.reverse() ; $S.replace($S, $S) ; \
                $S.replace($S, $S, $I) ; $S.substring($I) ; $S.substring($I, $I) ; $S.split($S).join($S) ; $L.join() ; \
                strings.quote($S) ; base64.encode($Y) ; '%s'.format([$A]) ; '%s, %%%s'.format([$L, $M]) ; \
                '%d'.format([$N]) ; '%f %.0f'.format([$N, $F]) ; '%e %.2e'.format([$F, $N]) ; '%x %X'.format([$A, $S]) ; \
                '%b %o'.format([$N, $I]) ; $S.format($L)",
    },
    Sort {
        letter: 'Y',
        leaves: r#"b'' ; b'a' ; b'é' ; b'\xff\000' ; b"\n\\" ; b'\303\251' ; b'''a'b''' ; br'\n'"#,
        forms: "$Y + $Y ; bytes($S) ; bytes($Y) ; base64.decode($S) ; base64.decode(base64.encode($Y))",
    },
    Sort {
        letter: 'T',
        leaves: "timestamp('2026-01-01T01:00:00+02:00') ; timestamp('2024-02-29T23:59:59.120Z') ; timestamp(0) ; \
                 timestamp('2026-07-01T12:30:00.000000001-09:30') ; timestamp('0001-01-01T00:00:00Z') ; \
                 timestamp('9999-12-31T23:59:59.9999999999Z') ; timestamp('1969-12-31T23:59:59.5-00:00') ; \
                 timestamp(object.time) ; timestamp(object.time) ; timestamp(1800000000)",
        forms: "$T + $D ; $D + $T ; $T - $D ; timestamp($I) ; timestamp($T) ; timestamp(string($T)) ; timestamp($S) ; \
                timestamp(object.times[?$I].orValue('2026-01-01 00:00:00Z'))",
    },
    Sort {
        letter: 'D',
        leaves: "duration('90s') ; duration('4.1h') ; duration('-1h30m') ; duration('0') ; duration('.5ms') ; \
                 duration('1.s+1s') ; duration('+1µs1us1ns') ; duration('2562047h47m16.854775807s') ; \
                 duration('-9223372036854775808ns') ; duration('99999h59m59.999999999s') ; duration('0.3333333333333333333h')",
        forms: "$D + $D ; $D - $D ; $T - $T ; -$D ; duration($D) ; duration(string($D)) ; duration(string($F) + 'h') ; \
                duration($S) ; duration(object.durations[?$I].orValue('1h 30m'))",
    },
    Sort {
        letter: 'L',
        leaves: "[] ; [0, 1] ; object.l ; object.l ; object.t ; [1, 1.0, 1u] ; [[1, [2]], 3] ; [object.m] ; [null]",
        forms: "[$A] ; [$I, $I] ; [$A, $A] ; [?$O, $A] ; $L + $L ; $L.map(x, [x, $A]) ; $L.map(x, x > $I, x * 2) ; \
                $L.filter(x, x != $A) ; $L.filter(x, $B) ; $M.map(x, x).sort() ; $M.filter(x, x != $S).sort() ; $L.sort() ; \
                [$S, $S, $S].sort() ; [$T, $T].sort() ; [$D, $D].sort() ; [$B, $B].sort() ; [$F, $F].sort() ; \
                $L.sortBy(x, -x) ; $L.sortBy(x, $A) ; $L.distinct() ; $L.reverse() ; $L.slice($I, $I) ; $L.flatten() ; \
                $L.flatten($I) ; lists.range($I % 9) ; $S.split($S) ; $S.split($S, $I) ; optional.unwrap([$O, $O]) ; \
                [$O, $O].unwrapOpt() ; optional.unwrap($L) ; $L.map(object, .object.n)",
    },
    Sort {
        letter: 'M',
        leaves: "{} ; object.m ; object.m ; {'k': null} ; {'k': [1], 'a': 2} ; {1: 'a', 2u: 'b', true: 'c'}",
        forms: "{'k': $A} ; {$S: $A, 'other': $A} ; {?'k': $O} ; {?'k': $O, 'a': $A} ; {$I: $A} ; {'k': $M}",
    },
    Sort {
        letter: 'O',
        leaves: "optional.none() ; object.?n ; object.?z ; object.?none ; object.?m ; object.?m.k ; object.?l ; object.?s",
        forms: "optional.of($A) ; optional.ofNonZeroValue($A) ; $M.?k ; $A.?k ; $M[?$S] ; $M[?$N] ; $L[?$N] ; $A[?$A] ; $O.k ; \
                $O.?k.x ; $O[$I] ; $O[?$S] ; $O.or($O) ; $O.optMap(x, [x]) ; $O.optFlatMap(x, $O) ; $L.first() ; $L.last()",
    },
    Sort {
        letter: 'Z',
        leaves: "'UTC' ; '' ; 'America/New_York' ; 'Asia/Kathmandu' ; 'Australia/Sydney' ; '+05:30' ; '-00:30' ; '2:00' ; \
                 '24:00' ; 'Mars' ; 'utc'",
        forms: "$Z",
    },
];

/// These forms can have a value of any sort.
const FORMS_OF_ANY_SORT: &str = "$B ? $A : $A ; $L[$N] ; $M[$S] ; $M[$N] ; $M.k ; $A[$A] ; $O.value() ; $O.orValue($A) ; \
                                 $O.orValue($A) ; cel.bind(x, $A, [x, x]) ; cel.bind(x, $A, $A) ; dyn($A) ; type($A) ; null";

pub fn object() -> Value {
    json!({
        "s": "a,b é", "n": 3, "d": 1.5, "none": null, "big": 9007199254740993_i64, "l": [3, 1, 2, 1], "t": ["b", "a"],
        "m": {"k": {"x": 1}, "a-b": 2}, "time": "2026-03-08T07:00:00Z",
        "times": ["2026-01-01t00:00:00z", "2016-12-31T23:59:60Z", "2026-02-30T00:00:00Z", "0000-12-31T23:00:00-02:00"],
        "durations": ["6mo", "1", "1e3s", "2562048h"],
    })
}

pub fn expression(random: &mut Rng) -> String {
    let depth = random.u32(1..=3);
    of_sort(random, 'A', depth)
}

fn pick(random: &mut Rng, choices: &'static str) -> &'static str {
    random.choice(Vec::from_iter(choices.split(" ; "))).unwrap()
}

fn of_sort(random: &mut Rng, letter: char, depth: u32) -> String {
    let is_any = letter == 'A' || random.u8(..30) == 0;
    let wanted = SORTS.iter().find(|sort| sort.letter == letter && !is_any);
    // Sorts are weighted by their number of forms, so that each form is about as likely as any other.
    let sort = wanted.unwrap_or_else(|| {
        let weighted = SORTS.iter().flat_map(|sort| std::iter::repeat_n(sort, sort.forms.matches(" ; ").count()));
        random.choice(Vec::from_iter(weighted)).unwrap()
    });
    let form = match depth {
        0 => sort.leaves,
        _ if is_any && random.u8(..8) == 0 => FORMS_OF_ANY_SORT,
        _ => sort.forms,
    };
    let mut parts = pick(random, form).split('$');
    let mut source = parts.next().unwrap().to_owned();
    for part in parts {
        let depth = if random.u8(..3) == 0 { 0 } else { depth - 1 };
        let inner = of_sort(random, part.chars().next().unwrap(), depth);
        // cel-go reads `has(a.b)[c]` as `has(a.b[c])`, which CEL does not specify.
        let wrapper = if inner.starts_with("has(") { "dyn" } else { "" };
        source += &format!("{wrapper}({inner}){}", &part[1..]);
    }
    source
}

/// Returns a random pattern. Each piece is valid in some context, but the mixture is often invalid.
pub fn pattern(random: &mut Rng) -> String {
    const PIECES: &str = r"a ; a ; b ; k ; é ; 8 ; - ; - ; . ; : ;   ; # ; & ; ~ ; , ; ^ ; $ ; | ; ( ; ) ; (a) ; (a|) ; [ ; [ ; [^ ; ] ; ] ; ] ; * ; + ; ? ; *? ; { ; } ; {2} ; {1,} ; {0,2} ; {2,1} ; {,2} ; {01} ; {1001} ; (a{40}) ; {30} ; {id} ; \d ; \D ; \w ; \W ; \s ; \S ; \b ; \B ; \A ; \z ; \Z ; \< ; \- ; \. ; \_ ; \n ; \v ; \e ; \0 ; \1 ; \141 ; \x61 ; \x6 ; \x{e9} ; \u0061 ; \Q ; \E ; \Qa.b\E ; \ ; \pL ; \PL ; \p{Lu} ; \p{^Ll} ; \p{Greek} ; \p{Any} ; \p{Alphabetic} ; [:alpha:] ; [[:^lower:]] ; [[:word:]] ; [:no:] ; [a-z] ; [^a] ; [\w-.] ; [a&&b] ; [+--] ; [^\W] ; (?i) ; (?i) ; (?s) ; (?m) ; (?x) ; (?u) ; (?U) ; (?) ; (?-) ; (?ii) ; (?i-i) ; (?i:k) ; (?: ; (?=a) ; (?P<n>a) ; (?<1>b)";
    (0..random.usize(1..=5)).map(|_| pick(random, PIECES)).collect()
}

pub const TEXTS: [&str; 20] = [
    "",
    "a",
    "aa",
    "ab",
    "A",
    "b\n",
    "a\nb",
    "a.b",
    "a-b",
    "a b",
    "8",
    "８",
    "café",
    "É",
    "\u{212a}",
    "λ",
    "\u{b}",
    "\u{a0}",
    "a{id}{,2}",
    "[]:&~#^",
];
