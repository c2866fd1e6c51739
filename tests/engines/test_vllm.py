"""The plug-in, in vLLM's own models, loaders and process groups."""

import shutil

import pytest
import safetensors.torch
import torch

import jdelta
from tests.engines import changes
from tests.engines.runs import Run
from tests.engines.weights import publish, tiny

pytestmark = pytest.mark.usefixtures("small_chunks")

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "phi, whose loader makes a bias": ("phi", {}),
    "qwen2, tied": ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"num_key_value_heads": 1}),
    "qwen3 with experts": ("qwen3_moe", EXPERTS),
}
EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_follows_a_stream_and_equals_a_fresh_load(tmp_path, ranks, name):
    family, settings = MODELS[name]
    run = Run(tmp_path, family, **settings)
    ranks.start(run.other)
    addresses = ranks.addresses()
    ranks.init(url=run.url)
    for info, version in [({"version": 0}, 0), ({"step": 10}, 1), ({"version": 3}, 3), ({}, 4)]:
        ranks.update(**info)
        assert run.is_held(ranks, version)
    assert ranks.addresses() == addresses  # CUDA graphs hold them.
    assert not any(ranks.warnings())
    assert not any(ranks.has_jax())


@pytest.mark.parametrize(
    "settings", [{"as_a_device": True}, {"split": "layers"}, {"load_format": "dummy"}]
)
def test_other_ways_to_serve_a_compact_stream(tmp_path, two_ranks, settings):
    run = Run(tmp_path, codec="compact", tie_word_embeddings=True)
    two_ranks.start(run.other, **settings)
    two_ranks.init(url=run.url)
    for version in (0, 1, 2, 4):
        two_ranks.update(version=version)
        assert run.is_held(two_ranks, version)
    assert not any(two_ranks.warnings())


def test_ranks_that_each_hold_some_of_the_experts(tmp_path, two_ranks):
    run = Run(tmp_path, "qwen3_moe", **EXPERTS)
    two_ranks.start(run.other, split="experts")
    two_ranks.init(url=run.url)
    for version in (0, 1, 3):
        two_ranks.update(version=version)
        assert run.is_held(two_ranks, version)
    assert not any(two_ranks.warnings())


@pytest.mark.parametrize(
    ("name", "place", "blamed"),
    [
        ("model.layers.1.self_attn.qkv_proj.weight", -1, "v_proj"),
        ("model.norm.weight", 0, "model.norm.weight"),  # Every rank has a copy.
        (EMBEDDINGS, -1, "constants"),  # Padding.
    ],
)
def test_a_weight_altered_on_one_rank_is_noticed_by_all(run, ranks, name, place, blamed):
    ranks.start(run.folders[0])
    ranks.init(url=run.url)
    ranks.update(version=0)
    ranks.alter(name, place)
    ranks.update(version=1)
    assert all(blamed in warning for (warning,) in ranks.warnings())
    assert run.is_held(ranks, 1)


@pytest.mark.parametrize("is_first", [True, False])
def test_if_one_rank_fails_all_stay(run, two_ranks, is_first):
    two_ranks.start(run.other)
    two_ranks.init(url=run.url, prefetch=False)
    if not is_first:
        two_ranks.update(version=0)
    before = two_ranks.bits()
    two_ranks.cut_off()
    for outcome in two_ranks.outcomes("update", version=1):
        assert isinstance(outcome, jdelta.StoreError)
    assert two_ranks.version() == [None if is_first else 0] * 2
    assert two_ranks.bits() == before
    two_ranks.mend()
    two_ranks.update(version=1)
    assert run.is_held(two_ranks, 1)


def test_no_rank_waits_for_one_that_abstains(run, two_ranks):
    two_ranks.start(run.folders[0])
    two_ranks.init(url=run.url, prefetch=False)
    failure, _ = two_ranks.outcomes("update_unless_last", version=1)
    assert "host 1 failed: its cache was not reset" in str(failure)
    two_ranks.update(version=1)
    assert run.is_held(two_ranks, 1)


