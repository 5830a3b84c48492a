//! Calls to containerd's CRI, as a kubelet makes them. A gRPC call with one reply is a plain HTTP/2
//! request, so curl makes it. Fields go by their numbers in `runtime.v1`.

use std::fs;

use crate::harness::Run;
use crate::node::Node;

/// A protocol buffer.
#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

pub fn message() -> Message {
    Message::default()
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    pub fn with_number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    /// Adds a string or a message.
    pub fn with(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let mut all = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        all.0.extend(value.as_ref());
        all
    }

    pub fn with_each(self, field: u64, values: &[&str]) -> Self {
        values.iter().fold(self, |all, value| all.with(field, value))
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    /// Each number on the path is a field of the one before.
    pub fn text(&self, path: &[u64]) -> String {
        String::from_utf8_lossy(self.at(path)).into()
    }

    pub fn number(&self, path: &[u64]) -> u64 {
        take_varint(&mut self.at(path))
    }

    /// What is absent is empty.
    fn at(&self, path: &[u64]) -> &[u8] {
        path.iter().fold(&self.0, |mut rest: &[u8], &field| {
            while !rest.is_empty() {
                let key = take_varint(&mut rest);
                let length = match key & 7 {
                    0 => rest.iter().take_while(|&&byte| byte >= 0x80).count() + 1,
                    2 => take_varint(&mut rest) as usize,
                    kind => panic!("a field of kind {kind}"),
                };
                let value = rest.split_off(..length).unwrap();
                if key >> 3 == field {
                    return value;
                }
            }
            rest
        })
    }
}

fn take_varint(bytes: &mut &[u8]) -> u64 {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.split_off_first().copied().unwrap_or(0);
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    value
}

/// Calls a method such as `RuntimeService/Version`. A failure comes with the reply's headers.
pub fn try_call(node: &Node, method: &str, request: Message) -> Result<Message, String> {
    let length = (request.0.len() as u32).to_be_bytes();
    node.site.write("request", [&[0], &length[..], &request.0].concat());
    let reply = node.site.write("reply", "");
    let headers = node
        .command(&["curl", "--silent", "--show-error", "--http2-prior-knowledge"])
        .args(["--unix-socket", "/run/containerd/containerd.sock", "--data-binary", "@request"])
        .args(["--header", "content-type: application/grpc", "--header", "te: trailers"])
        .args(["--dump-header", "-", "--output", "reply"])
        .arg(format!("http://localhost/runtime.v1.{method}"))
        .outcome();
    match headers.stdout.contains("grpc-status: 0") {
        true => Ok(Message(fs::read(reply).unwrap().split_off(5))),
        false => Err(headers.stdout + &headers.stderr),
    }
}

#[track_caller]
pub fn call(node: &Node, method: &str, request: Message) -> Message {
    match try_call(node, &format!("RuntimeService/{method}"), request) {
        Ok(reply) => reply,
        Err(headers) => panic!("{method} failed: {headers}"),
    }
}
