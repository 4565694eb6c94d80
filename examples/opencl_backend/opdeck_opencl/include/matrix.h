// Matrices of fp32, fp16 or bf16 with any strides, read and written as 16 floats of a row at a time.

#define GROUP_SIZE 64
#define LANES 16
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
// The items of a group share a row: each takes LANES columns from `i` on, in turns.
#define FOR_THIS_ITEMS_COLUMNS(i, width) \
  for (long i = get_local_id(0) * LANES; i < (width); i += GROUP_SIZE * LANES)
enum { ABSENT, FLOAT32, FLOAT16, BFLOAT16 };

// A kernel's parameters for one tensor. The result comes first, and is contiguous.
#define MATRIX(m) global uchar *m, long m##_type, long m##_row_stride, long m##_column_stride
#define IS_PRESENT(m) (m##_type != ABSENT)
#define INDEX(m, row, column) ((row) * m##_row_stride + (column) * m##_column_stride)
// These touch only the first `count` lanes, if there are fewer than LANES. The others load as 0.
#define LOAD(m, row, column, count) \
  load_floats(m, m##_type, INDEX(m, row, column), m##_column_stride, count)
#define STORE(m, row, column, count, values) \
  store_floats(m, m##_type, INDEX(m, row, column), count, values)

static float16 load_floats(global const uchar *data, long type, long index, long stride, long count) {
  global const float *floats = (global const float *)data + index;
  global const ushort *shorts = (global const ushort *)data + index;
  const bool is_whole = stride == 1 && count >= LANES;
  if (type == FLOAT32) {
    if (is_whole) return vload16(0, floats);
    float lanes[LANES] = {0};
    for (long i = 0; i < count && i < LANES; ++i) lanes[i] = floats[i * stride];
    return vload16(0, lanes);
  }
  ushort lanes[LANES] = {0};
  if (is_whole) {
    vstore16(vload16(0, shorts), 0, lanes);
  } else {
    for (long i = 0; i < count && i < LANES; ++i) lanes[i] = shorts[i * stride];
  }
  if (type == FLOAT16) return vload_half16(0, (const half *)lanes);
  return as_float16(convert_uint16(vload16(0, lanes)) << 16);
}

static void store_floats(global uchar *data, long type, long index, long count, float16 values) {
  global float *floats = (global float *)data + index;
  global ushort *shorts = (global ushort *)data + index;
  if (type == FLOAT32) {
    float lanes[LANES];
    vstore16(values, 0, lanes);
    for (long i = 0; i < count && i < LANES; ++i) floats[i] = lanes[i];
    return;
  }
  ushort lanes[LANES];
  if (type == FLOAT16) {
    vstore_half16_rte(values, 0, (half *)lanes);
  } else {  // to the nearest, and to the even one of two
    const uint16 bits = as_uint16(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
    vstore16(convert_ushort16(select(rounded >> 16, (uint16)0x7fc0, isnan(values))), 0, lanes);
  }
  for (long i = 0; i < count && i < LANES; ++i) shorts[i] = lanes[i];
}
