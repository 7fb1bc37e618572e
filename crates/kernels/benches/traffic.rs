//! Memory traffic per second of the kernels beside a plain copy, on buffers beyond the cache.
//!
//! Traffic is the bytes read plus the bytes written. A kernel should reach 80% of the copy.
//! `KERNEL_BYTES` sets the size of each buffer.

use std::hint::black_box;
use std::time::Duration;

use allhands_kernels::{Datatype, Kernel, Op, instruction_set};
use criterion::{Criterion, SamplingMode, Throughput};

fn main() {
    let bytes = match std::env::var("KERNEL_BYTES") {
        Ok(text) => text.parse::<usize>().expect("KERNEL_BYTES is a number").next_multiple_of(64),
        Err(_) => 256 << 20,
    };
    // This byte makes ordinary numbers in every float format.
    let [mut a, mut b, mut c] = [(); 3].map(|()| vec![0x3c_u8; bytes]);
    let (a, b, c) = (a.as_mut_ptr(), b.as_mut_ptr(), c.as_mut_ptr());

    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let mut group = criterion.benchmark_group(instruction_set());
    group.sampling_mode(SamplingMode::Flat);
    let mut measure = |name: String, traffic: usize, run: &dyn Fn()| {
        group.throughput(Throughput::Bytes(traffic as u64)).bench_function(name, |bench| bench.iter(run));
    };

    // SAFETY: here and below, the three buffers are apart and hold `bytes` each.
    measure("copy".into(), 2 * bytes, &|| unsafe { black_box(c).copy_from_nonoverlapping(a, bytes) });
    for (datatype, op) in [
        (Datatype::F32, Op::Sum),
        (Datatype::F64, Op::Max),
        (Datatype::I32, Op::Sum),
        (Datatype::U8, Op::Product),
        (Datatype::F16, Op::Sum),
        (Datatype::Bf16, Op::Sum),
        (Datatype::ComplexF32, Op::Product),
    ] {
        let kernel = Kernel::new(datatype, op, false).expect("these pairs have kernels");
        for (place, into, left) in [("apart", c, a), ("in_place", c, c)] {
            if into == left && datatype == Datatype::ComplexF32 {
                continue; // Repeated products would sink into subnormal numbers and time those.
            }
            // SAFETY: as above.
            let combine = || unsafe { kernel.combine(into, left, b, bytes) };
            measure(format!("{op}_{datatype}_{place}"), 3 * bytes, &combine);
        }
        if datatype.is_half() {
            // SAFETY: as above.
            measure(format!("widen_{datatype}"), bytes / 2 * 3, &|| unsafe { kernel.widen(c, a, bytes / 2) });
            // SAFETY: as above.
            measure(format!("narrow_{datatype}"), bytes / 2 * 3, &|| unsafe {
                kernel.narrow(c, a, bytes / 2)
            });
        }
    }
    group.finish();
    criterion.final_summary();
}
