//! Hashes that ranks compare or that name teams. They are taken over explicit bytes, because what the standard
//! `Hash` feeds to a hasher may differ between compilers.

use std::hash::Hasher;

use allhands_algorithms::Tuning;

/// SipHash-1-3 of the parts, each preceded by its length.
pub(crate) fn digest(parts: &[&[u8]]) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new();
    for part in parts {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish()
}

/// The digest of a label and some numbers.
pub(crate) fn digest_words(label: &str, words: impl IntoIterator<Item = u64>) -> u64 {
    digest(&[label.as_bytes(), &words.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>()])
}

/// Equal for rules that select alike.
pub(crate) fn digest_tuning(tuning: &Tuning, reproducible: bool) -> u32 {
    let advisory: Vec<u8> = tuning.advisory_rules().map(u8::from).collect();
    digest(&[tuning.to_string().as_bytes(), &advisory, &[reproducible.into()]]) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_are_the_same_in_every_build() {
        let tuning = Tuning::parse("allreduce:0-4k:@knomial").unwrap();
        assert_eq!(digest(&[b"all", b"hands"]), 0x30fa5089fc884e3f);
        assert_eq!(digest_words("split", [1, 2]), 0x1f735bbb3d45680f);
        assert_eq!(digest_tuning(&tuning, false), 0xc2f7919c);
        assert_ne!(digest_tuning(&tuning.clone().advisory(), false), digest_tuning(&tuning, false));
    }
}
