//! Which of a server's steps became slower between two measurements of one candidate, by their performance models.

use super::cause::{Cause, NOTABLE};
use crate::conclude::row::Row;
use crate::domain::{EngineLimits, Fit, Purpose, Traffic, Trial, text};
use crate::estimate::Change;
use crate::performance::{Observed, Pace, PrefixCache};
use crate::stats::Z90;
use crate::stats::sample::standard_error;

/// The front end is known to this share of a first token's time, since only whole fits tell it from prefill.
const FRONT_END_SHARE: f64 = 0.3;
/// Chosen: steps of all kinds have gained the same fixed cost if their gains are within this factor.
const ALIKE: f64 = 1.5;
/// A trial is matched in this many parts too, whose scatter gives the error.
const PARTS: usize = 4;
/// Student's t at 90% for the parts of two trials.
const T90: f64 = 1.94;
/// The error that the parts of a trial have in common. Set on development seeds.
const SHARED_ERROR: f64 = 0.015;

fn fit<'a>(row: &Row<'a>) -> Option<&'a Fit> {
    row.state.finding(row.workload)?.fit.as_ref()
}

fn longest_trial<'a>(row: &Row<'a>) -> Option<&'a Trial> {
    row.telling_trials(row.workload)
        .filter(|trial| !trial.client_limited)
        .max_by_key(|trial| trial.completed)
}

fn lone_step_s(row: &Row) -> Option<f64> {
    let mut trials = row.state.trials_of(row.workload);
    let lone = trials.rfind(|trial| trial.plan.purpose == Purpose::Alone)?;
    Some(lone.metrics.get("mean_tpot_ms")? / 1e3)
}

/// One form of the step time, scaled to some requests.
struct Matched {
    /// With a factor each for prefill and decode.
    fit: Fit,
    pace: Pace,
    /// The logarithm of one factor for both.
    slowness: f64,
}

/// One run's longest trial.
struct Night {
    whole: Matched,
    parts: Vec<Matched>,
    /// The whole again, in the form of the new run's fit.
    reformed: Matched,
}

pub struct Steps {
    nights: [Night; 2],
    lone_gain_s: Option<f64>,
}

impl Steps {
    pub fn of(rows: [&Row; 2], traffic: &Traffic) -> Option<Steps> {
        let (old, new) = (fit(rows[0])?, fit(rows[1])?);
        let usual = rows[0].metric("mean_concurrency").unwrap_or(1.0);
        let sequences = usual.min(old.limits.max_seqs.into()).max(1.0);
        let first_token_s = Pace::of(&old.cost, old.limits, traffic, 1.0).first_token_s();
        let front_end_rise_s = Some(new.cost.front_end - old.cost.front_end)
            .filter(|rise_s| *rise_s > FRONT_END_SHARE * first_token_s)
            .unwrap_or(0.0);
        let night = |row: &Row, front_end: f64| {
            let run = row
                .run
                .folder
                .load_run(&row.candidate.id, longest_trial(row)?)
                .ok()?;
            let own = fit(row)?;
            let observed = Observed::new(&run, 0..0, PrefixCache::primed(traffic, own.limits));
            let matched = |form: &Fit, observed: &Observed| {
                // The graphs belong to the form, or a cap that moves them would look like a change of speed.
                let limits = EngineLimits {
                    unusual_graph: form.limits.largest_graph().try_into().ok(),
                    ..own.limits
                };
                let mut fit = Fit {
                    limits,
                    cost: form.cost,
                    pipelined: form.pipelined,
                    ..own.clone()
                };
                fit.cost.front_end = front_end;
                let (paced, slowness) = observed.matching_pace(&fit);
                Matched {
                    pace: Pace::of(&paced.cost, form.limits, traffic, sequences),
                    fit: paced,
                    slowness,
                }
            };
            Some(Night {
                whole: matched(old, &observed),
                parts: observed
                    .parts(PARTS)
                    .map(|part| matched(old, &part))
                    .collect(),
                reformed: matched(new, &observed),
            })
        };
        let lone_s = lone_step_s(rows[0]).zip(lone_step_s(rows[1]));
        Some(Steps {
            nights: [
                night(rows[0], old.cost.front_end)?,
                night(rows[1], old.cost.front_end + front_end_rise_s)?,
            ],
            lone_gain_s: lone_s.map(|(was_s, now_s)| now_s - was_s),
        })
    }

