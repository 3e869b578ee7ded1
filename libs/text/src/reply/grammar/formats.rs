//! The string formats of JSON Schema that are enforced, as patterns.

/// Any other format is only a note for the reader of the schema.
pub fn format_pattern(format: &str) -> Option<String> {
    const LEAP_YEAR: &str =
        "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00";
    const DAY: &str = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])\
        |(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31";
    const YEAR: &str = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]";
    const CLOCK: &str = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
    const LABEL: &str = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    const OCTET: &str = "(?:[1-9]?[0-9]|1[0-9]{2}|2[0-4][0-9]|25[0-5])";
    const HEX: &str = "[0-9a-fA-F]";
    let date = || format!("(?:(?:{YEAR})-(?:{DAY})|(?:{LEAP_YEAR})-02-29)");
    let time = || format!(r"{CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{CLOCK})");
    let groups = |most: u32| format!("(?:{HEX}{{1,4}}(?::{HEX}{{1,4}}){{0,{most}}})?");
    let pattern = match format {
        "date" => date(),
        "time" => time(),
        "date-time" => format!("{}T{}", date(), time()),
        "duration" => {
            let days = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)";
            let hours = days.replace('Y', "H").replace('D', "S");
            format!("P(?:[0-9]+W|{days}(?:T{hours})?|T{hours})")
        }
        "email" => format!(r"[\w%+'-]+(?:\.[\w%+'-]+)*@{LABEL}(?:\.{LABEL})*"),
        "hostname" => format!(r"{LABEL}(?:\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(?:\.{OCTET}){{3}}"),
        "ipv6" => {
            let short = (0..6).map(|before| format!("{}::{}", groups(before), groups(5 - before)));
            let short = short.collect::<Vec<_>>().join("|");
            format!("{HEX}{{1,4}}(?::{HEX}{{1,4}}){{7}}|{short}")
        }
        "uuid" => format!("{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uuid4" => format!("{HEX}{{8}}-{HEX}{{4}}-4{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}"),
        "uri" => {
            let part = format!(r"(?:[\w.~!$&'()*+,;=:@/?-]|%{HEX}{{2}})");
            format!(r"[A-Za-z][A-Za-z0-9+.-]*:{part}*(?:#{part}*)?")
        }
        _ => return None,
    };
    Some(format!("^(?:{pattern})$"))
}
