//! Modules and launches that a real driver would refuse.

use nibmul_cuda_emulator::Status::*;
use nibmul_cuda_emulator::driver::{Context, Handle};
use nibmul_cuda_emulator::{Config, Result, Shape};

use crate::harness::{Device, assert_fails, module, shape};

fn load(capability: u32, text: &str) -> Result<Handle> {
    Context::new(Config { capability, ..Config::default() })?.load_module(text)
}

#[test]
fn what_is_not_understood_is_refused() {
    for (body, cause) in [
        ("frob.u32 x, x;", "unknown instruction"),
        ("add.fast.s32 x, x, x;", "unknown modifier `.fast`"),
        ("cvt.f16.f32 h0, x;", "unknown form"),
        ("add.s32 x, x, y;", "unknown name `y`"),
        ("add.s32 x, x;", "too few"),
        ("add.s32 x, x, x, x;", "too many"),
        ("add.s64 w0, w0, x;", "cannot hold"),
        ("bra nowhere;", "unknown label"),
        ("atom.global.add.f32 x, [own], x;", "expected .inc"),
        ("mul.f32 x, x, x;", "unknown form"),
        ("add.s32 x x;", "expected `;`"),
    ] {
        assert_fails(
            load(89, &module(80, "", body)),
            InvalidPtx,
            &["kernel test", "line 12", cause],
        );
    }
}

#[test]
fn a_module_cut_short_anywhere_does_not_panic() {
    let text =
        module(80, ".global .u32 c[2] = {1, 2};", "{ @!p bra a; } /* é */ a: .pragma \"x\";");
    let header = text.find(".visible").unwrap();
    for (end, _) in text.char_indices() {
        let loaded = load(89, &text[..end]);
        assert!(loaded.is_err() || end <= header + ".visible ".len());
    }
}

#[test]
fn instructions_need_their_target_and_modules_their_gpu() {
    for body in [
        "cp.async.wait_all;",
        "cvt.rn.bf16.f32 h0, x;",
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {r0,r1,r2,r3}, {x,x}, {x}, {x,x,x,x};",
    ] {
        assert_fails(load(90, &module(75, "", body)), InvalidPtx, &["line 12", "needs sm_80"]);
    }
    let text = module(80, "", "");
    assert_fails(load(75, &text), InvalidPtx, &["sm_80 is newer than sm_75"]);
    assert_fails(load(80, &text.replace("8.1", "8.2")), UnsupportedPtxVersion, &["8.2"]);
}

#[test]
fn parameters_and_static_shared_memory_have_limits() {
    let with_parameter = |version, bytes| {
        let list = format!("buffer, .param .b8 more[{bytes}])");
        load(89, &module(80, "", "").replace("buffer)", &list).replace("8.1", version))
    };
    assert!(with_parameter("8.0", 4088).is_ok() && with_parameter("8.1", 32756).is_ok());
    assert_fails(with_parameter("8.0", 4089), InvalidPtx, &["kernel test", "parameters"]);
    assert_fails(with_parameter("8.1", 32757), InvalidPtx, &["kernel test", "parameters"]);
    let text = module(80, ".shared .b8 a[49153];", "mov.u32 x, a;");
    assert_fails(load(89, &text), InvalidPtx, &["48 KiB"]);
}

#[test]
fn grids_and_blocks_have_limits() {
    let mut device = Device::with_body("", &[0]);
    for (grid, block, cause) in [
        ([0, 1, 1], [1, 1, 1], "grid"),
        ([1, 65536, 1], [1, 1, 1], "grid"),
        ([1, 1, 1], [1, 1, 65], "block"),
        ([1, 1, 1], [33, 32, 1], "1056 threads"),
    ] {
        let launch = device.launch(0, Shape { grid, block, ..shape(1, 1) });
        assert_fails(launch, InvalidValue, &["kernel test", cause]);
    }
    assert!(device.run(shape(1, 1)).is_ok(), "a refused launch is not a fault");

    let text = module(80, "", "").replace("buffer)", "buffer) .maxntid 64, 1, 1");
    let mut device = Device::new(Config::default(), &text, &[0; 64]).unwrap();
    assert!(device.run(shape(1, 64)).is_ok());
    assert_fails(device.launch(0, shape(1, 65)), InvalidValue, &[".maxntid"]);
}

#[test]
fn shared_memory_past_48_kib_needs_the_opt_in() {
    const MAX_DYNAMIC_SHARED: u32 = 8;
    let declarations = ".shared .b8 fixed[1024]; .extern .shared .align 16 .b8 more[];";
    let body = "mov.u32 x, fixed; st.shared.u8 [more+48127], x;";
    for (capability, kib) in [(75, 63), (80, 162), (89, 98), (90, 226)] {
        let config = Config { capability, ..Config::default() };
        let mut device = Device::new(config, &module(75, declarations, body), &[0]).unwrap();
        let with = |shared| Shape { shared, ..shape(1, 1) };
        assert!(device.run(with(47 << 10)).is_ok());
        assert_fails(device.run(with((47 << 10) + 1)), InvalidValue, &["shared memory"]);
        let mut opt_in =
            |bytes| device.context.set_function_attribute(device.kernel, MAX_DYNAMIC_SHARED, bytes);
        assert_fails(opt_in((kib << 10) + 1), InvalidValue, &["kernel test", "room"]);
        opt_in(kib << 10).unwrap();
        assert!(device.run(with((kib as usize) << 10)).is_ok());
    }
}

#[test]
fn memory_runs_out_and_comes_back() {
    let variables = |name: &str| (name == "NIBMUL_EMULATOR_MEMORY").then(|| "1M".into());
    let mut context = Context::new(Config::from_variables(variables).unwrap()).unwrap();
    let all = context.allocate(1 << 20).unwrap();
    assert_fails(context.allocate(1), OutOfMemory, &["0 free"]);
    assert_fails(context.upload(0, all + 1, &[0; 1 << 20]), InvalidValue, &["out of bounds"]);
    context.release_on(0, all).unwrap();
    assert!(context.allocate_on(0, 1 << 20).is_ok());
    assert_fails(context.release(all), InvalidValue, &["live allocation"]);
    assert_fails(Config::from_variables(|_| Some("8.5".into())), InvalidValue, &["CAPABILITY"]);
}
