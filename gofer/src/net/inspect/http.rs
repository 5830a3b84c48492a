//! Follows the requests of HTTP/1: RFC 9112.
//!
//! The server must find the same requests as this does, so whatever two parsers could read
//! differently counts as malformed.

use httparse::{EMPTY_HEADER, Header, Request, Status};

use super::{State, Step};
use crate::net::rule::split_port;

const MAX_HEADERS: usize = 256;
/// Far longer than any method that a server knows.
const MAX_METHOD: usize = 1024;

/// What comes next in a stream of requests.
#[derive(Clone, Copy)]
pub enum Part {
    Head,
    /// With the bytes that are left of it.
    Body(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd {
        is_last: bool,
    },
}

/// Whether a web server could take `bytes` for the start of a request. `None` if it takes more of
/// them to tell.
pub fn opens_a_request(bytes: &[u8]) -> Option<bool> {
    let is_blank = |byte: &u8| byte.is_ascii_whitespace() || *byte == 0x0b;
    let is_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let text = &bytes[bytes.iter().position(|byte| !is_blank(byte))?..];
    let Some(method_len) = text.iter().position(|byte| !is_token(byte)) else {
        return (text.len() > MAX_METHOD).then_some(false);
    };
    if !is_blank(&text[method_len]) {
        return Some(false);
    }
    let line = text[..text.iter().position(|&byte| byte == b'\n')?].to_ascii_uppercase();
    let has = |part: &[u8]| line.windows(part.len()).any(|it| it == part);
    // HTTP/0.9 has no version, and some servers read headers after it all the same.
    Some(has(b"HTTP/") || (line.starts_with(b"GET") && has(b"/")))
}

impl Part {
    /// `None` if `bytes` are malformed.
    pub(super) fn step(self, bytes: &[u8], admit: impl Fn(Option<&str>) -> bool) -> Option<Step> {
        let clear = |len, next| Some(Step::Clear(len, State::Http(next)));
        let most = |left: u64| left.min(bytes.len() as u64);
        match self {
            Self::Head => head(bytes, admit),
            Self::Body(0) => clear(0, Self::Head),
            Self::Body(left) => clear(most(left) as usize, Self::Body(left - most(left))),
            Self::ChunkSize => match httparse::parse_chunk_size(bytes).ok()? {
                Status::Partial => Some(Step::Wait),
                // No extensions, in which parsers disagree about the end of the line.
                Status::Complete((len, _)) if !is_number(&bytes[..len - 2], 16) => None,
                Status::Complete((len, 0)) => clear(len, Self::ChunkEnd { is_last: true }),
                Status::Complete((len, size)) => clear(len, Self::Chunk(size)),
            },
            Self::Chunk(0) => clear(0, Self::ChunkEnd { is_last: false }),
            Self::Chunk(left) => clear(most(left) as usize, Self::Chunk(left - most(left))),
            Self::ChunkEnd { is_last } => match bytes {
                b"\r" => Some(Step::Wait),
                [b'\r', b'\n', ..] => clear(2, if is_last { Self::Head } else { Self::ChunkSize }),
                _ => None,
            },
        }
    }
}

fn head(bytes: &[u8], admit: impl Fn(Option<&str>) -> bool) -> Option<Step> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let Status::Complete(len) = request.parse(bytes).ok()? else { return Some(Step::Wait) };
    if bytes[0] == b'\n' || bytes[..len].windows(2).any(|it| it[1] == b'\n' && it[0] != b'\r') {
        return None;
    }
    let field = |name| only(request.headers, name);
    let (is_tunnel, target) = (request.method? == "CONNECT", request.path?);
    // A target that names a server overrides `Host`.
    let authority = match target.split_once("://") {
        _ if is_tunnel => Some(target),
        _ if target.starts_with('/') || target == "*" => None,
        Some(("http" | "https", rest)) => rest.split(['/', '?']).next(),
        _ => return None,
    };
    let may_switch = is_tunnel || field("upgrade")?.is_some();
    let next = match (field("content-length")?, field("transfer-encoding")?) {
        // If the server stays with HTTP, so will the guest, and that shows in its next bytes.
        (None | Some("0"), None) if may_switch => State::Opening { is_web: false },
        (None, None) => State::Http(Part::Head),
        (Some(len), None) if is_number(len.as_bytes(), 10) => {
            State::Http(Part::Body(len.parse().ok()?))
        }
        (None, Some(coding)) if coding.eq_ignore_ascii_case("chunked") && request.version? == 1 => {
            State::Http(Part::ChunkSize)
        }
        _ => return None,
    };
    let mut servers = [field("host")??].into_iter().chain(authority);
    let is_admitted = servers.all(|server| admit(host_of(server)));
    Some(if is_admitted { Step::Clear(len, next) } else { Step::Refuse })
}

/// The value of a header, if it is there. The outer `None` is for one that is there twice.
fn only<'a>(headers: &[Header<'a>], name: &str) -> Option<Option<&'a str>> {
    let mut found = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    match (found.next(), found.next()) {
        (None, _) => Some(None),
        (Some(header), None) => Some(Some(str::from_utf8(header.value.trim_ascii()).ok()?)),
        _ => None,
    }
}

fn host_of(authority: &str) -> Option<&str> {
    let (host, port) = split_port(authority)?;
    port.is_none_or(|port| is_number(port.as_bytes(), 10)).then_some(host)
}

fn is_number(text: &[u8], radix: u32) -> bool {
    !text.is_empty() && text.iter().all(|&byte| char::from(byte).is_digit(radix))
}
