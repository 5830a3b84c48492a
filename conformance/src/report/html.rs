//! One page that needs nothing else: the JSON, and a script that draws the matrix from it.

use super::{Report, json};

pub fn html(report: &Report) -> String {
    // Without a `<`, nothing that a case printed can end the element that holds the data.
    include_str!("matrix.html").replacen("REPORT", &json(report).replace('<', "\\u003c"), 1)
}
