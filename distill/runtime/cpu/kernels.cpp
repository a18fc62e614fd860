// CPU kernels for decoding, where a few rows meet a large matrix and memory sets the pace. They compute in fp32.
// With AVX-512 BF16, a matrix may hold bf16; its inputs are then rounded to bf16, and summed in fp32, on AMX tiles
// where the processor has them. A layer of such matrices caches its keys and values in bf16 too.
// Written with GCC/Clang vector types, so that -march=native picks the instructions.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif
#if defined(__AVX512BF16__) && defined(__AMX_BF16__) && defined(__linux__)
#define WITH_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

// typedef, because Clang ignores `aligned` in a `using` and then faults on unaligned rows.
typedef float vec __attribute__((vector_size(32), aligned(4)));
using ivec = int32_t __attribute__((vector_size(32)));
using i64 = int64_t;
#ifdef __AVX512F__
typedef float reg __attribute__((vector_size(64), aligned(4)));
#else
using reg = vec;
#endif

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, ivec{__VA_ARGS__})
#endif

constexpr int LANES = 8;
constexpr int PANEL = 2 * LANES;                            // output columns stored together: a cache line per input
constexpr int PARTS = PANEL * sizeof(float) / sizeof(reg);  // registers that such a line takes
constexpr int TILE = PARTS == 1 ? 16 : 6;                   // rows per pass: their accumulators fill the registers
constexpr int ROWS = 132;                                   // rows that share one reading of the weights
constexpr int BLOCK = 192;                                  // inputs per pass: that much of a panel stays in L1
// Beyond so many keys, scores are summed side by side. That is faster, but some compilers then round differently than
// the first release did, whose runs resume bit for bit.
constexpr int LONG_CONTEXT = 512;
constexpr int SPAN = 64;  // The keys that many queries attend to at one time: they and their values stay in L1.

// These two mirror the ctypes structures in compiled.py.
struct Matrix {
  const float *panels, *bias;  // [panels, inputs, PANEL]; [panels, PANEL] or null
  i64 inputs, outputs, gated;  // A gated panel holds LANES gate and LANES up columns, and yields silu(gate) * up.
  i64 bf16;                    // Each float of a panel then holds the weights of two neighbouring inputs.
  const float *scales;         // [panels, PANEL] if the panels hold int16, paired in the same way; or null
};
struct Layer {
  Matrix qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm, *side_norm, *q_norm, *k_norm;  // The last three may be null.
  i64 heads, kv_heads, dim, window;                                      // Window 0 means none.
  float scale, eps;
};

#define at(p) (*(vec *)(p))  // Clang would take a reference that a function returns to be aligned.
static inline float *on_a_line(float *p) { return p + -(uintptr_t)p % 64 / sizeof(float); }  // Skips under PANEL floats.
static inline float total(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where seven Taylor terms reach fp32's precision.
template <class V>
static inline V vexp(V x) {
  x = x < -87.0f ? -87.0f : x;
  x = x > 88.0f ? 88.0f : x;
  const auto exponent = __builtin_convertvector(x * 1.44269504f + 127.5f, decltype(x < x));
  V n = __builtin_convertvector(exponent - 127, V);
  V r = x - n * 0.693359375f + n * 2.12194440e-4f;
  V sum = r * (1.0f / 5040) + 1.0f / 720;
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = sum * r + term;
  return sum * (V)(exponent << 23);
}

#ifdef __AVX512BF16__
extern "C" bool has_bf16() { return true; }
// With the intrinsic, GCC broadcasts each x to a register of its own, and runs out of them.
static inline reg add_pairs(reg sum, reg w, const float &x) {
  asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(w), "m"(x));
  return sum;
}
static inline void round_to_pairs(const float *x, i64 count, float *pairs) {
  for (i64 i = 0; i < count; i += PANEL) {
    const __mmask16 present = (1 << std::min<i64>(PANEL, count - i)) - 1;
    *(vec *)(pairs + i / 2) = (vec)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(present, x + i));
  }
}
static inline reg widen(const uint16_t *x) { return (reg)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)at(x)), 16); }
// Return the totals of PANEL registers, in order. Each round adds neighbouring lanes, which halves the registers.
static inline reg totals(reg *sums) {
  const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
  _Pragma("GCC unroll 4") for (int left = PANEL / 2; left; left /= 2)
    _Pragma("GCC unroll 8") for (int i = 0; i < left; i++)
      sums[i] = _mm512_permutex2var_ps(sums[2 * i], even, sums[2 * i + 1]) + _mm512_permutex2var_ps(sums[2 * i], odd, sums[2 * i + 1]);
  return sums[0];
}
#else
extern "C" bool has_bf16() { return false; }
static inline reg widen(const uint16_t *) { __builtin_trap(); }
static inline reg totals(reg *) { __builtin_trap(); }
static inline reg add_pairs(reg, reg, float) { __builtin_trap(); }
static inline void round_to_pairs(const float *, i64, float *) { __builtin_trap(); }
#endif

