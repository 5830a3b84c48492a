//! Puts tables into a Markdown page, each between `<!-- NAME -->` and `<!-- /NAME -->`.

use std::path::Path;
use std::{fs, io};

use crate::chart;
use crate::report::Table;

/// The tables that the chart shows. It is drawn only if all of them were measured.
const CHARTED: [&str; 5] = ["syscalls", "work", "overlay", "rw", "parallel"];

/// The chart goes beside the page, under the same name.
pub fn update(page: &Path, tables: &[Table]) -> io::Result<()> {
    let mut text = fs::read_to_string(page)?;
    for Table { name, markdown, .. } in tables {
        let (open, close) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->\n"));
        let table = format!("{open}\n{markdown}\n");
        match text.find(&open).zip(text.find(&close)).filter(|(start, end)| start < end) {
            Some((start, end)) => text.replace_range(start..end, &table),
            None => text += &format!("\n{table}{close}"),
        }
    }
    fs::write(page, text)?;

    let charted: Vec<_> = tables.iter().filter(|it| CHARTED.contains(&it.name.as_str())).collect();
    if charted.len() == CHARTED.len() {
        fs::write(page.with_extension("svg"), chart::draw(&charted))?;
    }
    Ok(())
}
