"""Ignores, renames or refuses those of TRL's settings and hooks that jdelta does not have."""

import dataclasses
import difflib
import functools
import typing
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, Literal, TypeVar

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.notices import logger

T = TypeVar("T")

TRACKERS = ("tensorboard", "wandb")

# These choose PyTorch's or vLLM's machinery, or what is shown or uploaded, or they matter only
# beside a setting that is refused. The last line has those of releases before 1.20.
IGNORED = frozenset(
    """
    accelerator_config activation_checkpointing_kwargs average_tokens_across_devices
    batch_eval_metrics bf16_full_eval cache_implementation dataloader_drop_last dataloader_in_order
    dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers
    ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug deepspeed
    do_eval do_predict do_train ds3_gather_for_generation enable_jit_checkpoint entropy_coef_delta
    entropy_coef_max entropy_coef_min entropy_target eval_accumulation_steps eval_delay
    eval_do_concat_batches eval_use_gather_object fp16 fp16_full_eval fsdp fsdp_config
    gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo
    hub_revision hub_strategy hub_token include_for_metrics include_num_input_tokens_seen
    label_names length_column_name liger_kernel_config local_rank log_completions_hub_repo log_level
    log_level_replica log_multimodal log_on_each_node log_unique_prompts logging_first_step
    logging_nan_inf_filter metric_for_best_model pad_to_multiple_of
    parallelism_config per_device_eval_batch_size prediction_loss_only project push_to_hub
    ref_model_mixup_alpha ref_model_sync_steps remove_unused_columns
    restore_callback_states_from_checkpoint router_aux_loss_coef sapo_temperature_neg
    sapo_temperature_pos save_on_each_node save_only_model skip_memory_metrics tf32 torch_compile
    torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id
    trackio_space_id trackio_static_space_id transformers_continuous_batching_config
    trust_remote_code use_cache use_cpu use_liger_kernel use_transformers_continuous_batching
    use_transformers_paged use_vllm vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
    vllm_enable_sleep_mode vllm_group_port vllm_max_model_length vllm_mode vllm_model_impl
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
    vllm_tensor_parallel_size
    logging_dir overwrite_output_dir save_safetensors use_liger_loss vllm_device vllm_dtype
    vllm_enable_prefix_caching vllm_max_model_len wandb_log_unique_prompts
    """.split()
)

# These would change the result, except at the value here, which is TRL's default.
REFUSED: Mapping[str, Any] = {
    "auto_find_batch_size": False,
    "cast_lm_head_to_fp32": False,
    "data_seed": None,
    "delta": None,
    "entropy_coef": 0.0,
    "full_determinism": False,
    "generation_batch_size": None,
    "generation_kwargs": None,
    "ignore_data_skip": False,
    "label_smoothing_factor": 0.0,
    "load_best_model_at_end": False,
    "model_init_kwargs": None,
    "multi_objective_aggregation": "sum_then_normalize",
    "neftune_noise_alpha": None,
    "off_policy_mask_threshold": None,
    "optim": "adamw_torch_fused",
    "optim_args": None,
    "optim_target_modules": None,
    "resume_from_checkpoint": None,
    "steps_per_generation": None,
    "sync_ref_model": False,
    "top_entropy_quantile": 1.0,
    "train_sampling_strategy": "random",
    "use_adaptive_entropy": False,
    "use_bias_correction_kl": True,
    "vllm_importance_sampling_clip_min": None,
    "vllm_structured_outputs_regex": None,
}

RENAMED = {
    "activation_checkpointing": "gradient_checkpointing",
    "vllm_importance_sampling_cap": "vllm_importance_sampling_clip_max",
    "warmup_ratio": "warmup_steps",
}