// Each pass over a block fetches its share of the next one, so arithmetic hides behind the memory stream.
// x is [R, count], with the strides DOWN and ALONG.
template <int R, bool BF16, int DOWN = BLOCK, int ALONG = 1>
static void pass(const float *x, const float *w, i64 count, float *sums, const char *ahead, i64 pace) {
  reg acc[R * PARTS];
  _Pragma("GCC unroll 24") for (int i = 0; i < R * PARTS; i++) acc[i] = ((reg *)sums)[i];
  _Pragma("GCC unroll 4") for (i64 k = 0; k < count; k++, w += PANEL, ahead += pace) {
    __builtin_prefetch(ahead, 0, 2);
    _Pragma("GCC unroll 24") for (int i = 0; i < R * PARTS; i++) {
      const reg weights = ((const reg *)w)[i % PARTS];
      const float &value = x[i / PARTS * DOWN + k * ALONG];
      acc[i] = BF16 ? add_pairs(acc[i], weights, value) : acc[i] + weights * value;
    }
  }
  _Pragma("GCC unroll 24") for (int i = 0; i < R * PARTS; i++) ((reg *)sums)[i] = acc[i];
}

template <bool BF16, int... R>
static constexpr auto passes_by_height(std::integer_sequence<int, R...>) {
  return std::array{pass<R + 1, BF16>...};
}

// Copy x [rows, inputs] to [blocks, rows, BLOCK]. With a constant stride, a pass needs no register per row's address.
static const float *in_blocks(const float *x, i64 rows, i64 inputs, bool bf16) {
  static thread_local std::vector<float> copy;
  const i64 span = BLOCK << bf16;
  copy.resize(std::max<i64>(copy.size(), rows * (inputs + BLOCK)));
  float *place = copy.data();
  for (i64 k = 0; k < inputs; k += span)
    for (i64 r = 0; r < rows; r++, place += BLOCK) {
      if (bf16) round_to_pairs(x + r * inputs + k, std::min(span, inputs - k), place);
      else std::copy_n(x + r * inputs + k, std::min(span, inputs - k), place);
    }
  return copy.data();
}

// Write the sums [count, PANEL] of panel `p` to y, from row `first` on, through the gate and with the residual.
static inline void finish(const Matrix &matrix, vec *sums, i64 p, i64 first, i64 count, const float *residual, float *y) {
  const i64 outputs = matrix.outputs, gated = matrix.gated, width = gated ? LANES : PANEL;
  for (i64 r = 0; r < count; r++) {
    vec *result = sums + 2 * r;
    const i64 offset = (first + r) * outputs + p * width;
    if (gated) result[0] = result[0] / (1.0f + vexp(-result[0])) * result[1];
    for (i64 i = 0; i * LANES < width; i++) {
      const i64 place = offset + i * LANES, left = outputs - p * width - i * LANES;
      if (left >= LANES) at(y + place) = residual ? result[i] + at(residual + place) : result[i];
      else for (i64 j = 0; j < left; j++) y[place + j] = result[i][j] + (residual ? residual[place + j] : 0);
    }
  }
}

#ifdef WITH_AMX
// Linux lets a process use the tile registers only after it has asked for them.
extern "C" bool has_amx() {
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  static const bool granted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  return granted;
}

