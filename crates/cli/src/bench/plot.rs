//! Draws a report as SVG.

use std::fs;
use std::ops::Range;
use std::path::Path;

use plotters::coord::Shift;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;

use super::report::{Report, Row};
use crate::{Fallible, show};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const FONT: &str = "sans-serif";

/// Refuses a name that would only fail, or mislead, after the measurement.
pub fn check_name(path: &Path) -> Fallible {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        return Err(format!("--plot draws SVG, so end the name {} with .svg", path.display()).into());
    }
    Ok(())
}

pub fn draw(report: &Report, path: &Path) -> Fallible {
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (1200, 500)).into_drawing_area();
        page.fill(&WHITE)?;
        let (left, right) =
            page.margin(10, 0, 0, 0).titled(&report.title(), (FONT, 24))?.split_horizontally(600);
        let times = extent(report, |row| row.latency_us);
        let times = (times.start / 1.5..times.end * 1.5).log_scale();
        panel(&left, report, "latency (µs)", times, |row| row.latency_us)?;
        let fastest = extent(report, |row| row.bandwidth_gb_s).end.max(1e-3);
        panel(&right, report, "bandwidth (GB/s)", 0.0..fastest * 1.1, |row| row.bandwidth_gb_s)?;
        page.present()?;
    }
    Ok(fs::write(path, svg).map_err(|cause| format!("{} cannot be written: {cause}", path.display()))?)
}

fn extent(report: &Report, value: fn(&Row) -> f64) -> Range<f64> {
    let values = report.rows.iter().map(value);
    values.clone().fold(f64::INFINITY, f64::min)..values.fold(0.0, f64::max)
}

/// One curve for each variant. Sizes double, so their positions in the list are a logarithmic axis.
fn panel<Axis>(
    area: &DrawingArea<SVGBackend, Shift>,
    report: &Report,
    name: &str,
    axis: Axis,
    value: fn(&Row) -> f64,
) -> Fallible
where
    Axis: plotters::coord::ranged1d::AsRangedCoord<Value = f64>,
    Axis::CoordDescType: ValueFormatter<f64>,
{
    let sizes: Vec<_> = report.sizes().collect();
    let mut chart = ChartBuilder::on(area)
        .margin(20)
        .margin_right(35)
        .x_label_area_size(45)
        .y_label_area_size(70)
        .build_cartesian_2d(0..(sizes.len() - 1).max(1), axis)?;
    chart
        .configure_mesh()
        .x_labels(8)
        .x_label_formatter(&|&index| {
            sizes.get(index).map(|rows| show::bytes(rows[0].bytes)).unwrap_or_default()
        })
        .y_label_formatter(&|value| ((value * 1e4).round() / 1e4).to_string())
        .x_desc("size")
        .y_desc(name)
        .label_style((FONT, 16))
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .draw()?;
    for (variant, (row, colour)) in sizes[0].iter().zip(COLOURS.iter().cycle()).enumerate() {
        let style = colour.filled().stroke_width(2);
        let points = sizes.iter().map(|rows| value(&rows[variant])).enumerate();
        chart
            .draw_series(LineSeries::new(points, style).point_size(3))?
            .label(&row.variant)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16)).background_style(WHITE.mix(0.8));
    Ok(legend.draw()?)
}
