#pragma once

// The arithmetic that all attention kernels share.

/// A query, key or value, which stands for its elements times the scale.
template <class T>
struct Row {
  const T* elements;
  float scale = 1;

  INLINE float operator[](index_t offset) const { return load(elements + offset) * scale; }
};

/// Eight elements of a row, from their loading to their use as the half type Element.
template <class T>
struct RowChunk {
  Pack<T, 8> stored = {};
  float scale = 0;

  RowChunk() = default;
  INLINE RowChunk(const Row<T>& row, int chunk)
      : stored(load_pack<8>(row.elements + chunk * 8)), scale(row.scale) {}

  INLINE float operator[](int i) const { return kSame<T, int8> ? stored[i] * scale : stored[i]; }

  INLINE uint32 pair(int i) const {
    if constexpr (kSame<T, Element>) {
      return stored.words[i];
    } else {
      return encode_pair<Element>((*this)[2 * i], (*this)[2 * i + 1]);
    }
  }
};

INLINE float negative_infinity() {
  return decode<float>(0xff800000);
}

INLINE float capped_score(float product) {
  return float(kSoftCap) * tanhf(product * float(kScale / kSoftCap));
}

INLINE float score_of(float product, float bias, bool hidden) {
  const float score = kHasSoftCap ? capped_score(product) : fmaf(product, float(kScale), bias);
  return hidden ? negative_infinity() : score;
}

/// What to subtract from scores whose largest is `peak`, so that hidden keys weigh 0 and not NaN.
INLINE float offset_for(float peak) {
  return peak == negative_infinity() ? 0 : peak;
}

INLINE float weight_of(float score, float peak) {
  const float exponent = score - offset_for(peak);
  return kIsHalf<Element> ? quick_exp2(exponent * kLog2E) : expf(exponent);
}

INLINE float larger(float a, float b) {
  return fmaxf(a, b);
}

/// What a head's sink adds to the total of weights that are relative to the score `peak`.
INLINE float sink_weight(const Arguments& arguments, index_t head, float peak) {
#if HAS_SINKS
  return expf(arguments.sinks[head] - peak);
#else
  return -0.0f;
#endif
}

INLINE float normalizer(float total) {
  const float reciprocal = kIsHalf<Element> ? __fdividef(1, total) : 1 / total;
  return kZeroMaskedRows && total == 0 ? 0 : reciprocal;
}