constexpr int SIDE = 16, AREA = SIDE * SIDE;  // A tile holds SIDE lines of SIDE floats, as a bf16 panel does.
constexpr int LINE = SIDE * sizeof(float), TILE_ROWS = 128;
static constexpr struct alignas(64) {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {LINE, LINE, LINE, LINE, LINE, LINE, LINE, LINE};
  uint8_t lines[16] = {SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE};
} TILE_SHAPES;

// Round x [rows, inputs] to tiles [rows / SIDE, inputs / (2 SIDE), AREA]. Rows past the last hold stale values.
static const float *in_tiles(const float *x, i64 rows, i64 inputs) {
  static thread_local std::vector<float> copy;
  copy.resize(std::max<i64>(copy.size(), (rows + 2 * SIDE) * inputs / 2 + SIDE));
  float *tiles = on_a_line(copy.data());
  for (i64 r = 0; r < rows; r++)
    for (i64 k = 0; k < inputs / 2; k += SIDE)
      round_to_pairs(x + r * inputs + 2 * k, 2 * SIDE, tiles + (r / SIDE * inputs / 2 + k + r % SIDE) * SIDE);
  asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
  return tiles;
}

// `linear` for a bf16 matrix whose inputs fill whole tiles. Each step multiplies two tiles of rows by two panels.
static void linear_on_tiles(const Matrix &matrix, const float *x, const float *residual, float *y, i64 rows, i64 threads) {
  const i64 size = matrix.inputs / 2 * SIDE, width = matrix.gated ? LANES : PANEL;
  const i64 panels = (matrix.outputs + width - 1) / width;
#pragma omp parallel num_threads(threads)
  {
    _tile_loadconfig(&TILE_SHAPES);  // On every call, since oneDNN sets shapes of its own.
    for (i64 first = 0; first < rows; first += TILE_ROWS) {
      const i64 m = std::min<i64>(TILE_ROWS, rows - first), passes = (m + 2 * SIDE - 1) / (2 * SIDE);
      const i64 pace = (2 * SIDE + passes - 1) / passes;
      const float *tiles = in_tiles(x + first * matrix.inputs, m, matrix.inputs);
#pragma omp for schedule(static) nowait
      for (i64 p = 0; p < panels; p += 2) {
        const i64 pair[2] = {p, std::min(p + 1, panels - 1)};
        const float *left = matrix.panels + p * size, *right = matrix.panels + pair[1] * size, *ahead = right + size;
        for (i64 row = 0; row < m; row += 2 * SIDE) {
          const float *upper = tiles + row / SIDE * size, *lower = upper + size;
          _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
          for (i64 k = 0; k < size; k += AREA) {
            _tile_stream_loadd(4, upper + k, LINE); _tile_loadd(6, left + k, LINE); _tile_dpbf16ps(0, 4, 6);
            _tile_stream_loadd(5, lower + k, LINE); _tile_dpbf16ps(1, 5, 6);
            _tile_loadd(7, right + k, LINE); _tile_dpbf16ps(2, 4, 7); _tile_dpbf16ps(3, 5, 7);
            for (i64 i = 0; i < pace; i++, ahead += SIDE) __builtin_prefetch(ahead, 0, 2);
          }
          alignas(64) vec sums[2][4 * SIDE];
          _tile_stored(0, sums[0], LINE); _tile_stored(1, sums[0] + 2 * SIDE, LINE);
          _tile_stored(2, sums[1], LINE); _tile_stored(3, sums[1] + 2 * SIDE, LINE);
          for (i64 j = 0; j <= pair[1] - p; j++) {
            if (matrix.bias) for (i64 i = 0; i < 4 * SIDE; i++) sums[j][i] += at(matrix.bias + pair[j] * PANEL + i % 2 * LANES);
            finish(matrix, sums[j], pair[j], first + row, std::min<i64>(2 * SIDE, m - row), residual, y);
          }
        }
      }
    }
    _tile_release();
  }
}
#else
extern "C" bool has_amx() { return false; }
#endif

#include "int16.cpp"

