//! Finds IP addresses in text, as tcpdump, ss and logs print them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// Reads one address, with or without a port.
pub fn parse(text: &str) -> Result<IpAddr, String> {
    let text = text.trim();
    let address = text.trim_matches(['[', ']']).parse().ok().or_else(|| with_port(text));
    address.map(|address| address.to_canonical()).ok_or_else(|| "write one address, such as 10.1.0.5".to_owned())
}

/// Returns each address with the position at which it ends, which is after its port if it has one.
pub fn find(line: &[u8]) -> Vec<(IpAddr, usize)> {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b".:".contains(byte);
    let mut found = Vec::new();
    let mut start = 0;
    for word in line.chunk_by(|one, other| is_in_word(one) == is_in_word(other)) {
        if let Some((address, length)) = str::from_utf8(word).ok().filter(|_| is_in_word(&word[0])).and_then(in_word) {
            let end = start + length;
            let is_bracketed = line[..start].ends_with(b"[");
            found.push((address, end + if is_bracketed { bracket_and_port(&line[end..]) } else { 0 }));
        }
        start += word.len();
    }
    found
}

/// Returns the address in a word, and where it ends. A label such as `src:` may come before it, and punctuation after it.
fn in_word(word: &str) -> Option<(IpAddr, usize)> {
    let after_label = word.split_once(':').filter(|(label, _)| !label.chars().all(|char| char.is_ascii_hexdigit()));
    for text in [word].into_iter().chain(after_label.map(|(_, rest)| rest)) {
        for part in [text, text.strip_suffix([':', '.']).unwrap_or(text), text.trim_end_matches([':', '.'])] {
            if let Some(address) = part.parse().ok().or_else(|| with_port(part)) {
                return Some((address, word.len() - text.len() + part.len()));
            }
        }
        // A port's name can go on beyond the word, as in `http-alt`, so it does not count as part of the address.
        let name =
            text.as_bytes().windows(2).position(|pair| b".:".contains(&pair[0]) && pair[1].is_ascii_alphabetic());
        if let Some(end) = name.filter(|end| !text[end + 1..].contains('.'))
            && let Ok(address) = text[..end].parse::<Ipv4Addr>()
        {
            return Some((address.into(), word.len() - text.len() + end));
        }
    }
    None
}

/// tcpdump puts a dot before the port.
fn with_port(text: &str) -> Option<IpAddr> {
    let dotted = || text.rsplit_once('.').filter(|(_, port)| port.parse::<u16>().is_ok())?.0.parse().ok();
    text.parse().ok().map(|socket: SocketAddr| socket.ip()).or_else(dotted)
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
