//! The words of a command line, as Python's argparse groups them.

/// A flag as it was typed, with the words that follow it.
pub type Group = (String, Vec<String>);

/// Splits what follows the program into the words before the first flag, and the flags.
pub fn split(words: &[String]) -> (Vec<String>, Vec<Group>) {
    let (mut leading, mut groups) = (Vec::new(), Vec::<Group>::new());
    for word in words {
        // A dotted flag takes the next word, whatever that begins with.
        let is_awaited = groups
            .last()
            .is_some_and(|(name, values)| name.contains('.') && values.is_empty());
        let (name, value) = word
            .split_once('=')
            .map_or((&**word, None), |(name, value)| (name, Some(value)));
        let is_flag = name.len() > 1
            && name.starts_with('-')
            && !name.contains(' ')
            && name.parse::<f64>().is_err();
        if is_awaited || !is_flag {
            groups
                .last_mut()
                .map_or(&mut leading, |(_, values)| values)
                .push(word.clone());
        } else if let Some(level) = word
            .strip_prefix("-O")
            .filter(|level| level.parse::<u8>().is_ok())
        {
            groups.push(("-O".to_owned(), vec![level.to_owned()]));
        } else {
            groups.push((
                name.to_owned(),
                value.map(str::to_owned).into_iter().collect(),
            ));
        }
    }
    (leading, groups)
}