def test_a_first_update_that_cannot_be_undone_is_damage(run, one_rank):
    one_rank.start(run.other)
    one_rank.init(url=run.url)
    one_rank.fail_to_patch(after=3)
    with pytest.raises(RuntimeError, match="no room"):
        one_rank.update()
    assert one_rank.is_damaged() == [True]


def test_a_stream_of_fewer_layers_says_what_it_lacks(tmp_path, one_rank):
    run = Run(tmp_path, "llama", edit=lambda x: {k: x[k] for k in x if ".layers.1." not in k})
    one_rank.start(run.folders[0])
    one_rank.init(url=run.url)
    one_rank.update()
    ((warning,),) = one_rank.warnings()
    assert "the stream lacks all or part of the model's 'model.layers.1." in warning


def test_a_checkpoint_with_a_copy_of_its_tied_head(tmp_path, one_rank):
    """vLLM builds such a model untied, and ties it once it finds the two equal."""
    run = Run(tmp_path, tie_word_embeddings=True)
    both = run.trees[0] | {HEAD: run.trees[0][EMBEDDINGS].clone()}
    safetensors.torch.save_file(both, run.folders[0] / "model.safetensors")
    one_rank.start(run.folders[0])
    one_rank.init(url=run.url)
    one_rank.update(version=1)
    (held,) = one_rank.bits()
    assert held[HEAD][1].startswith(run.trees[1][EMBEDDINGS].view(torch.uint8).numpy().tobytes())
    assert not any(one_rank.warnings())


def test_the_next_version_is_prefetched(run, two_ranks):
    two_ranks.start(run.folders[0])
    two_ranks.init(url=run.url)
    two_ranks.update(version=0)
    assert two_ranks.wait_for_prefetch() == [1, 1]
    assert run.is_held(two_ranks, 0)
    two_ranks.cut_off()
    two_ranks.update(version=1)
    assert run.is_held(two_ranks, 1)


def test_a_model_that_may_sleep_does_not_prefetch(run, one_rank):
    one_rank.start(run.folders[0])
    one_rank.restart_after(changes.allow_sleep)
    one_rank.init(url=run.url)
    one_rank.update(version=0)
    assert one_rank.wait_for_prefetch() == [None]


@pytest.mark.parametrize("names", [[EMBEDDINGS, HEAD], [HEAD]])
def test_a_tied_head_in_the_stream(tmp_path, ranks, names):
    def renamed(tree):
        rest = {name: x for name, x in tree.items() if name != EMBEDDINGS}
        return rest | dict.fromkeys(names, tree[EMBEDDINGS])

    run = Run(tmp_path, "qwen2", edit=renamed, tie_word_embeddings=True)
    ranks.start(run.other)
    ranks.init(url=run.url)
    for version in (0, 1):
        ranks.update(version=version)
        assert run.is_held(ranks, version)
    assert not any(ranks.warnings())


def test_a_tied_model_refuses_an_untied_stream(tmp_path, run, one_rank):
    tiny("qwen3", tie_word_embeddings=True).save_pretrained(tmp_path)
    one_rank.start(tmp_path)
    before = one_rank.bits()
    one_rank.init(url=run.url)
    with pytest.raises(jdelta.DigestError, match=f"{HEAD}.* ties it to '{EMBEDDINGS}'"):
        one_rank.update()
    assert one_rank.bits() == before


def test_what_has_no_partner_is_refused_or_named(tmp_path, run, one_rank):
    tree = {name: x for name, x in run.trees[1].items() if "1.self_attn.k_proj" not in name}
    publish(tmp_path, [tree | {"model.rotary_emb.inv_freq": torch.ones(4)}])
    one_rank.start(run.folders[0])
    one_rank.init(url=str(tmp_path))
    with pytest.raises(jdelta.MismatchError, match=r"qkv_proj.weight' would never be updated"):
        one_rank.update()
    one_rank.init(url=str(tmp_path), strict=False)
    one_rank.update()
    ((unused, lacking),) = one_rank.warnings()
    assert unused.endswith("the stream's 'model.rotary_emb.inv_freq'")
    assert "the model's 'model.layers.1.self_attn.qkv_proj.weight';" in lacking


