// Adagrad for many tensors on the CPU.
#include "../_optimizers/operators.h"
#include "rule.h"

OPDECK_OPTIMIZER("adagrad", opdeck::Adagrad)
