//! Results for people and for programs, and failures.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long, help_heading = None::<&str>)]
    json: bool,
}

impl Format {
    pub fn print(&self, report: &(impl Display + Serialize)) -> Result<ExitCode> {
        let text = match self.json {
            true => serde_json::to_string_pretty(report).doing("write JSON")? + "\n",
            false => report.to_string(),
        };
        match io::stdout().write_all(text.as_bytes()) {
            // The reader has seen enough.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written.doing("write the output")?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Writes rows in aligned columns.
pub fn table(f: &mut fmt::Formatter<'_>, indent: usize, rows: &[Vec<String>]) -> fmt::Result {
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(row.get(column)?.len())).max().unwrap_or(0) + 2
    };
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    for row in rows {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        writeln!(f, "{:indent$}{}", "", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure {
    pub message: String,
    pub status: u8,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), status: 1 }
    }

    /// The status is that of clap's own complaints.
    pub fn usage(message: impl Display) -> Self {
        Self { status: 2, ..Self::new(message) }
    }

    pub fn report(self) -> ExitCode {
        eprintln!("wirecm: {}", self.message);
        self.status.into()
    }
}

pub trait Doing<T> {
    /// Says what could not be done.
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|error| Failure::new(format!("cannot {action}: {error}")))
    }
}
