// Small float32 matrix products with the bias, ReLU or ReLU's gradient applied in registers.
//
// Compiled kernels call this through torch's stable C interface; dense.py says when. Each output
// element is summed in one fixed order, so the result does not depend on the number of threads.

#include <immintrin.h>
#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16, kVectors = 4;  // 24 accumulators of the 32 registers
#else
constexpr int kLanes = 8, kVectors = 2;  // 12 of the 16
#endif
constexpr int kRows = 6, kPanel = kLanes * kVectors, kLine = 64 / sizeof(float);
// A product with an inner dimension above kMaxDepth is summed in slices, which stay in the cache.
constexpr int kMaxDepth = 1024, kSlice = 128;
constexpr int64_t kWorthThreads = 300000;  // multiplications; compiler.py says why
constexpr int64_t kChunkWork = 390000;     // multiplications: about 10 microseconds

using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

// A matrix, or a stack of them, with any strides. An axis of size 1 broadcasts.
struct Matrix {
  float* data = nullptr;
  int64_t stack = 1, rows = 1, columns = 1, stack_stride = 0, row_stride = 0, column_stride = 0;

  explicit Matrix(AtenTensorHandle tensor) {
    if (!tensor) return;
    int64_t dim, *sizes, *strides;
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_dim(tensor, &dim);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
    auto read = [&](int64_t axis, int64_t& size, int64_t& stride) {
      if (axis >= 0 && sizes[axis] > 1) size = sizes[axis], stride = strides[axis];
    };
    read(dim - 3, stack, stack_stride);
    read(dim - 2, rows, row_stride);
    read(dim - 1, columns, column_stride);
  }

  float* at(int64_t member, int64_t row, int64_t column) const {
    return data + member * stack_stride + row * row_stride + column * column_stride;
  }
};

// Eight rows of eight floats become eight columns. Each half of a register transposes 4 x 4 of them.
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int half = 0; half < 2; ++half, from += 4, to += 4 * to_stride) {
    __m256 rows[4];
    for (int i = 0; i < 4; ++i) {
      const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * from_stride));
      rows[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * from_stride), 1);
    }
    const __m256 a = _mm256_unpacklo_ps(rows[0], rows[2]), b = _mm256_unpacklo_ps(rows[1], rows[3]);
    const __m256 c = _mm256_unpackhi_ps(rows[0], rows[2]), d = _mm256_unpackhi_ps(rows[1], rows[3]);
    _mm256_storeu_ps(to, _mm256_unpacklo_ps(a, b));
    _mm256_storeu_ps(to + to_stride, _mm256_unpackhi_ps(a, b));
    _mm256_storeu_ps(to + 2 * to_stride, _mm256_unpacklo_ps(c, d));
    _mm256_storeu_ps(to + 3 * to_stride, _mm256_unpackhi_ps(c, d));
  }
}

// Copies `width` columns into rows of `padded` floats, so that the inner loop reads in order.
void pack(const Matrix& b, const float* source, int64_t depth, int64_t width, int64_t padded, float* panel) {
  if (width < padded) std::memset(panel, 0, depth * padded * sizeof(float));
  const int64_t down = b.row_stride, across = b.column_stride;
  int64_t rows = 0, columns = 0;  // the corner that goes in vectors
  if (across == 1) {
    rows = depth, columns = width / 8 * 8;
    for (int64_t k = 0; k < rows; ++k) {
      for (int64_t j = 0; j < columns; j += 8) {
        _mm256_storeu_ps(panel + k * padded + j, _mm256_loadu_ps(source + k * down + j));
      }
    }
  } else if (down == 1) {
    rows = depth / 8 * 8, columns = width / 8 * 8;
    for (int64_t j = 0; j < columns; j += 8) {
      for (int64_t k = 0; k < rows; k += 8) transpose(source + j * across + k, across, panel + k * padded + j, padded);
    }
  }
  for (int64_t j = rows == depth ? columns : 0; j < width; ++j) {
    for (int64_t k = j < columns ? rows : 0; k < depth; ++k) panel[k * padded + j] = source[k * down + j * across];
  }
}

