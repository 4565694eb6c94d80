from opdeck.op_builder import OpBuilder

_OPTIONS = (
    "Tensor? lr_scale, Tensor? grad_scale, Tensor? found_inf,"
    " float lr, float beta1, float beta2, float eps, float weight_decay,"
    " bool decoupled, bool maximize, bool bias_correction, bool unscale_grads"
)


class AdamBuilder(OpBuilder):
    """One Adam step for lists of tensors on one device. reference.py states the contract.

    `packed_adam_` takes all the state as two tensors: on a CPU, handing a small tensor to a kernel
    costs as much as updating it. Nothing calls it on other devices, whose kernels may leave it out.
    """

    NAME = "adam"
    sources = ("kernel.cpp",)
    schemas = (
        "adam_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] exp_avgs,"
        " Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, Tensor(f!)[] compensations,"
        f" Tensor(g!)[] steps, {_OPTIONS}) -> ()",
        "packed_adam_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!) moments,"
        f" Tensor(d!) steps, {_OPTIONS}) -> ()",
    )
