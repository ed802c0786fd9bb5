// BLAS would pack the weights again for every block of rows, and on AMD processors MKL leaves AVX-512 unused.
// LANES and VECTORS come from builder.py.

#include "products.h"

#include <utility>

namespace noeira {
namespace {

constexpr int kRows = 6, kPanel = LANES * VECTORS;
constexpr int64_t kSlice = 256;  // a deeper product is summed in slices, so that a panel stays in the cache

using Vector = float __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The elements of `a` and `b` in turn, from their element `First` on.
template <int First, int... Lane>
inline Vector interleave(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  return Vector{(Lane % 2 ? b[First + Lane / 2] : a[First + Lane / 2])...};
}

// A square of LANES rows becomes as many columns.
inline void transpose(const float* from, int64_t from_step, float* to, int64_t to_step) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  Vector rows[LANES], mixed[LANES];
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) rows[i] = *reinterpret_cast<const Vector*>(from + i * from_step);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(LANES); ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2], lanes);
      mixed[2 * i + 1] = interleave<LANES / 2>(rows[i], rows[i + LANES / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) *reinterpret_cast<Vector*>(to + i * to_step) = rows[i];
}

void pack_panel(float* to, int64_t step, const Matrix from, int64_t rows, int64_t width) {
  if (width % LANES) {
    for (int64_t k = 0; k < rows; ++k) *reinterpret_cast<Vector*>(to + k * step + width / LANES * LANES) = Vector{};
  }
  int64_t done_rows = 0, done_columns = 0;  // the corner that goes in vectors
  if (from.across == 1) {
    done_rows = rows, done_columns = width / LANES * LANES;
    for (int64_t k = 0; k < rows; ++k) {
      for (int64_t j = 0; j < done_columns; j += LANES) {
        *reinterpret_cast<Vector*>(to + k * step + j) = *reinterpret_cast<const Vector*>(from.data + k * from.down + j);
      }
    }
  } else if (from.down == 1) {
    done_rows = rows / LANES * LANES, done_columns = width / LANES * LANES;
    for (int64_t j = 0; j < done_columns; j += LANES) {
      for (int64_t k = 0; k < done_rows; k += LANES) {
        transpose(from.data + j * from.across + k, from.across, to + k * step + j, step);
      }
    }
  }
  for (int64_t j = done_rows == rows ? done_columns : 0; j < width; ++j) {
    for (int64_t k = j < done_columns ? done_rows : 0; k < rows; ++k) {
      to[k * step + j] = from.data[k * from.down + j * from.across];
    }
  }
}

// One slice of one panel of a product. With `adds`, `out` holds the sum of the slices before.
struct Block {
  Matrix out, a, b;
  int64_t depth, width;
  bool adds;
};

template <int Rows, int Vectors>
inline void tile(const Block& block, int64_t row) {
  Vector sums[Rows][Vectors] = {};
  const int64_t a_down = block.a.down, a_across = block.a.across, b_down = block.b.down, step = block.out.down;
  const float *a = block.a.data + row * a_down, *b = block.b.data;
  float* out = block.out.data + row * step;
  for (int64_t k = block.depth; k > 0; --k, a += a_across, b += b_down) {
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i) {
      const float value = a[i * a_down];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] += value * reinterpret_cast<const Vector*>(b)[j];
    }
  }
  float edge[Rows][Vectors * LANES];  // where a ragged last panel is put first
  const bool whole = block.width == Vectors * LANES, adds = block.adds;
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
    Vector* to = reinterpret_cast<Vector*>(whole ? out + i * step : edge[i]);
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) to[j] = whole && adds ? sums[i][j] + to[j] : sums[i][j];
  }
  for (int i = 0; i < Rows && !whole; ++i) {
    for (int64_t j = 0; j < block.width; ++j) out[i * step + j] = adds ? edge[i][j] + out[i * step + j] : edge[i][j];
  }
}

template <int Vectors>
void multiply_panel(const Block& block, int64_t rows) {
  if constexpr (Vectors > 1) {
    if (block.width <= (Vectors - 1) * LANES) return multiply_panel<Vectors - 1>(block, rows);
  }
  constexpr int kTall = Vectors == 1 ? 8 : kRows;  // it takes 8 sums to keep a core's multipliers busy
  int64_t row = 0;
  for (; rows - row >= kTall && (kTall != 6 || rows - row != 8); row += kTall) tile<kTall, Vectors>(block, row);
  for (; rows - row >= 4; row += 4) tile<4, Vectors>(block, row);
  for (; row < rows; ++row) tile<1, Vectors>(block, row);
}

}  // namespace

extern "C" Pack pack;
extern "C" Multiply multiply;

void pack(const Matrix& panels, const Matrix& source, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kPanel) {
    const Matrix from = {source.data + column * source.across, source.down, source.across};
    pack_panel(panels.data + column / kPanel * panels.across, panels.down, from, rows, smaller(kPanel, columns - column));
  }
}

void multiply(const Matrix& out, const Matrix& a, const Matrix& b, int64_t rows, int64_t columns, int64_t depth) {
  const int64_t slices = (depth + kSlice - 1) / kSlice, slice = (depth + slices - 1) / slices;
  for (int64_t k = 0; k < depth; k += slice) {
    for (int64_t column = 0; column < columns; column += kPanel) {
      const Block block = {{out.data + column, out.down, 1},
                           {a.data + k * a.across, a.down, a.across},
                           {b.data + column / kPanel * b.across + k * b.down, b.down, 1},
                           smaller(slice, depth - k),
                           smaller(kPanel, columns - column),
                           k > 0};
      multiply_panel<VECTORS>(block, rows);
    }
  }
}

}  // namespace noeira
