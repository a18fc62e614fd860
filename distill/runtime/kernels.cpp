// CPU kernels for decoding, where a few rows meet a large matrix and memory sets the pace. They compute in fp32.
// With AVX-512 BF16, a matrix may hold bf16; its inputs are then rounded to bf16, and summed in fp32.
// Written with GCC/Clang vector types, so that -march=native picks the instructions.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>
#ifdef __AVX512BF16__
#include <immintrin.h>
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

constexpr int LANES = 8;
constexpr int PANEL = 2 * LANES;                            // output columns stored together: a cache line per input
constexpr int PARTS = PANEL * sizeof(float) / sizeof(reg);  // registers that such a line takes
constexpr int TILE = PARTS == 1 ? 16 : 6;                   // rows per pass: their accumulators fill the registers
constexpr int ROWS = 132;                                   // rows that share one reading of the weights
constexpr int BLOCK = 192;                                  // inputs per pass: that much of a panel stays in L1

// These two mirror the ctypes structures in native.py.
struct Matrix {
  const float *panels, *bias;  // [panels, inputs, PANEL]; [panels, PANEL] or null
  i64 inputs, outputs, gated;  // A gated panel holds LANES gate and LANES up columns, and yields silu(gate) * up.
  i64 bf16;                    // Each float of a panel then holds the weights of two neighbouring inputs.
};
struct Layer {
  Matrix qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm, *side_norm, *q_norm, *k_norm;  // The last three may be null.
  i64 heads, kv_heads, dim, window;                                      // Window 0 means none.
  float scale, eps;
};

