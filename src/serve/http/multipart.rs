//! `multipart/form-data`: RFC 7578. It holds one piece of the body at a time, whatever that has.

use hyper::body::Bytes;
use hyper::header::CONTENT_TYPE;
use memchr::memmem;

use super::{Request, Upload, header};
use crate::serve::error::{Error, Kind, Result};

const MAX_HEAD: usize = 16 << 10;
const MAX_HEADERS: usize = 16;

pub struct Multipart {
    upload: Upload,
    /// What ends a part.
    delimiter: Vec<u8>,
    unread: Bytes,
    /// Whether `unread` starts within a part, or before the first.
    is_in_part: bool,
}

pub struct Part {
    pub name: String,
    pub file_name: Option<String>,
}

impl Multipart {
    pub fn new(request: Request, most: u64) -> Result<Self> {
        let boundary = header(&request, CONTENT_TYPE).and_then(|it| parameter(it, "boundary"));
        let boundary = boundary
            .filter(|it| (1..=200).contains(&it.len()))
            .ok_or_else(|| malformed("it has no boundary"))?;
        let (upload, delimiter) = (Upload::new(request, most)?, format!("\r\n--{boundary}").into());
        // The first delimiter need not follow a line.
        Ok(Self { upload, delimiter, unread: Bytes::from_static(b"\r\n"), is_in_part: true })
    }

    /// Passes over what is left of the part before.
    pub async fn next_part(&mut self) -> Result<Option<Part>> {
        while self.next_bytes().await?.is_some() {}
        loop {
            if self.unread.starts_with(b"--") {
                // A gzip stream is checked at its end.
                while self.upload.next().await?.is_some() {}
                return Ok(None);
            }
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let parsed = self
                .unread
                .strip_prefix(b"\r\n")
                .map(|head| httparse::parse_headers(head, &mut headers));
            match parsed {
                Some(Ok(httparse::Status::Complete((len, headers)))) => {
                    let disposition = headers
                        .iter()
                        .find(|it| it.name.eq_ignore_ascii_case("content-disposition"));
                    let disposition =
                        String::from_utf8_lossy(disposition.map_or(&[], |it| it.value));
                    let name = parameter(&disposition, "name").unwrap_or_default();
                    let part = Part { name, file_name: parameter(&disposition, "filename") };
                    (self.unread, self.is_in_part) = (self.unread.slice(2 + len..), true);
                    return Ok(Some(part));
                }
                Some(Ok(_)) if self.unread.len() < MAX_HEAD => self.read_more().await?,
                None if self.unread.len() < 2 => self.read_more().await?,
                _ => return Err(malformed("the head of a part is wrong or too long")),
            }
        }
    }

    /// Nothing at the end of the part.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>> {
        while self.is_in_part {
            let found = memmem::find(&self.unread, &self.delimiter);
            // What comes last may be the start of a delimiter.
            let len = found.unwrap_or(self.unread.len().saturating_sub(self.delimiter.len()));
            if len > 0 {
                return Ok(Some(self.unread.split_to(len)));
            } else if found.is_some() {
                (self.unread, self.is_in_part) = (self.unread.slice(self.delimiter.len()..), false);
            } else {
                self.read_more().await?;
            }
        }
        Ok(None)
    }

    async fn read_more(&mut self) -> Result<()> {
        let more = self
            .upload
            .next()
            .await?
            .ok_or_else(|| malformed("it ends before its last boundary"))?;
        self.unread = [&self.unread[..], &more].concat().into();
        Ok(())
    }
}

fn malformed(cause: &str) -> Error {
    Kind::Invalid.because(format_args!("the multipart body is wrong: {cause}"))
}

/// The value of `; wanted=value` in a header.
fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, after) = rest.split_once(';')?.1.split_once('=')?;
        let value;
        (value, rest) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => (after.split(';').next()?.trim().into(), after),
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

/// The text up to the closing quote, and what follows that. Clients escape as HTTP says, or as HTML
/// does.
fn unquote(mut rest: &str) -> Option<(String, &str)> {
    const ESCAPES: [(&str, char); 5] =
        [("\\\\", '\\'), ("\\\"", '"'), ("%22", '"'), ("%0D", '\r'), ("%0A", '\n')];
    let mut text = String::new();
    while !rest.starts_with('"') {
        let (len, next) = match ESCAPES.iter().find(|(escape, _)| rest.starts_with(escape)) {
            Some(&(escape, meaning)) => (escape.len(), meaning),
            None => rest.chars().next().map(|it| (it.len_utf8(), it))?,
        };
        text.push(next);
        rest = &rest[len..];
    }
    Some((text, &rest[1..]))
}

#[test]
fn a_parameter_is_found_past_others_that_look_like_it() {
    let header = r#"form-data; name="a; filename=b"; FILENAME="é \"%22\\x\y"; last=plain "#;
    assert_eq!(parameter(header, "name").unwrap(), "a; filename=b");
    assert_eq!(parameter(header, "filename").unwrap(), r#"é ""\x\y"#);
    assert_eq!(parameter(header, "last").unwrap(), "plain");
    assert_eq!(parameter(r#"form-data; name="open"#, "name"), None);
}
