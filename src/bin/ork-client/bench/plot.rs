//! Throughput against M, as SVG.

use std::collections::{BTreeMap, BTreeSet};

use ork_protocol::plain_text;

use super::Timing;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 440.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = 590.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 380.0;
/// From the Okabe-Ito palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];

/// GOP/s by M, for each backend. Several weights count as their work over their time.
fn curves(timings: &[Timing]) -> BTreeMap<String, Vec<(usize, f64)>> {
    let mut sums: BTreeMap<String, BTreeMap<usize, (f64, f64)>> = BTreeMap::new();
    for timing in timings {
        let sum = sums.entry(timing.backend_label()).or_default().entry(timing.m).or_default();
        *sum = (sum.0 + timing.operations(), sum.1 + timing.seconds);
    }
    let rate = |(m, (operations, seconds))| (m, operations / seconds / 1e9);
    sums.into_iter().map(|(label, sums)| (label, sums.into_iter().map(rate).collect())).collect()
}

pub fn svg(title: &str, timings: &[Timing]) -> String {
    let curves = curves(timings);
    let ms: BTreeSet<usize> = timings.iter().map(|timing| timing.m).collect();
    let octave = |m: &usize| (*m as f64).log2();
    let (first, last) = (ms.first().map_or(0.0, octave), ms.last().map_or(0.0, octave));
    let x = |m| LEFT + (RIGHT - LEFT) * (octave(&m) - first) / (last - first).max(1.0);
    let step = tick_step(curves.values().flatten().map(|point| point.1).fold(1e-6, f64::max));
    let y = |rate: f64| BOTTOM - (BOTTOM - TOP) * rate / (5.0 * step);

    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(LEFT, 22.0, "start", title),
        text(LEFT - 8.0, TOP - 14.0, "end", "GOP/s"),
        text((LEFT + RIGHT) / 2.0, BOTTOM + 44.0, "middle", "M (rows of X)"),
    ];
    for rate in (0..=5u8).map(|tick| f64::from(tick) * step) {
        parts.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(rate)));
        let label = (rate * 1e7).round() / 1e7;
        parts.push(text(LEFT - 8.0, y(rate) + 4.0, "end", &label.to_string()));
    }
    let mut free_from = 0.0;
    for &m in &ms {
        if x(m) >= free_from {
            parts.push(text(x(m), BOTTOM + 20.0, "middle", &m.to_string()));
            free_from = x(m) + 36.0;
        }
    }
    let legend_rows = (0u8..).map(|row| TOP + 22.0 * f64::from(row));
    for (((label, curve), colour), row) in curves.iter().zip(COLOURS).zip(legend_rows) {
        let points: Vec<_> =
            curve.iter().map(|&(m, rate)| format!("{:.1},{:.1}", x(m), y(rate))).collect();
        parts.push(format!(
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#,
            points.join(" ")
        ));
        parts.extend(curve.iter().map(|&(m, rate)| dot(x(m), y(rate), colour)));
        parts.push(dot(RIGHT + 28.0, row, colour));
        parts.push(text(RIGHT + 40.0, row + 4.0, "start", label));
    }
    parts.join("\n") + "\n</svg>\n"
}

/// The smallest round number of which five reach `largest`.
fn tick_step(largest: f64) -> f64 {
    let decade = 10f64.powf((largest / 5.0).log10().floor());
    let steps = [1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 8.0].map(|factor| factor * decade);
    steps.into_iter().find(|step| 5.0 * step >= largest).unwrap_or(10.0 * decade)
}

fn dot(x: f64, y: f64, colour: &str) -> String {
    format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#)
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    let content =
        plain_text(content).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{content}</text>"#)
}
