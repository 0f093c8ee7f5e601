//! Accounting: what the bytes of one memory are for.

/// A use of the host's memory or of a GPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Code, stacks, and what a server or the library's caller reserves.
    Program,
    /// The header, the tokenizer, and each sequence's tokens and text.
    Text,
    /// NVIDIA's driver, on the host.
    GpuDriver,
    /// All that an integrated GPU holds, since its memory is the host's.
    IntegratedGpu,
    /// The KV caches and the recurrent states.
    KvCache,
    Scratch,
    /// All that drafting with an MTP block takes.
    MtpBlock,
    ResidentWeights,
    StreamBuffers,
    ExpertCache,
    /// NVIDIA's driver, on the GPU. This and the next two are only there.
    Driver,
    DenseWeights,
    Experts,
}

impl Part {
    /// Its key in the JSON of `inspect`, which programs rely on.
    pub fn name(self) -> &'static str {
        match self {
            Self::Program => "program",
            Self::Text => "text",
            Self::GpuDriver => "gpu_driver",
            Self::IntegratedGpu => "integrated_gpu",
            Self::KvCache => "kv_cache",
            Self::Scratch => "scratch",
            Self::MtpBlock => "mtp_block",
            Self::ResidentWeights => "resident_weights",
            Self::StreamBuffers => "stream_buffers",
            Self::ExpertCache => "expert_cache",
            Self::Driver => "driver",
            Self::DenseWeights => "dense_weights",
            Self::Experts => "experts",
        }
    }

    /// Whether loading the model allocates it. The other parts are in use before that.
    fn is_allocated_by_loading(self) -> bool {
        !matches!(self, Self::Program | Self::Text | Self::GpuDriver | Self::Driver)
    }
}

/// The bytes of each part of one memory, in the order in which they are shown.
#[derive(Clone, Debug, Default)]
pub struct Account(Vec<(Part, u64)>);

impl Account {
    pub fn with(mut self, part: Part, bytes: u64) -> Self {
        self.0.push((part, bytes));
        self
    }

    pub fn with_any(self, part: Part, bytes: Option<u64>) -> Self {
        bytes.into_iter().fold(self, |account, bytes| account.with(part, bytes))
    }

    pub fn parts(&self) -> impl Iterator<Item = (Part, u64)> {
        self.0.iter().copied()
    }

    pub fn bytes_of(&self, part: Part) -> u64 {
        self.parts().filter(|&(other, _)| other == part).map(|(_, bytes)| bytes).sum()
    }

    pub fn total(&self) -> u64 {
        self.parts().map(|(_, bytes)| bytes).sum()
    }

    /// What loading the model adds to a process that has planned it and opened its device.
    pub fn allocated_by_loading(&self) -> u64 {
        self.parts()
            .filter(|(part, _)| part.is_allocated_by_loading())
            .map(|(_, bytes)| bytes)
            .sum()
    }
}
