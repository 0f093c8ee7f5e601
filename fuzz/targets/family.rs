#![no_main]

nibmul_fuzz::target!(family);
