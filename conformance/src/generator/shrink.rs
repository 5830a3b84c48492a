//! Makes a sequence as small as it can be and still differ in the same way.

use anyhow::Result;

use super::difference::Difference;
use super::sequence::Sequence;

/// `compare` runs candidates in one sandbox, which costs little more than running one. In the
/// result, no call and no flag can be left out.
pub fn shrink(
    mut best: Difference,
    compare: impl Fn(&[Sequence]) -> Result<Vec<Option<Difference>>>,
) -> Result<Difference> {
    let size = |it: &Difference| it.sequence.calls.iter().map(String::len).sum::<usize>();
    let kind = best.kind();
    for candidates in [without_calls, without_flags, without_calls] {
        loop {
            let alike = compare(&candidates(&best.sequence))?.into_iter().flatten();
            let Some(smaller) = alike.filter(|it| it.kind() == kind).min_by_key(size) else {
                break;
            };
            best = smaller;
        }
    }
    Ok(best)
}

/// Without each run of 1, 4 and 16 calls.
fn without_calls(Sequence { calls }: &Sequence) -> Vec<Sequence> {
    let starts = |len| (0..calls.len()).step_by(len).map(move |start| (start, start + len));
    let runs = [16, 4, 1].into_iter().flat_map(starts);
    let rests = runs.map(|(start, end)| [&calls[..start], &calls[end.min(calls.len())..]].concat());
    rests.filter(|calls| !calls.is_empty()).map(Sequence::new).collect()
}

/// Without each flag that follows a `|`.
fn without_flags(sequence: &Sequence) -> Vec<Sequence> {
    let mut candidates = Vec::new();
    for (index, call) in sequence.calls.iter().enumerate() {
        for (at, _) in call.match_indices('|') {
            let rest =
                call[at + 1..].trim_start_matches(|it: char| it.is_alphanumeric() || it == '_');
            let mut candidate = sequence.clone();
            candidate.calls[index] = format!("{}{rest}", &call[..at]);
            // Without these, a call could wait for ever, or map memory anywhere.
            if !["NONBLOCK", "FIXED"]
                .iter()
                .any(|it| call[at..call.len() - rest.len()].contains(it))
            {
                candidates.push(candidate);
            }
        }
    }
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_calls_and_flags_that_matter_are_left() {
        // A kernel whose `read` fails after an `open` with `O_APPEND`.
        let compare = |sequence: &Sequence| {
            let has = |calls: &[String]| calls.iter().any(|call| call.contains("O_APPEND"));
            let fails = |at: usize| sequence.calls[at] == "read()" && has(&sequence.calls[..at]);
            let results =
                (0..sequence.calls.len()).map(|at| if fails(at) { "EIO\n" } else { "0\n" });
            let linux = "0\n".repeat(sequence.calls.len());
            Difference::between(sequence, &linux, &results.collect::<String>())
        };
        let sequence = Sequence::parse("dup()\nopen(0|O_SYNC|O_APPEND)\nsync()\nread()\ndup()");
        let first = compare(&sequence.unwrap()).unwrap();
        let shrunk = shrink(first, |all| Ok(all.iter().map(compare).collect())).unwrap();
        assert_eq!(shrunk.sequence.calls, ["open(0|O_APPEND)", "read()"]);
    }
}
