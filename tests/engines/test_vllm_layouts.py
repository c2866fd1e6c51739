"""Following vLLM past its loader: after any delta, a model equals a cold start, or is refused."""

import functools
import json

import pytest
import safetensors.torch

import jdelta
from tests.engines import changes
from tests.engines.runs import Run, TrainedRun
from tests.engines.weights import publish

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}  # Whole fp8 blocks.
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES = {
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 4, "q_lora_rank": 128, "head_dim": 64}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gemma3_text": {},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 256},
}
QUANTISED = ["qwen3", "qwen3_moe", "deepseek_v3", "qwen3_5_text"]
MIXTURES = ["qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"]
MODELS = [(family, None) for family in FAMILIES] + [(family, "fp8") for family in QUANTISED]
GPUS = ["H100", "B200"]


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @functools.cache
    def make(family, quantize=None, **settings):
        folder = tmp_path_factory.mktemp("run")
        return TrainedRun(folder, family, quantize, **SIZES | FAMILIES[family] | settings)

    return make


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"))


def begin(ranks, run, version=0, **settings):
    ranks.start(run.folders[version], **settings)
    ranks.init(url=run.url, prefetch=False)


def follow(ranks, run, **settings):
    begin(ranks, run, **settings)
    addresses = ranks.addresses()
    for version in range(4):
        ranks.update(version=version)
    assert run.is_held(ranks, 3)
    assert ranks.addresses() == addresses  # CUDA graphs hold them.
    assert not any(ranks.warnings())


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("family", "quantize"), MODELS)
def test_a_model_equals_a_cold_start(ranks_on, run_of, gpu, family, quantize):
    follow(ranks_on(gpu, 1), run_of(family, quantize))


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    ("family", "quantize", "split"),
    [(*model, "tensors") for model in MODELS]
    + [(*model, "experts") for model in MODELS if model[0] in MIXTURES],
)
def test_each_of_two_ranks_equals_a_cold_start(ranks_on, run_of, gpu, family, quantize, split):
    follow(ranks_on(gpu, 2), run_of(family, quantize), split=split)


@pytest.mark.parametrize(
    ("gpu", "family", "quantize", "kernel"),
    [
        ("H100", "qwen3_moe", None, "FLASHINFER_CUTEDSL"),
        ("B200", "deepseek_v3", None, "FLASHINFER_TRTLLM"),
        ("B200", "deepseek_v3", "fp8", "FLASHINFER_TRTLLM"),
    ],
)
def test_a_flipped_bit_in_a_repacked_expert_is_noticed(
    ranks_on, run_of, gpu, family, quantize, kernel
):
    ranks, run = ranks_on(gpu, 1), run_of(family, quantize)
    begin(ranks, run, as_a_device=True)
    assert ranks.expert_kernels() == [{kernel}]
    ranks.update(version=0)
    ranks.alter("w13_weight", 12345)
    ranks.update(version=1)
    ((warning,),) = ranks.warnings()
    assert ".mlp.experts.0." in warning
    assert run.is_held(ranks, 1)


def test_the_padding_of_repacked_experts_is_checked(ranks_on, run_of):
    ranks, run = ranks_on("B200", 1), run_of("deepseek_v3", moe_intermediate_size=96)
    begin(ranks, run)
    ranks.update(version=0)
    ranks.alter("w2_weight", -1)
    ranks.update(version=1)
    ((warning,),) = ranks.warnings()
    assert "constants" in warning
    assert run.is_held(ranks, 1)


def test_random_weights_with_padding_are_replaced(ranks_on, run_of):
    run = run_of("deepseek_v3", moe_intermediate_size=96)
    follow(ranks_on("B200", 1), run, load_format="dummy")


def test_weights_that_were_discarded_are_loaded_with_no_new_plan(ranks_on, run_of):
    ranks, run = ranks_on("B200", 1), run_of("deepseek_v3", "fp8")
    begin(ranks, run)
    ranks.update(version=0)
    plans = ranks.plan_id()
    ranks.discard_weights()
    ranks.update(version=2)
    assert run.is_held(ranks, 2)
    assert ranks.plan_id() == plans


def test_another_url_of_a_stream_needs_no_new_plan(plain, one_rank):
    begin(one_rank, plain)
    one_rank.update(version=0)
    plans = one_rank.plan_id()
    one_rank.init(url=f"file://{plain.url}")
    one_rank.update(version=1)
    assert plain.is_held(one_rank, 1)
    assert one_rank.plan_id() == plans


