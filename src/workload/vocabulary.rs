//! The tokens from which synthetic prompts are made.

use std::collections::HashSet;

use tokenizers::Tokenizer;

/// Every synthetic text prompt begins with this word, so that no other word loses its leading space to trimming.
pub const OPENER: &str = "The";

/// Words that nearly every tokenizer keeps whole after a space, for when none can be had.
const COMMON_WORDS: &str = "time year people way day man thing woman life child world school state family student \
    group country problem hand part place case week company system program question work number night point home water \
    room mother area money story fact month right study book eye job word business issue side kind head house service \
    friend father power hour game line end member law car city name team idea body back parent face level office door \
    health person art war history party result change morning reason research girl moment air teacher force food music \
    market paper table field road light color river tree green small large early young open close read write move play \
    run walk talk turn start help show hear live hold bring stand meet learn lead watch follow stop speak grow build";

/// One paragraph on each line, on as many subjects as a server meets.
const PROSE: &str = include_str!("prose.txt");
/// Set between the words of the prose, so that one call of a tokenizer tells the tokens of each.
const MARK: &str = " |";
/// With fewer different tokens, two prompts could not differ within their first block.
const FEWEST_WORDS: usize = 8;

#[derive(Clone, Debug)]
pub struct Word {
    /// As it stands in a request body, with the separator before it.
    pub text: String,
    pub tokens: u32,
}

#[derive(Clone, Debug)]
pub enum Vocabulary {
    Ids(Vec<u32>),
    /// Each is one token when it follows a space.
    Words(Vec<String>),
    Prose {
        paragraphs: Vec<Vec<Word>>,
        /// Those of its words that are one token.
        words: Vec<String>,
    },
}

impl Vocabulary {
    /// The text whose tokens `prose` needs.
    pub fn marked_prose() -> String {
        let words = PROSE.split_whitespace();
        let marked: String = words.map(|word| format!(" {word}{MARK}")).collect();
        format!("{OPENER}{MARK}{MARK}{marked}")
    }

    /// `None` for a tokenizer that does not keep words apart, or that knows too few of these.
    pub fn prose(marked_tokens: &[u32]) -> Option<Vocabulary> {
        let (mark, before) = marked_tokens.split_last()?;
        let mut pieces = before.split(|token| token == mark).skip(1);
        // The space before the mark may be a token of its own.
        let space = pieces.next()?.len();
        let (mut paragraphs, mut words, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for line in PROSE.lines() {
            let mut paragraph = Vec::new();
            for word in line.split_whitespace() {
                let piece = pieces.next()?;
                let tokens = piece.len().checked_sub(space)? as u32;
                if tokens == 1 && is_plain(word) && seen.insert(piece[0]) {
                    words.push(word.to_owned());
                }
                let text = format!(" {}", escaped(word));
                paragraph.push(Word { text, tokens });
            }
            paragraphs.push(paragraph);
        }
        (pieces.next().is_none() && words.len() >= FEWEST_WORDS)
            .then_some(Vocabulary::Prose { paragraphs, words })
    }

    pub fn common_words() -> Vocabulary {
        Vocabulary::Words(COMMON_WORDS.split_whitespace().map(str::to_owned).collect())
    }

    /// The same words, in random order.
    pub fn shuffled(self) -> Vocabulary {
        match self {
            Vocabulary::Prose { words, .. } => Vocabulary::Words(words),
            other => other,
        }
    }

    /// The model's ordinary token ids. An id beyond its embedding table can kill the engine, so `size` bounds them.
    pub fn ids(tokenizer: Option<&Tokenizer>, size: Option<u32>) -> Vocabulary {
        let size = size.unwrap_or(u32::MAX);
        let known = tokenizer.map(|tokenizer| {
            let added: HashSet<u32> = tokenizer.get_added_tokens_decoder().into_keys().collect();
            let count = (tokenizer.get_vocab_size(false) as u32).min(size);
            (0..count)
                .filter(|id| !added.contains(id) && tokenizer.id_to_token(*id).is_some())
                .collect::<Vec<_>>()
        });
        // Special and byte tokens sit at the two ends of every common vocabulary.
        let top = size.clamp(8, 4000);
        Vocabulary::Ids(
            known
                .filter(|ids| ids.len() > 1)
                .unwrap_or_else(|| ((top / 4).max(1)..top - top / 8).collect()),
        )
    }

    /// Plain words of the tokenizer's vocabulary that survive being written out and read again.
    pub fn words(tokenizer: &Tokenizer) -> Option<Vocabulary> {
        const ENOUGH: usize = 1024;
        let count = |text: &str| {
            tokenizer
                .encode_fast(text, false)
                .map_or(0, |encoding| encoding.len())
        };
        let opener = count(OPENER);
        let spelled = (0..tokenizer.get_vocab_size(false) as u32)
            .filter_map(|id| tokenizer.decode(&[id], true).ok());
        let plain = spelled
            .map(|word| word.trim().to_owned())
            .filter(|word| is_plain(word));
        let mut seen = HashSet::new();
        let whole = plain.filter(|word| {
            seen.insert(word.clone()) && count(&format!("{OPENER} {word} {word}")) == opener + 2
        });
        let words: Vec<String> = whole.take(ENOUGH).collect();
        // A tokenizer that merges across spaces fails here, though each word passed alone.
        let together = count(&format!("{OPENER} {}", words.join(" "))) == opener + words.len();
        (words.len() >= FEWEST_WORDS && together).then_some(Vocabulary::Words(words))
    }

    /// Single tokens as they stand in a request body, with the separator before each.
    pub(super) fn singles(&self) -> Vec<String> {
        match self {
            Vocabulary::Ids(ids) => ids.iter().map(|id| format!(",{id}")).collect(),
            Vocabulary::Words(words) | Vocabulary::Prose { words, .. } => {
                words.iter().map(|word| format!(" {word}")).collect()
            }
        }
    }
}

fn is_plain(word: &str) -> bool {
    word.len() >= 2 && word.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// As inside a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}
