// Matrix products of operands rounded to int16, which AVX2 multiplies twice as fast as fp32. kernels.cpp includes this.
// Each row of either operand is scaled to the length LENGTH. Then every element fits 16 bits, and by Cauchy-Schwarz
// every dot product fits 32, so the sums are exact. Both operands are packed as [panels, pairs of inputs, PANEL, 2].
#ifdef __AVX2__
#include <immintrin.h>

extern "C" bool has_int16() { return true; }

typedef uint32_t pairs __attribute__((vector_size(32), aligned(4)));  // Unsigned, since a partial sum may wrap.
constexpr float LENGTH = 32000;
constexpr int HEIGHT = 4;    // rows per pass
constexpr int LINES = 192;   // pairs of inputs per pass: that much of two panels stays in L1
constexpr int STACKED = 8;   // panels of rows that share one reading of the other operand

// Store the size of one unit for a row of this squared length, and return the factor that gives units.
static inline float to_units(float squares, float &scale) {
  const float length = std::sqrt(squares), least = 1e-15f;  // The squares of a shorter row underflow.
  scale = length / LENGTH;
  return length > least ? LENGTH / length : 0;
}

// Pack up to PANEL rows whose inputs are contiguous.
static void pack_rows(const float *x, i64 rows, i64 inputs, i64 stride, uint32_t *panel, float *scales) {
  const i64 lines = (inputs + 1) / 2, whole = inputs - inputs % PANEL;
  if (rows < PANEL) std::fill_n(panel, lines * PANEL, 0), std::fill_n(scales, PANEL, 0);
  for (i64 r = 0; r < rows; r++, x += stride) {
    float tail[PANEL] = {};
    std::copy(x + whole, x + inputs, tail);
    vec low{}, high{};
    for (i64 k = 0; k < inputs; k += PANEL) {
      const float *from = k < whole ? x + k : tail;
      low += at(from) * at(from), high += at(from + LANES) * at(from + LANES);
    }
    const float factor = to_units(total(low + high), scales[r]);
    for (i64 k = 0; k < inputs; k += PANEL) {
      const float *from = k < whole ? x + k : tail;
      const __m256i mixed = _mm256_packs_epi32(_mm256_cvtps_epi32(at(from) * factor), _mm256_cvtps_epi32(at(from + LANES) * factor));
      const pairs rounded = (pairs)_mm256_permute4x64_epi64(mixed, 0xD8);
      uint32_t *to = panel + k / 2 * PANEL + r;
      if (k < whole) _Pragma("GCC unroll 8") for (int i = 0; i < LANES; i++) to[i * PANEL] = rounded[i];
      else for (i64 i = 0; i < lines - k / 2; i++) to[i * PANEL] = rounded[i];
    }
  }
}

// Pack up to STACKED panels of a transposed matrix, in which the rows' values for one input are contiguous.
static void pack_columns(const float *x, i64 rows, i64 inputs, i64 stride, uint32_t *panels, float *scales) {
  const i64 lines = (inputs + 1) / 2, padded = (rows + PANEL - 1) / PANEL * PANEL;
  float factors[STACKED * PANEL] = {}, tail[LANES] = {};
  const auto read = [&](i64 k, i64 r) {
    if (k < inputs && r + LANES <= rows) return at(x + k * stride + r);
    for (i64 i = 0; i < LANES; i++) tail[i] = k < inputs && r + i < rows ? x[k * stride + r + i] : 0;
    return at(tail);
  };
  for (i64 k = 0; k < inputs; k++)
    for (i64 r = 0; r < padded; r += LANES) {
      const vec values = read(k, r);
      __builtin_prefetch(x + (k + 4) * stride + r);
      at(factors + r) += values * values;
    }
  for (i64 r = 0; r < padded; r++) factors[r] = to_units(factors[r], scales[r]);
  for (i64 line = 0; line < lines; line++)
    for (i64 r = 0; r < padded; r += LANES) {
      __builtin_prefetch(x + (2 * line + 4 + r / LANES % 2) * stride + r);
      const pairs even = (pairs)_mm256_cvtps_epi32(read(2 * line, r) * at(factors + r));
      const pairs odd = (pairs)_mm256_cvtps_epi32(read(2 * line + 1, r) * at(factors + r));
      *(pairs *)(panels + (r / PANEL * lines + line) * PANEL + r % PANEL) = (even & 0xFFFF) | odd << 16;
    }
}

