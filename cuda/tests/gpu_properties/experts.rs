//! The experts chosen, their products and their sum are exact. Their weights are within 1e-6.

use fastrand::Rng;
use nibmul_cuda::{
    Effect, ExpertSlots, Gating, Product, Route, Routing, ScratchSizes, SharedExpert, Source,
    Variant,
};
use nibmul_kernels::{Encoding, Format, sigmoid};
use proptest::prelude::*;

use crate::problems::{seeded, uniform};
use crate::rig::{Rig, SCALAR, Weights, assert_same_bits, assert_same_bits_for, assert_within};

fn routing(rig: &mut Rig, tokens: usize, experts: usize, used: usize) -> Routing {
    let [chosen, weights] = [used, used].map(|len| rig.poison(tokens * len));
    Routing { tokens, experts, used, chosen, weights }
}

/// Distinct experts for each token. Expert 0 is every token's first.
fn random_routing(rig: &mut Rig, rng: &mut Rng, tokens: usize) -> (Routing, Vec<u32>) {
    let token = |_| [0, rng.u32(1..3), rng.u32(3..6)];
    let chosen: Vec<_> = (0..tokens).flat_map(token).collect();
    (Routing { chosen: rig.put(&chosen), ..routing(rig, tokens, 7, 3) }, chosen)
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn the_largest_logits_win_and_ties_go_to_the_lower_expert(seed: u64, gating: bool) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        for tokens in [1, 3, 6] {
            let experts = rng.usize(1..500);
            let used = rng.usize(1..=experts.min(32));
            // Small integers multiply exactly, and tie often.
            let mut integers = |len| (0..len).map(|_| rng.i8(-1..=1) as f32).collect::<Vec<_>>();
            let bytes = bytemuck::cast_slice(&integers(8 * experts)).to_vec();
            let (router, x) = (Weights { format: Format::F32, rows: experts, columns: 8, bytes }, integers(8 * tokens));
            let routing = routing(rig, tokens, experts, used);
            let route = Route { logits: rig.poison(tokens * experts), gating: if gating { Gating::Sigmoid } else { Gating::Softmax }, counts: None, logit_scale: 1.0, balance: None, weight_sum: 1.0, out: routing };
            let scratch = rig.scratch(ScratchSizes { tokens, columns: 8, ..Default::default() });
            let source = Source { values: rig.put(&x), rows: tokens, columns: 8, norm: None };
            let product = Product::new(rig.matrix(&router), Effect::Store(1.0), route.logits);
            rig.0.multiply(&scratch, &source, &[product], Some(&route));

            let (chosen, weights) = (rig.get::<u32>(routing.chosen), rig.get::<f32>(routing.weights));
            for (token, logits) in router.times(&x).chunks(experts).enumerate() {
                let mut order: Vec<_> = (0..experts as u32).collect();
                order.sort_by_key(|&expert| -logits[expert as usize] as i32);
                assert_eq!(chosen[token * used..][..used], order[..used]);
                let mut expected: Vec<_> = order[..used].iter().map(|&expert| logits[expert as usize]).collect();
                if gating {
                    let sum: f32 = expected.iter().map(|&logit| sigmoid(logit)).sum();
                    expected.iter_mut().for_each(|logit| *logit = sigmoid(*logit) / sum);
                } else {
                    SCALAR.softmax(&mut expected);
                }
                assert_within(&weights[token * used..][..used], &expected, 1e-6);
            }
        }
    }

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn outputs_are_added_in_the_router_s_order(seed: u64, tokens in 1..6usize, width in 1..400usize, has_shared: bool) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        let [outputs, weights, shared, gates, mut expected] =
            [3 * width, 3, width, 1, width].map(|len| uniform(rng, tokens * len, 2.0));
        let routing = Routing { weights: rig.put(&weights), ..random_routing(rig, rng, tokens).0 };
        let [outputs_on_gpu, shared_on_gpu, gates_on_gpu, total] = [&outputs, &shared, &gates, &expected].map(|all| rig.put(all));
        let shared_expert = SharedExpert { outputs: shared_on_gpu, gates: Some(gates_on_gpu) };
        rig.0.combine(&routing, (outputs_on_gpu, width), None, has_shared.then_some(shared_expert), (Effect::Add(0.3), total));

        for (token, total) in expected.chunks_mut(width).enumerate() {
            let factor = if has_shared { sigmoid(gates[token]) } else { 0.0 };
            let mut sum: Vec<_> = shared[token * width..][..width].iter().map(|value| value * factor).collect();
            for choice in 3 * token..3 * token + 3 {
                SCALAR.add_scaled(&mut sum, weights[choice], &outputs[choice * width..][..width]);
            }
            SCALAR.add_scaled(total, 0.3, &sum);
        }
        assert_same_bits(&rig.get(total), &expected);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn each_choice_meets_its_expert_in_whichever_slot() {
    let (rng, rig) = (&mut Rng::with_seed(0), &mut Rig::new());
    for &format in Format::ALL {
        for (variant, tokens, paged) in [
            (None, 1, false),
            (None, 4, true),
            (None, 5, false),
            (None, 70, true),
            (Some(Variant::SplitK), 2, true),
            (Some(Variant::DeepPipeline), 5, true),
            (Some(Variant::PlainProducts), 3, true),
        ] {
            rig.select(variant);
            let (rows, columns, row_for_each_choice) = (rng.usize(4..50), 256, rng.bool());
            let experts = [(); 7].map(|()| Weights::random(rng, format, rows, columns));
            let slots: [i32; 7] =
                if paged { [3, -1, 6, 0, -1, 1, 2] } else { [0, 1, 2, 3, 4, 5, 6] };
            let slot_bytes = experts[0].gpu_bytes() + 256;
            let region = rig.poison(7 * slot_bytes / 4);
            let mut in_slot_0 = None;
            for (expert, slot) in experts.iter().zip(slots).filter(|(_, slot)| *slot >= 0) {
                let matrix =
                    rig.matrix_in(region.slice(slot as usize * slot_bytes..region.bytes()), expert);
                in_slot_0 = in_slot_0.or((slot == 0).then_some(matrix));
            }

            let (routing, chosen) = random_routing(rig, rng, tokens);
            let inputs = if row_for_each_choice { chosen.len() } else { tokens };
            let x = uniform(rng, inputs * columns, 1.0);
            let sizes = ScratchSizes {
                tokens,
                columns,
                experts: 7,
                experts_used: 3,
                expert_hidden: columns,
                ..Default::default()
            };
            let (scratch, out) = (rig.scratch(sizes), rig.put(&vec![5f32; chosen.len() * rows]));
            let source = Source { values: rig.put(&x), rows: inputs, columns, norm: None };
            let in_slots =
                ExpertSlots { all: region, slot_bytes, slot_of: paged.then(|| rig.put(&slots)) };
            let product = Product::new(in_slot_0.unwrap(), Effect::Store(1.0), out);
            rig.0.multiply_experts(&scratch, &source, product, (&in_slots, &routing));

            for (choice, actual) in rig.get::<f32>(out).chunks(rows).enumerate() {
                let (expert, input) = (chosen[choice] as usize, choice * inputs / chosen.len());
                let expected = match slots[expert] {
                    -1 => vec![5.0; rows],
                    _ => experts[expert].times(&x[input * columns..][..columns]),
                };
                match format.encoding() {
                    Encoding::F32 => assert_within(actual, &expected, 1e-4),
                    _ => assert_same_bits_for(format, actual, &expected),
                }
            }
        }
    }
}
