//! Reads the CSV files of a trace, as people and spreadsheets save them.

use std::path::Path;

use csv::StringRecord;

use crate::error::{CellError, Error, FileError};
use crate::text::read_text;

const DELIMITERS: [u8; 3] = *b",;\t";
/// How many lines may stand above the one that names the columns.
const MAX_TITLE_LINES: usize = 20;
/// A row whose label has only such words sums other rows up.
const SUMMARY_WORDS: [&str; 10] = [
    "average", "avg", "grand", "mean", "sub", "subtotal", "sum", "summary", "total", "totals",
];

/// The cells of one line, in the order of the columns that were asked for.
pub(crate) struct Row<'a> {
    names: &'a [&'static str],
    pub(crate) cells: Vec<&'a str>,
}

impl Row<'_> {
    pub(crate) fn number(&self, column: usize, max: u32) -> Result<u32, CellError> {
        let (name, text) = (self.names[column], self.cells[column]);
        let number = whole_number(text).and_then(|number| u32::try_from(number).ok());
        let number = number.filter(|number| *number <= max);
        number.ok_or_else(|| CellError::NotWholeNumber {
            name,
            text: text.to_owned(),
            max,
        })
    }
}

/// Also as `64000.0` or `6.4E+04`. `64.000` is refused, since it may mean 64,000.
fn whole_number(text: &str) -> Option<u64> {
    let may_be_grouped = (text.split_once('.'))
        .is_some_and(|(_, rest)| rest.len() == 3 && rest.bytes().all(|byte| byte.is_ascii_digit()));
    let number: f64 = text.parse().ok().filter(|_| !may_be_grouped)?;
    number.to_string().parse().ok()
}

/// Where each of `names` is in a header. `Cpu Milli` is `cpu_milli`.
fn positions(header: &StringRecord, names: &[&str]) -> Vec<Option<usize>> {
    let position = |name: &&str| {
        let mut cells = header.iter();
        cells.position(|cell| cell.replace([' ', '-'], "_").eq_ignore_ascii_case(name))
    };
    names.iter().map(position).collect()
}

fn records(text: &str, delimiter: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .delimiter(delimiter)
        .from_reader(text.as_bytes())
        .into_records()
}

/// The delimiter, and the record among the first that names most of the columns.
fn find_header(text: &str, names: &[&str]) -> Option<(u8, usize, Vec<Option<usize>>)> {
    let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
        let first = records(text, delimiter).take(MAX_TITLE_LINES + 1);
        let first = first.map_while(Result::ok).enumerate();
        first.map(move |(number, header)| (delimiter, number, positions(&header, names)))
    });
    candidates.min_by_key(|(.., columns)| columns.iter().filter(|at| at.is_none()).count())
}

/// Tells the rows that sum others up from the data.
struct Totals {
    /// Of the data so far, by column; `None` for one that holds more than numbers.
    sums: Vec<Option<u64>>,
    rows: usize,
    /// Every row so far had a label with a digit, such as `node-07`.
    labels_are_numbered: bool,
}

impl Totals {
    /// A row of data may happen to equal the sum of those above it, so its label must set it apart too.
    fn is_summary(&self, label: &str, cells: &[&str]) -> bool {
        let lower = label.to_lowercase();
        let mut words = lower
            .split([' ', '-', '_', ':'])
            .filter(|word| !word.is_empty());
        if !label.is_empty() && words.all(|word| SUMMARY_WORDS.contains(&word)) {
            return true;
        }
        let mut columns = self.sums.iter().zip(cells);
        self.rows > 1
            && self.labels_are_numbered
            && !is_numbered(label)
            && columns.all(|(sum, cell)| sum.is_none() || *sum == whole_number(cell))
    }

    fn add(&mut self, label: &str, cells: &[&str]) {
        for (sum, cell) in self.sums.iter_mut().zip(cells) {
            *sum = sum.and_then(|sum| sum.checked_add(whole_number(cell)?));
        }
        self.rows += 1;
        self.labels_are_numbered &= is_numbered(label);
    }
}

fn is_numbered(label: &str) -> bool {
    label.contains(|character: char| character.is_ascii_digit())
}

/// The last of `names` may be missing. Titles, empty rows and rows of totals are left out.
pub(crate) fn read_rows<T>(
    path: &Path,
    names: &[&'static str],
    read: impl FnMut(&Row<'_>) -> Result<T, CellError>,
) -> Result<Vec<T>, Error> {
    let rows = read_text(path).and_then(|text| parse(&text, names, read));
    rows.map_err(|problem| problem.in_file(path))
}

fn parse<T>(
    text: &str,
    names: &[&'static str],
    mut read: impl FnMut(&Row<'_>) -> Result<T, CellError>,
) -> Result<Vec<T>, FileError> {
    let (delimiter, header, columns) = find_header(text, names).ok_or(FileError::Empty)?;
    if let Some(missing) = columns[..names.len() - 1].iter().position(Option::is_none) {
        return Err(FileError::NoColumn(names[missing]));
    }
    let label_column = (0..).find(|at| !columns.contains(&Some(*at)));
    let mut totals = Totals {
        sums: vec![Some(0); names.len()],
        rows: 0,
        labels_are_numbered: true,
    };
    let mut rows = Vec::new();
    for record in records(text, delimiter).skip(header + 1) {
        let record = record?;
        let cell = |at: Option<usize>| at.and_then(|at| record.get(at)).unwrap_or("");
        let (label, cells) = (
            cell(label_column),
            Vec::from_iter(columns.iter().copied().map(cell)),
        );
        if record.iter().all(str::is_empty) || totals.is_summary(label, &cells) {
            continue;
        }
        totals.add(label, &cells);
        let line = record.position().map_or(0, csv::Position::line);
        rows.push(
            read(&Row { names, cells }).map_err(|problem| FileError::Cell { line, problem })?,
        );
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: &str = "sn,cpu_milli,gpu,model\nn1,1000,1,T4\nn2,1000,1,T4\n";

    fn gpus(text: &str) -> Result<Vec<u32>, FileError> {
        parse(text, &["cpu_milli", "gpu", "model"], |row| {
            row.number(0, 10_000).and(row.number(1, 8))
        })
    }

    #[test]
    fn totals_are_not_data_but_a_row_that_equals_them_is() {
        for total in [
            "Total,2000,2,",
            "Grand total:,,2,",
            ",2000,2,",
            "Summe,2000,2,",
            "Average,1000,1,",
        ] {
            assert_eq!(
                gpus(&format!("{NODES}\n{total}\n")).unwrap(),
                [1, 1],
                "{total}"
            );
        }
        for node in ["n3,2000,2,T4", "total-1,2000,2,T4", "spare,1000,2,T4"] {
            assert_eq!(
                gpus(&format!("{NODES}{node}")).unwrap(),
                [1, 1, 2],
                "{node}"
            );
        }
    }

    #[test]
    fn a_spreadsheets_forms_give_the_same_rows_or_an_error_with_the_line() {
        for text in [
            NODES.replace(',', ";"),
            NODES.replace(',', "\t"),
            NODES.replace("1000", "1.0E+03"),
            NODES.replace("cpu_milli", "Cpu Milli"),
            format!("sep=,\nOur nodes,,\n\n{NODES}"),
        ] {
            assert_eq!(gpus(&text).unwrap(), [1, 1], "{text}");
        }
        for number in ["1.000", "1.5", "-1", "NaN"] {
            let error = gpus(&NODES.replace("1000", number))
                .unwrap_err()
                .to_string();
            assert!(error.starts_with("line 2: cpu_milli is"), "{error}");
        }
    }
}
