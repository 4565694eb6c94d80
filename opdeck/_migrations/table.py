"""Each name in a pickle of an earlier release, and what takes its place.

A row names today's module if the object kept its name, and otherwise "module:name". Where the state
has changed too, it leads to a converter in `pickles/`.
"""

_FAST_PATHS = "opdeck._migrations.pickles.fast_paths"
_MODELS = "opdeck._migrations.pickles.models"
_QUANTIZER = "opdeck._migrations.pickles.quantizer"
_PARALLEL = "opdeck._migrations.pickles.parallel"
_WEIGHTS = "opdeck._migrations.pickles.weights"

_BY_OLD_MODULE = {
    "accelerator._abstract": {"Accelerator": "opdeck.accelerator"},
    "accelerator._distributed": {"init_distributed": "opdeck"},
    "accelerator._errors": {
        "BackendUnavailableError": "opdeck.accelerator",
        "UnsupportedError": "opdeck.accelerator",
    },
    "accelerator._selection": {
        "BackendStatus": "opdeck.accelerator",
        "backend_report": "opdeck.accelerator",
        "get_accelerator": "opdeck",
        "set_accelerator": "opdeck",
    },
    "accelerator._tensor_type": {"DeviceTensorType": "opdeck.accelerator"},
    "accelerator._torch_device": {"TorchAccelerator": "opdeck.accelerator"},
    "backends._single_queue": {"HostEvent": "opdeck.backends.cpu"},
    "backends.sim._errors": {"StreamRaceError": "opdeck.backends.sim"},
    "inject._attention": {"AttentionConfig": _FAST_PATHS},
    "inject._dequantizing": {"dequantize_model": "opdeck"},
    "inject._encoders": {
        "Encode": f"{_FAST_PATHS}:Forward",
        "_EncoderLayer": f"{_FAST_PATHS}:Forward",
    },
    "inject._fusion": {
        "_Attention": f"{_FAST_PATHS}:Forward",
        "_DecoderLayer": f"{_FAST_PATHS}:Forward",
        "_FeedForward": f"{_FAST_PATHS}:Forward",
    },
    "inject._generation": {"_Generate": f"{_FAST_PATHS}:Generate"},
    "inject._graphed": {"execution_path": "opdeck.inject", "_Apply": f"{_FAST_PATHS}:Apply"},
    "inject._head": {"QuantizedHead": f"{_WEIGHTS}:Head"},
    "inject._inject": {
        "inject_model": "opdeck",
        "_keep_ties": f"{_MODELS}:dropped_method",
        "_save_pretrained": f"{_MODELS}:dropped_method",
    },
    "inject._loading": {"load_model": "opdeck"},
    "inject._norms": {"TransformersRMSNorm": f"{_FAST_PATHS}:SwappedNorm"},
    "inject._parallel._hooks": {
        "Column": _PARALLEL,
        "Entrance": f"{_PARALLEL}:Root",
        "GatheredColumn": _PARALLEL,
        "Lookup": _PARALLEL,
        "Row": _PARALLEL,
        "SplitRow": _PARALLEL,
        "SummedGradients": _PARALLEL,
    },
    "inject._parallel._matmul": {"OneDnnLinear": "torch.nn:Linear"},
    "inject._parallel._policy": {"register_policy": "opdeck.parallel", "Policy": "opdeck.parallel"},
    "inject._parallel._shard": {"_refuse": f"{_MODELS}:dropped_method"},
    "inject._parallel._team": {"Team": _PARALLEL},
    "inject._saving": {"save_model": "opdeck"},
    "inject._verification": {"VerificationError": "opdeck.inject"},
    "integrations.deepspeed._install": {"UnsupportedVersionError": "opdeck.integrations.deepspeed"},
    "integrations.transformers._config": {
        "QuantizationConfig": f"{_QUANTIZER}:OldQuantizationConfig"
    },
    "integrations.transformers._loading": {"load_model": "opdeck", "save_model": "opdeck"},
    "integrations.transformers._quantizer": {"OpdeckQuantizer": f"{_QUANTIZER}:OldQuantizer"},
    "io._files": {"AsyncFiles": "opdeck.io"},
    "io._memory": {"locked_empty": "opdeck.io"},
    "nn._embedding._bag": {"QuantizedEmbeddingBag": "opdeck.nn"},
    "nn._embedding._cached": {"CachedEmbeddingBags": "opdeck.nn"},
    "nn._embedding._module": {"TableBatchedEmbedding": "opdeck.nn"},
    "nn._embedding._named": {"NamedEmbeddingBags": "opdeck.nn"},
    "nn._embedding._plan": {"Plan": "opdeck._migrations.table_pickles"},
    "nn._embedding._sharded": {"ShardedTableBatchedEmbedding": "opdeck.nn"},
    "nn._embedding._spread": {"ShardedTrainableEmbeddingBags": "opdeck.nn"},
    "nn._embedding._trainable": {
        "RowOptimizer": "opdeck.nn",
        "TrainableEmbeddingBags": "opdeck.nn",
        "_Moments": "torch.nn:Module",
    },
    "nn._experts": {"QuantizedExperts": f"{_WEIGHTS}:Experts"},
    "nn._linear": {
        "QuantizedEmbedding": f"{_WEIGHTS}:Embedding",
        "QuantizedLinear": f"{_WEIGHTS}:Linear",
        "QuantizedScaledEmbedding": f"{_WEIGHTS}:Embedding",
    },
    "nn._norm": {"LayerNorm": "opdeck.nn", "RMSNorm": "opdeck.nn"},
    "nn._weight": {
        "QuantizedWeight": "opdeck.nn",
        "_unpickled": "opdeck._migrations.weight_pickles:open_version_1",
    },
    "nn._weight_view": {"WeightView": _WEIGHTS},
    "op_builder._builder": {"Compatibility": "opdeck.op_builder"},
    "op_builder._kernel": {
        "KernelError": "opdeck.op_builder",
        "KernelFallbackWarning": "opdeck.op_builder",
    },
    "op_builder._registry": {"UnknownOpError": "opdeck.op_builder"},
    "ops.activation._functions": {"gated_silu": "opdeck.ops"},
    "ops.adam._functions": {"adam_": "opdeck.ops"},
    "ops.all_reduce._functions": {"all_reduce_sum": "opdeck.ops"},
    "ops.attention._functions": {"decode_attention": "opdeck.ops"},
    "ops.embedding._layout": {"EmbeddingTable": "opdeck.ops"},
    "ops.embedding._rows": {
        "dequantize_embedding_rows": "opdeck.ops",
        "fill_random_embedding_rows": "opdeck.ops",
        "quantize_embedding_rows": "opdeck.ops",
    },
    "ops.embedding.layout": {"EmbeddingTable": "opdeck.ops"},
    "ops.embedding.rows": {
        "dequantize_embedding_rows": "opdeck.ops",
        "fill_random_embedding_rows": "opdeck.ops",
        "quantize_embedding_rows": "opdeck.ops",
    },
    "ops.float_quantizer._functions": {
        "FloatQuantizedTensor": "opdeck.ops",
        "dequantize_float": "opdeck.ops",
        "quantize_float": "opdeck.ops",
    },
    "ops.linear._functions": {
        "PackedWeight": _WEIGHTS,
        "pack_weight": "opdeck.ops",
        "quantized_linear": "opdeck.ops",
    },
    "ops.linear._layout": {"Layout": "opdeck.ops.linear.packings.layout"},
    "ops.norm._functions": {
        "add_layer_norm": "opdeck.ops",
        "add_rms_norm": "opdeck.ops",
        "layer_norm": "opdeck.ops",
        "rms_norm": "opdeck.ops",
    },
    "ops.quantizer._functions": {
        "dequantize": "opdeck.ops",
        "fake_quantize": "opdeck.ops",
        "fake_quantize_": "opdeck.ops",
        "quantize": "opdeck.ops",
    },
    "ops.quantizer._tensor": {"QuantizedTensor": "opdeck.ops"},
    "ops.rotary._functions": {"split_rotary": "opdeck.ops"},
    "optim._adagrad": {"FusedAdagrad": "opdeck.optim"},
    "optim._adam": {"FusedAdam": "opdeck.optim", "FusedAdamW": "opdeck.optim"},
    "optim._lamb": {"FusedLamb": "opdeck.optim"},
    "optim._lion": {"FusedLion": "opdeck.optim"},
    "parallel._checkpoint": {
        "load_checkpoint": "opdeck.parallel",
        "save_checkpoint": "opdeck.parallel",
    },
    "parallel._clipping": {"clip_grad_norm_": "opdeck.parallel"},
    "parallel._cuts": {"Cut": _PARALLEL},
    "parallel._hooks": {
        "Column": _PARALLEL,
        "Experts": _PARALLEL,
        "GatheredColumn": _PARALLEL,
        "Lookup": _PARALLEL,
        "OnStream": _PARALLEL,
        "Row": _PARALLEL,
        "SplitRow": _PARALLEL,
        "_InputsAsHeld": f"{_PARALLEL}:InputsAsHeld",
        "_OutputsAsWanted": f"{_PARALLEL}:OutputsAsWanted",
    },
    "parallel._local": {"Use": _PARALLEL},
    "parallel._loss": {"SplitLoss": _PARALLEL},
    "parallel._matmul": {"OneDnnLinear": "torch.nn:Linear"},
    "parallel._placing": {"_after_loading": f"{_PARALLEL}:after_loading"},
    "parallel._policy": {"register_policy": "opdeck.parallel", "Policy": "opdeck.parallel"},
    "parallel._released": {"Entrance": f"{_PARALLEL}:Root", "SummedGradients": _PARALLEL},
    "parallel._scope": {"Entrance": f"{_PARALLEL}:Scope", "Scope": _PARALLEL},
    "parallel._sequence": {"_Block": f"{_PARALLEL}:Block", "_Gathering": f"{_PARALLEL}:Gathering"},
    "parallel._shard": {
        "Split": "opdeck.parallel.parallelize:ParallelConfig",
        "_refuse": f"{_MODELS}:dropped_method",
    },
    "parallel._state": {"_StateHooks": f"{_PARALLEL}:Record"},
    "parallel._team": {"Team": _PARALLEL},
    "testing._ranks": {"RankError": "opdeck.testing"},
}

PICKLED_NAMES = {
    f"opdeck.{module}.{name}": successor if ":" in successor else f"{successor}:{name}"
    for module, successors in _BY_OLD_MODULE.items()
    for name, successor in successors.items()
}
