//! Reads the environment variables that only front ends have. An empty one counts as unset, and an error is a
//! message for the user.

use allhands_core::parse_switch;

/// Whether a variable is on or off, if it is set.
pub fn switch(name: &str) -> Result<Option<bool>, String> {
    read(name, parse_switch)
}

/// Whether a variable that takes one of two words has the second. The first is its default.
pub fn is_second_of(name: &str, [first, second]: [&str; 2]) -> Result<bool, String> {
    let parse = |word: &str| match word == first || word == second {
        true => Ok(word == second),
        false => Err(format!("write {first} or {second}")),
    };
    Ok(read(name, parse)?.unwrap_or(false))
}

fn read<T>(name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        value => parse(value).map(Some).map_err(|remedy| format!("{name}={value:?} is not valid: {remedy}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It is always set, and never to a word that a variable of ours takes.
    const SET: &str = "PATH";
    const UNSET: &str = "ALLHANDS_NEVER_SET";

    #[test]
    fn an_unknown_word_is_refused_with_the_known_ones() {
        let value = std::env::var(SET).unwrap();
        let refusal = |words| format!("{SET}={value:?} is not valid: write {words}");
        assert_eq!(switch(SET), Err(refusal("on or off")));
        assert_eq!(is_second_of(SET, ["auto", "host"]), Err(refusal("auto or host")));
        assert_eq!(is_second_of(SET, ["auto", &value]), Ok(true));
        assert_eq!((switch(UNSET), is_second_of(UNSET, ["auto", "host"])), (Ok(None), Ok(false)));
    }
}
