//! Draws the ratios of tables as an SVG: a line for each row, and on it a dot for each target.

use crate::report::{Table, three_digits};
use crate::samples::Sample;

const WIDTH: f64 = 860.0;
/// Where the titles end and the dots begin, and the room to their right.
const LEFT: f64 = 270.0;
const RIGHT: f64 = 30.0;
const LINE: f64 = 22.0;
/// The axis is logarithmic, and has a mark at each of these powers of two.
const POWERS: std::ops::RangeInclusive<i32> = -4..=7;
/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [&str; 5] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00"];

/// The tables must have the same columns.
pub fn draw(tables: &[&Table]) -> String {
    let mut lines = Vec::new();
    for table in tables {
        let heading = table.title.split(',').next().unwrap_or_default();
        lines.push((format!("{heading}: geometric mean"), "bold", table.means()));
        lines.extend(
            table.ratios.iter().map(|(title, row)| (title.to_string(), "normal", row.clone())),
        );
    }
    let (top, bottom) = (2.5 * LINE, (lines.len() as f64 + 2.5) * LINE);
    let height = bottom + 2.0 * LINE;
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(10.0, LINE, "", "Time against native; less is better"),
    ];
    let names = tables.first().map_or(&[][..], |table| &table.columns[1..]);
    for (index, (name, colour)) in names.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let x = LEFT + 110.0 * index as f64;
        svg.extend([dot(x, LINE, colour), text(x + 10.0, LINE, "", name)]);
    }
    for ratio in POWERS.map(|power| 2_f64.powi(power)) {
        let (x, stroke) = (place(ratio), if ratio == 1.0 { "#333" } else { "#ddd" });
        svg.push(format!(r#"<path d="M{x:.1} {}V{bottom}" stroke="{stroke}"/>"#, top - LINE / 2.0));
        svg.push(text(x, bottom + LINE / 2.0, r#" text-anchor="middle""#, &format!("{ratio}x")));
    }
    for (index, (title, weight, ratios)) in lines.iter().enumerate() {
        draw_line(&mut svg, top + LINE * index as f64, title, weight, &ratios[1..]);
    }
    svg.join("\n") + "\n</svg>\n"
}

fn draw_line(svg: &mut Vec<String>, y: f64, title: &str, weight: &str, ratios: &[Option<Sample>]) {
    svg.push(text(10.0, y, &format!(r#" font-weight="{weight}""#), title));
    let stroke = if weight == "bold" { "#999" } else { "#eee" };
    svg.push(format!(r#"<path d="M{LEFT} {y}H{}" stroke="{stroke}"/>"#, WIDTH - RIGHT));
    for (ratio, colour) in ratios.iter().zip(COLOURS.iter().cycle()) {
        svg.extend(ratio.map(|ratio| dot(place(ratio.value), y, colour)));
    }
    if let Some(Some(Sample { value, .. })) = ratios.first() {
        let style = format!(r#" text-anchor="end" font-size="11" fill="{}""#, COLOURS[0]);
        svg.push(text(place(*value) - 8.0, y, &style, &three_digits(*value)));
    }
}

fn place(ratio: f64) -> f64 {
    let (least, most) = (f64::from(*POWERS.start()), f64::from(*POWERS.end()));
    LEFT + (WIDTH - LEFT - RIGHT) * (ratio.log2().clamp(least, most) - least) / (most - least)
}

fn dot(x: f64, y: f64, colour: &str) -> String {
    format!(r#"<circle cx="{x:.1}" cy="{y}" r="5" fill="{colour}"/>"#)
}

fn text(x: f64, y: f64, attributes: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y}" dy="0.35em"{attributes}>{text}</text>"#)
}