#define at(p) (*(vec *)(p))  // Clang would take a reference that a function returns to be aligned.
static inline float total(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where seven Taylor terms reach fp32's precision.
static inline vec vexp(vec x) {
  x = x < -87.0f ? -87.0f : x;
  x = x > 88.0f ? 88.0f : x;
  ivec exponent = __builtin_convertvector(x * 1.44269504f + 127.5f, ivec);
  vec n = __builtin_convertvector(exponent - 127, vec);
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec sum = r * (1.0f / 5040) + 1.0f / 720;
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = sum * r + term;
  return sum * (vec)(exponent << 23);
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
#else
extern "C" bool has_bf16() { return false; }
static inline reg add_pairs(reg, reg, float) { __builtin_trap(); }
static inline void round_to_pairs(const float *, i64, float *) { __builtin_trap(); }
#endif

// Each pass over a block fetches its share of the next one, so arithmetic hides behind the memory stream.
template <int R, bool BF16>
static void pass(const float *x, const float *w, i64 count, float *sums, const char *ahead, i64 pace) {
  reg acc[R * PARTS];
  _Pragma("GCC unroll 24") for (int i = 0; i < R * PARTS; i++) acc[i] = ((reg *)sums)[i];
  _Pragma("GCC unroll 4") for (i64 k = 0; k < count; k++, w += PANEL, ahead += pace) {
    __builtin_prefetch(ahead, 0, 2);
    _Pragma("GCC unroll 24") for (int i = 0; i < R * PARTS; i++) {
      const reg weights = ((const reg *)w)[i % PARTS];
      const float &value = x[i / PARTS * BLOCK + k];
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

// y [rows, outputs] = x [rows, inputs] times the matrix, plus `residual` if given, which may be y itself.
extern "C" void linear(const Matrix &matrix, const float *x, const float *residual, float *y, i64 rows, i64 threads) {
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
      for (i64 r = 0; r < m; r++) {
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
  }
}

static inline float dot(const float *a, const float *b, i64 size) {
  vec sum{};
  for (i64 i = 0; i < size; i += LANES) sum += at(a + i) * at(b + i);
  return total(sum);
}

// Take the lanes I of a and b laid end to end, and add to each the lane STEP places on.
template <int STEP, int... I>
static inline vec fold(vec a, vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...) + __builtin_shufflevector(a, b, (I + STEP)...);
#else
  return __builtin_shuffle(a, b, ivec{I...}) + __builtin_shuffle(a, b, ivec{(I + STEP)...});
#endif
}

// The dot products of `query` with LANES consecutive keys. It rounds unlike `dot`, so only bf16 layers use it.
static inline vec dots(const float *query, const float *keys, i64 dim) {
  vec sums[LANES] = {};
  for (i64 i = 0; i < dim; i += LANES)
    _Pragma("GCC unroll 8") for (int t = 0; t < LANES; t++) sums[t] += at(query + i) * at(keys + t * dim + i);
  _Pragma("GCC unroll 4") for (int t = 0; t < 4; t++) sums[t] = fold<4, 0, 1, 2, 3, 8, 9, 10, 11>(sums[t], sums[t + 4]);
  _Pragma("GCC unroll 2") for (int t = 0; t < 2; t++) sums[t] = fold<2, 0, 1, 8, 9, 4, 5, 12, 13>(sums[t], sums[t + 2]);
  return fold<1, 0, 8, 2, 10, 4, 12, 6, 14>(sums[0], sums[1]);
}

static inline void normalise(const float *x, const float *weight, float *y, i64 size, float eps) {
  const float scale = 1.0f / std::sqrt(dot(x, x, size) / size + eps);
  for (i64 i = 0; i < size; i += LANES) at(y + i) = at(x + i) * scale * at(weight + i);
}

// out [N vectors] = sum of weights[t] * values[t], held in registers.
template <int N>
static inline void mix(const float *weights, const float *values, i64 count, i64 dim, float scale, float *out) {
  vec acc[N] = {};
  for (i64 t = 0; t < count; t++)
    _Pragma("GCC unroll 8") for (int i = 0; i < N; i++) acc[i] += weights[t] * at(values + t * dim + i * LANES);
  for (int i = 0; i < N; i++) at(out + i * LANES) = acc[i] * scale;
}

// Rotate queries and keys, append keys and values to the cache, and attend causally over each row's own length.
// qkv [rows, width, heads + 2 kv_heads, dim], changed in place; out [rows, width, heads, dim].
// visible [width, tree] says which of the last `tree` slots each token sees; with tree 0 it is not read.
static void attend(const Layer &layer, float *qkv, const float *cos, const float *sin, float *keys, float *values,
                   const i64 *start, const bool *visible, float *out, i64 rows, i64 width, i64 capacity, i64 tree,
                   i64 threads) {
  const i64 heads = layer.heads, kv_heads = layer.kv_heads, dim = layer.dim, window = layer.window;
  const i64 stride = (heads + 2 * kv_heads) * dim, half = dim / 2;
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
        if (h < heads) continue;
        const i64 slot = ((row * kv_heads + h - heads) * capacity + start[row] + token % width) * dim;
        std::copy_n(x, dim, keys + slot);
        std::copy_n(x + kv_heads * dim, dim, values + slot);
      }
    }
    std::vector<float> buffer(*std::max_element(start, start + rows) + width + LANES);
    float *scores = buffer.data();
#pragma omp for schedule(static)
    for (i64 job = 0; job < rows * heads * width; job++) {
      const i64 row = job / (heads * width), h = job / width % heads, token = row * width + job % width;
      const i64 end = start[row] + job % width + 1, base = start[row] + width - tree;
      const auto sees = [&](i64 t) { return t < base || visible[job % width * tree + t - base]; };
      i64 first = window ? end : 0;
      for (i64 left = window; left && first;) left -= sees(--first);
      const i64 count = end - first, slot = ((row * kv_heads + h / (heads / kv_heads)) * capacity + first) * dim;
      const float *query = qkv + token * stride + h * dim;
      for (i64 t = 0; t < count; t += LANES) {
        const float *key = keys + slot + t * dim;
        for (i64 i = 0; i < LANES * dim; i += PANEL) __builtin_prefetch(values + slot + t * dim + i, 0, 2);
        if (layer.qkv.bf16 && t + LANES <= count) at(scores + t) = dots(query, key, dim) * layer.scale;
        else
          for (i64 i = t; i < std::min(count, t + LANES); i++, key += dim) scores[i] = dot(query, key, dim) * layer.scale;
      }
      for (i64 t = std::max(base, first); t < end; t++) scores[t - first] = sees(t) ? scores[t - first] : -INFINITY;
      std::fill_n(scores + count, LANES, -INFINITY);
      vec tops = at(scores);
      for (i64 t = LANES; t < count; t += LANES) tops = at(scores + t) > tops ? at(scores + t) : tops;
      const float top = *std::max_element((float *)&tops, (float *)&tops + LANES);
      vec mass{};
      for (i64 t = 0; t < count; t += LANES) mass += at(scores + t) = vexp(at(scores + t) - top);
      float *result = out + (token * heads + h) * dim;
      i64 i = 0;
      for (; i + 8 * LANES <= dim; i += 8 * LANES) mix<8>(scores, values + slot + i, count, dim, 1 / total(mass), result + i);
      for (; i < dim; i += 2 * LANES) mix<2>(scores, values + slot + i, count, dim, 1 / total(mass), result + i);
    }
  }
}

// One pre-norm decoder layer. With `side` (EAGLE-3's token embedding), attention reads [norm(side), norm(x)].
// x, side, y [rows, width, hidden]; cos, sin [rows, width, dim]; keys, values [rows, kv_heads, capacity, dim];
// start [rows]. hidden is a multiple of LANES, and dim of PANEL.
extern "C" void decoder_layer(const Layer &layer, const float *x, const float *side, float *y, const float *cos,
                              const float *sin, float *keys, float *values, const i64 *start, const bool *visible,
                              i64 rows, i64 width, i64 capacity, i64 tree, i64 threads) {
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
  attend(layer, b, cos, sin, keys, values, start, visible, a, rows, width, capacity, tree, threads);
  linear(layer.out, a, x, y, tokens, threads);
#pragma omp parallel for num_threads(threads) if (tokens > 16)
  for (i64 t = 0; t < tokens; t++) normalise(y + t * hidden, layer.mlp_norm, a + t * hidden, hidden, layer.eps);
  linear(layer.gate_up, a, nullptr, b, tokens, threads);
  linear(layer.down, b, y, y, tokens, threads);
}
