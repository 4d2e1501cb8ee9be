//! Where the server's token counts depart from what was asked.

use crate::domain::{Measurement, Record, text};
use crate::stats::is_buffered;
use crate::workload::Workload;

/// `tokenizer` names where the prompts' tokens came from.
pub fn count_warnings(
    measurement: &Measurement,
    workload: &Workload,
    tokenizer: &str,
) -> Vec<String> {
    let answered = measurement.completed as f64;
    let mean = |tokens: fn(&Record) -> u32| {
        measurement
            .records
            .iter()
            .filter(|r| r.is_ok())
            .map(|r| f64::from(tokens(r)))
            .sum::<f64>()
            / answered
    };
    let (counted, sent) = (
        mean(|record| record.input_tokens),
        measurement.sent_input as f64 / answered,
    );
    let (generated, asked) = (
        mean(Record::answer_tokens),
        measurement.asked_output as f64 / answered,
    );
    let any = |test: fn(&Workload) -> bool| workload.classes().iter().any(test);
    // Real text gets a template and a tag on top of what was counted here, and an answer is tokenised anew.
    let slack = if any(|class| class.spec.images.is_some()) {
        f64::INFINITY
    } else if any(|class| class.has_text() || class.carries_answers()) {
        60.0 + 0.2 * sent
    } else {
        0.01 * sent
    };
    let mut warnings = Vec::new();
    if measurement.estimated > 0 {
        warnings.push(
            "the server sends no usage, so token counts are estimates, from the \
             prompts sent and the chunks received"
                .to_owned(),
        );
    }
    if (counted - sent).abs() > slack {
        warnings.push(format!(
            "the server counts {} prompt tokens where {} were meant, and its count is \
             reported; is `{tokenizer}` the tokenizer that it uses?",
            text::figure(counted),
            text::figure(sent)
        ));
    }
    if generated < 0.99 * asked && measurement.estimated == 0 {
        let cause = if !any(|class| !class.spec.ignore_eos) {
            "it may ignore ignore_eos, or cut answers to fit its context"
        } else {
            "the model stops by itself, as ignore-eos is off"
        };
        warnings.push(format!(
            "the server generated {} tokens where {} were asked for, and its count is \
             reported; {cause}",
            text::figure(generated),
            text::figure(asked)
        ));
    }
    if generated > 1.01 * asked {
        warnings.push(format!("the server generated {} tokens where at most {} were asked for, and its count is reported", text::figure(generated), text::figure(asked)));
    }
    let choices = 1.0 + mean(|record| record.extra_choices.into());
    if choices > 1.0 {
        warnings.push(format!("each request has {} choices; all their tokens count as output, and TPOT is that of one choice", text::figure(choices)));
    }
    if 2 * measurement.doubtful_starts > measurement.completed {
        warnings.push("streams begin with empty chunks, which are counted as tokens; if they are keep-alives, \
        TTFT is too low and TPOT too high".to_owned());
    }
    if measurement.completed > 1 && is_buffered(&measurement.records) {
        warnings.push("the stream is buffered: all tokens come at once, so TTFT, TPOT and ITL are not the server's".to_owned());
    }
    warnings
}