// One panel of the output. `out` and `gate` are contiguous, with rows `stride` apart.
struct Block {
  const float *a, *panel, *bias, *gate;
  float* out;
  int64_t a_row_stride, a_column_stride, depth, stride, width;
  bool relu, adds;  // with `adds`, `out` holds the sum of the slices before
};

template <int Rows, int Vectors>
void tile(const Block& block, int64_t row) {
  Vector sums[Rows][Vectors] = {};
  const float* a = block.a + row * block.a_row_stride;
  const Vector* b = reinterpret_cast<const Vector*>(block.panel);
  for (int i = 0; i < Rows; ++i) {  // these lines may be in another core's cache, and arrive during the sums
    for (int j = 0; j < Vectors * kLanes; j += kLine) {
      __builtin_prefetch(block.out + (row + i) * block.stride + j, 1, 2);
      if (block.gate) __builtin_prefetch(block.gate + (row + i) * block.stride + j, 0, 2);
    }
  }
  for (int64_t k = 0; k < block.depth; ++k, a += block.a_column_stride, b += Vectors) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float value = a[i * block.a_row_stride];
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums[i][j] += value * b[j];
    }
  }
  const Vector zero = {};
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      const int64_t offset = (row + i) * block.stride + j * kLanes;
      Vector value = sums[i][j] + reinterpret_cast<const Vector*>(block.bias)[j];
      if (block.adds) value += *reinterpret_cast<const Vector*>(block.out + offset);
      if (block.relu) value = value < zero ? zero : value;  // keeps a NaN, as torch does
      if (block.gate) value = *reinterpret_cast<const Vector*>(block.gate + offset) <= zero ? zero : value;
      *reinterpret_cast<Vector*>(block.out + offset) = value;
    }
  }
}

// Whole vectors are stored in place. A ragged last panel goes through a scratch tile.
template <int Rows, int Vectors>
void tile_or_edge(const Block& block, int64_t row) {
  constexpr int kWidth = Vectors * kLanes;
  if (block.width == kWidth) return tile<Rows, Vectors>(block, row);
  float scratch[Rows * kWidth];
  Block edge = block;
  edge.a += row * block.a_row_stride, edge.out = scratch, edge.stride = kWidth, edge.gate = nullptr;
  if (block.adds) {
    std::memset(scratch, 0, sizeof(scratch));
    for (int i = 0; i < Rows; ++i) std::copy_n(block.out + (row + i) * block.stride, block.width, scratch + i * kWidth);
  }
  tile<Rows, Vectors>(edge, 0);
  for (int i = 0; i < Rows; ++i) {
    for (int64_t j = 0; j < block.width; ++j) {
      const int64_t offset = (row + i) * block.stride + j;
      block.out[offset] = block.gate && block.gate[offset] <= 0 ? 0 : scratch[i * kWidth + j];
    }
  }
}

template <int Vectors>
void multiply(const Block& block, int64_t row, int64_t end) {
  if constexpr (Vectors > 1) {
    if (block.width <= (Vectors - 1) * kLanes) return multiply<Vectors - 1>(block, row, end);
  }
  for (; end - row >= kRows && end - row != kRows + 2; row += kRows) tile_or_edge<kRows, Vectors>(block, row);
  for (; end - row >= 4; row += 4) tile_or_edge<4, Vectors>(block, row);
  for (; row < end; ++row) tile_or_edge<1, Vectors>(block, row);
}

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Gives each thread an even run of the work. One that finishes early takes from the others' runs,
// since cores differ in speed: some are shared with other programs, and some are built slower.
class Dealer {
 public:
  Dealer(int64_t count, int threads) : runs_(threads) {
    for (int i = 0; i < threads; ++i) runs_[i].next = count * i / threads, runs_[i].end = count * (i + 1) / threads;
  }

