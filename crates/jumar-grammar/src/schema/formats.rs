//! The values of `format` that constrain a string. Any other is only an annotation.
//!
//! The library has patterns for a few of these, but they let through what validators refuse, such
//! as the 29th of February in any year, and they cannot be applied to the names of members.

use std::collections::HashMap;
use std::sync::LazyLock;

/// Those of JSON Schema itself. The others are the names that Pydantic and OpenAPI use.
const STANDARD: [&str; 10] =
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"];

static PATTERNS: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let (date, ipv4, ipv6, uri) = (date(), ipv4(), ipv6(), uri());
    let minute = "([01][0-9]|2[0-3]):[0-5][0-9]";
    let time = format!(r"{minute}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{minute})");
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    let email = format!(r"{atom}(\.{atom})*@([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}");
    let block4 = format!("{ipv4}/(3[0-2]|[12]?[0-9])");
    let block6 = format!("{ipv6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])");
    let hex = "[0-9a-fA-F]";
    let uuid = |version: &str, variant: &str| {
        format!("{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-{variant}{hex}{{3}}-{hex}{{12}}")
    };
    let base64 = |digit: &str| format!("({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?");
    let named = [
        ("date-time", format!("{date}T{time}")),
        ("date", date),
        ("time", time),
        ("duration", duration()),
        ("hostname", format!(r"{label}(\.{label})*")),
        ("name-email", format!("[^<>@]{{1,64}} <{email}>|{email}")),
        ("email", email),
        ("ipvanyaddress", format!("{ipv4}|{ipv6}")),
        ("ipvanyinterface", format!("{block4}|{block6}")),
        ("ipvanynetwork", format!("{block4}|{block6}")),
        ("ipv4interface", block4.clone()),
        ("ipv6interface", block6.clone()),
        ("ipv4network", block4),
        ("ipv6network", block6),
        ("ipv4", ipv4),
        ("ipv6", ipv6),
        ("uri", uri),
        ("uuid", uuid(hex, hex)),
        ("base64", base64("[A-Za-z0-9+/]")),
        ("base64url", base64("[A-Za-z0-9_-]")),
        ("fraction", r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?".into()),
    ];
    let versions = (1..=8).map(|n| (format!("uuid{n}"), uuid(&n.to_string(), "[89abAB]")));
    let all = named.into_iter().map(|(name, pattern)| (name.into(), pattern)).chain(versions);
    all.map(|(name, pattern)| (name, format!("^({pattern})$"))).collect()
});

pub fn pattern(format: &str) -> Option<&'static str> {
    PATTERNS.get(format).map(String::as_str)
}

/// Libraries disagree on what the other names mean, so a `pattern` beside one overrules it.
pub fn applies(format: &str, has_pattern: bool) -> bool {
    STANDARD.contains(&format) || (!has_pattern && pattern(format).is_some())
}

fn date() -> String {
    let year = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let fourth = "(0[48]|[2468][048]|[13579][26])";
    let day = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    format!("({year}-({day})|([0-9]{{2}}{fourth}|{fourth}00)-02-29)")
}

/// As in appendix A of RFC 3339, where no unit may be skipped between two others.
fn duration() -> String {
    let units = |[large, middle, small]: [char; 3]| {
        let small = format!("[0-9]+{small}");
        let middle = format!("[0-9]+{middle}({small})?");
        format!("([0-9]+{large}({middle})?|{middle}|{small})")
    };
    let (days, hours) = (units(['Y', 'M', 'D']), units(['H', 'M', 'S']));
    format!("P({days}(T{hours})?|T{hours}|[0-9]+W)")
}

fn ipv4() -> String {
    let byte = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    format!(r"({byte}\.){{3}}{byte}")
}

/// Eight groups, or at most seven around a `::`.
fn ipv6() -> String {
    let group = "[0-9a-fA-F]{1,4}";
    let up_to = |groups: usize| match groups {
        0 => String::new(),
        _ => format!("({group}(:{group}){{0,{}}})?", groups - 1),
    };
    let shortened: Vec<_> = (0..=7).map(|n| format!("{}::{}", up_to(n), up_to(7 - n))).collect();
    format!("({group}(:{group}){{7}}|{})", shortened.join("|"))
}

/// As in RFC 3986, with a host wherever there is a `//`.
fn uri() -> String {
    let character = |more: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={more}-]|%[0-9a-fA-F]{{2}})");
    let (user, name) = (character(":"), character(""));
    let (first, path, query) = (character(":@"), character(":@/"), character(":@/?"));
    let authority = format!(r"({user}*@)?({name}+|\[{}\])(:[0-9]{{1,5}})?", ipv6());
    let hierarchy = format!("//{authority}(/{path}*)?|///{path}*|/?{first}{path}*");
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:({hierarchy})(\?{query}*)?(#{query}*)?")
}
