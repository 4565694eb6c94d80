// Matrices of fp32, fp16 or bf16 with any strides, read and written as floats.

#define GROUP_SIZE 64
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
enum { ABSENT, FLOAT32, FLOAT16, BFLOAT16 };

// A kernel's parameters for one tensor. The result comes first.
#define MATRIX(m) global uchar *m, long m##_type, long m##_row_stride, long m##_column_stride
#define IS_PRESENT(m) (m##_type != ABSENT)
#define INDEX(m, row, column) ((row) * m##_row_stride + (column) * m##_column_stride)
#define LOAD(m, row, column) load_float(m, m##_type, INDEX(m, row, column))
#define STORE(m, row, column, value) store_float(m, m##_type, INDEX(m, row, column), value)

static float load_float(global const uchar *data, long type, long index) {
  if (type == FLOAT32) return ((global const float *)data)[index];
  if (type == FLOAT16) return vload_half(index, (global const half *)data);
  return as_float((uint)((global const ushort *)data)[index] << 16);
}

static void store_float(global uchar *data, long type, long index, float value) {
  if (type == FLOAT32) {
    ((global float *)data)[index] = value;
  } else if (type == FLOAT16) {
    vstore_half_rte(value, index, (global half *)data);
  } else {  // to the nearest, and to the even one of two
    const uint bits = as_uint(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
    ((global ushort *)data)[index] = isnan(value) ? 0x7fc0 : rounded >> 16;
  }
}