@pytest.mark.parametrize(
    ("lacking", "split"), [(HEAD, "tensors"), (HEAD, "layers"), ("0.self_attn.k_proj", "tensors")]
)
def test_a_model_of_random_weights_needs_a_whole_stream(tmp_path, run, two_ranks, lacking, split):
    publish(tmp_path, [{name: x for name, x in run.trees[0].items() if lacking not in name}])
    two_ranks.start(run.other, load_format="dummy", split=split)
    for strict in (True, False):
        two_ranks.init(url=str(tmp_path), strict=strict)
        for outcome in two_ranks.outcomes("update"):
            assert isinstance(outcome, jdelta.MismatchError)
    two_ranks.init(url=run.url)
    two_ranks.update(version=0)
    assert run.is_held(two_ranks, 0)


def test_a_model_is_still_random_after_an_update_that_failed(tmp_path, run, one_rank):
    publish(tmp_path, run.trees[:1])
    one_rank.start(run.other, load_format="dummy")
    one_rank.init(url=str(tmp_path))
    one_rank.cut_off()
    with pytest.raises(jdelta.StoreError):
        one_rank.update()
    one_rank.mend()
    shutil.rmtree(tmp_path)
    publish(tmp_path, [{name: x for name, x in run.trees[0].items() if name != HEAD}])
    with pytest.raises(jdelta.MismatchError, match="would keep its random values"):
        one_rank.update()


def test_a_model_whose_layers_have_two_names_is_filled_by_a_whole_stream(tmp_path, one_rank):
    settings = {"global_head_dim": 32, "hidden_size_per_layer_input": 16}
    run = Run(tmp_path, "gemma4_text", vocab_size_per_layer_input=101, **settings)
    one_rank.start(run.other, load_format="dummy")
    one_rank.init(url=run.url)
    one_rank.update(version=1)
    assert run.is_held(one_rank, 1)
    assert not any(one_rank.warnings())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (
            "model.extra.weight",
            torch.ones(4),
            r"loader failed at the stream's 'model.extra.weight'",
        ),
        (NORM, torch.ones(5).bfloat16(), "loader failed at the stream's 'model.norm"),
    ],
)
def test_a_stream_that_does_not_fit(tmp_path, run, two_ranks, name, value, message):
    publish(tmp_path, [run.trees[1] | {name: value}])
    two_ranks.start(run.other)
    before = two_ranks.bits()
    two_ranks.init(url=str(tmp_path))
    with pytest.raises(jdelta.MismatchError, match=message):
        two_ranks.update()
    assert two_ranks.bits() == before


def test_a_stream_of_another_dtype_is_refused(tmp_path, run, one_rank):
    publish(tmp_path, [{name: x.float() for name, x in run.trees[1].items()}])
    one_rank.start(run.other)
    one_rank.init(url=str(tmp_path))
    with pytest.raises(jdelta.UsageError, match=r"of torch.float32. Publish the dtype that is"):
        one_rank.update()


def test_offloaded_weights_are_refused_at_once(run, one_rank):
    one_rank.start(run.other)
    with pytest.raises(jdelta.UsageError, match="offloaded"):
        one_rank.restart_after(changes.offload)


def test_a_prefetch_takes_no_memory_on_the_device(run, one_rank):
    one_rank.start(run.folders[0], as_a_device=True)
    one_rank.init(url=run.url, prefetch=False)
    one_rank.update(version=0)
    assert one_rank.uploads_in_prefetch(1) == [0]
    one_rank.cut_off()
    one_rank.update(version=1)
    assert run.is_held(one_rank, 1)


def test_requests_that_are_not_usable(run, one_rank):
    one_rank.start(run.other)
    with pytest.raises(jdelta.UsageError, match="call init_weight_transfer_engine"):
        one_rank.update()
    with pytest.raises(jdelta.UsageError, match="missing required field `url`"):
        one_rank.init()
    one_rank.init(url=run.url)
    with pytest.raises(jdelta.UsageError, match="'versoin', and jdelta takes only version, step"):
        one_rank.update(versoin=1)
    with pytest.raises(jdelta.UsageError, match=r"got `str` - at `\$.version`"):
        one_rank.update(version="1")
    with pytest.raises(jdelta.WaitError):
        one_rank.update(version=9, timeout=0)