def test_what_is_computed_is_written_again_at_each_update(ranks_on, run_of):
    ranks, run = ranks_on("B200", 1), run_of("deepseek_v3", "fp8")
    begin(ranks, run)
    ranks.update(version=0)
    for ending in ("o_proj.weight_scale_inv", "gate.weight", "W_UV"):
        ranks.alter(ending, 3)
    ranks.update(version=0)
    assert run.is_held(ranks, 0)


def test_experts_are_not_repacked_to_compute_their_scales(ranks_on, run_of):
    ranks, run = ranks_on("B200", 1), run_of("qwen3_moe", "fp8")
    begin(ranks, run)
    assert ranks.repacks_in_update(version=0) > [0]
    assert ranks.repacks_in_update(version=2) == [0]
    assert run.is_held(ranks, 2)


def test_a_model_at_a_version_downloads_only_what_is_kept(ranks_on, run_of):
    ranks, run = ranks_on("B200", 2), run_of("deepseek_v3", "fp8")
    begin(ranks, run, version=2)
    ranks.update(version=3)
    assert run.is_held(ranks, 3)
    assert max(ranks.bytes_read()) < (run.folders[3] / "model.safetensors").stat().st_size / 5


@pytest.mark.parametrize("gpu", GPUS)
def test_random_weights_are_replaced_by_an_fp8_stream(ranks_on, run_of, gpu):
    follow(ranks_on(gpu, 1), run_of("deepseek_v3", "fp8"), load_format="dummy")


def test_a_failure_to_compute_is_undone_on_every_rank(ranks_on, run_of):
    ranks, run = ranks_on("B200", 2), run_of("deepseek_v3", "fp8")
    begin(ranks, run)
    ranks.update(version=0)
    ranks.fail_to_compute(times=1)
    assert all("no room" in str(outcome) for outcome in ranks.outcomes("update", version=2))
    assert run.is_held(ranks, 0)
    assert ranks.is_damaged() == [False, False]
    ranks.fail_to_compute(times=2)  # The undoing fails too.
    ranks.outcomes("update", version=2)
    assert ranks.is_damaged() == [True, True]
    ranks.update(version=2)
    assert ranks.is_damaged() == [False, False]
    assert run.is_held(ranks, 2)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("is_first", [True, False])
def test_scales_that_vllm_would_requantise_are_refused(tmp_path, ranks_on, run_of, gpu, is_first):
    ranks, run = ranks_on(gpu, 1), run_of("qwen3", "fp8")
    first, second = (safetensors.torch.load_file(x / "model.safetensors") for x in run.folders[1:3])
    second["model.layers.1.mlp.down_proj.weight_scale_inv"][0, 0] *= 1.5
    publish(tmp_path, [first, second])
    ranks.start(run.folders[0])
    ranks.init(url=str(tmp_path))
    if not is_first:
        ranks.update(version=0)
    before = ranks.bits()
    with pytest.raises(jdelta.UsageError, match=r"1.mlp.down_proj.* VLLM_USE_DEEP_GEMM_E8M0=0"):
        ranks.update(version=1)
    assert ranks.bits() == before
    assert ranks.is_damaged() == [False]


def test_a_stream_must_have_all_that_a_layer_computes_from(tmp_path, ranks_on, run_of):
    ranks, run = ranks_on("B200", 1), run_of("qwen3", "fp8")
    tree = safetensors.torch.load_file(run.folders[1] / "model.safetensors")
    publish(tmp_path, [{name: x for name, x in tree.items() if "1.self_attn.k_proj" not in name}])
    ranks.start(run.folders[0])
    ranks.init(url=str(tmp_path), strict=False)
    with pytest.raises(jdelta.UsageError, match=r"lacks all or part of 'model.layers.1.self_attn"):
        ranks.update()


