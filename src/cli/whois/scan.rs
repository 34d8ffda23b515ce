//! Finds IP addresses in text, as tcpdump, ss and logs print them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

const ESCAPE: u8 = 0x1b;

/// Reads one address, with or without a port.
pub fn parse(text: &str) -> Result<IpAddr, String> {
    let text = text.trim();
    let with_port = || text.parse().ok().map(|socket: SocketAddr| socket.ip());
    let dotted = || text.rsplit_once('.').filter(|(_, port)| is_port(port))?.0.parse().ok();
    let address = text.trim_matches(['[', ']']).parse().ok().or_else(with_port).or_else(dotted);
    address.map(|address| address.to_canonical()).ok_or_else(|| "write one address, such as 10.1.0.5".to_owned())
}

/// Returns each address with the position at which it ends, which is after its port if that is a number.
pub fn find(line: &[u8]) -> Vec<(IpAddr, usize)> {
    let mut found = Vec::new();
    let mut start = 0;
    while start < line.len() {
        let rest = &line[start..];
        let length = rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b".:".contains(byte)).count();
        let word = str::from_utf8(&rest[..length]).unwrap_or_default();
        for (address, end) in ipv6(word).map_or_else(|| ipv4(word), |only| vec![only]) {
            let bracket = if line[..start].ends_with(b"[") { bracket_and_port(&rest[end..]) } else { 0 };
            found.push((address, start + end + bracket));
        }
        start += if length > 0 { length } else { separator(rest) };
    }
    found
}

/// Returns the length of the separator at the start of `rest`. A colour code or `\n` ends with a letter that is part of no word.
fn separator(rest: &[u8]) -> usize {
    match rest {
        [ESCAPE, b'[', code @ ..] => 3 + code.iter().take_while(|byte| byte.is_ascii_digit() || **byte == b';').count(),
        [b'\\', b'n' | b't', ..] => 2,
        _ => 1,
    }
}

/// Colons separate IPv4 addresses from labels, from ports and from each other.
fn ipv4(word: &str) -> Vec<(IpAddr, usize)> {
    let mut found = Vec::new();
    let mut start = 0;
    let mut parts = word.split(':').peekable();
    while let Some(part) = parts.next() {
        let text = part.trim_end_matches('.');
        let port = parts.peek().map(|next| next.trim_end_matches('.')).filter(|next| text == part && is_port(next));
        match text.parse::<Ipv4Addr>() {
            Ok(address) => found.push((address.into(), start + text.len() + port.map_or(0, |port| 1 + port.len()))),
            Err(_) => found.extend(before_port(text, '.').map(|(address, end)| (address, start + end))),
        }
        start += part.len() + 1;
    }
    found
}

/// A label such as `src:` may come before the address, and punctuation after it.
fn ipv6(word: &str) -> Option<(IpAddr, usize)> {
    let label = word.split_once(':').filter(|(label, _)| !label.chars().all(|char| char.is_ascii_hexdigit()));
    let text = label.map_or(word, |(_, rest)| rest);
    let trimmed = [text, text.strip_suffix([':', '.']).unwrap_or(text), text.trim_end_matches([':', '.'])];
    let whole = trimmed.iter().find_map(|part| Some((part.parse::<Ipv6Addr>().ok()?.into(), part.len())));
    let with_port = || before_port(trimmed[2], '.').or_else(|| before_port(trimmed[2], ':'));
    let (address, end) = whole.or_else(with_port).filter(|(address, _)| address.is_ipv6())?;
    Some((address, word.len() - text.len() + end))
}

/// A port's name can go on beyond the word, as in `http-alt`, so only a number counts as part of the address.
fn before_port(text: &str, separator: char) -> Option<(IpAddr, usize)> {
    let (address, port) = text.rsplit_once(separator)?;
    let is_name = port.starts_with(|first: char| first.is_ascii_alphabetic());
    let end = if is_port(port) { text.len() } else { is_name.then_some(address.len())? };
    Some((address.parse().ok()?, end))
}

fn is_port(text: &str) -> bool {
    text.parse::<u16>().is_ok()
}

/// Returns the length of `]` or `]:80` at the start of `rest`.
fn bracket_and_port(rest: &[u8]) -> usize {
    match rest {
        [b']', b':', port @ ..] if port.first().is_some_and(u8::is_ascii_digit) => {
            2 + port.iter().take_while(|byte| byte.is_ascii_digit()).count()
        }
        [b']', ..] => 1,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_found_with_their_ports() {
        for marked in [
            "12:00:01.5 IP 10.1.0.5.43210<10.1.0.5> > 10.1.0.6.80<10.1.0.6>: Flags [S], win 64240",
            "IP6 fd00::5.53<fd00::5> > fd00::<fd00::>: ICMP6, fd00::6<fd00::6>: and fd00::.80<fd00::>",
            "IP 10.1.0.5<10.1.0.5>.domain > 10.1.0.6<10.1.0.6>: ICMP, 10.1.0.6<10.1.0.6>:* or 10.1.0.6:80<10.1.0.6>.",
            "ESTAB 10.1.0.5<10.1.0.5>:http-alt [fd00::5]:80<fd00::5> [::ffff:10.1.0.5]<::ffff:10.1.0.5>:*",
            "src=10.1.0.5<10.1.0.5>,dst:10.1.0.6:80<10.1.0.6> \"10.1.0.7<10.1.0.7>\" é10.1.0.8<10.1.0.8>...",
            "\x1b[1;35m10.1.0.5<10.1.0.5>\x1b[0m a\\n10.1.0.6<10.1.0.6> 10.1.0.5:8080<10.1.0.5>:10.1.0.6<10.1.0.6> \x1b[",
            "::ffff:10.1.0.5:80<::ffff:10.1.0.5> fd00::5:43210<fd00::5> fd00::7<fd00::7>.domain: dst:fd00::8<fd00::8>",
            "v10.1.0.5 10.1.0.555 10.1.0.5.6.7 10.1.0.5x 10.1.0.5.example.com 02:42:ac:11:00:02 std::vec",
        ] {
            let line = String::from_iter(marked.split_inclusive('>').map(|part| part.split('<').next().unwrap()));
            let mut found = line.clone();
            for (address, end) in find(line.as_bytes()).into_iter().rev() {
                found.insert_str(end, &format!("<{address}>"));
            }
            assert_eq!(found, marked);
        }
    }
}
