//! Wraps a few lines of PTX in a kernel, and runs it.

use std::fmt::Debug;

use nibmul_cuda_emulator::driver::{Context, DEFAULT_STREAM, Handle};
use nibmul_cuda_emulator::{Config, Result, Shape, Status};

pub const POISON: u32 = 0x7fff_7fff;

/// A module with a kernel named `test`, whose `body` starts on line 12. It finds the buffer's
/// address in `data`, the thread's index in `t`, the address of word `t` in `own` and that word in
/// `x`. At the end it stores `x` there.
pub fn module(target: u32, declarations: &str, body: &str) -> String {
    format!(
        ".version 8.1
        .target sm_{target}
        .address_size 64
        {declarations}
        .visible .entry test(.param .u64 buffer)
        {{
        .reg .pred p, q; .reg .b16 h<4>; .reg .b32 t, x, r<16>; .reg .b64 data, own, w<4>;
        ld.param.u64 data, [buffer]; // a comment
        mov.u32 t, %tid.x;
        mul.wide.u32 own, t, 4; add.s64 own, own, data;
        ld.global.u32 x, [own];
        {body}
        st.global.u32 [own], x;
        ret;
        }}"
    )
}

pub fn shape(blocks: u32, threads: u32) -> Shape {
    Shape { grid: [blocks, 1, 1], block: [threads, 1, 1], shared: 0, dependent: false }
}

pub struct Device {
    pub context: Context,
    pub kernel: Handle,
    pub buffer: u64,
    words: usize,
}

impl Device {
    pub fn new(config: Config, module: &str, words: &[u32]) -> Result<Self> {
        let mut context = Context::new(config)?;
        let module = context.load_module(module)?;
        let kernel = context.function(module, "test")?;
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let buffer = context.allocate(bytes.len())?;
        context.upload(DEFAULT_STREAM, buffer, &bytes)?;
        context.synchronize()?;
        Ok(Self { context, kernel, buffer, words: words.len() })
    }

    pub fn with_body(body: &str, words: &[u32]) -> Self {
        Self::new(Config::default(), &module(80, "", body), words).unwrap()
    }

    pub fn launch(&mut self, stream: Handle, shape: Shape) -> Result {
        self.context.launch(stream, self.kernel, shape, &[&self.buffer.to_le_bytes()])
    }

    pub fn read(&mut self, stream: Handle) -> Result<Vec<u32>> {
        let bytes = self.context.download(stream, self.buffer, 4 * self.words)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    pub fn run(&mut self, shape: Shape) -> Result<Vec<u32>> {
        self.launch(DEFAULT_STREAM, shape)?;
        self.read(DEFAULT_STREAM)
    }
}

/// Runs one block on a buffer that holds each thread's index.
pub fn run(threads: u32, declarations: &str, body: &str) -> Result<Vec<u32>> {
    let indices: Vec<u32> = (0..threads).collect();
    Device::new(Config::default(), &module(80, declarations, body), &indices)?
        .run(shape(1, threads))
}

#[track_caller]
pub fn assert_gives(threads: u32, declarations: &str, body: &str, expected: impl Fn(u32) -> u32) {
    let expected: Vec<u32> = (0..threads).map(expected).collect();
    assert_eq!(run(threads, declarations, body), Ok(expected), "{body}");
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, status: Status, phrases: &[&str]) {
    let error = result.expect_err(&format!("expected {phrases:?}"));
    assert_eq!(error.status, status, "{}", error.message);
    for phrase in phrases {
        assert!(error.message.contains(phrase), "no `{phrase}` in: {}", error.message);
    }
}