    pub fn fits(&self) -> [&Fit; 2] {
        self.nights.each_ref().map(|night| &night.whole.fit)
    }

    /// The logarithm of the factor by which all steps together take longer, and its error.
    pub fn slowdown(&self) -> (f64, f64) {
        self.rise(|it| it.slowness)
    }

    fn change(&self, logarithm: impl Fn(&Matched) -> f64) -> Change {
        let (rise, error) = self.rise(logarithm);
        Change::new(rise.exp(), error)
    }

    /// `logarithm` is that of a time. How much the answer depends on the form counts as error too.
    fn rise(&self, logarithm: impl Fn(&Matched) -> f64) -> (f64, f64) {
        let [was, now] = &self.nights;
        let rise = logarithm(&now.whole) - logarithm(&was.whole);
        let reformed = logarithm(&now.reformed) - logarithm(&was.reformed);
        let scatter = |night: &Night| {
            let parts: Vec<f64> = night.parts.iter().map(&logarithm).collect();
            standard_error(&parts).unwrap_or(NOTABLE)
        };
        let error = (T90 / Z90 * scatter(was).hypot(scatter(now))).hypot(rise - reformed);
        (rise, error.hypot(SHARED_ERROR))
    }

    pub fn causes(&self) -> Vec<Cause> {
        let [was, now] = self.nights.each_ref().map(|night| &night.whole.pace);
        let slower = |change: Change| Some(change).filter(|it| it.low > 0.0 && it.share > NOTABLE);
        let prefill = slower(self.change(|it| it.pace.prefill_s.ln()))
            // A short prompt's prefill is read from a TTFT that is mostly something else.
            .filter(|_| now.prefill_s - was.prefill_s > NOTABLE * was.first_token_s());
        let decode = slower(self.change(|it| it.pace.decode_s.ln())).filter(|_| was.decodes);
        let gain_s = now.decode_s - was.decode_s;
        let is_alike = |other_s: f64| (1.0 / ALIKE..ALIKE).contains(&(other_s / gain_s));
        let is_fixed_cost = slower(self.change(|it| it.pace.mixed_s.ln())).is_some()
            && is_alike(now.mixed_s - was.mixed_s)
            && self.lone_gain_s.is_some_and(is_alike);
        let apart = self.change(|it| (it.pace.prefill_s / it.pace.decode_s).ln());
        let are_alike = was.decodes && (apart.low..apart.high).contains(&0.0);
        let decode_s = [was.decode_s, now.decode_s];

        let mut causes = Vec::new();
        if let Some(change) = decode.filter(|_| is_fixed_cost) {
            let fixed = text::duration(gain_s);
            let what = format!("every step has a fixed cost of {fixed} more, so a decode step");
            causes.push(longer("step", &what, change, decode_s));
        } else if let Some(change) = slower(self.change(|it| it.slowness)).filter(|_| are_alike) {
            let text = format!(
                "prefill and decode, which the trials cannot tell apart, together take longer: {change}"
            );
            causes.push(Cause::measured("prefill_and_decode", change, text));
        } else {
            let prefill_s = [was.prefill_s, now.prefill_s];
            causes.extend(
                prefill.map(|it| longer("prefill", "prefill of a mean prompt", it, prefill_s)),
            );
            causes.extend(decode.map(|it| longer("decode", "a decode step", it, decode_s)));
        }
        if now.front_end_s > was.front_end_s {
            let share = now.front_end_s / was.front_end_s - 1.0;
            let margin = FRONT_END_SHARE * was.first_token_s() / was.front_end_s;
            let change = Change {
                share,
                low: (share - margin).max(0.0),
                high: share + margin,
            };
            causes.push(longer(
                "front_end",
                "the front end",
                change,
                [was.front_end_s, now.front_end_s],
            ));
        }
        causes
    }
}

fn longer(part: &'static str, what: &str, change: Change, times_s: [f64; 2]) -> Cause {
    let [was, now] = times_s.map(text::duration);
    Cause::measured(
        part,
        change,
        format!("{what} takes longer, {was} -> {now}: {change}"),
    )
}
