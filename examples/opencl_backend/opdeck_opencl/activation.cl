// A bias and an activation, whose result may be multiplied by the other half of the row.
#include "matrix.h"

enum { IDENTITY, RELU, GELU, GELU_TANH, SILU };

static float activate(float x, long kind) {
  switch (kind) {
    case RELU:
      return x < 0 ? 0 : x;  // fmax would drop a NaN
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

#define BIASED(row, column) (LOAD(x, row, column) + (IS_PRESENT(bias) ? LOAD(bias, 0, column) : 0))

// Each item writes one of the result's `count` values. `gate` and `factor` are where a row's inputs
// of the activation, and its multipliers, begin. `factor` is negative if there are none.
KERNEL activation(MATRIX(y), MATRIX(x), MATRIX(bias), long count, long width, long kind,
                  long gate, long factor) {
  const long item = get_global_id(0), row = item / width, column = item % width;
  if (item >= count) return;  // the last group's tail
  float value = activate(BIASED(row, gate + column), kind);
  if (factor >= 0) value *= BIASED(row, factor + column);
  STORE(y, row, column, value);
}