// Round x [rows, inputs] to `panels`, and write each row's unit to `scales`. `stride` separates rows, or if x is
// `transposed` in memory, inputs.
extern "C" void pack_int16(const float *x, i64 rows, i64 inputs, i64 stride, bool transposed, uint32_t *panels, float *scales,
                           i64 threads) {
  const i64 step = transposed ? STACKED * PANEL : PANEL, lines = (inputs + 1) / 2;
#pragma omp parallel for num_threads(threads) if (rows > step)
  for (i64 first = 0; first < rows; first += step)
    (transposed ? pack_columns : pack_rows)(x + first * (transposed ? 1 : stride), std::min(step, rows - first), inputs, stride,
                                            panels + first * lines, scales + first);
}

// Add the products of HEIGHT rows and a panel to `sums`. Meanwhile, fetch a share of the next block of weights.
static inline void int16_pass(const uint32_t *x, const uint32_t *w, i64 count, pairs *sums, const char *ahead, i64 pace) {
  pairs acc[2 * HEIGHT];
  _Pragma("GCC unroll 8") for (int i = 0; i < 2 * HEIGHT; i++) acc[i] = sums[i];
  const auto line = [&](i64 k) {
    _Pragma("GCC unroll 8") for (int i = 0; i < 2 * HEIGHT; i++) {
      const __m256i weights = (__m256i)((const pairs *)w)[2 * k + i % 2];
      pairs sum = acc[i] + (pairs)_mm256_madd_epi16(weights, _mm256_set1_epi32(x[k * PANEL + i / 2]));
      asm("" : "+x"(sum));  // Or the compiler reorders the sums, and runs out of registers.
      acc[i] = sum;
    }
  };
  i64 k = 0;
  for (; k + 4 <= count; k += 4, ahead += pace) {
    __builtin_prefetch(ahead, 0, 2);
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) line(k + i);
  }
  for (; k < count; k++) line(k);
  _Pragma("GCC unroll 8") for (int i = 0; i < 2 * HEIGHT; i++) sums[i] = acc[i];
}

// `linear` for an int16 matrix, and an x that is packed already.
extern "C" void multiply_int16(const Matrix &matrix, const uint32_t *x, const float *scales, const float *residual, float *y,
                               i64 rows, i64 threads) {
  const i64 lines = (matrix.inputs + 1) / 2, width = matrix.gated ? LANES : PANEL, panels = (matrix.outputs + width - 1) / width;
#pragma omp parallel for collapse(2) schedule(dynamic, 8) num_threads(threads)
  for (i64 first = 0; first < rows; first += STACKED * PANEL)
    for (i64 p = 0; p < panels; p++) {
      const i64 m = std::min<i64>(STACKED * PANEL, rows - first), passes = (m + HEIGHT - 1) / HEIGHT;
      const i64 pace = (4 * PANEL * sizeof(float) + passes - 1) / passes;
      alignas(64) pairs sums[2 * STACKED * PANEL];
      std::fill_n(sums, 2 * HEIGHT * passes, pairs{});
      for (i64 k = 0; k < lines; k += LINES) {
        const uint32_t *block = (const uint32_t *)matrix.panels + (p * lines + k) * PANEL;
        const i64 count = std::min<i64>(LINES, lines - k);
        for (i64 row = 0; row < m; row += HEIGHT) {
          const uint32_t *tile = x + ((first + row) / PANEL * lines + k) * PANEL + row % PANEL;
          const char *ahead = (const char *)(block + count * PANEL) + row / HEIGHT * count / 4 * pace;
          int16_pass(tile, block, count, sums + 2 * row, ahead, pace);
        }
      }
      alignas(64) vec results[2 * STACKED * PANEL];
      for (i64 i = 0; i < 2 * m; i++) {
        const i64 column = p * PANEL + i % 2 * LANES;
        results[i] = __builtin_convertvector((ivec)sums[i], vec) * scales[first + i / 2] * at(matrix.scales + column);
        if (matrix.bias) results[i] += at(matrix.bias + column);
      }
      finish(matrix, results, p, first, m, residual, y);
    }
}

static void linear_in_int16(const Matrix &matrix, const float *x, const float *residual, float *y, i64 rows, i64 threads) {
  static thread_local std::vector<float> copy;
  const i64 padded = (rows + PANEL - 1) / PANEL * PANEL;
  copy.resize(std::max<i64>(copy.size(), padded * (matrix.inputs / 2 + 2) + PANEL));
  float *scales = on_a_line(copy.data());
  uint32_t *panels = (uint32_t *)(scales + padded);
  pack_int16(x, rows, matrix.inputs, matrix.inputs, false, panels, scales, threads);
  multiply_int16(matrix, panels, scales, residual, y, rows, threads);
}
#else
extern "C" bool has_int16() { return false; }
static void linear_in_int16(const Matrix &, const float *, const float *, float *, i64, i64) { __builtin_trap(); }
#endif