// y [rows, outputs] = x [rows, inputs] times the matrix, plus `residual` if given, which may be y itself.
extern "C" void linear(const Matrix &matrix, const float *x, const float *residual, float *y, i64 rows, i64 threads) {
  if (matrix.scales) return linear_in_int16(matrix, x, residual, y, rows, threads);
#ifdef WITH_AMX
  if (matrix.bf16 && matrix.inputs % (2 * SIDE) == 0 && has_amx()) return linear_on_tiles(matrix, x, residual, y, rows, threads);
#endif
  const float *w = matrix.panels, *bias = matrix.bias;
  const i64 lines = (matrix.inputs + matrix.bf16) >> matrix.bf16, outputs = matrix.outputs, gated = matrix.gated;
  constexpr auto heights = std::make_integer_sequence<int, TILE>();
  static constexpr std::array passes{passes_by_height<false>(heights), passes_by_height<true>(heights)};
  const i64 width = gated ? LANES : PANEL, panels = (outputs + width - 1) / width;
#pragma omp parallel num_threads(threads)
  for (i64 first = 0; first < rows; first += ROWS) {
    const i64 m = std::min<i64>(ROWS, rows - first), tiles = (m + TILE - 1) / TILE;
    const i64 pace = (PANEL * sizeof(float) + tiles - 1) / tiles;
    const float *blocks = in_blocks(x + first * matrix.inputs, m, matrix.inputs, matrix.bf16);
#pragma omp for schedule(static) nowait
    for (i64 p = 0; p < panels; p++) {
      alignas(64) vec sums[2 * ROWS];
      for (i64 i = 0; i < 2 * m; i++) sums[i] = bias ? at(bias + p * PANEL + i % 2 * LANES) : vec{};
      for (i64 k = 0; k < lines; k += BLOCK) {
        const float *block = w + (p * lines + k) * PANEL;
        const i64 count = std::min<i64>(BLOCK, lines - k);
        for (i64 t = 0, row = 0; t < tiles; t++) {
          const i64 height = (m - row) / (tiles - t);
          const char *ahead = (const char *)(block + BLOCK * PANEL) + t * count * pace;
          const float *tile = blocks + k * m + row * BLOCK;
          passes[matrix.bf16][height - 1](tile, block, count, (float *)(sums + 2 * row), ahead, pace);
          row += height;
        }
      }
      finish(matrix, sums, p, first, m, residual, y);
    }
  }
}

// A dot product, still spread over the lanes.
static inline vec lane_sums(const float *a, const float *b, i64 size) {
  vec sum{};
  for (i64 i = 0; i < size; i += LANES) sum += at(a + i) * at(b + i);
  return sum;
}

static inline void normalise(const float *x, const float *weight, float *y, i64 size, float eps) {
  const float scale = 1.0f / std::sqrt(total(lane_sums(x, x, size)) / size + eps);
  for (i64 i = 0; i < size; i += LANES) at(y + i) = at(x + i) * scale * at(weight + i);
}

// The sums of four vectors, each added in the order of `total`.
static inline void totals4(const vec *v, float scale, float *out) {
  const auto halves = [](vec a, vec b) { return SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15); };
  const vec a = halves(v[0], v[2]), b = halves(v[1], v[3]);
  const vec pairs = SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13) + SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
  const vec sums = (SHUFFLE(pairs, pairs, 0, 2, 4, 6, 0, 2, 4, 6) + SHUFFLE(pairs, pairs, 1, 3, 5, 7, 1, 3, 5, 7)) * scale;
  std::memcpy(out, &sums, 4 * sizeof(float));
}

