//! The reading of HTTP requests and the making of responses.

mod incoming;
mod multipart;
mod range;
mod upload;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper::body::{Body as _, Bytes, Frame};
use hyper::header::{AsHeaderName, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Method, StatusCode};
use ravelin_spec::quantity::show_size;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use self::incoming::Incoming;
pub use self::multipart::Multipart;
pub use self::range::Part;
pub use self::upload::Upload;
use super::error::{Error, Kind, Result};

pub const SANDBOX_HEADER: &str = "e2b-sandbox-id";
pub const PORT_HEADER: &str = "e2b-sandbox-port";
pub const KEY_HEADER: &str = "x-api-key";
pub const TOKEN_HEADER: &str = "x-access-token";
pub const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

/// How long a client has to send a body that the server holds whole.
const TIMEOUT: Duration = Duration::from_secs(30);

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Body>;
/// An error in a body breaks the connection off, so that the client does not take part for all.
pub type Body = UnsyncBoxBody<Bytes, Broken>;

#[derive(Debug, thiserror::Error)]
#[error("the body is not whole")]
pub struct Broken;

/// `None` if the header is missing or not ASCII.
pub fn header(request: &Request, name: impl AsHeaderName) -> Option<&str> {
    request.headers().get(name)?.to_str().ok()
}

/// In lower case, and without parameters.
pub fn media_type(request: &Request) -> String {
    let value = header(request, CONTENT_TYPE).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// The parameters of a URL. The values of one that is repeated are joined by commas.
pub struct Query(BTreeMap<String, String>);

impl Query {
    pub fn of(request: &Request) -> Self {
        let mut all = BTreeMap::<_, String>::new();
        let text = request.uri().query().unwrap_or_default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            let joined = all.entry(name.into_owned()).and_modify(|old| old.push(','));
            joined.or_default().push_str(&value);
        }
        Self(all)
    }

    /// An empty parameter counts as missing.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn parse<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let invalid = |text| Kind::Invalid.because(format!("{name} cannot be '{text}'"));
        self.get(name).map(|text| text.parse().map_err(|_| invalid(text))).transpose()
    }
}

pub fn check_size(size: u64, most: u64) -> Result<()> {
    match size <= most {
        true => Ok(()),
        false => Kind::TooLarge.fail(format!("the request is larger than {}", show_size(most))),
    }
}

/// The next bytes of a body, or nothing at its end.
pub async fn next_bytes(body: &mut Incoming, limit: Duration) -> Result<Option<Bytes>> {
    loop {
        match timeout(limit, body.frame()).await.map_err(|_| stalled(limit))? {
            None => return Ok(None),
            Some(Err(error)) => return Kind::Invalid.fail(error),
            Some(Ok(frame)) if frame.is_data() => return Ok(frame.into_data().ok()),
            Some(Ok(_)) => {}
        }
    }
}

fn stalled(limit: Duration) -> Error {
    Kind::Stalled.because(format!("the request's body has not come in {limit:?}"))
}

/// Reads a whole body. A body that declares too large a size is refused unread.
pub async fn read_all(mut body: Incoming, most: u64) -> Result<Vec<u8>> {
    check_size(body.size_hint().lower(), most)?;
    let read = async {
        let mut all = Vec::new();
        while let Some(bytes) = next_bytes(&mut body, TIMEOUT).await? {
            check_size((all.len() + bytes.len()) as u64, most)?;
            all.extend_from_slice(&bytes);
        }
        Ok(all)
    };
    promptly(read).await
}

/// Applies the timeout for a body that the server holds whole.
pub async fn promptly<T>(read: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(TIMEOUT, read).await.map_err(|_| stalled(TIMEOUT))?
}

/// No bytes count as an empty object.
pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let invalid = |cause: &dyn std::fmt::Display| {
        Kind::Invalid.because(format!("the request's JSON is wrong: {cause}"))
    };
    let mut parser = match bytes.trim_ascii_start() {
        [] => serde_json::Deserializer::from_slice(b"{}"),
        [b'{', ..] => serde_json::Deserializer::from_slice(bytes),
        _ => return Err(invalid(&"expected an object")),
    };
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| invalid(&error))?;
    parser.end().map(|()| value).map_err(|error| invalid(&error))
}

pub fn respond(status: StatusCode, media_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

/// The response with a guest's file.
pub fn download(body: Body) -> Response {
    let mut response = respond(StatusCode::OK, "application/octet-stream", body);
    // A browser must not run a guest's page as the server's own.
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// The same response, which keeps `held` until its body has been sent or dropped.
pub fn holding(response: Response, held: impl Send + 'static) -> Response {
    let keep = move |error| {
        let _ = &held;
        error
    };
    response.map(|body| body.map_err(keep).boxed_unsync())
}

pub fn json(status: StatusCode, value: &Value) -> Response {
    respond(status, "application/json", whole(value.to_string()))
}

pub fn no_content() -> Response {
    let mut response = Response::new(Empty::new().map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

/// Where the bytes of a [`streamed`] body go.
pub struct BodyWriter(mpsc::Sender<Result<Bytes, Broken>>);

impl BodyWriter {
    /// Waits while the client is behind.
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        // If the client has gone, this task is about to be dropped.
        let _ = self.0.send(Ok(bytes.into())).await;
    }
}

/// A body that a task of its own writes. The task is dropped as soon as the client has gone.
pub fn streamed<F>(write: impl FnOnce(BodyWriter) -> F) -> Body
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(1);
    let writing = write(BodyWriter(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            written = writing => if written.is_err() {
                let _ = sender.send(Err(Broken)).await;
            }
        }
    });
    let frames = stream::poll_fn(move |context| receiver.poll_recv(context).map_ok(Frame::data));
    StreamBody::new(frames).boxed_unsync()
}

pub fn only_get(request: &Request) -> Result<()> {
    match *request.method() {
        Method::GET | Method::HEAD => Ok(()),
        _ => Err(not_served(Kind::WrongMethod, request)),
    }
}

pub fn not_served(kind: Kind, request: &Request) -> Error {
    let (method, path) = (request.method(), request.uri().path());
    kind.because(format!(
        "{method} {path:.200} is not served by Ravelin; docs/reference/sdk.md lists what is"
    ))
}
