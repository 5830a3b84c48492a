//! Differential testing: random sequences of syscalls, run on Linux and on each target.

mod difference;
mod grammar;
mod sequence;
mod shrink;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use difference::{Difference, Tolerances};
use grammar::Grammar;
use sequence::{Interpreter, Sequence, split};
use syscalls::Sysno;

use crate::lists::Lists;
use crate::pool::{Pool, progress};
use crate::report::{Case, Report, Rigour, Status, Verdict};
use crate::target::{Stage, Target, is_root};

/// How many seeds share a sandbox.
const BATCH: usize = 250;
/// How many more times Linux runs a sequence that differs, to show that it agrees with itself.
const RETRIALS: usize = 2;

pub struct Campaign {
    grammar: Grammar,
    themes: Vec<&'static str>,
    seeds: Vec<u64>,
    shrink_limit: usize,
    folder: Option<PathBuf>,
}

/// What came of some seeds.
#[derive(Default)]
struct Tally {
    /// How many times each syscall was made.
    calls: BTreeMap<String, u64>,
    /// How many sequences each remark applies to.
    remarks: BTreeMap<String, u64>,
    /// By kind and target: the seeds, and the first difference.
    differences: BTreeMap<(String, usize), (Vec<u64>, Difference)>,
}

/// Linux comes first among the targets.
struct Bench<'a> {
    interpreter: Interpreter,
    tolerances: Tolerances,
    targets: &'a [Target],
}

impl Campaign {
    pub fn new(
        first_seed: u64,
        count: u64,
        wanted: Vec<String>,
        shrink_limit: usize,
        folder: Option<PathBuf>,
    ) -> Result<Self> {
        ensure!(count <= 10_000_000, "--count is at most 10000000; go on from there with --seed");
        let grammar = Grammar::new();
        let mut themes = grammar.themes();
        themes.dedup();
        for theme in &wanted {
            ensure!(
                themes.contains(&&**theme),
                "no theme is {theme}; they are {}",
                themes.join(", ")
            );
        }
        themes.retain(|theme| wanted.is_empty() || wanted.iter().any(|it| it == theme));
        // In a user namespace, Linux would have only one user.
        themes.retain(|&theme| theme != "permissions" || is_root());
        ensure!(!themes.is_empty(), "the theme permissions needs root");
        if let Some(folder) = &folder {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
        }
        let seeds = (first_seed..).filter(|&seed| themes.contains(&grammar.theme(seed)));
        let seeds = seeds.take(count as usize).collect();
        Ok(Self { grammar, themes, seeds, shrink_limit, folder })
    }

    pub fn run(&self, targets: &[Target], stage: &Stage, pool: Pool) -> Result<Report> {
        let bench = Bench::new(targets, stage)?;
        let bar = progress("sequences", self.seeds.len());
        let tallies = pool.map(&Vec::from_iter(self.seeds.chunks(BATCH)), |seeds| {
            let sequences: Vec<_> = seeds.iter().map(|&seed| self.grammar.sequence(seed)).collect();
            bench.tally(seeds, &sequences).inspect(|_| bar.inc(seeds.len() as u64))
        })?;
        drop(bar);
        let Tally { calls, remarks, differences } =
            tallies.into_iter().fold(Tally::default(), Tally::merge);

        let differences: Vec<_> = differences.into_iter().enumerate().collect();
        let bar = progress("shrinking", differences.len());
        let mut cases = pool.map(&differences, |(rank, ((kind, index), (seeds, first)))| {
            let (mut difference, label) = (first.clone(), &targets[*index].label);
            if *rank < self.shrink_limit {
                difference = shrink::shrink(difference, |all| bench.unexplained(*index, all))?;
            }
            bar.inc(1);
            let origin =
                format!("# From seed {}; {} in all differ like this.\n", seeds[0], seeds.len());
            let (name, text) = (format!("{label}-{kind}"), origin + &difference.describe(label));
            if let Some(file) = self.folder.as_ref().map(|it| it.join(format!("{name}.calls"))) {
                fs::write(&file, &text)
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
            let mut case = bench.case(name, difference.syscall());
            case.results[*index] = failure(&difference, text);
            Ok(case)
        })?;
        cases.extend(
            calls.iter().map(|(name, count)| bench.case(format!("{name}: {count} calls"), name)),
        );

        let mut report = bench.report(cases);
        let (count, calls) = (self.seeds.len(), calls.values().sum::<u64>());
        report
            .notes
            .push(format!("{count} sequences of {calls} calls, on {}.", self.themes.join(", ")));
        report.notes.extend(remarks.iter().map(|(remark, count)| format!("{count} {remark}")));
        Ok(report)
    }
}

pub fn replay(files: &[PathBuf], targets: &[Target], stage: &Stage) -> Result<Report> {
    let bench = Bench::new(targets, stage)?;
    let mut cases = Vec::new();
    for file in files {
        let name = file.display().to_string();
        let sequence = Sequence::parse(&crate::commands::read(file)?).context(name.clone())?;
        let run = |target| {
            let transcripts = bench.interpreter.run(target, std::slice::from_ref(&sequence));
            transcripts.map(|all| all.concat()).context(name.clone())
        };
        let (linux, mut case) = (run(&targets[0])?, bench.case(name.clone(), "replay"));
        let lines = sequence.calls.iter().zip(linux.lines());
        case.results[0].output =
            lines.map(|(call, result)| format!("{call}  # {result}\n")).collect();
        for (target, verdict) in targets.iter().zip(&mut case.results).skip(1) {
            if let Some(difference) = Difference::between(&sequence, &linux, &run(target)?) {
                *verdict = failure(&difference, difference.describe(&target.label));
            }
        }
        cases.push(case);
    }
    Ok(bench.report(cases))
}

fn failure(difference: &Difference, text: String) -> Verdict {
    Verdict { summary: difference.summary(), ..Verdict::new(Status::Fail, text) }
}

impl<'a> Bench<'a> {
    fn new(targets: &'a [Target], stage: &Stage) -> Result<Self> {
        Ok(Self { interpreter: Interpreter::new(stage)?, tolerances: Tolerances::new(), targets })
    }

