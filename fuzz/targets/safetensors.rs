#![no_main]

nibmul_fuzz::target!(safetensors);
