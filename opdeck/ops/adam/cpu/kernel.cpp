// Adam for many tensors on the CPU.
#include "../../_common/optimizers/cpu/operators.h"
#include "rule.h"

OPDECK_OPTIMIZER("adam", opdeck::Adam)