    fn compare(
        &self,
        index: usize,
        sequences: &[Sequence],
        linux: &[String],
    ) -> Result<Vec<Option<Difference>>> {
        let actual = self.interpreter.run(&self.targets[index], sequences)?;
        let all = sequences.iter().zip(linux).zip(&actual);
        Ok(all
            .map(|((sequence, linux), actual)| Difference::between(sequence, linux, actual))
            .collect())
    }

    fn unexplained(&self, index: usize, sequences: &[Sequence]) -> Result<Vec<Option<Difference>>> {
        let linux = self.interpreter.run(&self.targets[0], sequences)?;
        let differences = self.compare(index, sequences, &linux)?.into_iter();
        Ok(differences.map(|it| it.filter(|it| self.tolerances.explain(it).is_none())).collect())
    }

    fn tally(&self, seeds: &[u64], sequences: &[Sequence]) -> Result<Tally> {
        let mut tally = Tally::default();
        for call in sequences.iter().flat_map(|sequence| &sequence.calls) {
            *tally.calls.entry(split(call).1.into()).or_default() += 1;
        }
        let linux = self.interpreter.run(&self.targets[0], sequences)?;
        for (index, Target { label, .. }) in self.targets.iter().enumerate().skip(1) {
            let mut suspects = Vec::new();
            for (at, difference) in self.compare(index, sequences, &linux)?.into_iter().enumerate()
            {
                let Some(difference) = difference else { continue };
                match self.tolerances.explain(&difference) {
                    Some(it) => {
                        tally.remark(format!("tolerated on {label}, {}: {}", it.name, it.reason))
                    }
                    None => suspects.push((at, difference)),
                }
            }
            let again = suspects.iter().flat_map(|(_, it)| vec![it.sequence.clone(); RETRIALS]);
            let again = self.interpreter.run(&self.targets[0], &again.collect::<Vec<_>>())?;
            for ((at, difference), trials) in suspects.into_iter().zip(again.chunks(RETRIALS)) {
                if trials
                    .iter()
                    .all(|trial| trial.lines().zip(linux[at].lines()).all(|(a, b)| a == b))
                {
                    let entry = tally.differences.entry((difference.kind(), index));
                    entry.or_insert((Vec::new(), difference)).0.push(seeds[at]);
                } else {
                    tally.remark(format!("not compared on {label}: Linux disagrees with itself."));
                }
            }
        }
        Ok(tally)
    }

    /// One that passes everywhere.
    fn case(&self, name: String, subject: &str) -> Case {
        let results = vec![Verdict::new(Status::Pass, String::new()); self.targets.len()];
        let syscalls = BTreeSet::from_iter(subject.parse::<Sysno>().map(|_| subject.into()));
        Case { results, syscalls, ..Case::new(name, subject) }
    }

    fn report(&self, cases: Vec<Case>) -> Report {
        let references = vec![Some(0); self.targets.len()];
        let mut report = Report::new("generator", self.targets, &references, cases);
        report.judge(Rigour::Match, &Lists::default());
        report
    }
}

impl Tally {
    fn remark(&mut self, remark: String) {
        *self.remarks.entry(remark).or_default() += 1;
    }

    fn merge(mut self, other: Self) -> Self {
        for (own, other) in [(&mut self.calls, other.calls), (&mut self.remarks, other.remarks)] {
            other.into_iter().for_each(|(key, count)| *own.entry(key).or_default() += count);
        }
        for (key, (seeds, difference)) in other.differences {
            self.differences.entry(key).or_insert((Vec::new(), difference)).0.extend(seeds);
        }
        self
    }
}
