//! Scan and exscan. All algorithms keep the order of the ranks.

mod flat;
mod knomial;
mod linear;

use super::unlisted;
use crate::Algorithm::*;
use crate::Collective;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix) = (segment.team(), segment.choice.radix);
    let inclusive = segment.shape.collective == Collective::Scan;
    segment.reduce_vector(plan, |plan, input, output| match segment.choice.algorithm {
        Flat => flat::flat(plan, team, inclusive, input, output),
        Knomial if inclusive => knomial::scan(plan, team, radix, input, output),
        Knomial => knomial::exscan(plan, team, radix, input, output),
        Linear if inclusive => linear::scan(plan, team, input, output),
        Linear => linear::exscan(plan, team, input, output),
        _ => unlisted(segment),
    });
}
