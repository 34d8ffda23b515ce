//! Prints each figure as it is measured, and then all figures as one table.

use std::time::Duration;

use crate::outcome::Outcome;
use crate::step::Step;

pub const KSR: &str = "ksr";
/// This column shows what the servers do with no reflector.
pub const SERVERS: &str = "floor";
pub const COLD_SYNC: &str = "Cold sync";

#[derive(Clone)]
pub struct Figure {
    label: String,
    value: f64,
    unit: &'static str,
    decimals: usize,
}

impl Figure {
    pub fn seconds(label: impl Into<String>, time: Duration) -> Self {
        Self { label: label.into(), value: time.as_secs_f64(), unit: " s", decimals: 2 }
    }

    pub fn millis(label: impl Into<String>, time: Duration) -> Self {
        Self { label: label.into(), value: time.as_secs_f64() * 1e3, unit: " ms", decimals: 1 }
    }

    pub fn mib(label: impl Into<String>, value: f64) -> Self {
        Self { label: label.into(), value, unit: " MiB", decimals: 1 }
    }

    pub fn number(label: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { label: label.into(), value, unit, decimals: 1 }
    }

    /// Returns the median and the 99th percentile.
    pub fn percentiles(label: &str, mut times: Vec<Duration>) -> Vec<Self> {
        times.sort_unstable();
        let figure =
            |rank: usize| Self::millis(format!("{label}, p{rank}"), times[(times.len() * rank).div_ceil(100) - 1]);
        [50, 99].map(figure).into()
    }

    pub fn count(label: impl Into<String>, count: usize) -> Self {
        Self { label: label.into(), value: count as f64, unit: "", decimals: 0 }
    }

    fn text(&self) -> String {
        format!("{:.*}{}", self.decimals, self.value, self.unit)
    }
}

/// Measures `runs` times, counting from 1, and returns the medians.
pub async fn repeat(runs: u32, mut measure: impl AsyncFnMut(u32) -> Outcome<Vec<Figure>>) -> Outcome<Vec<Figure>> {
    let mut all = Vec::new();
    for run in 1..=runs {
        let figures = measure(run).await?;
        eprintln!("  run {run} of {runs}: {}", in_a_row(&figures));
        all.push(figures);
    }
    Ok(medians(&all))
}

/// Returns the median of each figure, taken separately.
fn medians(runs: &[Vec<Figure>]) -> Vec<Figure> {
    let mut figures = runs[0].clone();
    for (position, figure) in figures.iter_mut().enumerate() {
        figure.value = median(runs.iter().map(|run| run[position].value).collect());
    }
    figures
}

/// For an even number of values, returns the greater of the middle two.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn in_a_row(figures: &[Figure]) -> String {
    figures.iter().map(Figure::text).collect::<Vec<_>>().join(", ")
}

/// This collects the runs of several columns that are measured alternately.
#[derive(Default)]
pub struct Runs(Vec<(String, Outcome<Vec<Figure>>)>);

impl Runs {
    pub fn add(&mut self, column: &str, outcome: Outcome<Vec<Figure>>) {
        eprintln!("  {column}: {}", outcome.as_deref().map_or_else(Clone::clone, in_a_row));
        self.0.push((column.to_owned(), outcome));
    }

    /// Records the medians of each column.
    pub fn record(mut self, step: Step, report: &mut Report) {
        while let Some((column, _)) = self.0.first().cloned() {
            let runs: Outcome<Vec<_>> =
                self.0.extract_if(.., |(each, _)| *each == column).map(|(_, run)| run).collect();
            eprintln!("{column}: {step}");
            report.record(&column, step, runs.map(|runs| medians(&runs)));
        }
    }
}

#[derive(Default)]
pub struct Report {
    results: Vec<(String, Step, Outcome<Vec<Figure>>)>,
}

impl Report {
    pub fn record(&mut self, column: &str, step: Step, outcome: Outcome<Vec<Figure>>) {
        match &outcome {
            Ok(figures) => figures.iter().for_each(|figure| eprintln!("  {}: {}", figure.label, figure.text())),
            Err(why) => eprintln!("  failed: {why}"),
        }
        self.results.push((column.to_owned(), step, outcome));
    }

    pub fn failed_columns(&self) -> impl Iterator<Item = &String> {
        self.results.iter().filter(|(.., outcome)| outcome.is_err()).map(|(column, ..)| column)
    }

    /// Each figure of another column is followed by its ratio to ksr's.
    pub fn table(&self) -> String {
        let mut columns = vec![KSR];
        for (column, ..) in &self.results {
            if !columns.contains(&column.as_str()) {
                columns.push(column);
            }
        }
        let mut rows = vec![[""].iter().chain(&columns).map(|&heading| heading.to_owned()).collect()];
        for (step, label) in self.labels() {
            let mut row = vec![label.to_owned(), self.cell(KSR, step, label)];
            for column in &columns[1..] {
                row.push(self.cell(column, step, label) + &ratio(self.figure(column, label), self.figure(KSR, label)));
            }
            rows.push(row);
        }
        let failures = self.results.iter().filter_map(|(column, step, outcome)| {
            outcome.as_ref().err().map(|why| format!("\n{column}, {step}: {why}"))
        });
        aligned(&rows) + &failures.collect::<String>()
    }

    fn labels(&self) -> Vec<(Step, &str)> {
        let mut labels = Vec::new();
        for (_, step, outcome) in &self.results {
            for figure in outcome.iter().flatten() {
                if !labels.contains(&(*step, figure.label.as_str())) {
                    labels.push((*step, figure.label.as_str()));
                }
            }
        }
        labels.sort_by_key(|(step, _)| *step);
        labels
    }

    fn figure(&self, column: &str, label: &str) -> Option<&Figure> {
        let results = self.results.iter().filter(|(name, ..)| name == column);
        results.flat_map(|(.., outcome)| outcome.iter().flatten()).find(|figure| figure.label == label)
    }

    fn cell(&self, column: &str, step: Step, label: &str) -> String {
        let has_failed =
            self.results.iter().any(|(name, each, outcome)| name == column && *each == step && outcome.is_err());
        match self.figure(column, label) {
            Some(figure) => figure.text(),
            None if has_failed => "unfinished".to_owned(),
            None => String::new(),
        }
    }
}

fn ratio(above: Option<&Figure>, below: Option<&Figure>) -> String {
    match (above, below) {
        (Some(above), Some(below)) if below.value > 0.0 => format!(" ({:.2}x)", above.value / below.value),
        _ => String::new(),
    }
}

/// Leaves out a column that has only its heading.
fn aligned(rows: &[Vec<String>]) -> String {
    let mut lines = vec![String::new(); rows.len()];
    for column in (0..rows[0].len()).filter(|&column| rows[1..].iter().any(|row| !row[column].is_empty())) {
        let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
        for (line, row) in lines.iter_mut().zip(rows) {
            let cell = &row[column];
            line.push_str(&if column == 0 { format!("{cell:width$}") } else { format!("   {cell:>width$}") });
        }
    }
    lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
}
