// Layer norm and RMS norm. One work group takes one row.
#include "matrix.h"

// Every item of the group calls this, and gets the sum of their values.
static float group_sum(float value, local float *shared) {
  const int item = get_local_id(0);
  shared[item] = value;
  for (int step = GROUP_SIZE / 2; step > 0; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < step) shared[item] += shared[item + step];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  const float sum = shared[0];
  barrier(CLK_LOCAL_MEM_FENCE);
  return sum;
}

KERNEL norm(MATRIX(y), MATRIX(x), MATRIX(weight), MATRIX(bias), long width, float eps, long rms) {
  local float shared[GROUP_SIZE];
  const long row = get_group_id(0), first = get_local_id(0);

  float sum = 0;
  for (long i = first; i < width && !rms; i += GROUP_SIZE) sum += LOAD(x, row, i);
  const float mean = group_sum(sum, shared) / width;

  // A second round finds what rounding the mean left behind.
  sum = 0;
  for (long i = first; i < width && !rms; i += GROUP_SIZE) sum += LOAD(x, row, i) - mean;
  const float rest = group_sum(sum, shared) / width;

  sum = 0;
  for (long i = first; i < width; i += GROUP_SIZE) {
    const float centred = LOAD(x, row, i) - mean - rest;
    sum += centred * centred;
  }
  const float scale = rsqrt(group_sum(sum, shared) / width + eps);

  for (long i = first; i < width; i += GROUP_SIZE) {
    float value = (LOAD(x, row, i) - mean - rest) * scale;
    if (IS_PRESENT(weight)) value *= LOAD(weight, 0, i);
    if (IS_PRESENT(bias)) value += LOAD(bias, 0, i);
    STORE(y, row, i, value);
  }
}
