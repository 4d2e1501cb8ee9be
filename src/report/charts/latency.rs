//! Latency against the load, as a rate and as tokens for each GPU.

use plotters::style::RGBColor;

use super::plot::{
    Axis, BUDGET, Chart, HPos, INK, Key, Mark, PALETTE, Plot, Series, Shape, Spot, shortened,
};
use crate::domain::{Limit, text};
use crate::report::curves::{Curve, Curves};

/// Trials closer than these shares of the axes would print their numbers over each other.
const CROWDED: Spot = (0.05, 0.07);

fn series(curve: &Curve) -> Option<Series> {
    Some(Series {
        id: curve.row.candidate.id.clone(),
        is_shown: curve.is_shown,
    })
}

fn candidate_keys(curves: &Curves) -> Vec<Key> {
    let key = |(curve, colour): (&Curve, RGBColor)| {
        let rank = curve.row.rank.map(|rank| format!("{rank}. "));
        let mut key = Key::patch(rank.unwrap_or_default() + &curve.row.label(), colour);
        key.swatch.series = series(curve);
        key
    };
    curves.drawn.iter().zip(PALETTE).map(key).collect()
}

fn title(what: &str, curves: &Curves) -> String {
    let shown = curves.drawn.iter().filter(|curve| curve.is_shown).count();
    match curves.measured {
        all if all > shown => format!("{what}, for {shown} of {all} candidates"),
        _ => what.to_owned(),
    }
}

fn with_budget(x: Axis, curves: &Curves, limit: &Limit) -> Plot {
    let name = format!("{} (ms)", shortened(&limit.key(), 36));
    let (right, y) = (x.range.end, limit.max_ms);
    let mut plot = Plot::new(x, Axis::from_zero(&name, curves.highest_ms(limit)));
    if curves.has_budget {
        let words = format!("budget: {}", text::duration(limit.max_s()));
        plot.marks.extend([
            Shape::Line(vec![(0.0, y), (right, y)], 2)
                .coloured(BUDGET)
                .class("budget"),
            Shape::Text((0.0, y), (4, -11), HPos::Left, words).coloured(BUDGET),
        ]);
    }
    plot
}

fn line(plot: &Plot, points: Vec<Spot>, place: usize) -> Mark {
    let width = if place == 0 { 3 } else { 1 };
    Shape::Line(plot.trace(points), width)
        .coloured(PALETTE[place])
        .class("line")
}

/// The winner's interval, and its recommended rate.
fn verdict(plot: &Plot, curve: &Curve, line: &[Spot]) -> Vec<Mark> {
    let mut marks = Vec::new();
    if let Some(((low, high), rate)) = curve.row.interval().zip(curve.row.rate())
        && curve.is_modelled()
    {
        let [slow, fast] =
            [low, high].map(|end| plot.trace(line.iter().map(|(x, ms)| (x * end / rate, *ms))));
        let corner = slow
            .last()
            .zip(fast.last())
            .map(|(slow, fast)| (fast.0, slow.1));
        let outline = slow.into_iter().chain(corner).chain(fast.into_iter().rev());
        marks.push(
            Shape::Band(outline.collect())
                .coloured(PALETTE[0])
                .class("band"),
        );
    }
    if let Some(rate) = curve.row.recommended {
        let (top, share) = ((rate, plot.y.range.end), rate / plot.x.range.end);
        let side = if share > 0.5 { HPos::Right } else { HPos::Left };
        let words = format!("recommended: {} req/s", text::figure(rate));
        marks.extend([
            Shape::Dashed([top, (rate, 0.0)])
                .coloured(INK)
                .class("recommended"),
            Shape::Text(top, (0, -13), side, words).coloured(INK),
        ]);
    }
    marks
}

