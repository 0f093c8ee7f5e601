#![no_main]

nibmul_fuzz::target!(chat);