# The methods that TRL's and Transformers' trainers call in a run, and that subclasses override.
_HOOKS = """
    _calculate_rewards _clip_grad_norm _compute_loss _determine_best_metric _evaluate _generate
    _generate_and_score_completions _generate_single_turn _get_eval_sampler _get_last_hidden_state
    _get_learning_rate _get_per_token_logps _get_per_token_logps_and_entropies _get_tool_suffix_ids
    _get_train_sampler _inner_training_loop _load_from_checkpoint _load_optimizer_and_scheduler
    _maybe_log_save_evaluate _move_model_to_vllm _prepare_input _prepare_inputs _run_epoch _save
    _save_checkpoint _save_optimizer_and_scheduler _set_signature_columns_if_needed
    _tokenize_prompts _tool_call_loop _wrap_model compute_liger_loss compute_loss
    compute_loss_context_manager create_optimizer create_optimizer_and_scheduler create_scheduler
    evaluation_loop get_batch_samples get_decay_parameter_names get_eval_dataloader
    get_gamma_weights get_high_entropy_mask get_off_policy_mask get_optimizer_cls_and_kwargs
    get_train_dataloader log prediction_step training_step
    """.split()

_LOADING = {"attn_implementation", "device_map", "dtype", "torch_dtype", "trust_remote_code"}
# Further values of refused settings that change nothing but precision or machinery.
_HARMLESS: Mapping[str, Callable[[Any], bool]] = {
    "generation_kwargs": lambda x: x == {},
    "model_init_kwargs": lambda x: isinstance(x, dict) and x.keys() <= _LOADING | {"use_cache"},
    "optim": lambda x: isinstance(x, str) and x.startswith(("adamw_", "paged_adamw_")),
}
_ADVICE = {
    "data_seed": "seed orders the data",
    "generation_kwargs": "stop, min_p and the like are settings of their own",
    "generation_batch_size": "each step samples its own batch",
    "model_init_kwargs": "GRPOTrainer takes a revision",
    "optim": "only AdamW",
    "resume_from_checkpoint": "give it to train",
    "steps_per_generation": "each step samples its own batch",
}
# Names that are no setting, and that the closest one would mislead about.
MISPLACED = {
    "advantage_fn": "it is an argument of GRPOTrainer",
    "loss_fn": "it is an argument of GRPOTrainer",
    "stop_strings": "did you mean 'stop'?",
}

# If none of a group is set, a resumed run keeps what it had.
RUNS_OWN = (
    ("max_steps", "num_train_epochs"),
    ("lr_scheduler_type", "lr_scheduler_kwargs"),
    ("max_completion_length",),
)


def refuse_hooks(trainer: object) -> None:
    """Raises if a trainer has any of TRL's hooks, which it would seem to be trained with."""
    if hooks := [name for name in _HOOKS if callable(getattr(trainer, name, None))]:
        raise UsageError(
            f"{type(trainer).__name__} overrides {notices.listing(hooks)}, which TRL calls and "
            "jdelta does not; use a setting, loss_fn, advantage_fn, a callback or a rollout_func"
        )