// These two score and mix for Q heads that share a cache, which they read once. Each head's scores take `pitch` floats.
template <int Q>
static void score(const float *queries, const float *keys, const float *values, i64 count, i64 dim, float scale, float *scores,
                  i64 pitch) {
  for (i64 t = 0; t < count; t += 4) {
    for (i64 i = t * dim; i < (t + 4) * dim; i += PANEL) __builtin_prefetch(values + i, 0, 2);
    const float *rows[4];
    for (int k = 0; k < 4; k++) rows[k] = keys + std::min(t + k, count - 1) * dim;
    vec sums[Q * 4] = {};
    if (count > LONG_CONTEXT)
      for (i64 i = 0; i < dim; i += LANES)
        _Pragma("GCC unroll 12") for (int j = 0; j < Q * 4; j++) sums[j % Q * 4 + j / Q] += at(queries + j % Q * dim + i) * at(rows[j / Q] + i);
    else
      _Pragma("GCC unroll 12") for (int j = 0; j < Q * 4; j++) sums[j] = lane_sums(queries + j / 4 * dim, rows[j % 4], dim);
    _Pragma("GCC unroll 3") for (int q = 0; q < Q; q++) totals4(sums + 4 * q, scale, scores + q * pitch + t);
  }
}

template <int Q, int N>
static void mix(const float *weights, i64 pitch, const float *values, i64 count, i64 dim, const float *scales, float *out) {
  for (i64 i = 0; i < dim; i += N * LANES) {
    vec acc[Q * N] = {};
    for (i64 t = 0; t < count; t++)
      _Pragma("GCC unroll 16") for (int j = 0; j < Q * N; j++)
        acc[j] += weights[j % Q * pitch + t] * at(values + t * dim + i + j / Q * LANES);
    _Pragma("GCC unroll 16") for (int j = 0; j < Q * N; j++) at(out + j % Q * dim + i + j / Q * LANES) = acc[j] * scales[j % Q];
  }
}

// The same two for a bf16 cache.
template <int Q>
static void score_bf16(const float *queries, const uint16_t *keys, const uint16_t *values, i64 count, i64 dim, float scale,
                       float *scores, i64 pitch) {
  constexpr int KEYS = PANEL / Q;
  for (i64 t = 0; t < count; t += KEYS) {
    for (i64 i = t * dim; i < (t + KEYS) * dim; i += 2 * PANEL) {
      __builtin_prefetch(keys + i + 2 * PANEL * dim, 0, 2);
      __builtin_prefetch(values + i, 0, 2);
    }
    reg sums[PANEL] = {};
    for (i64 i = 0; i < dim; i += PANEL)
      _Pragma("GCC unroll 16") for (int k = 0; k < KEYS; k++) {
        const reg key = widen(keys + std::min(t + k, count - 1) * dim + i);
        _Pragma("GCC unroll 4") for (int q = 0; q < Q; q++) sums[q * KEYS + k] += key * *(reg *)(queries + q * dim + i);
      }
    const reg all = totals(sums) * scale;
    for (int q = 0; q < Q; q++) std::memcpy(scores + q * pitch + t, (const float *)&all + q * KEYS, KEYS * sizeof(float));
  }
}

template <int Q, int N>
static void mix_bf16(const float *weights, i64 pitch, const uint16_t *values, i64 count, i64 dim, const float *scales, float *out) {
  for (i64 i = 0; i < dim; i += N * PANEL) {
    reg acc[Q * N] = {};
    for (i64 t = 0; t < count; t++)
      _Pragma("GCC unroll 16") for (int j = 0; j < Q * N; j++)
        acc[j] += weights[j / N * pitch + t] * widen(values + t * dim + i + j % N * PANEL);
    _Pragma("GCC unroll 16") for (int j = 0; j < Q * N; j++) *(reg *)(out + j / N * dim + i + j % N * PANEL) = acc[j] * scales[j / N];
  }
}

