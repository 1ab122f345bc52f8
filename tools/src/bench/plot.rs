//! Line plots in SVG, with object sizes on the x axis and a logarithmic y axis.

use std::collections::BTreeSet;

use super::page::escape;
use crate::table;

const WIDTH: f64 = 380.0;
const HEIGHT: f64 = 220.0;
/// `LEFT`, `RIGHT`, `TOP` and `BOTTOM` are the edges of the area inside the axes.
const LEFT: f64 = 58.0;
const RIGHT: f64 = WIDTH - 26.0;
const TOP: f64 = 28.0;
const BOTTOM: f64 = HEIGHT - 24.0;

const MAX_SIZE_LABELS: usize = 6;

pub(super) struct Line {
    pub(super) name: String,
    pub(super) class: &'static str,
    pub(super) dashes: &'static str,
    /// The points, in order of size. Each value must be above 0, for the logarithm.
    pub(super) points: Vec<(usize, f64)>,
}

/// The axes, which several plots can share.
pub(super) struct Plot {
    unit: &'static str,
    sizes: Vec<usize>,
    /// The powers of ten at the bottom and at the top of the y axis.
    decades: (i32, i32),
}

/// Escapes text for HTML.
/// Formats a value of the y axis so that it fits in the margin.
fn label(value: f64, decade: i32) -> String {
    match decade {
        6.. => format!("{:.0} M", value / 1e6),
        4.. => format!("{:.0} k", value / 1e3),
        _ => format!("{value:.*}", (-decade).max(0) as usize),
    }
}

impl Line {
    /// Renders a sample of the line, with its name.
    pub(super) fn legend_entry(&self) -> String {
        let Self { class, dashes, .. } = self;
        let sample = format!(r#"<polyline points="0,5 28,5" stroke-dasharray="{dashes}"/>"#);
        format!(
            r#"<span><svg class="{class}" width="28" height="10">{sample}</svg> {}</span> "#,
            escape(&self.name)
        )
    }
}

impl Plot {
    /// Chooses axes that hold all the points of `lines`.
    pub(super) fn fitting<'a>(unit: &'static str, lines: impl Iterator<Item = &'a Line>) -> Self {
        let points: Vec<_> = lines.flat_map(|line| &line.points).collect();
        let decades = || points.iter().map(|(_, value)| value.log10().floor() as i32);
        let sizes: BTreeSet<_> = points.iter().map(|(size, _)| *size).collect();
        let decades = (decades().min().unwrap_or(0), decades().max().unwrap_or(0) + 1);
        Self { unit, sizes: sizes.into_iter().collect(), decades }
    }

    fn x(&self, size: usize) -> f64 {
        let place = self.sizes.partition_point(|it| *it < size) as f64;
        let share = if self.sizes.len() > 1 { place / (self.sizes.len() - 1) as f64 } else { 0.5 };
        LEFT + share * (RIGHT - LEFT)
    }

    fn y(&self, value: f64) -> f64 {
        let (low, high) = self.decades;
        BOTTOM - (value.log10() - f64::from(low)) / f64::from(high - low) * (BOTTOM - TOP)
    }

    pub(super) fn draw(&self, title: &str, lines: &[Line]) -> String {
        let mut svg =
            format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">"#);
        svg += &format!(r#"<text class="title" x="{LEFT}" y="16">{title}</text>"#);
        let (low, high) = self.decades;
        let steps: &[u8] = if high - low > 2 { &[1] } else { &[1, 2, 5] };
        for (step, decade) in
            (low..high).flat_map(|it| steps.iter().map(move |step| (*step, it))).chain([(1, high)])
        {
            let value = f64::from(step) * 10f64.powi(decade);
            let (y, label) = (self.y(value), label(value, decade));
            svg += &format!(
                r#"<line class="grid" x1="{LEFT}" x2="{RIGHT}" y1="{y:.1}" y2="{y:.1}"/>"#
            );
            svg += &format!(
                r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#,
                LEFT - 8.0,
                y + 4.0
            );
        }
        for size in self.sizes.iter().step_by(self.sizes.len().div_ceil(MAX_SIZE_LABELS).max(1)) {
            let (x, y) = (self.x(*size), BOTTOM + 17.0);
            svg += &format!(
                r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{}</text>"#,
                table::size(*size)
            );
        }
        lines.iter().for_each(|line| svg += &self.draw_line(line));
        svg + "</svg>\n"
    }

    fn draw_line(&self, Line { name, class, dashes, points }: &Line) -> String {
        let (mut path, mut dots) = (String::new(), String::new());
        for &(size, value) in points {
            let (x, y, tooltip) = (
                self.x(size),
                self.y(value),
                format!("{name}, {}: {value:.1} {}", table::size(size), self.unit),
            );
            path += &format!("{x:.1},{y:.1} ");
            dots += &format!(
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="3"><title>{}</title></circle>"#,
                escape(&tooltip)
            );
        }
        format!(
            r#"<g class="{class}"><polyline points="{path}" stroke-dasharray="{dashes}"/>{dots}</g>"#
        )
    }
}
