//! The driver's error codes, each with a message that says what went wrong.

use std::ffi::CStr;

macro_rules! statuses {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        /// A `CUresult` other than success.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Status {
            $($variant = $code,)*
        }

        impl Status {
            /// The name that `cuda.h` gives to a `CUresult`.
            pub fn name_of(code: u32) -> Option<&'static CStr> {
                match code {
                    0 => Some(c"CUDA_SUCCESS"),
                    $($code => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY",
    NotInitialized = 3 c"CUDA_ERROR_NOT_INITIALIZED",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT",
    InvalidPtx = 218 c"CUDA_ERROR_INVALID_PTX",
    UnsupportedPtxVersion = 222 c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    InvalidHandle = 400 c"CUDA_ERROR_INVALID_HANDLE",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE",
    NotFound = 500 c"CUDA_ERROR_NOT_FOUND",
    NotReady = 600 c"CUDA_ERROR_NOT_READY",
    IllegalAddress = 700 c"CUDA_ERROR_ILLEGAL_ADDRESS",
    LaunchTimeout = 702 c"CUDA_ERROR_LAUNCH_TIMEOUT",
    AlreadyRegistered = 712 c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
    NotRegistered = 713 c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
    IllegalInstruction = 715 c"CUDA_ERROR_ILLEGAL_INSTRUCTION",
    MisalignedAddress = 716 c"CUDA_ERROR_MISALIGNED_ADDRESS",
    LaunchFailed = 719 c"CUDA_ERROR_LAUNCH_FAILED",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED",
    CaptureUnsupported = 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    CaptureInvalidated = 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
    CaptureIsolation = 905 c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
    CaptureImplicit = 906 c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
    CapturedEvent = 907 c"CUDA_ERROR_CAPTURED_EVENT",
    CaptureWrongThread = 908 c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
    Unknown = 999 c"CUDA_ERROR_UNKNOWN",
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub status: Status,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    /// Puts the place where the error happened before its cause.
    pub(crate) fn at(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

macro_rules! error {
    ($status:ident, $($message:tt)*) => {
        $crate::Error { status: $crate::Status::$status, message: format!($($message)*) }
    };
}

macro_rules! bail {
    ($($error:tt)*) => {
        return Err($crate::error::error!($($error)*))
    };
}

macro_rules! ensure {
    ($holds:expr, $($error:tt)*) => {
        if !$holds {
            $crate::error::bail!($($error)*);
        }
    };
}

pub(crate) use {bail, ensure, error};
