//! Conversion of safetensors and unquantized GGUF models.
