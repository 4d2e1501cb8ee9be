use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const TOKEN: &str = r#"{"choices":[{"text":" é","finish_reason":null}]}"#;
const LAST: &str = r#"{"choices":[{"text":"x","finish_reason":"length"}]}"#;

fn usage(tokens: u32) -> String {
    format!(r#"{{"choices":[],"usage":{{"prompt_tokens":8,"completion_tokens":{tokens}}}}}"#)
}

fn delta(fields: &str) -> String {
    format!(r#"{{"choices":[{{"delta":{{{fields}}},"finish_reason":null}}]}}"#)
}

/// Events by millisecond of arrival.
fn read(events: &[(u32, &str)]) -> Result<StreamReader, String> {
    let mut reader = StreamReader::default();
    for (ms, data) in events {
        reader.feed(
            format!("data: {data}\n\n").as_bytes(),
            f64::from(*ms),
            &mut |_| (),
        );
    }
    reader.finish(9999.0, &mut |_| ()).map(|()| reader)
}

fn times(events: &[(u32, &str)]) -> (f64, f64, u32) {
    let reader = read(events).unwrap();
    (reader.first_token_s, reader.last_token_s, reader.chunks)
}

#[test]
fn tokens_are_counted_by_usage_and_not_by_chunks() {
    let reader = read(&[
        (100, TOKEN),
        (140, TOKEN),
        (180, LAST),
        (180, &usage(9)),
        (180, "[DONE]"),
    ])
    .unwrap();
    assert_eq!(reader.usage.completion_tokens, Some(9));
    let tpot =
        crate::domain::Metric::Tpot.of(reader.first_token_s as f32, reader.last_token_s as f32, 9);
    assert_eq!((reader.first_token_s, tpot), (100.0, Some(10.0)));
}

#[test]
fn a_role_is_not_a_token() {
    let (role, text) = (
        delta(r#""role":"assistant","content":"""#),
        delta(r#""content":"a""#),
    );
    assert_eq!(
        times(&[(5, &role), (200, &text), (200, "[DONE]")]),
        (200.0, 200.0, 1)
    );
}

#[test]
fn reasoning_is_a_token() {
    for field in ["reasoning", "reasoning_content"] {
        let (thought, text) = (
            delta(&format!(r#""{field}":"hm","content":null"#)),
            delta(r#""content":"a""#),
        );
        assert_eq!(
            times(&[(100, &thought), (900, &text), (900, "[DONE]")]),
            (100.0, 900.0, 2)
        );
    }
}

#[test]
fn late_usage_and_a_bare_finish_do_not_lengthen_the_answer() {
    let bare = r#"{"choices":[{"text":"","finish_reason":"length"}]}"#;
    assert_eq!(
        times(&[
            (100, TOKEN),
            (300, TOKEN),
            (400, bare),
            (500, &usage(2)),
            (500, "[DONE]")
        ]),
        (100.0, 300.0, 2)
    );
}

#[test]
fn empty_text_is_a_token_when_the_server_has_no_tokenizer() {
    let (empty, last) = (
        r#"{"choices":[{"text":""}]}"#,
        r#"{"choices":[{"text":"","finish_reason":"length"}]}"#,
    );
    assert_eq!(
        times(&[(10, empty), (20, last), (30, &usage(2)), (30, "[DONE]")]),
        (10.0, 20.0, 2)
    );
}

#[test]
fn one_token_has_no_tpot() {
    assert_eq!(
        times(&[(50, LAST), (50, &usage(1)), (50, "[DONE]")]),
        (50.0, 50.0, 1)
    );
    assert_eq!(crate::domain::Metric::Tpot.of(0.05, 0.05, 1), None);
}

#[test]
fn errors_aborts_and_cut_streams_fail() {
    let failure = |events: &[(u32, &str)]| read(events).unwrap_err();
    assert_eq!(
        failure(&[
            (1, TOKEN),
            (2, r#"{"error":{"message":"engine died"}}"#),
            (2, "[DONE]")
        ]),
        "engine died"
    );
    assert_eq!(
        failure(&[
            (1, r#"{"object":"error","message":"old style"}"#),
            (2, "[DONE]")
        ]),
        "old style"
    );
    assert!(
        failure(&[
            (1, TOKEN),
            (2, r#"{"choices":[{"text":"","finish_reason":"abort"}]}"#),
            (2, &usage(1)),
            (2, "[DONE]")
        ])
        .contains("abort")
    );
    assert!(failure(&[(1, TOKEN)]).contains("ended before"));
    assert!(failure(&[(1, "[DONE]")]).contains("no tokens"));
}

#[test]
fn an_endless_line_is_refused() {
    let mut reader = StreamReader::default();
    (0..5).for_each(|_| reader.feed(&vec![b'x'; 1 << 20], 0.0, &mut |_| ()));
    assert!(reader.has_failed());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn framing_does_not_change_the_record(
        tokens in 1..20u32,
        newline in prop::sample::select(vec!["\n", "\r\n", "\r"]),
        space in prop::sample::select(vec!["", " "]),
        comment in prop::sample::select(vec!["", ": ping\n\n", "event: message\n"]),
        cuts in prop::collection::vec(1..40usize, 1..8),
    ) {
        let events = std::iter::repeat_n(TOKEN.to_owned(), tokens as usize - 1).chain([LAST.to_owned(), usage(tokens), "[DONE]".to_owned()]);
        let body: String = events.map(|data| format!("{comment}data:{space}{data}{newline}{newline}")).collect();
        let (mut reader, mut rest, mut seen) = (StreamReader::keeping(Keep::All), body.as_bytes(), 0);
        for cut in cuts.iter().cycle() {
            let (piece, later) = rest.split_at(rest.len().min(*cut));
            reader.feed(piece, 1.0, &mut |_| seen += 1);
            rest = later;
            if rest.is_empty() {
                break;
            }
        }
        prop_assert_eq!(reader.finish(1.0, &mut |_| seen += 1), Ok(()));
        prop_assert_eq!((seen, reader.chunks, reader.usage.completion_tokens), (tokens, tokens, Some(tokens)));
        prop_assert_eq!(reader.text, Some(" é".repeat(tokens as usize - 1) + "x"));
    }

    #[test]
    fn arbitrary_bytes_are_never_a_success(pieces in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..60), 0..10)) {
        let mut reader = StreamReader::default();
        for piece in pieces {
            reader.feed(&[b"data:", &piece[..]].concat(), 1.0, &mut |_| ());
        }
        prop_assert!(reader.finish(1.0, &mut |_| ()).is_err());
    }
}
