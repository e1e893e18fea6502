//! Columns, and `key = value` lists.

use std::fmt::{self, Display};

use console::measure_text_width;

/// A table's row from values of any types.
macro_rules! row {
    ($($cell:expr),+ $(,)?) => { vec![$($cell.to_string()),+] };
}
pub(crate) use row;

pub(crate) struct Table {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// `header` has the columns' names, separated by `|`.
    pub(crate) fn new(header: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let clean = |row: Vec<String>| row.iter().map(|text| cell(text)).collect();
        Self {
            header: header.split('|').map(cell).collect(),
            rows: rows.into_iter().map(clean).collect(),
        }
    }

    pub(crate) fn with_column(mut self, name: &str, values: impl Iterator<Item: Display>) -> Self {
        self.header.push(cell(name));
        for (row, value) in self.rows.iter_mut().zip(values) {
            row.push(cell(&value.to_string()));
        }
        self
    }

    /// Drops the named columns unless `wanted`.
    pub(crate) fn only_if(mut self, wanted: bool, names: &str) -> Self {
        for name in names.split('|').filter(|_| !wanted) {
            if let Some(column) = self.header.iter().position(|title| title == name) {
                for row in self.rows.iter_mut().chain([&mut self.header]) {
                    row.remove(column);
                }
            }
        }
        self
    }

    pub(crate) fn print(&self) {
        super::say!("{self}");
    }

    pub(crate) fn print_or(&self, if_empty: &str) {
        if self.rows.is_empty() {
            super::say!("{if_empty}");
        } else {
            self.print();
        }
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> = [&self.header].into_iter().chain(&self.rows).collect();
        align(f, &rows, "  ")
    }
}

#[derive(Default)]
pub(crate) struct Pairs(Vec<Vec<String>>);

impl Pairs {
    pub(crate) fn with(mut self, key: &str, value: impl Display) -> Self {
        self.0.push(vec![cell(key), cell(&value.to_string())]);
        self
    }

    /// Leaves the line out if there is no value, or an empty one.
    pub(crate) fn optional(self, key: &str, value: Option<impl Display>) -> Self {
        match value.map(|value| value.to_string()) {
            Some(value) if !value.is_empty() => self.with(key, value),
            _ => self,
        }
    }

    pub(crate) fn print(&self) {
        super::say!("{self}");
    }
}

impl<K: AsRef<str>, V: Display> FromIterator<(K, V)> for Pairs {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let add = |pairs: Self, (key, value): (K, V)| pairs.with(key.as_ref(), value);
        entries.into_iter().fold(Self::default(), add)
    }
}

impl Display for Pairs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str(NONE);
        }
        align(f, &self.0.iter().collect::<Vec<_>>(), " = ")
    }
}

const NONE: &str = "<none>";

/// One line, and never empty, so that a script can count columns.
fn cell(text: &str) -> String {
    if text.is_empty() {
        return NONE.into();
    }
    super::printable(text)
        .replace('\n', "\\n")
        .replace('\t', "\\t")
}

fn align(f: &mut fmt::Formatter<'_>, rows: &[&Vec<String>], gap: &str) -> fmt::Result {
    let mut widths = Vec::new();
    for row in rows {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(*row) {
            *width = measure_text_width(cell).max(*width);
        }
    }
    for (number, row) in rows.iter().enumerate() {
        f.write_str(if number == 0 { "" } else { "\n" })?;
        for (column, cell) in row.iter().enumerate() {
            f.write_str(cell)?;
            if column + 1 < row.len() {
                f.write_str(&" ".repeat(widths[column] - measure_text_width(cell)))?;
                f.write_str(gap)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_in_any_script() {
        let table = Table::new("Name|Hidden|Count", [row!["日本語", 0, 1], row!["", 0, 22]]);
        let expected = "Name    Count\n日本語  1\n<none>  22";
        assert_eq!(table.only_if(false, "Hidden").to_string(), expected);
    }

    #[test]
    fn a_cell_cannot_steer_the_terminal_or_forge_a_row() {
        let pairs = Pairs::default().with("ID", "a\x1b[2J\nb\r");
        assert_eq!(pairs.to_string(), r"ID = a\u{1b}[2J\nb\r");
    }
}