@pytest.mark.parametrize(
    "variant",
    [
        changes.compute_in_the_loader,
        changes.change_after_the_copy,
        changes.transpose_in_the_loader,
        changes.join_in_the_loader,
        changes.overwrite_in_the_loader,
        changes.repack_outside_pytorch,
        changes.reduce_to_a_maximum,
        changes.compute_outside_pytorch,
        changes.derive_in_place,
        changes.set_a_flag_above_the_layers,
    ],
)
def test_an_unusual_model_is_followed(plain, one_rank, variant):
    follow(one_rank, plain, variant=variant)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (changes.overlap_in_the_loader, r"overlap .* 'model.norm.weight'"),
        (changes.branch_in_the_loader, "loader failed at the stream's 'model.norm.weight'"),
        (changes.compute_only_once, "computes 'model.norm.weight', and only the first time"),
        (changes.derive_only_once, "'model.layers.1.doubled' .* would go stale"),
        (changes.derive_at_a_new_address, "'model.layers.1.doubled' .* would go stale"),
        (changes.derive_a_float, "'model.layers.1.doubled' .* would go stale"),
        (changes.fold_in_place, "'model.layers.1.input_layernorm.weight' is changed by a hook"),
        (changes.derive_from_another_layer, "'model.layers.1.doubled' .* of another layer"),
        (changes.fold_above_the_layers, "Qwen3ForCausalLM has a hook that uses the weights"),
    ],
)
def test_a_model_that_would_go_stale_is_refused_untouched(plain, one_rank, variant, message):
    begin(one_rank, plain, variant=variant)
    before = one_rank.bits()
    with pytest.raises(jdelta.JdeltaError, match=message):
        one_rank.update(version=1)
    assert one_rank.bits() == before
    assert one_rank.is_damaged() == [False]


def test_a_tensor_that_is_made_as_the_model_runs_is_refused(plain, one_rank):
    begin(one_rank, plain)
    one_rank.change(changes.take_a_kv_cache)
    one_rank.update(version=0)
    one_rank.change(changes.cache_a_weight_in_forward)
    before = one_rank.bits()
    with pytest.raises(jdelta.UsageError, match=r"made 'model.layers.1.input_layernorm.cached'"):
        one_rank.update(version=1)
    assert one_rank.bits() == before
    assert one_rank.is_damaged() == [False]
    one_rank.init(url=plain.url, scratch=["*.cached"])
    assert one_rank.update(version=1) == [1]


def test_a_live_kernel_that_a_twin_would_not_choose_is_refused(one_rank, run_of):
    begin(one_rank, run_of("qwen3_moe"))
    one_rank.change(changes.choose_other_experts)
    with pytest.raises(jdelta.UsageError, match="TRITON, and a new model's is FLASHINFER_CUTEDSL"):
        one_rank.update()


def test_a_mixture_that_vllm_fuses_from_transformers(tmp_path, ranks_on):
    """Its kernel depends on what vLLM finds when it traces the router."""
    settings = SIZES | FAMILIES["deepseek_v3"]
    follow(ranks_on("B200", 1), TrainedRun(tmp_path, "axk1", **settings))


def test_a_stream_and_a_model_of_which_one_is_fp8(one_rank, run_of):
    bf16, fp8 = run_of("qwen3"), run_of("qwen3", "fp8")
    for served, stream, message in [
        (bf16, fp8, "a jdelta checkout"),
        (fp8, bf16, "Publish with quantize"),
    ]:
        one_rank.start(served.folders[0])
        one_rank.init(url=stream.url)
        with pytest.raises(jdelta.JdeltaError, match=message):
            one_rank.update()


def test_fp8_with_a_scale_for_each_tensor_is_refused(tmp_path, one_rank, run_of):
    """vLLM requantises the parts that it fuses, to give them one scale."""
    source = run_of("qwen3", "fp8").folders[0]
    tree = safetensors.torch.load_file(source / "model.safetensors")
    tree = {k.removesuffix("_inv"): x.max() if k.endswith("_inv") else x for k, x in tree.items()}
    config = json.loads((source / "config.json").read_text())
    del config["quantization_config"]["weight_block_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tree, tmp_path / "model.safetensors")
    publish(tmp_path / "stream", [tree])
    one_rank.start(tmp_path)
    one_rank.init(url=str(tmp_path / "stream"))
    with pytest.raises(jdelta.UsageError, match="quantises more than 10% of its weights"):
        one_rank.update()


def test_a_weight_that_has_moved_is_found_again(plain, one_rank):
    begin(one_rank, plain)
    one_rank.update(version=0)
    one_rank.change(changes.replace_a_weight)
    one_rank.update(version=1)
    assert plain.is_held(one_rank, 1)
