//! The file of `--keys`: TOML with a table for each tenant.
//!
//! A key could stand anywhere in a file that is wrong, so an error names a line and quotes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::slice;

use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::{is_name, quantity};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::keys::Grant;
use crate::config::DEFAULT_TENANT;

pub const EXAMPLE: &str = "give each tenant a line [NAME], and below that key = \"e2b_…\"";
/// The newest format, and the one that a file has if it does not say.
const VERSION: u64 = 1;
const MAX_SIZE: u64 = 4 << 20;
const SHORTEST_KEY: usize = 16;

type Value<'a> = Spanned<DeValue<'a>>;
/// With the offset in the file at which it is wrong.
type Parsed<T> = Result<T, (usize, String)>;

/// No tenant may have the key that is `taken`.
pub fn read(path: &Path, taken: Option<&str>) -> Result<BTreeMap<String, Grant>> {
    let (mut bytes, action) = (Vec::new(), format!("use --keys {}", path.display()));
    File::open(path).and_then(|it| it.take(MAX_SIZE + 1).read_to_end(&mut bytes)).to(&action)?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    parse(bytes, taken).map_err(|(at, cause)| {
        let line = 1 + bytes.iter().take(at).filter(|&&it| it == b'\n').count();
        Failure::new(format_args!("cannot {action}: line {line}: {cause}"))
    })
}

fn parse(bytes: &[u8], taken: Option<&str>) -> Parsed<BTreeMap<String, Grant>> {
    if bytes.len() as u64 > MAX_SIZE {
        return Err((bytes.len(), "the file is longer than 4M".into()));
    }
    let text = str::from_utf8(bytes)
        .map_err(|it| (it.valid_up_to(), "the text is not UTF-8; save it as that".to_owned()))?;
    let table = DeTable::parse(text).map_err(|error| {
        (error.span().unwrap_or_default().start, format!("{}; {EXAMPLE}", error.message()))
    })?;
    // A newer format may have unknown settings, so a wrong version must be reported first.
    let mut entries = Vec::from_iter(table.get_ref());
    entries.sort_by_key(|(name, _)| (name.get_ref() != "version", name.span().start));

    let (mut grants, mut seen) = (BTreeMap::new(), BTreeSet::from_iter(taken));
    for (name, value) in entries {
        match (&**name.get_ref(), value.get_ref()) {
            ("version", _) if number(value)? == VERSION => {}
            ("version", _) => {
                return wrong(value, format_args!("this Ravelin reads only version {VERSION}"));
            }
            (text, DeValue::Table(settings)) if is_name(text) => {
                let grant = grant(text, settings, &mut seen)?;
                if grant.keys.is_empty() && text != DEFAULT_TENANT {
                    return wrong(name, format_args!("this tenant has no key; {EXAMPLE}"));
                }
                grants.insert(text.into(), grant);
            }
            (_, DeValue::Table(_)) => {
                let rule = "at most 64 letters, digits, dots, dashes and underscores";
                return wrong(name, format_args!("a tenant's name has {rule}"));
            }
            _ => return wrong(name, format_args!("this is not a tenant; {EXAMPLE}")),
        }
    }
    Ok(grants)
}

fn grant<'a>(tenant: &str, settings: &'a DeTable, seen: &mut BTreeSet<&'a str>) -> Parsed<Grant> {
    let mut grant = Grant { sees_server: tenant == DEFAULT_TENANT, ..Grant::default() };
    for (name, value) in settings {
        match &*name.get_ref().replace('_', "-") {
            "key" => {
                for item in items(value) {
                    let key = text(item)?;
                    if key.len() < SHORTEST_KEY || !key.bytes().all(|it| it.is_ascii_graphic()) {
                        let rule = "ASCII characters or more, and no spaces";
                        return wrong(item, format_args!("a key has {SHORTEST_KEY} {rule}"));
                    } else if !seen.insert(key) {
                        return wrong(item, "this key is given twice; give each tenant its own");
                    }
                    grant.keys.push(key.to_owned().into());
                }
            }
            "max-sandboxes" => grant.max_sandboxes = Some(number(value)? as usize),
            "max-volumes" => grant.max_volumes = Some(number(value)? as usize),
            "max-saved" => {
                let size = |text| quantity::size(text).or_else(|cause| wrong(value, cause));
                grant.max_saved = Some(number(value).or_else(|_| size(text(value)?))?);
            }
            "templates" => {
                let names = items(value).iter().map(|it| text(it).map(String::from));
                grant.templates = Some(names.collect::<Parsed<_>>()?);
            }
            "server-metrics" => match value.get_ref() {
                DeValue::Boolean(is_on) => grant.sees_server = *is_on,
                _ => return wrong(value, "expected true or false"),
            },
            _ => {
                let known =
                    "key, max-sandboxes, max-saved, max-volumes, templates and server-metrics";
                return wrong(name, format_args!("the settings of a tenant are {known}"));
            }
        }
    }
    Ok(grant)
}

/// One value stands for a list of it.
fn items<'a, 'b>(value: &'a Value<'b>) -> &'a [Value<'b>] {
    match value.get_ref() {
        DeValue::Array(items) => items,
        _ => slice::from_ref(value),
    }
}

fn text<'a>(value: &'a Value) -> Parsed<&'a str> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.trim()),
        _ => wrong(value, "expected text in quotes"),
    }
}

fn number(value: &Value) -> Parsed<u64> {
    let number = match value.get_ref() {
        DeValue::Integer(it) => u64::from_str_radix(it.as_str(), it.radix()).ok(),
        DeValue::String(text) => text.trim().parse().ok(),
        _ => None,
    };
    number.map_or_else(|| wrong(value, "expected a whole number that is not negative"), Ok)
}

fn wrong<T, U>(place: &Spanned<U>, cause: impl Display) -> Parsed<T> {
    Err((place.span().start, cause.to_string()))
}

#[test]
fn a_wrong_file_is_refused_without_its_keys_being_quoted() {
    let key = "e2b_0123456789abcdef";
    for (file, cause) in [
        ("KEY", "give each tenant"),
        ("a = 'KEY'", "not a tenant"),
        ("[a]\nkey = KEY", "give each tenant"),
        ("[a]\nKEY = 1", "the settings of a tenant"),
        ("[a]\nkey = 'KEY'\n[b]\nkey = ['KEY']", "given twice"),
        ("[a]\nkey = 'KEY x'", "no spaces"),
        ("[a]\nkey = 'short'", "16 ASCII"),
        ("[a]\nmax-sandboxes = 1", "has no key"),
        ("[a]\nkey = 'KEY'\nmax-sandboxes = -1", "not negative"),
        ("[a]\nkey = 'KEY'\nmax-saved = 'much'", "expected a size"),
        ("['../a']\nkey = 'KEY'", "a tenant's name"),
        ("version = 2\n[a]\nnew = 1", "only version 1"),
    ] {
        let (_, said) = parse(file.replace("KEY", key).as_bytes(), None).err().unwrap();
        assert!(said.contains(cause) && !said.contains(key), "{file}: {said}");
    }
}
