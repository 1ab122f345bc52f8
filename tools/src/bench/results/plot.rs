//! Line plots in SVG.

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

const MAX_LABELS: usize = 6;

/// A line with more points than this has small dots, which would otherwise hide it.
const MAX_LARGE_DOTS: usize = 16;

pub(super) struct Line {
    pub(super) name: String,
    pub(super) class: &'static str,
    pub(super) dashes: &'static str,
    /// The points, from left to right. On a logarithmic axis, each value must be above 0.
    pub(super) points: Vec<(f64, f64)>,
}

pub(super) enum Axis {
    /// These sizes lie at even distances.
    Sizes(Vec<usize>),
    /// The axis runs from 0 to `end`, and its labels have this unit.
    Linear { end: f64, unit: &'static str },
    /// The axis runs between these two powers of ten.
    Logarithmic(i32, i32),
}

/// The axes, which several plots can share.
pub(super) struct Plot {
    pub(super) unit: &'static str,
    pub(super) x: Axis,
    pub(super) y: Axis,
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

fn points<'a>(lines: impl IntoIterator<Item = &'a Line>) -> impl Iterator<Item = (f64, f64)> {
    lines.into_iter().flat_map(|line| line.points.iter().copied())
}

/// Returns the distance between the labels of a linear axis: 1, 2 or 5 times a power of ten.
fn round_step(end: f64) -> f64 {
    let least = end / (MAX_LABELS - 1) as f64;
    let decade = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|it| it * decade)
        .into_iter()
        .find(|step| *step >= least)
        .unwrap_or(10.0 * decade)
}

/// Formats a number so that it fits in the margin.
fn short(value: f64) -> String {
    let (factor, suffix) = [(1e6, " M"), (1e3, " k")]
        .into_iter()
        .find(|it| value >= f64::max(it.0, 1e4))
        .unwrap_or((1.0, ""));
    format!("{}{suffix}", (value / factor * 1e4).round() / 1e4)
}

impl Axis {
    pub(super) fn sizes_for<'a>(lines: impl IntoIterator<Item = &'a Line>) -> Self {
        Self::Sizes(
            BTreeSet::from_iter(points(lines).map(|(size, _)| size as usize)).into_iter().collect(),
        )
    }

    pub(super) fn linear_for(lines: &[Line]) -> Self {
        let highest = points(lines).map(|(_, value)| value).fold(1.0, f64::max);
        Self::Linear { end: (highest / round_step(highest)).ceil() * round_step(highest), unit: "" }
    }

    pub(super) fn logarithmic_for<'a>(lines: impl IntoIterator<Item = &'a Line>) -> Self {
        let decades =
            BTreeSet::from_iter(points(lines).map(|(_, value)| value.log10().floor() as i32));
        Self::Logarithmic(
            decades.first().map_or(0, |it| *it),
            decades.last().map_or(1, |it| it.saturating_add(1)),
        )
    }

    /// Returns how far along the axis a value lies, from 0 to 1.
    fn share(&self, value: f64) -> f64 {
        match self {
            Self::Sizes(sizes) if sizes.len() < 2 => 0.5,
            Self::Sizes(sizes) => {
                sizes.partition_point(|it| (*it as f64) < value) as f64 / (sizes.len() - 1) as f64
            }
            Self::Linear { end, .. } => value / end.max(f64::MIN_POSITIVE),
            Self::Logarithmic(low, high) => {
                (value.log10() - f64::from(*low)) / f64::from(high - low)
            }
        }
    }

    /// Returns the values that get a label.
    fn ticks(&self) -> Vec<f64> {
        match *self {
            Self::Sizes(ref sizes) => sizes
                .iter()
                .step_by(sizes.len().div_ceil(MAX_LABELS).max(1))
                .map(|it| *it as f64)
                .collect(),
            Self::Linear { end, .. } => (0..MAX_LABELS)
                .map(|n| n as f64 * round_step(end))
                .filter(|it| *it <= end * 1.001)
                .collect(),
            Self::Logarithmic(low, high) => {
                let steps: &[f64] = if high - low > 2 { &[1.0] } else { &[1.0, 2.0, 5.0] };
                let within = (low..high)
                    .flat_map(|decade| steps.iter().map(move |step| step * 10f64.powi(decade)));
                within.chain([10f64.powi(high)]).collect()
            }
        }
    }

    fn label(&self, value: f64) -> String {
        match self {
            Self::Sizes(_) => table::size(value as usize),
            Self::Linear { unit, .. } => short(value) + unit,
            Self::Logarithmic(..) => short(value),
        }
    }
}

impl Plot {
    fn x(&self, value: f64) -> f64 {
        LEFT + self.x.share(value) * (RIGHT - LEFT)
    }

    fn y(&self, value: f64) -> f64 {
        BOTTOM - self.y.share(value) * (BOTTOM - TOP)
    }

    pub(super) fn draw(&self, title: &str, lines: &[Line]) -> String {
        let mut svg =
            format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">"#);
        svg += &format!(r#"<text class="title" x="{LEFT}" y="16">{title}</text>"#);
        for value in self.y.ticks() {
            let (y, label) = (self.y(value), self.y.label(value));
            svg += &format!(
                r#"<line class="grid" x1="{LEFT}" x2="{RIGHT}" y1="{y:.1}" y2="{y:.1}"/>"#
            );
            svg += &format!(
                r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#,
                LEFT - 8.0,
                y + 4.0
            );
        }
        for value in self.x.ticks() {
            let (x, y, label) = (self.x(value), BOTTOM + 17.0, self.x.label(value));
            svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#);
        }
        lines.iter().for_each(|line| svg += &self.draw_line(line));
        svg + "</svg>\n"
    }

    fn draw_line(&self, Line { name, class, dashes, points }: &Line) -> String {
        let (mut path, mut dots) = (String::new(), String::new());
        let (radius, width) = if points.len() > MAX_LARGE_DOTS { (1.2, 1.2) } else { (3.0, 2.0) };
        for &(place, value) in points {
            let tooltip =
                escape(&format!("{name}, {}: {value:.1} {}", self.x.label(place), self.unit));
            let (x, y) = (self.x(place), self.y(value));
            path += &format!("{x:.1},{y:.1} ");
            dots += &format!(
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}"><title>{tooltip}</title></circle>"#
            );
        }
        let line = format!(
            r#"<polyline points="{path}" stroke-dasharray="{dashes}" style="stroke-width: {width}"/>"#
        );
        format!(r#"<g class="{class}">{line}{dots}</g>"#)
    }
}
