//! The PTX of the reductions, which give the same bits as the host's kernels: one NaN, minus zero below zero, and
//! 16-bit floats computed as `f32`.
//!
//! A kernel is straight-line code for one element of so many inputs, and writes its result to each output. Its
//! parameters are those of [`allhands_cuda::Function`].

use std::ffi::CStr;

use allhands_kernels::{Datatype, Op};

/// The name of the kernel in each module.
pub const ENTRY: &CStr = c"reduce";

/// Which reduction a kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    datatype: Datatype,
    op: Op,
    /// How many buffers it combines, in their order.
    pub inputs: usize,
    /// How many get the result.
    pub outputs: usize,
}

impl Recipe {
    /// `None` if there is no kernel for this datatype and operation.
    pub fn new(datatype: Datatype, op: Op, inputs: usize, outputs: usize) -> Option<Self> {
        use Datatype::*;
        (matches!(datatype, F32 | F64 | F16 | Bf16 | I32 | U32 | I64 | U64)
            && matches!(op, Op::Sum | Op::Avg | Op::Product | Op::Min | Op::Max))
        .then_some(Self { datatype, op, inputs, outputs })
    }

    /// Its datatype and operation.
    pub fn reduction(self) -> (Datatype, Op) {
        (self.datatype, self.op)
    }

    fn is_float(self) -> bool {
        self.datatype.is_half() || matches!(self.datatype, Datatype::F32 | Datatype::F64)
    }

    /// Whether the order of the inputs can change the result.
    pub fn depends_on_order(self) -> bool {
        self.is_float() && self.inputs > 2 && !matches!(self.op, Op::Min | Op::Max)
    }

    /// The width of the registers that it computes in, and their type as numbers.
    fn types(self) -> (usize, String) {
        let bits = 8 * self.datatype.size().max(4);
        let class = match self.datatype {
            Datatype::I32 | Datatype::I64 => 's',
            Datatype::U32 | Datatype::U64 => 'u',
            _ => 'f',
        };
        (bits, format!("{class}{bits}"))
    }

    /// The module.
    pub fn ptx(self) -> String {
        let (bits, _) = self.types();
        let buffers = 0..self.inputs + self.outputs;
        let parameters: String =
            buffers.clone().map(|index| format!(", .param .u64 buffer{index}")).collect();
        let mut body = format!(
            ".reg .pred %p;
            .reg .b16 %half;
            .reg .b32 %block, %width, %thread;
            .reg .b64 %index, %word, %offset, %address;
            .reg .b{bits} %result, %value, %first, %second;
            mov.u32 %block, %ctaid.x;
            mov.u32 %width, %ntid.x;
            mov.u32 %thread, %tid.x;
            mul.wide.u32 %index, %block, %width;
            cvt.u64.u32 %word, %thread;
            add.u64 %index, %index, %word;
            ld.param.u64 %word, [count];
            setp.ge.u64 %p, %index, %word;
            @%p ret;
            mov.u32 %block, %ctaid.y;
            cvt.u64.u32 %offset, %block;
            ld.param.u64 %word, [stride];
            mul.lo.u64 %offset, %offset, %word;
            mul.lo.u64 %word, %index, {};
            add.u64 %offset, %offset, %word;\n",
            self.datatype.size()
        );
        for index in buffers {
            if index == self.inputs {
                body += &self.finish();
            }
            body += &format!(
                "ld.param.u64 %address, [buffer{index}];
                cvta.to.global.u64 %address, %address;
                add.u64 %address, %address, %offset;\n"
            );
            let access = match index {
                0 => self.load("%result"),
                _ if index < self.inputs => self.load("%value") + &self.combine(),
                _ if self.datatype.is_half() => "st.global.b16 [%address], %half;\n".into(),
                _ => format!("st.global.b{bits} [%address], %result;\n"),
            };
            body += &access;
        }
        let (name, body) =
            (ENTRY.to_string_lossy(), body.lines().map(str::trim).collect::<Vec<_>>().join("\n"));
        format!(
            ".version 7.0\n.target sm_70\n.address_size 64\n\
            .visible .entry {name}(.param .u64 count, .param .u64 stride{parameters})\n{{\n{body}\nret;\n}}\n"
        )
    }

    fn load(self, into: &str) -> String {
        match self.datatype {
            Datatype::F16 => format!("ld.global.b16 %half, [%address];\ncvt.f32.f16 {into}, %half;\n"),
            Datatype::Bf16 => {
                format!(
                    "ld.global.b16 %half, [%address];\ncvt.u32.u16 {into}, %half;\nshl.b32 {into}, {into}, 16;\n"
                )
            }
            _ => format!("ld.global.b{} {into}, [%address];\n", self.types().0),
        }
    }

    /// Sets `%result` to `%result op %value`.
    fn combine(self) -> String {
        let (bits, number) = self.types();
        let instruction = match (self.op, self.is_float()) {
            (Op::Min | Op::Max, true) => {
                let (beats, join) = if self.op == Op::Min { ("lt", "or") } else { ("gt", "and") };
                return format!(
                    "setp.{beats}.{number} %p, %result, %value;
                    selp.b{bits} %first, %result, %value, %p;
                    setp.{beats}.{number} %p, %value, %result;
                    selp.b{bits} %second, %value, %result, %p;
                    setp.nan.{number} %p, %result, %value;
                    {join}.b{bits} %result, %first, %second;
                    selp.b{bits} %result, {}, %result, %p;\n",
                    self.nan()
                );
            }
            (Op::Min, false) => "min",
            (Op::Max, false) => "max",
            // An explicit rounding keeps the compiler from fusing instructions.
            (Op::Product, true) => "mul.rn",
            (Op::Product, false) => "mul.lo",
            (_, true) => "add.rn",
            (_, false) => "add",
        };
        format!("{instruction}.{number} %result, %result, %value;\n")
    }

    fn nan(self) -> &'static str {
        if self.datatype == Datatype::F64 { "0x7ff8000000000000" } else { "0x7fc00000" }
    }

    /// Averages `%result`, replaces any NaN, and rounds a 16-bit float into `%half`.
    fn finish(self) -> String {
        let ((bits, number), mut text) = (self.types(), String::new());
        if self.op == Op::Avg {
            let (ranks, divide) = match (self.is_float(), bits) {
                (false, _) => (self.inputs as u64, "div"),
                (true, 32) => ((self.inputs as f32).to_bits().into(), "div.rn"),
                (true, _) => ((self.inputs as f64).to_bits(), "div.rn"),
            };
            text +=
                &format!("mov.b{bits} %value, {ranks:#x};\n{divide}.{number} %result, %result, %value;\n");
        }
        if self.is_float() {
            text += &format!(
                "setp.nan.{number} %p, %result, %result;\nselp.b{bits} %result, {}, %result, %p;\n",
                self.nan()
            );
        }
        text + match self.datatype {
            Datatype::F16 => "cvt.rn.f16.f32 %half, %result;\nselp.b16 %half, 0x7e00, %half, %p;\n",
            Datatype::Bf16 => {
                "shr.u32 %value, %result, 16;
                and.b32 %value, %value, 1;
                add.u32 %value, %value, 0x7fff;
                add.u32 %result, %result, %value;
                shr.u32 %result, %result, 16;
                cvt.u16.u32 %half, %result;\n"
            }
            _ => "",
        }
    }
}