// Many queries attend to the same keys in matrix products, with a query in each lane. queries [panels, dim, PANEL] are
// scaled. parts [panels, dim + 2, PANEL] get the values under the softmax's numerators, the top score, and their sum.
static void attend_together(const float *queries, i64 panels, const char *keys, const char *values, bool bf16, i64 count, i64 dim,
                            float *parts) {
  constexpr int R = PARTS == 1 ? 16 : 4;
  alignas(64) float block[2][SPAN * BLOCK], scores[SPAN * PANEL];
  const i64 size = dim * (bf16 ? 2 : 4), pace = size / dim * R / panels;
  std::fill_n(parts, panels * (dim + 2) * PANEL, 0.0f);
  for (i64 p = 0; p < panels; p++) std::fill_n(parts + (p * (dim + 2) + dim) * PANEL, PANEL, -INFINITY);
  for (i64 done = 0; done < count; done += SPAN, keys += SPAN * size, values += SPAN * size) {
    for (i64 t = 0; t < 2 * SPAN; t++) {
      const char *from = (t < SPAN ? keys : values) + t % SPAN * size;
      reg *to = (reg *)(block[t / SPAN] + t % SPAN * BLOCK);
      for (i64 i = 0; i < dim / PANEL * PARTS; i++) to[i] = bf16 ? widen((const uint16_t *)from + i * PANEL) : ((const reg *)from)[i];
    }
    for (i64 p = 0; p < panels; p++) {
      float *mixed = parts + p * (dim + 2) * PANEL;
      const i64 ahead = SPAN * size + p * SPAN * size / panels;
      std::fill_n(scores, SPAN * PANEL, 0.0f);
      for (i64 t = 0; t < SPAN; t += R)
        pass<R, false>(block[0] + t * BLOCK, queries + p * dim * PANEL, dim, scores + t * PANEL, keys + ahead + t / R * dim * pace, pace);
      for (int part = 0; part < PARTS; part++) {
        reg *lanes = (reg *)scores + part, *sums = (reg *)mixed + part;
        reg top = sums[dim * PARTS], mass{};
        for (i64 t = 0; t < SPAN; t++) top = lanes[t * PARTS] > top ? lanes[t * PARTS] : top;
        for (i64 t = 0; t < SPAN; t++) mass += lanes[t * PARTS] = vexp(lanes[t * PARTS] - top);
        const reg fade = vexp(sums[dim * PARTS] - top);
        for (i64 i = 0; i < dim; i++) sums[i * PARTS] *= fade;
        sums[dim * PARTS] = top;
        sums[(dim + 1) * PARTS] = sums[(dim + 1) * PARTS] * fade + mass;
      }
      for (i64 i = 0; i < dim; i += R)
        pass<R, false, 1, BLOCK>(block[1] + i, scores, SPAN, mixed + i * PANEL, values + ahead + i / R * SPAN * pace, pace);
    }
  }
}

// Holds the softmax over some of a query's keys: its top score, and the sum of its numerators.
struct Softmax {
  float top, mass;

  // Widen it, and the attention's `result` [dim], by the keys of one lane of `attend_together`'s parts.
  void include(const float *part, i64 dim, float *result) {
    const float both = std::max(top, part[dim * PANEL]), theirs = std::exp(part[dim * PANEL] - both), own = mass * std::exp(top - both);
    top = both;
    mass = own + theirs * part[(dim + 1) * PANEL];
    const float kept = own / mass, added = theirs / mass;
    for (i64 i = 0; i < dim; i++) result[i] = result[i] * kept + part[i * PANEL] * added;
  }
};

// Turn scores [count] into the softmax's numerators in place.
static inline Softmax exponentiate(float *scores, i64 count) {
  std::fill_n(scores + count, LANES, -INFINITY);
  vec tops = at(scores), mass{};
  for (i64 t = LANES; t < count; t += LANES) tops = at(scores + t) > tops ? at(scores + t) : tops;
  const float top = *std::max_element((float *)&tops, (float *)&tops + LANES);
  for (i64 t = 0; t < count; t += LANES) mass += at(scores + t) = vexp(at(scores + t) - top);
  return {top, total(mass)};
}

