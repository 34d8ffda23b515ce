//! Figures, printed as they come and then as one table.

use std::time::Duration;

use crate::outcome::Outcome;
use crate::step::Step;

/// The column for what the servers do with no reflector.
pub const SERVERS: &str = "servers alone";
pub const COLD_SYNC: &str = "Cold sync";
pub const FLOOR: &str = "Floor";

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

    pub fn count(label: impl Into<String>, count: usize) -> Self {
        Self { label: label.into(), value: count as f64, unit: "", decimals: 0 }
    }

    fn text(&self) -> String {
        format!("{:.*}{}", self.decimals, self.value, self.unit)
    }
}

/// The median of each figure by itself. Of an even number of runs, the worse of the middle two.
pub fn medians(runs: &[Vec<Figure>]) -> Vec<Figure> {
    let median = |position: usize| {
        let mut figures: Vec<_> = runs.iter().map(|run| &run[position]).collect();
        figures.sort_by(|a, b| a.value.total_cmp(&b.value));
        figures[figures.len() / 2].clone()
    };
    (0..runs[0].len()).map(median).collect()
}

pub fn show_run(run: u32, runs: u32, figures: &[Figure]) {
    let values: Vec<_> = figures.iter().map(Figure::text).collect();
    eprintln!("  run {run} of {runs}: {}", values.join(", "));
}

pub struct Report {
    /// ksr, and then the peers.
    programs: Vec<String>,
    results: Vec<(String, Step, Outcome<Vec<Figure>>)>,
}

impl Report {
    pub fn new(programs: Vec<String>) -> Self {
        Self { programs, results: Vec::new() }
    }

    pub fn record(&mut self, column: &str, step: Step, outcome: Outcome<Vec<Figure>>) {
        match &outcome {
            Ok(figures) => figures.iter().for_each(|figure| eprintln!("  {}: {}", figure.label, figure.text())),
            Err(why) => eprintln!("  failed: {why}"),
        }
        self.results.push((column.to_owned(), step, outcome));
    }

    pub fn only_peers_failed(&self) -> bool {
        self.results.iter().all(|(column, _, outcome)| outcome.is_ok() || self.programs[1..].contains(column))
    }

    pub fn table(&self) -> String {
        let (ksr, peers) = (&self.programs[0], &self.programs[1..]);
        let columns: Vec<_> = self.programs.iter().map(String::as_str).chain([SERVERS]).collect();
        let mut heading = vec![String::new()];
        heading.extend(columns.iter().map(|&column| column.to_owned()));
        heading.extend(peers.iter().map(|peer| format!("{peer} / ksr")));
        heading.push("ksr / floor".to_owned());
        let mut rows = vec![heading];
        for (step, label) in self.labels() {
            let ours = self.figure(ksr, label);
            let mut row = vec![label.to_owned()];
            row.extend(columns.iter().map(|column| self.cell(column, step, label)));
            row.extend(peers.iter().map(|peer| ratio(self.figure(peer, label), ours)));
            row.push(ratio(ours, self.figure(SERVERS, FLOOR).filter(|_| label == COLD_SYNC)));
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
        if self.results.iter().any(|(name, each, outcome)| name == column && *each == step && outcome.is_err()) {
            return "unfinished".to_owned();
        }
        self.figure(column, label).map(Figure::text).unwrap_or_default()
    }
}

fn ratio(above: Option<&Figure>, below: Option<&Figure>) -> String {
    match (above, below) {
        (Some(above), Some(below)) if below.value > 0.0 => format!("{:.2}", above.value / below.value),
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