def _translate(
    given: Mapping[str, Any], choices: Mapping[str, tuple[Any, ...]]
) -> tuple[dict[str, Any], list[str]]:
    """Sorts keywords out, and raises one error for all that cannot be honoured.

    Args:
        given: The keywords.
        choices: For each of our fields the words that it may be, if it is one of a few.

    Returns:
        The values of our own fields, and the names of what is ignored.
    """
    ours: dict[str, Any] = {}
    ignored: list[str] = []
    problems = []
    for name, value in given.items():
        field = RENAMED.get(name, name)
        if value is None and (name in RENAMED or name == "gradient_checkpointing"):
            continue  # It is how TRL leaves these unset.
        if name == "warmup_ratio" and not (isinstance(value, int | float) and value < 1):
            problems.append(f"warmup_ratio must be a number below 1, not {value!r}")
        elif field in ours and ours[field] != value:
            problems.append(f"{field} is set twice, once under another name")
        elif field in choices:
            ours[field] = _respelt(field, value)
        elif name in IGNORED or _changes_nothing(name, value, given):
            ignored.append(name)
        elif name in REFUSED:
            advice = f" ({_ADVICE[name]})" if name in _ADVICE else ""
            problems.append(f"{name}={value!r:.60} is not supported{advice}")
        elif name in MISPLACED:
            problems.append(f"there is no setting {name!r} ({MISPLACED[name]})")
        else:
            close = difflib.get_close_matches(name, [*choices, *IGNORED, *REFUSED], n=1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            problems.append(f"there is no setting {name!r}{hint}")
    for name, value in ours.items():
        if choices[name] and value not in choices[name]:
            problems.append(f"{name} must be one of {', '.join(choices[name])}, not {value!r}")
    for tracker in ours.get("report_to", ()):
        close = difflib.get_close_matches(str(tracker).lower(), TRACKERS, n=1, cutoff=0.75)
        if close and tracker not in TRACKERS:
            problems.append(f"there is no tracker {tracker!r} (did you mean {close[0]!r}?)")
    if problems:
        raise UsageError("; ".join(problems))
    if "report_to" in ours:
        ignored += [f"report_to={x}" for x in ours["report_to"] if x not in (*TRACKERS, "none")]
        ours["report_to"] = tuple(x for x in TRACKERS if x in ours["report_to"])
    return ours, ignored


def _respelt(name: str, value: Any) -> Any:
    if name == "scale_rewards" and isinstance(value, bool):
        return "group" if value else "none"
    if name in ("stop", "vllm_servers"):
        return tuple(value) if isinstance(value, list | tuple) else (value,) * (value is not None)
    if name == "report_to":
        return tuple(value) if isinstance(value, list | tuple) else (value or "none",)
    return value


def _changes_nothing(name: str, value: Any, given: Mapping[str, Any]) -> bool:
    if name == "steps_per_generation" and value == given.get("gradient_accumulation_steps", 1):
        return True
    is_default = name in REFUSED and value == REFUSED[name]
    return is_default or (name in _HARMLESS and _HARMLESS[name](value))


def taking_trl_settings(cls: type[T]) -> type[T]:
    """Lets a dataclass take the rest of TRL's keywords, and `output_dir` by position."""
    init: Callable[..., None] = cls.__init__
    choices = {field.name: _choices(field) for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @functools.wraps(init)
    def with_trl_settings(self: T, output_dir: str | None = None, **settings: Any) -> None:
        if output_dir is not None:
            settings["output_dir"] = output_dir
        unset_before = settings.pop("_unset", ())
        plain = {name: _plain(x) for name, x in settings.items()}
        ours, ignored = _translate(plain, choices)
        init(self, **ours, _unset=left_unset(ours, cls, unset_before))
        for name in settings.keys() & ignored:  # Scripts and callbacks read them back.
            object.__setattr__(self, name, settings[name])
        if ignored:
            listed = notices.listing(ignored, most=len(ignored))
            logger.warning("these settings mean nothing in jdelta, and are ignored: %s", listed)

    cls.__init__ = with_trl_settings  # type: ignore[assignment, method-assign]
    return cls


def _plain(value: Any) -> Any:
    """Turns one of NumPy's numbers, as a sweep gives, into Python's."""
    return value.item() if isinstance(value, Real) and hasattr(value, "item") else value


def left_unset(
    given: Mapping[str, Any], defaults: type, before: Collection[str]
) -> tuple[str, ...]:
    """Lists the settings in each group of `RUNS_OWN` of which the user has set none.

    `dataclasses.replace` gives every field again, along with those that were unset `before`.
    """
    chosen = {
        name for name, x in given.items() if name not in before or x != getattr(defaults, name)
    }
    return tuple(name for group in RUNS_OWN if chosen.isdisjoint(group) for name in group)


def _choices(field: dataclasses.Field) -> tuple[Any, ...]:
    """Returns the words that a setting may be, if it is one of a few."""
    return typing.get_args(field.type) if typing.get_origin(field.type) is Literal else ()