// Rotate queries and keys, append keys and values to the cache, and attend causally over each row's own length.
// qkv [rows, width, heads + 2 kv_heads, dim], changed in place; out [rows, width, heads, dim], or null to only append.
// visible [width, tree] says which of the last `tree` slots each token sees; with tree 0 it is not read.
// The first `shared` tokens are the same in all rows.
static void attend(const Layer &layer, float *qkv, const float *cos, const float *sin, float *keys, float *values,
                   const i64 *start, const bool *visible, float *out, i64 rows, i64 width, i64 capacity, i64 tree,
                   i64 shared, i64 threads) {
  const i64 heads = layer.heads, kv_heads = layer.kv_heads, dim = layer.dim, window = layer.window;
  const i64 stride = (heads + 2 * kv_heads) * dim, half = dim / 2, group = heads / kv_heads, bf16 = layer.qkv.bf16;
  i64 together = bf16 ? 4 : 3;  // The heads that attend in one job.
  while (group % together || (!bf16 && rows * width * heads / together < 2 * threads && together > 1)) together--;
  static constexpr std::array fp32_scorers{score<1>, score<2>, score<3>};
  static constexpr std::array fp32_mixers{std::array{mix<1, 2>, mix<2, 2>, mix<3, 2>}, std::array{mix<1, 8>, mix<2, 4>, mix<3, 4>}};
  static constexpr std::array scorers{score_bf16<1>, score_bf16<2>, score_bf16<3>, score_bf16<4>};
  static constexpr std::array mixers{std::array{mix_bf16<1, 1>, mix_bf16<2, 1>, mix_bf16<3, 1>, mix_bf16<4, 1>},
                                     std::array{mix_bf16<1, 4>, mix_bf16<2, 4>, mix_bf16<3, 4>, mix_bf16<4, 4>}};
  const auto store = [&](const float *x, float *cache, i64 slot) {
    if (bf16) round_to_pairs(x, dim, cache + slot / 2);
    else std::copy_n(x, dim, cache + slot);
  };
  // All queries see the first row's `common` keys. Where there are enough of both, they attend to those together.
  const i64 asking = rows * width * group, panels = (asking + PANEL - 1) / PANEL;
  const i64 before = *std::min_element(start, start + rows) + std::min<i64>(0, width - tree);
  const bool gains = out && !window && dim <= BLOCK && asking > PANEL / 4 && (rows > 1 || before > LONG_CONTEXT);
  const i64 spans = gains ? (rows > 1 ? std::min(shared, before) : before) / SPAN : 0, common = spans * SPAN;
  const i64 pieces = std::min(spans, threads / std::gcd(threads, kv_heads)), part_size = (dim + 2) * PANEL;
  static thread_local std::vector<float> room;
  room.resize(std::max<i64>(room.size(), spans ? kv_heads * panels * (pieces + 1) * part_size + PANEL : 0));
  float *lanes = on_a_line(room.data()), *common_parts = lanes + (spans ? kv_heads * panels * dim * PANEL : 0);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (i64 token = 0; token < rows * width; token++) {
      const i64 row = token / width;
      const float *c = cos + token * dim, *s = sin + token * dim;
      for (i64 h = 0; h < heads + kv_heads; h++) {
        float *x = qkv + token * stride + h * dim;
        if (layer.q_norm) normalise(x, h < heads ? layer.q_norm : layer.k_norm, x, dim, layer.eps);
        for (i64 i = 0; i < half; i += LANES) {
          vec a = at(x + i), b = at(x + half + i);
          at(x + i) = a * at(c + i) - b * at(s + i);
          at(x + half + i) = b * at(c + half + i) + a * at(s + half + i);
        }
        if (h < heads && spans) {
          const i64 query = token * group + h % group;
          float *lane = lanes + (h / group * panels + query / PANEL) * dim * PANEL + query % PANEL;
          for (i64 i = 0; i < dim; i++) lane[i * PANEL] = x[i] * layer.scale;
        }
        if (h < heads) continue;
        const i64 slot = ((row * kv_heads + h - heads) * capacity + start[row] + token % width) * dim;
        store(x, keys, slot);
        store(x + kv_heads * dim, values, slot);
      }
    }
    if (spans) {
#pragma omp for schedule(static)
      for (i64 job = 0; job < kv_heads * pieces; job++) {
        const i64 h = job / pieces, from = job % pieces * spans / pieces * SPAN, to = (job % pieces + 1) * spans / pieces * SPAN;
        const i64 offset = (h * capacity + from) * dim * (bf16 ? 2 : 4);
        attend_together(lanes + h * panels * dim * PANEL, panels, (char *)keys + offset, (char *)values + offset, bf16, to - from, dim,
                        common_parts + job * panels * part_size);
      }
    }
    const i64 pitch = *std::max_element(start, start + rows) + width + PANEL, parts = heads / together;
    std::vector<float> buffer(together * pitch);
    float *scores = buffer.data(), scales[4];
    Softmax softmax[4];
#pragma omp for schedule(static)
    for (i64 job = 0; job < (out ? rows * parts * width : 0); job++) {
      const i64 row = job / (parts * width), h = job / width % parts * together, token = row * width + job % width;
      const i64 end = start[row] + job % width + 1, base = start[row] + width - tree;
      const auto sees = [&](i64 t) { return t < base || visible[job % width * tree + t - base]; };
      i64 first = window ? end : common;
      for (i64 left = window; left && first;) left -= sees(--first);
      const i64 count = end - first, slot = ((row * kv_heads + h / group) * capacity + first) * dim;
      const float *query = qkv + token * stride + h * dim;
      const uint16_t *half_keys = (uint16_t *)keys + slot, *half_values = (uint16_t *)values + slot;
      if (bf16) scorers[together - 1](query, half_keys, half_values, count, dim, layer.scale, scores, pitch);
      else fp32_scorers[together - 1](query, keys + slot, values + slot, count, dim, layer.scale, scores, pitch);
      for (i64 q = 0; q < together; q++) {
        for (i64 t = std::max(base, first); t < end; t++) if (!sees(t)) scores[q * pitch + t - first] = -INFINITY;
        softmax[q] = exponentiate(scores + q * pitch, count);
        scales[q] = 1 / softmax[q].mass;
      }
      float *result = out + (token * heads + h) * dim;
      if (bf16) mixers[dim % (4 * PANEL) == 0][together - 1](scores, pitch, half_values, count, dim, scales, result);
      else fp32_mixers[dim % (8 * LANES) == 0][together - 1](scores, pitch, values + slot, count, dim, scales, result);
      for (i64 i = 0; i < together * pieces; i++) {
        const i64 q = i / pieces, place = token * group + h % group + q, piece = h / group * pieces + i % pieces;
        softmax[q].include(common_parts + (piece * panels + place / PANEL) * part_size + place % PANEL, dim, result + q * dim);
      }
    }
  }
}

