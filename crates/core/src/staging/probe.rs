//! The check before the first use of CUDA IPC. Each context has a small allocation with known contents, its *probe*.
//! A rank that is to launch maps the team's probes, runs the kernel on them, and compares with the host's result.

use std::collections::HashMap;
use std::sync::LazyLock;

use allhands_cuda::{self as cuda, Allocation, Device, Export, Function, Job};
use allhands_kernels::{Kernel, Op};
use parking_lot::Mutex;

use super::ptx::{self, Recipe};
use crate::digest::digest_words;

const LEN: usize = 4096;
/// Halves of words that make zeros, infinities, NaNs and subnormal numbers in each of the floating-point types.
const SPECIAL: [u16; 8] = [0, 0, 0, 0x8000, 0x7c00, 0x7f80, 0xfff0, 1];

/// What a context keeps for good.
struct State {
    /// The probe, and behind it room for a result.
    memory: Allocation,
    probe: Export,
    functions: HashMap<Recipe, Function>,
    /// The outcomes of the checks, by kernel, or none for copies, and by a digest of the probes.
    checked: HashMap<(Option<Recipe>, u64), Result<(), String>>,
}

/// By the address of the context's [`Device`].
static STATES: LazyLock<Mutex<HashMap<usize, State>>> = LazyLock::new(Mutex::default);

fn with_state<T>(device: &'static Device, action: impl FnOnce(&mut State) -> T) -> cuda::Result<T> {
    let (mut states, key) = (STATES.lock(), std::ptr::from_ref(device).addr());
    if let Some(state) = states.get_mut(&key) {
        return Ok(action(state));
    }
    let memory = Allocation::new(device, 2 * LEN)?;
    let probe = device.export(memory.start(), LEN)?;
    // SAFETY: both have that length, and nothing else knows the allocation yet.
    unsafe {
        device.run(&[Job::Copy { into: memory.start(), from: contents(&probe).as_ptr(), len: LEN }])?.wait()
    }?;
    let state = State { memory, probe, functions: HashMap::new(), checked: HashMap::new() };
    Ok(action(states.entry(key).or_insert(state)))
}

/// Special values, random bits, and numbers that are close enough to round when they are added.
fn contents(probe: &Export) -> Vec<u8> {
    let word = |index: usize| {
        let random = digest_words("probe", [probe.process, probe.id, index as u64]) as u16;
        match index * 8 / LEN {
            0 => SPECIAL[usize::from(random) % SPECIAL.len()],
            1 => random,
            _ => random & 0x83ff | 0x3c00,
        }
    };
    (0..LEN / 2).flat_map(|index| word(index).to_ne_bytes()).collect()
}

/// A context's own probe.
pub(crate) fn probe(device: &'static Device) -> cuda::Result<Export> {
    with_state(device, |state| state.probe)
}

/// Checks, once, that this context can read all these probes, and that the kernel works on them. Returns the kernel.
pub(crate) fn check(
    device: &'static Device,
    recipe: Option<Recipe>,
    probes: &[Export],
) -> Result<Option<Function>, String> {
    let key = (recipe, digest_words("probes", probes.iter().flat_map(|it| [it.process, it.id])));
    let check = |state: &mut State| {
        if !state.checked.contains_key(&key) {
            let outcome = match state.compare(device, recipe, probes) {
                Ok(true) => Ok(()),
                Ok(false) => Err("its check gave another result than the host's".to_owned()),
                Err(error) => Err(error.to_string()),
            };
            state.checked.insert(key, outcome);
        }
        state.checked[&key].clone().map(|()| recipe.map(|it| state.functions[&it]))
    };
    with_state(device, check).map_err(|error| error.to_string())?
}

impl State {
    fn compare(
        &mut self,
        device: &'static Device,
        recipe: Option<Recipe>,
        probes: &[Export],
    ) -> cuda::Result<bool> {
        let mappings = probes.iter().map(|probe| device.import(probe)).collect::<cuda::Result<Vec<_>>>()?;
        let mut buffers: Vec<_> =
            mappings.iter().zip(probes).map(|(it, probe)| it.address_of(probe)).collect();
        let result = self.memory.start().wrapping_add(LEN);
        let gives = |job: Job, expected: Vec<u8>| -> cuda::Result<bool> {
            let mut got = vec![0; LEN];
            // SAFETY: the job reads mapped probes, and writes the room for a result, which the lock keeps for us.
            unsafe {
                device.run(&[job, Job::Copy { into: got.as_mut_ptr(), from: result, len: LEN }])?.wait()
            }?;
            Ok(got == expected)
        };
        let Some(recipe) = recipe else {
            return buffers.iter().zip(probes).try_fold(true, |all, (&from, probe)| {
                Ok(all && gives(Job::Copy { into: result, from, len: LEN }, contents(probe))?)
            });
        };
        let function = match self.functions.get(&recipe) {
            Some(&function) => function,
            None => *self.functions.entry(recipe).or_insert(device.load(&recipe.ptx(), ptx::ENTRY)?),
        };
        buffers.resize(recipe.inputs + recipe.outputs, result);
        let count = LEN / recipe.reduction().0.size();
        gives(Job::Launch { function, count, rows: 1, stride: 0, buffers }, reduce_on_host(recipe, probes))
    }
}

fn reduce_on_host(recipe: Recipe, probes: &[Export]) -> Vec<u8> {
    let (datatype, op) = recipe.reduction();
    let kernel =
        Kernel::new(datatype, op, datatype.is_half()).expect("the host has every kernel that a GPU has");
    let len = if datatype.is_half() { 2 * LEN } else { LEN };
    let (mut total, mut value, mut result) = (vec![0; len], vec![0; len], vec![0; LEN]);
    let total = total.as_mut_ptr();
    // SAFETY: each vector has the length that its call needs, and they are apart.
    unsafe {
        kernel.widen(total, contents(&probes[0]).as_ptr(), LEN);
        for probe in &probes[1..] {
            kernel.widen(value.as_mut_ptr(), contents(probe).as_ptr(), LEN);
            kernel.combine(total, total, value.as_ptr(), len);
        }
        if op == Op::Avg {
            kernel.average(total, len, probes.len() as u32);
        }
        kernel.narrow(result.as_mut_ptr(), total, LEN);
    }
    result
}
