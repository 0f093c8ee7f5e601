#![no_main]

nibmul_fuzz::target!(reply);