// One pre-norm decoder layer. With `side` (EAGLE-3's token embedding), attention reads [norm(side), norm(x)].
// x, side, y [rows, width, hidden]; cos, sin [rows, width, dim]; keys, values [rows, kv_heads, capacity, dim], in
// bf16 if the matrices are; start [rows]. hidden is a multiple of LANES, and dim of PANEL.
// With a null y, it only stores the keys and values.
extern "C" void decoder_layer(const Layer &layer, const float *x, const float *side, float *y, const float *cos,
                              const float *sin, float *keys, float *values, const i64 *start, const bool *visible,
                              i64 rows, i64 width, i64 capacity, i64 tree, i64 shared, i64 threads) {
  const i64 tokens = rows * width, hidden = layer.out.outputs, inputs = layer.qkv.inputs;
  static thread_local std::vector<float> scratch[2];
  const i64 widest = std::max({inputs, layer.qkv.outputs, layer.gate_up.outputs});
  for (auto &buffer : scratch) buffer.resize(std::max<i64>(buffer.size(), tokens * widest));
  float *a = scratch[0].data(), *b = scratch[1].data();

#pragma omp parallel for num_threads(threads) if (tokens > 16)
  for (i64 t = 0; t < tokens; t++) {
    if (side) normalise(side + t * hidden, layer.side_norm, a + t * inputs, hidden, layer.eps);
    normalise(x + t * hidden, layer.attention_norm, a + (t + 1) * inputs - hidden, hidden, layer.eps);
  }
  linear(layer.qkv, a, nullptr, b, tokens, threads);
  attend(layer, b, cos, sin, keys, values, start, visible, y ? a : nullptr, rows, width, capacity, tree, shared, threads);
  if (!y) return;
  linear(layer.out, a, x, y, tokens, threads);
#pragma omp parallel for num_threads(threads) if (tokens > 16)
  for (i64 t = 0; t < tokens; t++) normalise(y + t * hidden, layer.mlp_norm, a + t * hidden, hidden, layer.eps);
  linear(layer.gate_up, a, nullptr, b, tokens, threads);
  linear(layer.down, b, y, y, tokens, threads);
}
