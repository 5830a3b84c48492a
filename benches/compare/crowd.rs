//! Many sandboxes in one `ravelin serve`. Each runs `cat`, whose output a client is reading.

use std::io::{self, BufRead, BufReader};
use std::net::TcpStream;

use serde_json::json;

use crate::bench::Bench;
use crate::density;
use crate::serve::{START, Server, start_message, streaming};
use crate::target::Target;

pub const COLUMNS: [&str; 1] = ["serve"];
const CAT: &str = "/bin/cat";
/// In base64, as the API has input and output.
const WORD: &str = "aGVsbG8K";

struct Client {
    id: String,
    headers: String,
    events: BufReader<TcpStream>,
}

/// Gives [`density::FIGURES`]. The memory includes the server's.
pub fn measure(bench: &Bench, columns: &[Target], count: usize) -> io::Result<[Option<f64>; 4]> {
    let server = Server::start(bench, columns, &["--max-sandboxes", &count.to_string()])?;
    let start = || (0..count).map(|_| Client::start(&server)).collect();
    let megabytes =
        |_: &[Client]| Ok(density::tree_megabytes(server.process.pid())? / count as f64);
    let (all, figures) = density::figures(bench, start, |it| it.echo(&server), megabytes)?;
    all.iter().try_for_each(|it| server.kill(&it.id)).map(|()| figures)
}

impl Client {
    fn start(server: &Server) -> io::Result<Self> {
        let (id, headers) = server.create("base")?;
        let events = server.send(START, &streaming(&headers), &start_message(&[CAT], true))?;
        let mut client = Self { id, headers, events: BufReader::new(events) };
        client.await_event(r#""pid""#)?;
        client.echo(server).map(|()| client)
    }

    fn echo(&mut self, server: &Server) -> io::Result<()> {
        let headers = format!("{}\r\nContent-Type: application/json", self.headers);
        let input = json!({ "process": { "tag": CAT }, "input": { "stdin": WORD } }).to_string();
        server.ask("POST /process.Process/SendInput", &headers, input.as_bytes())?;
        self.await_event(WORD)
    }

    /// Each event is a chunk of the response, and so ends a line.
    fn await_event(&mut self, text: &str) -> io::Result<()> {
        let mut lines = Vec::new();
        while !String::from_utf8_lossy(&lines).contains(text) {
            if self.events.read_until(b'\n', &mut lines)? == 0 {
                return Err(io::Error::other(String::from_utf8_lossy(&lines)));
            }
        }
        Ok(())
    }
}
