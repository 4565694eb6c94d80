// Layer norm and RMS norm. One work group takes one row.
#include "matrix.h"

// Every item of the group calls this, and gets the sum of all their lanes.
static float group_sum(float16 values, local float *shared) {
  const float8 eight = values.lo + values.hi;
  const int item = get_local_id(0);
  shared[item] = dot(eight.lo + eight.hi, (float4)1);
  for (int step = GROUP_SIZE / 2; step > 0; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < step) shared[item] += shared[item + step];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  const float sum = shared[0];
  barrier(CLK_LOCAL_MEM_FENCE);
  return sum;
}

// Zeroes the lanes that lie past the row's end.
static float16 first_lanes(float16 values, long count) {
  const int16 lanes = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return select((float16)0, values, lanes < (int)min(count, (long)LANES));
}

#define CENTRED(i) first_lanes(LOAD(x, row, i, width - i) - mean - rest, width - i)

KERNEL norm(MATRIX(y), MATRIX(x), MATRIX(weight), MATRIX(bias), long width, float eps, long rms) {
  local float shared[GROUP_SIZE];
  const long row = get_group_id(0), summed = rms ? 0 : width;
  float mean = 0, rest = 0;

  float16 sums = 0;
  FOR_THIS_ITEMS_COLUMNS(i, summed) sums += CENTRED(i);
  mean = group_sum(sums, shared) / width;

  // A second round finds what rounding the mean left behind.
  sums = 0;
  FOR_THIS_ITEMS_COLUMNS(i, summed) sums += CENTRED(i);
  rest = group_sum(sums, shared) / width;

  sums = 0;
  FOR_THIS_ITEMS_COLUMNS(i, width) {
    const float16 centred = CENTRED(i);
    sums += centred * centred;
  }
  const float scale = rsqrt(group_sum(sums, shared) / width + eps);

  FOR_THIS_ITEMS_COLUMNS(i, width) {
    float16 values = CENTRED(i) * scale;
    if (IS_PRESENT(weight)) values *= LOAD(weight, 0, i, width - i);
    if (IS_PRESENT(bias)) values += LOAD(bias, 0, i, width - i);
    STORE(y, row, i, width - i, values);
  }
}
