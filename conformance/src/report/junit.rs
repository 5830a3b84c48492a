//! JUnit XML, with a test suite for each target. Only what fails the run is a `failure`.

use super::{Case, Report, Status, Verdict};

pub fn junit(report: &Report) -> String {
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
    for (index, target) in report.targets.iter().enumerate() {
        let name = format!("{}.{}", report.source, target.label);
        xml += &suite(&name, report.column(index).collect());
    }
    if !report.problems.is_empty() {
        let mut verdict = Verdict::new(Status::Fail, report.problems.join("\n"));
        verdict.finding = Some(super::Finding::Regression);
        xml += &suite(report.source, vec![(&Case::new("lists", "lists"), &verdict)]);
    }
    xml + "</testsuites>\n"
}

fn suite(name: &str, results: Vec<(&Case, &Verdict)>) -> String {
    let (name, tests) = (escape(name), results.len());
    let (mut cases, mut failures, mut skipped) = (String::new(), 0, 0);
    for (case, verdict) in results {
        let message = escape(&format!("{}: {}", verdict.status.word(), verdict.summary));
        let body = if verdict.is_bad() {
            failures += 1;
            format!(r#"<failure message="{message}">{}</failure>"#, escape(&verdict.output))
        } else if verdict.status != Status::Pass {
            skipped += 1;
            format!(r#"<skipped message="{message}"/>"#)
        } else {
            String::new()
        };
        let (case, time) = (escape(&case.name), verdict.seconds);
        cases += &format!(r#"<testcase classname="{name}" name="{case}" time="{time:.3}">"#);
        cases += &(body + "</testcase>\n");
    }
    let counts = format!(r#"tests="{tests}" failures="{failures}" skipped="{skipped}""#);
    format!("<testsuite name=\"{name}\" {counts}>\n{cases}</testsuite>\n")
}

/// XML cannot hold most control characters at all.
fn escape(text: &str) -> String {
    let is_illegal = |it| matches!(it, '\0'..='\x08' | '\x0b'..='\x1f' | '\u{fffe}' | '\u{ffff}');
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace('"', "&quot;").replace(is_illegal, "\u{fffd}")
}
