//! A receipt as an SVG picture: the rates at each budget, and each run's memory under its limit.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::receipt::{Outcome, Receipt, Spread};
use crate::size::MIB;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

const FONT: &str = "sans-serif";
const PEER: RGBColor = RGBColor(170, 170, 170);

fn colour(index: usize) -> RGBColor {
    let all =
        [(60, 60, 70), (0, 114, 178), (0, 158, 115), (230, 159, 0), (213, 94, 0), (204, 121, 167)];
    let (red, green, blue) = all[index % all.len()];
    RGBColor(red, green, blue)
}

pub fn plot(receipt: &Receipt) -> String {
    let mut svg = String::new();
    draw(receipt, SVGBackend::with_string(&mut svg, (1080, 400)).into_drawing_area())
        .expect("drawing into a string cannot fail");
    svg
}

fn draw(receipt: &Receipt, root: Area<'_>) -> Drawn {
    root.fill(&WHITE)?;
    let panels = root.titled(&receipt.title(), (FONT, 22))?.split_evenly((1, 3));
    for (phase, title) in ["prefill, tokens/s", "decode, tokens/s"].into_iter().enumerate() {
        let mut bars = Vec::new();
        for (index, outcome) in receipt.results.iter().enumerate() {
            let name =
                if outcome.against.is_empty() { outcome.budget_name() } else { "nibmul".into() };
            bars.extend(
                [outcome.prefill_rate, outcome.decode_rate][phase]
                    .map(|rate| (name, rate, colour(index))),
            );
            for (number, peer) in (1..).zip(&outcome.against) {
                bars.extend(
                    [peer.prefill_rate, peer.decode_rate][phase]
                        .map(|rate| (format!("peer {number}"), rate, PEER)),
                );
            }
        }
        rates(&panels[phase], title, &bars)?;
    }
    memory(&panels[2], &receipt.results)?;
    root.present()
}

/// A bar for each median, with a whisker over its range.
fn rates(area: &Area<'_>, title: &str, bars: &[(String, Spread, RGBColor)]) -> Drawn {
    let top = 1.12 * bars.iter().map(|bar| bar.1.max).fold(1e-9, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 18))
        .margin(10)
        .x_label_area_size(30)
        .y_label_area_size(40)
        .build_cartesian_2d(0.0..bars.len().max(1) as f64, 0.0..top)?;
    let whole =
        |value: &f64| if top < 10.0 { format!("{value:.1}") } else { format!("{value:.0}") };
    chart
        .configure_mesh()
        .disable_mesh()
        .x_labels(0)
        .y_label_formatter(&whole)
        .label_style((FONT, 14))
        .draw()?;
    let centred = |vertical| TextStyle::from((FONT, 14)).pos(Pos::new(HPos::Center, vertical));
    for (index, (name, rate, colour)) in bars.iter().enumerate() {
        let (x, plot) = (index as f64 + 0.5, chart.plotting_area());
        plot.draw(&Rectangle::new([(x - 0.36, 0.0), (x + 0.36, rate.median)], colour.filled()))?;
        plot.draw(&PathElement::new([(x, rate.min), (x, rate.max)], BLACK))?;
        plot.draw(&Text::new(
            format!("{:.1}", rate.median),
            (x, rate.max + top / 100.0),
            centred(VPos::Bottom),
        ))?;
        let ((left, bottom), origin) = (chart.backend_coord(&(x, 0.0)), area.get_base_pixel());
        area.draw_text(name, &centred(VPos::Top), (left - origin.0, bottom - origin.1 + 8))?;
    }
    Ok(())
}

fn memory(area: &Area<'_>, results: &[Outcome]) -> Drawn {
    let mib = |bytes: u64| bytes as f64 / MIB as f64;
    let samples = || results.iter().flat_map(|outcome| &outcome.rss_timeline);
    let budgets = results.iter().filter_map(|outcome| outcome.budget_bytes);
    let top = 1.08 * mib(samples().map(|sample| sample.1).chain(budgets).max().unwrap_or(MIB));
    let end = samples().map(|sample| sample.0).fold(0.1, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption("memory, MiB (dashed: the budget)", (FONT, 18))
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(45)
        .build_cartesian_2d(0.0..end, 0.0..top)?;
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.disable_mesh()
        .x_labels(6)
        .x_desc("seconds")
        .y_label_formatter(&whole)
        .label_style((FONT, 14))
        .draw()?;
    for (index, outcome) in results.iter().enumerate() {
        if let Some(budget) = outcome.budget_bytes.map(mib) {
            chart.draw_series(DashedLineSeries::new(
                [(0.0, budget), (end, budget)],
                5,
                4,
                colour(index).into(),
            ))?;
        }
        let line = outcome.rss_timeline.iter().map(|&(seconds, bytes)| (seconds, mib(bytes)));
        chart.draw_series(LineSeries::new(line, colour(index).stroke_width(2)))?;
    }
    Ok(())
}