  template <typename Function>
  void work(int thread, int running, Function function) {
    for (size_t turn = 0; turn < runs_.size(); ++turn) {
      const int owner = (thread + turn) % runs_.size();
      // The last chunk is left to an owner that has its panel packed. OpenMP may have started fewer than asked.
      const int64_t spared = owner != thread && owner < running;
      Run& run = runs_[owner];
      for (int64_t index = run.next; index < run.end - spared;) {
        if (run.next.compare_exchange_weak(index, index + 1)) function(index), index = run.next;
      }
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Run> runs_;
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_noeira_dense(
    AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle* bias_or_null,
    AtenTensorHandle* gate_or_null, int32_t relu, AtenTensorHandle* result) {
  const Matrix a(left), b(right);
  const Matrix bias(bias_or_null ? *bias_or_null : nullptr), gate(gate_or_null ? *gate_or_null : nullptr);
  int64_t dim;
  aoti_torch_get_dim(left, &dim);
  const int64_t sizes[] = {a.stack, a.rows, b.columns}, strides[] = {a.rows * b.columns, b.columns, 1};
  const AOTITorchError error = aoti_torch_empty_strided(
      dim, sizes + 3 - dim, strides + 3 - dim, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), -1, result);
  if (error) return error;
  const Matrix out(*result);

  // Threads split the stack first, then the rows, so each finds the last layer's output in its cache.
  // A job is one panel of one band of rows, and it is dealt out in chunks of rows.
  const int64_t panels = divide_up(b.columns, kPanel);
  const bool deep = b.rows > kMaxDepth;
  const int threads = a.stack * a.rows * b.columns * b.rows > kWorthThreads ? omp_get_max_threads() : 1;
  const int64_t slice = deep ? kSlice : b.rows, most_bands = divide_up(a.rows, deep ? 16 : 64);
  const int64_t bands = std::clamp<int64_t>(divide_up(threads, a.stack), 1, most_bands);
  const int64_t chunk_rows = deep || threads == 1 ? a.rows : divide_up(kChunkWork, b.rows * kPanel * kRows) * kRows;
  const int64_t chunks = divide_up(divide_up(a.rows, bands), chunk_rows);
  Dealer dealer(a.stack * bands * panels * chunks, threads);
#pragma omp parallel num_threads(threads)
  {
    alignas(64) float panel[kMaxDepth * kPanel], offsets[kPanel];
    int64_t packed = -1;
    dealer.work(omp_get_thread_num(), omp_get_num_threads(), [&](int64_t index) {
      const int64_t job = index / chunks, member = job / (bands * panels), band = job / panels % bands;
      const int64_t column = job % panels * kPanel, width = std::min<int64_t>(kPanel, b.columns - column);
      const int64_t row = a.rows * band / bands + index % chunks * chunk_rows;
      const int64_t end = std::min(row + chunk_rows, a.rows * (band + 1) / bands);
      for (int64_t k = 0; k < b.rows; k += slice) {
        const int64_t depth = std::min(slice, b.rows - k);
        const bool last = k + depth == b.rows;
        if (job != packed) {
          pack(b, b.at(member, k, column), depth, width, divide_up(width, kLanes) * kLanes, panel);
          for (int j = 0; j < kPanel; ++j) {
            offsets[j] = last && bias.data && j < width ? *bias.at(member, 0, column + j) : 0;
          }
        }
        const float* gates = last && gate.data ? gate.at(member, 0, column) : nullptr;
        const Block block = {a.at(member, 0, k), panel, offsets, gates, out.at(member, 0, column), a.row_stride,
                             a.column_stride, depth, b.columns, width, last && relu, k > 0};
        multiply<kVectors>(block, row, end);
      }
      packed = job;
    });
  }
  return AOTI_TORCH_SUCCESS;
}
