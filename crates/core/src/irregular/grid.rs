//! The shape of a Cartesian grid of ranks.

use crate::{Error, Result};

/// Chooses the extents of 0 so that the shape holds `size` ranks: as equal as possible, with the longest first.
pub fn complete_shape(shape: &mut [usize], size: usize) -> Result<()> {
    let fixed = shape.iter().filter(|&&extent| extent > 0).fold(1usize, |all, &it| all.saturating_mul(it));
    let free = shape.iter().filter(|&&extent| extent == 0).count();
    let chosen = size.is_multiple_of(fixed).then(|| factors(size / fixed, free, size)).flatten();
    let chosen = chosen.ok_or_else(|| {
        Error::invalid(format!(
            "a grid of the shape {shape:?} cannot hold exactly {size} ranks; make the extents' product the \
                 team's size, or give 0 for those to be chosen"
        ))
    })?;
    shape.iter_mut().filter(|extent| **extent == 0).zip(chosen).for_each(|(extent, it)| *extent = it);
    Ok(())
}

/// So many descending factors of `product`, none above `most`, of which each in turn is as small as possible.
fn factors(product: usize, count: usize, most: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (product == 1).then(Vec::new);
    }
    let can_lead =
        |first: &usize| product.is_multiple_of(*first) && first.saturating_pow(count as u32) >= product;
    (1..=most.min(product))
        .filter(can_lead)
        .find_map(|first| Some([vec![first], factors(product / first, count - 1, first)?].concat()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn extents_are_as_equal_as_possible() {
        for (size, expected) in [
            (1, &[1, 1][..]),
            (7, &[7, 1]),
            (72, &[9, 8]),
            (12, &[3, 2, 2]),
            (360, &[9, 8, 5]),
            (1 << 20, &[128, 128, 64]),
        ] {
            assert_eq!(super::factors(size, expected.len(), size).unwrap(), expected);
        }
    }
}
