from opdeck.op_builder import OpBuilder


class AdamBuilder(OpBuilder):
    """One Adam step for lists of tensors on one device. reference.py states the contract."""

    NAME = "adam"
    sources = ("kernel.cpp",)
    schemas = (
        "adam_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] exp_avgs,"
        " Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, Tensor(f!)[] compensations,"
        " Tensor(g!)[] steps, Tensor? lr_scale, Tensor? grad_scale, Tensor? found_inf,"
        " float lr, float beta1, float beta2, float eps, float weight_decay,"
        " bool decoupled, bool maximize, bool bias_correction, bool unscale_grads) -> ()",
    )
