#![no_main]

nibmul_fuzz::target!(gguf);