/// One that is too slow for the plot lands on its top edge. Only the first candidate's are numbered.
fn trials(plot: &Plot, curve: &Curve, limit: &Limit, place: usize) -> Vec<Mark> {
    let (right, top) = (plot.x.range.end, plot.y.range.end);
    let (mut marks, mut numbered) = (Vec::new(), Vec::<Spot>::new());
    for (point, ms) in curve
        .measured(limit)
        .filter(|(point, _)| point.rate <= right)
    {
        let (trial, spot) = (point.trial, (point.rate, ms.min(top)));
        let tip = format!(
            "{}, trial {}: {} {} at {}, on {}",
            curve.row.candidate.id,
            trial.number,
            limit.key(),
            text::duration(ms / 1e3),
            trial.plan.load,
            text::count(trial.judgement.judged, "request")
        );
        let shape = if trial.judgement.within_budget() {
            Shape::Dot(spot)
        } else {
            Shape::Ring(spot)
        };
        marks.push(shape.coloured(PALETTE[place]).class("trial").tip(tip));
        let is_near = |(x, y): &Spot| {
            (x - spot.0).abs() < CROWDED.0 * right && (y - spot.1).abs() < CROWDED.1 * top
        };
        if place == 0 && !numbered.iter().any(is_near) {
            numbered.push(spot);
            let number = Shape::Text(spot, (5, 11), HPos::Left, trial.number.to_string());
            marks.push(number.coloured(INK).class("number"));
        }
    }
    marks
}

fn add(plot: &mut Plot, curve: &Curve, marks: Vec<Mark>) {
    plot.marks.extend(marks.into_iter().map(|mark| Mark {
        series: series(curve),
        ..mark
    }));
}

fn line_key(first: &Curve) -> Key {
    let label = match first.is_modelled() {
        true => "the long run, by a model fitted to the trials",
        false => "from trial to trial",
    };
    Key::line(label, INK)
}

/// One plot for each limit of the budget.
pub fn against_rate(curves: &Curves) -> Option<Chart> {
    let (first, mut keys) = (curves.drawn.first()?, candidate_keys(curves));
    keys.extend([
        Key::new(
            "a trial within the budget, with its number",
            Shape::Dot(Key::CENTRE),
            INK,
        ),
        Key::new(
            "a trial beyond it; at the top edge, off the chart",
            Shape::Ring(Key::CENTRE),
            INK,
        ),
        line_key(first),
    ]);
    if first.is_modelled() {
        let square = vec![(0.1, 0.1), (0.9, 0.1), (0.9, 0.9), (0.1, 0.9)];
        keys.push(Key::new(
            "its 90% interval",
            Shape::Band(square),
            PALETTE[0],
        ));
    }
    let right = curves.drawn.iter().map(Curve::reach).fold(0.0, f64::max);
    let plot = |(index, limit): (usize, &Limit)| {
        let mut plot = with_budget(
            Axis::from_zero("request rate (req/s)", right),
            curves,
            limit,
        );
        // The first is drawn last, on top.
        for (place, curve) in curves.drawn.iter().enumerate().rev() {
            let points = curve.line((index, limit));
            let mut marks = if place == 0 {
                verdict(&plot, curve, &points)
            } else {
                Vec::new()
            };
            marks.push(line(&plot, points, place));
            marks.extend(trials(&plot, curve, limit, place));
            add(&mut plot, curve, marks);
        }
        plot
    };
    Some(Chart {
        title: title("Latency against rate", curves),
        plots: curves.limits.iter().enumerate().map(plot).collect(),
        keys,
    })
}

/// For a reader who may want another budget. It has the lines that the ranking rests on, since a short trial's luck
/// would seem to contradict them.
pub fn against_throughput(curves: &Curves) -> Option<Chart> {
    let limit = curves.limits.first()?;
    let tokens_per_request = |curve: &Curve| Some(curve.row.tokens_per_gpu()? / curve.row.rate()?);
    let reaches = curves
        .drawn
        .iter()
        .filter_map(|curve| Some(tokens_per_request(curve)? * curve.reach()));
    let x = Axis::from_zero("output tokens/s per GPU", reaches.reduce(f64::max)?);
    let mut plot = with_budget(x, curves, limit);
    for (place, curve) in curves.drawn.iter().enumerate().rev() {
        let points = curve.line((0, limit)).into_iter();
        let points = points.filter_map(|(rate, ms)| Some((tokens_per_request(curve)? * rate, ms)));
        let mark = line(&plot, points.collect(), place).tip(curve.row.candidate.id.clone());
        add(&mut plot, curve, vec![mark]);
    }
    let mut keys = candidate_keys(curves);
    keys.push(line_key(curves.drawn.first()?));
    Some(Chart {
        title: title("Latency against throughput", curves),
        plots: vec![plot],
        keys,
    })
}
