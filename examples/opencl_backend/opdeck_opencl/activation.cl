// A bias and an activation, whose result may be multiplied by the other half of the row.
#include "matrix.h"

enum { IDENTITY, RELU, GELU, GELU_TANH, SILU };

static float16 activate(float16 x, long kind) {
  switch (kind) {
    case RELU:
      return select(x, (float16)0, x < 0);  // fmax would drop a NaN
    case GELU:
      return 0.5f * x * erfc(-x * M_SQRT1_2_F);
    case GELU_TANH:  // (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel
      return x / (1 + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
    case SILU:
      return x / (1 + exp(-x));
    default:
      return x;
  }
}

#define BIASED(row, column, count) \
  (LOAD(x, row, column, count) + (IS_PRESENT(bias) ? LOAD(bias, 0, column, count) : 0))

// One work group takes one row. `gate` and `factor` are where the row's inputs of the activation,
// and its multipliers, begin. `factor` is negative if there are none.
KERNEL activation(MATRIX(y), MATRIX(x), MATRIX(bias), long width, long kind, long gate,
                  long factor) {
  const long row = get_group_id(0);
  FOR_THIS_ITEMS_COLUMNS(i, width) {
    float16 values = activate(BIASED(row, gate + i, width - i), kind);
    if (factor >= 0) values *= BIASED(row, factor + i, width - i);
    STORE(y, row, i, width - i, values);
  }
}
