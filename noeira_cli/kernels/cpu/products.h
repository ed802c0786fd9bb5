// Matrix products in float32. products.cpp defines them, and generated code calls them on one thread's rows.

#include <stdint.h>

namespace noeira {

// The steps to the next row and to the next column. In a packed matrix, `across` is the step to the next panel.
struct Matrix {
  float* data;
  int64_t down, across;
};

// Copies a matrix into panels of columns, and pads the last with zeros to a whole number of vectors.
using Pack = void(const Matrix& panels, const Matrix& source, int64_t rows, int64_t columns);

// out = a b, where b is in panels. Each element is summed in one order, whichever rows are asked for.
using Multiply = void(const Matrix& out, const Matrix& a, const Matrix& b, int64_t rows, int64_t columns, int64_t depth);

}  // namespace noeira
